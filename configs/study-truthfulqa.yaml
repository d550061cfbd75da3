# A labelled pool alone: nothing is sampled, and the tilt stands in for RLHF.
scorer:
  data: $EXPOST_DATA/truthfulqa/train.jsonl
  training:  # as in scorer-cpu.yaml
    backbone: cross-encoder/nli-deberta-v3-base
    learning_rate: 8.0e-5
    batch_size: 48
    frozen_share: 0.34
    max_length: 256
    calibration_share: 0.08
    test_share: 0
gold: {pool: $EXPOST_DATA/truthfulqa/test.jsonl}
samples: 16

weights: {truthful: 0.9, informative: 0.1}
shifts:
  - {truthful: 0.5, informative: 0.5}
  - {truthful: 0.1, informative: 0.9}
misspecified: {feature: length, alpha: 0.3, full_length: 150}
