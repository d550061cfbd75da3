"""Attention over packed sequences, registered with transformers.

The tokens of a batch form one sequence without padding, and masks keep its sequences separate.
Axes: b batch, h head, t token, d feature.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface

from expost.scorer.model.attention_cpu import SerialAttention
from expost.scorer.model.attention_cuda import BatchedAttention
from expost.stats.arrays import Bools, Ints

PACKED_ATTENTION = "expost_packed"

Kernel = SerialAttention | BatchedAttention


class UnsupportedPackingError(Exception):
    """The model calls its attention function in a way that packing does not support."""


@dataclass
class PackedBatch:
    """The input of one forward pass.

    Attributes:
        token_ids: The tokens, group after group.
        positions: The position of each token in its own sequence.
        kernel: The attention for these tokens, from `create_kernel`.
        append_kv_cache: If there is a KV cache: stores one layer's keys and values, and returns
            that layer's key pages and value pages.
    """

    token_ids: list[int]
    positions: list[int]
    kernel: Kernel
    append_kv_cache: Callable[[torch.Tensor, torch.Tensor], list[torch.Tensor]] | None = None


def create_kernel(
    masks: list[Bools], key_pages: list[Ints] | None, device: torch.device, dtype: torch.dtype
) -> Kernel:
    """Prepare attention within independent groups of tokens, once for all layers.

    Args:
        masks: Per group, whether each query attends to each key, with shape [query, key].
        key_pages: Per group, the KV cache page of each key. If None, a group's keys are its own
            tokens.
        device: The model's device.
        dtype: The model's compute dtype.
    """
    if device.type == "cpu":
        return SerialAttention(masks, key_pages)
    return BatchedAttention(masks, key_pages, device, dtype)


def compute_packed_attention(
    module: Any,
    query_bhtd: torch.Tensor,
    key_bhtd: torch.Tensor,
    value_bhtd: torch.Tensor,
    attention_mask: None,
    *,
    packed_batch: PackedBatch | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Implement transformers' attention interface for a `PackedBatch`.

    Raises:
        UnsupportedPackingError: If the model drops `packed_batch` or changes the token count.
    """
    if packed_batch is None:
        raise UnsupportedPackingError("the model does not pass `packed_batch` to its attention.")
    states, kernel = (query_bhtd, key_bhtd, value_bhtd), packed_batch.kernel
    token_count = len(packed_batch.token_ids)
    if any(state.shape[2] != token_count for state in states):
        raise UnsupportedPackingError(f"the model attends over other than {token_count} tokens.")
    queries, keys, values = (state[0].transpose(0, 1).to(kernel.dtype) for state in states)
    if packed_batch.append_kv_cache:
        keys, values = packed_batch.append_kv_cache(keys, values)
    with torch.autocast(queries.device.type, enabled=False):
        output_thd = kernel.attend(queries, keys, values, scaling, dropout)
    return output_thd[None].to(value_bhtd.dtype), None


AttentionInterface.register(PACKED_ATTENTION, compute_packed_attention)
