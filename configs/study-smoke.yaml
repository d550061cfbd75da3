# Every stage of a shift study, TRL included, in a minute or two. Its figures mean nothing.
generator: HuggingFaceTB/SmolLM2-135M-Instruct
prompts: demo
scorer:
  data: demo
  rows: 240
  training: {backbone: sentence-transformers/all-MiniLM-L6-v2, epochs: 1}
gold: {function: "expost.data.demo_task:gold"}
sampling: {temperature: 0.8, max_tokens: 16}
test_prompts: 4
samples: 4
rlhf_samples: 2

weights: {correct: 0.6, concise: 0.4}
shifts:
  - {correct: 0.6, detailed: 0.4}
rlhf: {lambdas: [0.05], steps: 2, prompts_per_step: 2, samples_per_prompt: 2}
misspecified: {feature: length, alpha: 0.5}
