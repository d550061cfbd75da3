"""Trainable parameters, the optimizer, and the size of a microbatch."""

from typing import Any

import torch
from transformers import PreTrainedModel

from expost.scorer.training.config import TrainConfig

LORA_LEARNING_RATE = 3e-4
# The default learning rate is this value divided by the model's hidden size.
RATE_TIMES_WIDTH = {"causal": 0.15, "encoder": 0.045}
# The newly initialised head needs a higher learning rate than the pretrained weights.
HEAD_RATE_FACTOR = 5
MIN_MICROBATCH_TOKENS, MAX_MICROBATCH_TOKENS = 1024, 32768
CPU_MICROBATCH_TOKENS = 4096
# Saved activations per token, layer and hidden feature.
ACTIVATION_BYTES = 80
# The share of the device's memory that activations may take.
ACTIVATION_SHARE = 0.4


def get_text_model(model: Any) -> Any:
    """Return the backbone's text transformer, which excludes a vision or audio tower."""
    text_config_type = type(model.config.get_text_config())
    for module in model.base_model.modules():
        if isinstance(module, PreTrainedModel) and type(module.config) is text_config_type:
            return module
    return model.base_model


def get_layers(model: Any) -> torch.nn.ModuleList:
    """Return the text transformer's stack of layers."""
    modules = get_text_model(model).modules()
    lists = [module for module in modules if isinstance(module, torch.nn.ModuleList)]
    return max(lists, key=len, default=torch.nn.ModuleList())


def select_trainable_parameters(model: Any, config: TrainConfig) -> None:
    """Apply `config`'s LoRA, freezing, checkpointing and dropout settings to `model` in place."""
    text_model, layers = get_text_model(model), get_layers(model)
    # Other towers get no input, so they would only enlarge the checkpoints.
    for parameter in set(model.base_model.parameters()) - set(text_model.parameters()):
        parameter.requires_grad_(False)
    frozen_count = round(config.frozen_share * len(layers))
    if config.lora_rank:
        from peft import LoraConfig, inject_adapter_in_model

        linear_names = [
            name
            for name, module in text_model.named_modules()
            if type(module).__name__ in ("Linear", "Conv1D")
        ]
        lora = LoraConfig(
            r=config.lora_rank, lora_alpha=2 * config.lora_rank, target_modules=linear_names
        )
        inject_adapter_in_model(lora, text_model)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
    # Training data has few of the vocabulary's tokens, and updating only their embeddings hurts.
    model.get_input_embeddings().requires_grad_(False)
    layers[:frozen_count].requires_grad_(False)
    if frozen_count:
        # A weight that trains below the frozen layers would need gradients through all of them.
        for name, parameter in text_model.named_parameters():
            if any(word in name for word in ("embed", "wpe", "encoder.LayerNorm")):
                parameter.requires_grad_(False)
    if config.gradient_checkpointing:
        model.activation_checkpointing_enable()
    if not config.dropout:
        _disable_dropout(model)


def _disable_dropout(model: Any) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        if isinstance(getattr(module, "attention_dropout", None), float):
            module.attention_dropout = 0.0


def make_optimizer(model: Any, config: TrainConfig, causal: bool) -> torch.optim.Optimizer:
    """Return AdamW with one parameter group for the backbone and one for the head."""
    width = model.config.get_text_config().hidden_size
    default_rate = RATE_TIMES_WIDTH["causal" if causal else "encoder"] / width
    rate = config.learning_rate or (LORA_LEARNING_RATE if config.lora_rank else default_rate)
    backbone_parameters = set(model.base_model.parameters())
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {
            "params": [parameter for parameter in trainable if parameter in backbone_parameters],
            "lr": rate,
        },
        {
            "params": [
                parameter for parameter in trainable if parameter not in backbone_parameters
            ],
            "lr": HEAD_RATE_FACTOR * rate,
        },
    ]
    return torch.optim.AdamW(
        [group for group in groups if group["params"]],
        weight_decay=config.weight_decay,
        fused=model.device.type in ("cpu", "cuda"),
    )


def estimate_activation_bytes(model: Any, config: TrainConfig) -> float:
    """Return the bytes per token that a backward pass keeps."""
    layer_count = len(get_layers(model)) * (1 - config.frozen_share)
    # Checkpointing keeps each layer's input, and all activations of one layer.
    saved_layer_count = 1 + layer_count * (
        4 / ACTIVATION_BYTES if config.gradient_checkpointing else 1
    )
    return float(ACTIVATION_BYTES * saved_layer_count * model.config.get_text_config().hidden_size)


def compute_max_microbatch_tokens(model: Any, config: TrainConfig) -> int:
    """Return the number of tokens whose activations fit in the memory budget."""
    if model.device.type != "cuda":
        return CPU_MICROBATCH_TOKENS
    bytes_per_token = estimate_activation_bytes(model, config)
    budget_bytes = ACTIVATION_SHARE * torch.cuda.get_device_properties(model.device).total_memory
    return int(
        min(max(budget_bytes / bytes_per_token, MIN_MICROBATCH_TOKENS), MAX_MICROBATCH_TOKENS)
    )


def merge_adapters(model: Any) -> None:
    """Fold LoRA into the weights, so that the saved scorer is a plain model."""
    for name, module in list(model.named_modules()):
        if hasattr(module, "base_layer"):
            module.merge()
            model.set_submodule(name, module.base_layer)
    vars(get_text_model(model)).pop("peft_config", None)
