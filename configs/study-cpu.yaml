# The built-in task with SmolLM2-135M: three λ, DPO and one misspecified reward, on two CPU cores.
generator: HuggingFaceTB/SmolLM2-135M-Instruct
prompts: demo
scorer:
  data: demo
  training:
    backbone: HuggingFaceTB/SmolLM2-135M-Instruct
    epochs: 1
    learning_rate: 5.0e-4
    batch_size: 24
    contrast_weight: 3
    frozen_share: 0.5
    calibration_share: 0.07
    test_share: 0.05
gold: {function: "expost.data.demo_task:gold"}
sampling: {temperature: 0.8, max_tokens: 32}
test_prompts: 80
samples: 16
rlhf_samples: 4

weights: {correct: 0.6, concise: 0.4}
shifts:
  - {correct: 0.6, detailed: 0.4}
  - {correct: 1}
rlhf:
  lambdas: [0.2, 0.05, 0.01]
  steps: 30
  prompts_per_step: 4
  samples_per_prompt: 6
  learning_rate: 1.5e-3
misspecified: {feature: length, alpha: 0.3, full_length: 150, lambdas: [0.01]}
