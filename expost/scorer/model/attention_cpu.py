"""Masked attention for a CPU: one small block of queries after another, with no padding.

Axes: t token, b batch, q query, h head, d feature.
"""

from collections.abc import Callable, Iterable
from operator import itemgetter, methodcaller

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from expost.scorer.model.attention_mask import split_mask, to_additive_mask
from expost.stats.arrays import Bools, Ints

BLOCK_TOKENS = 64

Selector = Callable[[torch.Tensor], torch.Tensor]


class SerialAttention:
    """Attention within independent groups of tokens. `attention.create_kernel` has the details."""

    # On a CPU, torch's attention is fastest in float32, above all in the backward pass.
    dtype = torch.float32

    def __init__(self, masks: list[Bools], key_pages: list[Ints] | None):
        self._group_sizes = [len(mask) for mask in masks]
        self._page_selectors = [_create_selector(pages) for pages in key_pages or []]
        self._groups: list[list[tuple[Selector, torch.Tensor]]] = []
        for mask in masks:
            blocks = []
            for block in split_mask(mask, round(len(mask) / BLOCK_TOKENS)):
                additive_mask = to_additive_mask(block.mask_qk, "cpu", self.dtype)
                blocks.append((_create_selector(block.keys), additive_mask))
            self._groups.append(blocks)

    def attend(
        self,
        queries_thd: torch.Tensor,
        keys_thd: torch.Tensor,
        values_thd: torch.Tensor,
        scale: float | None,
        dropout: float,
    ) -> torch.Tensor:
        """Return the attention output, with shape [query, head, feature]."""
        outputs = []
        for blocks, group_queries, keys, values in zip(
            self._groups,
            queries_thd.split(self._group_sizes),
            self._split_by_group(keys_thd),
            self._split_by_group(values_thd),
            strict=True,
        ):
            block_queries = group_queries.split([len(mask) for _, mask in blocks])
            for queries, (select, mask) in zip(block_queries, blocks, strict=True):
                states = queries, select(keys), select(values)
                q, k, v = (state.transpose(0, 1)[None] for state in states)
                output_bhqd = scaled_dot_product_attention(
                    q, k, v, attn_mask=mask, dropout_p=dropout, scale=scale, enable_gqa=True
                )
                outputs.append(output_bhqd[0].transpose(0, 1))
        return torch.cat(outputs)

    def _split_by_group(self, states_thd: torch.Tensor) -> Iterable[torch.Tensor]:
        if not self._page_selectors:
            return torch.split(states_thd, self._group_sizes)
        # A generator, so that only one group's pages are gathered at a time.
        return (select(states_thd) for select in self._page_selectors)


def _create_selector(indices: Ints) -> Selector:
    """Return a function that selects the rows `indices`, without a copy if they are consecutive."""
    if (np.diff(indices) == 1).all():
        return itemgetter(slice(indices[0], indices[-1] + 1))
    return methodcaller("index_select", 0, torch.from_numpy(indices))
