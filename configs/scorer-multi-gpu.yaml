# Several GPUs or machines: every weight trains, sharded with FSDP.
#   accelerate launch --config_file configs/accelerate-multi-gpu.yaml -m expost \
#     train DATA --out SCORER --config configs/scorer-multi-gpu.yaml
backbone: HuggingFaceTB/SmolLM3-3B
shard: true
epochs: 2
learning_rate: 2.0e-5
batch_size: 128  # over all processes
gradient_checkpointing: true
