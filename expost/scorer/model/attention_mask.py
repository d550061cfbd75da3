"""Attention masks over groups of tokens, and their division into blocks of queries."""

from dataclasses import dataclass

import numpy as np
import torch

from expost.stats.arrays import Bools, Ints


@dataclass
class Block:
    """Consecutive queries, with only the keys that at least one of them attends to."""

    queries: Ints
    keys: Ints
    mask_qk: Bools


def split_mask(mask_qk: Bools, block_count: int) -> list[Block]:
    """Split the rows of `mask_qk` into `block_count` blocks, or into one if that is 0."""
    blocks = []
    for queries in np.array_split(np.arange(len(mask_qk)), max(1, block_count)):
        rows = mask_qk[queries[0] : queries[-1] + 1]
        keys = np.flatnonzero(rows.any(0))
        blocks.append(Block(queries, keys, rows.take(keys, axis=1)))
    return blocks


def to_additive_mask(mask: Bools, device: torch.device | str, dtype: torch.dtype) -> torch.Tensor:
    """Return 0 where `mask` is true, and minus infinity elsewhere."""
    return torch.where(torch.from_numpy(mask).to(device), 0, -torch.inf).to(dtype)
