# One GPU with 24 GB or more: LoRA on a causal backbone.
backbone: HuggingFaceTB/SmolLM2-1.7B-Instruct
lora_rank: 16
epochs: 3
batch_size: 32
gradient_checkpointing: true
