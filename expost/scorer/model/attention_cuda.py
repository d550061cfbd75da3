"""Masked attention for a GPU: blocks of similar size are padded into one kernel call.

Axes: t token, b block, q query, k key, h head, d feature.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from expost.scorer.model.attention_mask import Block, split_mask, to_additive_mask
from expost.stats.arrays import Bools, Ints

BLOCK_TOKENS = 128
# Each block gathers its own copy of its keys. These two limits bound the copies.
MAX_BLOCKS_PER_GROUP = 4
MAX_BATCH_KEYS = 2**16
# Masks with up to this many cells share a batch whatever the padding, since a call costs more.
SMALL_BATCH_CELLS = 2**21
# cuDNN would compile a kernel for every new shape.
BACKENDS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# The kernel would otherwise pad each mask to this multiple in every layer.
KEY_ALIGNMENT = 16
PADDING_INDEX = -1


class BatchedAttention:
    """Attention within independent groups of tokens. `attention.create_kernel` has the details."""

    def __init__(
        self,
        masks: list[Bools],
        key_pages: list[Ints] | None,
        device: torch.device,
        dtype: torch.dtype,
    ):
        self.dtype = dtype
        blocks, query_count = [], 0
        for index, mask in enumerate(masks):
            block_count = min(round(len(mask) / BLOCK_TOKENS), MAX_BLOCKS_PER_GROUP)
            for block in split_mask(mask, block_count):
                keys = key_pages[index][block.keys] if key_pages else query_count + block.keys
                blocks.append(Block(query_count + block.queries, keys, block.mask_qk))
            query_count += len(mask)
        batches = [_pad_blocks(batch) for batch in _batch_by_size(blocks)]

        # Sorting puts the padding first, and then the queries in their original order.
        padded_queries = np.concatenate([batch.queries.ravel() for batch in batches])
        self._output_order = torch.from_numpy(padded_queries.argsort()[-query_count:]).to(device)
        self._batches = []
        for batch in batches:
            query_indices = torch.from_numpy(batch.queries.clip(0).ravel()).to(device)
            key_indices = torch.from_numpy(batch.keys.ravel()).to(device)
            additive_mask = to_additive_mask(batch.mask_qk, device, dtype)[:, None]
            self._batches.append((query_indices, key_indices, additive_mask))

    def attend(
        self,
        queries_thd: torch.Tensor,
        keys_thd: torch.Tensor,
        values_thd: torch.Tensor,
        scale: float | None,
        dropout: float,
    ) -> torch.Tensor:
        """Return the attention output, with shape [query, head, feature]."""
        # The fast kernels support a mask or grouped-query attention, but not both.
        repeat_count = queries_thd.shape[1] // keys_thd.shape[1]
        outputs = []
        for query_indices, key_indices, mask in self._batches:
            states = (
                queries_thd.index_select(0, query_indices),
                keys_thd.index_select(0, key_indices).repeat_interleave(repeat_count, 1),
                values_thd.index_select(0, key_indices).repeat_interleave(repeat_count, 1),
            )
            q, k, v = (state.unflatten(0, (len(mask), -1)).transpose(1, 2) for state in states)
            with sdpa_kernel(BACKENDS):
                output_bhqd = scaled_dot_product_attention(
                    q, k, v, attn_mask=mask, dropout_p=dropout, scale=scale
                )
            outputs.append(output_bhqd.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._output_order)


def _batch_by_size(blocks: list[Block]) -> Iterator[list[Block]]:
    """Yield batches, widest blocks first, in which padding at most doubles the mask."""
    batch: list[Block] = []
    cell_count = height = 0
    for block in sorted(blocks, key=lambda block: -len(block.keys)):
        height = max(height, len(block.queries))
        cell_count += block.mask_qk.size
        key_count = (len(batch) + 1) * len((batch or [block])[0].keys)
        is_mostly_padding = key_count * height > max(2 * cell_count, SMALL_BATCH_CELLS)
        if batch and (is_mostly_padding or key_count > MAX_BATCH_KEYS):
            yield batch
            batch, cell_count, height = [], block.mask_qk.size, len(block.queries)
        batch.append(block)
    yield batch


def _pad_blocks(blocks: list[Block]) -> Block:
    """Stack `blocks`, of which the first has the most keys, along a new first axis."""
    height = max(len(block.queries) for block in blocks)
    width = -(-len(blocks[0].keys) // KEY_ALIGNMENT) * KEY_ALIGNMENT
    queries = np.full((len(blocks), height), PADDING_INDEX)
    keys = np.empty((len(blocks), width), dtype=np.int64)
    mask = np.zeros((len(blocks), height, width), dtype=bool)
    for index, block in enumerate(blocks):
        row_count, column_count = block.mask_qk.shape
        queries[index, :row_count] = block.queries
        # Padding repeats a real key: an unwritten cache page may hold NaN, which no mask hides.
        keys[index] = block.keys[0]
        keys[index, :column_count] = block.keys
        mask[index, :row_count, :column_count] = block.mask_qk
        mask[index, row_count:, 0] = True  # A fully masked row would give NaN.
    return Block(queries, keys, mask)
