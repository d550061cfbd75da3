# A 1.7B generator on the built-in task, for one GPU with 40 GB or more. It needs the `trl` and
# `vllm` extras. For several GPUs, add `accelerate: accelerate-multi-gpu.yaml`, and for a larger
# model `shard: true` under `rlhf`.
generator: HuggingFaceTB/SmolLM2-1.7B-Instruct
prompts: demo
scorer:
  data: demo
  training: {backbone: HuggingFaceTB/SmolLM2-360M-Instruct, contrast_weight: 3}
gold: {function: "expost.data.demo_task:gold"}
sampling: {max_tokens: 48}
test_prompts: 1000
samples: 64
rlhf_samples: 16

weights: {correct: 0.6, concise: 0.4}
shifts:
  - {correct: 0.6, detailed: 0.4}
  - {correct: 1}
seeds: [0, 1, 2]
rlhf:
  match_best_of: [4, 16, 64]
  steps: 400
  plateau_steps: 40
  prompts_per_step: 16
  samples_per_prompt: 8
  learning_rate: 1.0e-4
  vllm: true
misspecified: {feature: length, alpha: 0.3, lambdas: [0.01]}
