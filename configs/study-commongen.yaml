# CommonGen with SmolLM2-135M: RLHF at the KL of best of 16, and DPO, with three seeds.
generator: HuggingFaceTB/SmolLM2-135M-Instruct
prompts: $EXPOST_DATA/commongen/train.jsonl.gz
test_from: $EXPOST_DATA/commongen/test.jsonl.gz
scorer:
  prompts: 500
  samples: 4
  training:
    backbone: cross-encoder/ms-marco-MiniLM-L6-v2
    epochs: 3
    learning_rate: 1.5e-4
    batch_size: 16
    calibration_share: 0.15
    test_share: 0.05
gold: {function: "study-commongen.py:gold"}
sampling: {temperature: 0.8, max_tokens: 40}
test_prompts: 200
samples: 16
rlhf_samples: 2

weights: {covers: 0.6, concise: 0.4}
shifts:
  - {covers: 0.6, detailed: 0.4}
  - {covers: 1}
seeds: [0, 1, 2]
rlhf:
  match_best_of: [16]
  steps: 40
  plateau_steps: 8
  prompts_per_step: 4
  samples_per_prompt: 6
  checkpoint_steps: 4
dpo: {prompts: 160, samples: 4, betas: [0.1], pairs_per_step: 4}
