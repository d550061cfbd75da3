# An encoder that a CPU can train on about 10,000 short rows.
# An encoder can't share prompts or cancel candidates; for those, keep the default backbone.
backbone: cross-encoder/nli-deberta-v3-base
epochs: 2
learning_rate: 8.0e-5
batch_size: 48
frozen_share: 0.34
max_length: 256
calibration_share: 0.08
