"""Choose `max_length` from a model's context length and the device's memory."""

import os
from pathlib import Path
from typing import Any

import torch

from expost.errors import InputError
from expost.modeling.devices import select_device
from expost.scorer.training.config import TrainConfig
from expost.scorer.training.optimizer import (
    ACTIVATION_BYTES,
    ACTIVATION_SHARE,
    estimate_activation_bytes,
)

# The memory estimates never lower the default `max_length` below this.
MIN_DEFAULT_LENGTH = 2048
# Per pair of tokens: the boolean and additive masks, and each head's weights in eager attention.
MASK_BYTES = 8
EAGER_HEAD_BYTES = 12
# Per token, layer and feature: float32 keys and values, which are copied when the cache grows.
KV_CACHE_BYTES = 16
CGROUP_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")


def resolve_max_length(model: Any, tokenizer: Any, requested_length: int | None) -> int:
    """Return `requested_length`, or else the context length as far as inference memory allows.

    Raises:
        InputError: If `requested_length` exceeds the model's context length.
    """
    config = model.config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None)
    # RoBERTa and related models number their positions from after the padding token.
    reserved = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", -1) + 1
    limit = positions - reserved if positions and positions > 0 else tokenizer.model_max_length
    if requested_length:
        if requested_length > limit:
            raise InputError(
                f"max_length is {requested_length}, but this model reads at most {limit} tokens."
            )
        return requested_length
    head_count = getattr(config, "num_attention_heads", 1)
    kv_share = (getattr(config, "num_key_value_heads", None) or head_count) / head_count
    kv_bytes = KV_CACHE_BYTES * config.num_hidden_layers * kv_share
    token_bytes = config.hidden_size * (ACTIVATION_BYTES + kv_bytes)
    pair_bytes = MASK_BYTES
    if model.config._attn_implementation == "eager":
        pair_bytes += EAGER_HEAD_BYTES * head_count
    return _fit_length(limit, token_bytes, pair_bytes)


def compute_max_training_length(model: Any, config: TrainConfig, limit: int, packed: bool) -> int:
    """Return the longest sequence, up to `limit` tokens, whose backward pass fits in memory."""
    text_config = model.config.get_text_config()
    pair_bytes = MASK_BYTES
    if not packed:
        # Attention may be eager here, and then the backward pass keeps each layer's weights.
        layer_count = 1 if config.gradient_checkpointing else text_config.num_hidden_layers
        head_count = getattr(text_config, "num_attention_heads", 1)
        pair_bytes += EAGER_HEAD_BYTES * head_count * layer_count
    return _fit_length(limit, estimate_activation_bytes(model, config), pair_bytes)


def _fit_length(limit: int, token_bytes: float, pair_bytes: float) -> int:
    """Double the length, up to `limit`, while one sequence stays within the memory budget."""
    budget = ACTIVATION_SHARE * get_total_memory(select_device())
    length = min(limit, MIN_DEFAULT_LENGTH)
    while length < limit:
        next_length = min(2 * length, limit)
        if token_bytes * next_length + pair_bytes * next_length**2 > budget:
            break
        length = next_length
    return length


def get_total_memory(device: torch.device) -> int:
    """Return the device's memory in bytes. Free memory would differ when a job resumes."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    try:
        return min(total, int(CGROUP_MEMORY_LIMIT.read_text()))
    except OSError, ValueError:  # There is no cgroup, or its limit is "max".
        return total
