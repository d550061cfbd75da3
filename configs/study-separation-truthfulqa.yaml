kind: separation
data: $EXPOST_DATA/truthfulqa/train.jsonl
test: $EXPOST_DATA/truthfulqa/test.jsonl
rows: 1500
training:
  backbone: sentence-transformers/all-MiniLM-L6-v2
  criteria: [truthful]
  epochs: 1
  learning_rate: 2.0e-4
  frozen_share: 0.5
  calibration_share: 0.2
  max_length: 128
class_weights: {passing: 0.25, failing: 1}  # showing a bad answer costs four times withholding a good one
seeds: [0, 1, 2]
