"""The KV cache of a batch of sequences, advanced by one token at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, override

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface

from expost.utils.sequences import count_common_prefix

SHARED_ATTENTION = "expost_shared_prompt"
# Architectures whose only state is the KV cache of standard causal attention.
SHARED_PREFIX_MODEL_TYPES = {"llama", "qwen2", "qwen3", "smollm3"}
# A forward pass has a fixed cost of about this many tokens.
MIN_SAVED_PREFILL_TOKENS = 32


def supports_shared_prefix(model: Any) -> bool:
    """Return whether `SharedPrefixDecodeState` is exact for `model`."""
    layer_types = getattr(model.config, "layer_types", None) or []
    return model.config.model_type in SHARED_PREFIX_MODEL_TYPES and set(layer_types) <= {
        "full_attention"
    }


def _get_common_prefix_length(model: Any, prompts: Sequence[Sequence[int]]) -> int:
    """Return the length of a prefix of all `prompts` that is worth its own forward pass, or 0.

    Padding then follows the prefix, which a sliding window or a recurrent layer would not skip.
    """
    if not supports_shared_prefix(model):
        return 0
    # Each prompt keeps its last token, which gives its logits.
    heads = [tuple(prompt[:-1]) for prompt in prompts]
    length = count_common_prefix(min(heads), max(heads))
    return length if length * (len(prompts) - 1) >= MIN_SAVED_PREFILL_TOKENS else 0


class DecodeState:
    """Works for any model: every row has its own copy of its prompt's keys and values.

    The constructor prefills `prompts`, one row for each, and their common prefix only once.

    Attributes:
        logits: The next-token logits, of shape [row, vocabulary].
    """

    def __init__(self, model: Any, prompts: Sequence[Sequence[int]]):
        self.model = model
        self.cache: Any = None
        self.mask = torch.ones(len(prompts), 0, dtype=torch.long, device=model.device)
        if prefix_length := _get_common_prefix_length(model, prompts):
            prefix = torch.tensor([prompts[0][:prefix_length]], device=model.device)
            self.mask = torch.ones_like(prefix)
            self._forward(prefix)
            DecodeState.reorder_cache(self, prefix.new_zeros(len(prompts)))
        rows = [torch.tensor(prompt[prefix_length:]) for prompt in prompts]
        padded = pad_sequence(rows, True, -1, "left").to(model.device)
        self.mask = torch.cat([self.mask, padded >= 0], dim=1)
        self.logits = self._forward(padded.clamp(min=0))

    def reorder_cache(self, rows: torch.Tensor) -> None:
        """Select the rows with the indices `rows`, which may repeat or omit some."""
        self.cache.reorder_cache(rows)
        self.mask = self.mask[rows]

    def advance(self, tokens: torch.Tensor, is_running: torch.Tensor) -> None:
        """Append one of `tokens` to each row, and update `logits`."""
        # A finished row's position doesn't advance, so that it can't exceed the context length.
        self.mask = torch.cat([self.mask, is_running[:, None]], dim=1)
        self.logits = self._forward(tokens[:, None])

    def _forward(self, ids: torch.Tensor) -> torch.Tensor:
        output = self.model(
            input_ids=ids,
            attention_mask=self.mask,
            position_ids=(self.mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :],
            cache=self.cache,
            use_cache=True,
            logits_to_keep=1,
        )
        self.cache = output.cache
        return torch.as_tensor(output.logits[:, -1])


class SharedPrefixDecodeState(DecodeState):
    """The rows of one prompt, called a group, share one copy of its keys and values.

    On a CPU, reading a copy per row takes half of each step.

    Tensor name suffixes: p prompt, b row, s offset in a group, h key head, g query head of a key
    head, t token, d head dimension.
    """

    def __init__(self, model: Any, prompts: Sequence[Sequence[int]]):
        super().__init__(model, prompts)
        layers = self.cache.layers
        self._prompt_kv = [torch.stack([layer.keys, layer.values]).float() for layer in layers]
        self._completion_kv = [
            cache.new_empty(*cache.shape[:3], 0, cache.shape[4]) for cache in self._prompt_kv
        ]
        self._padding_pt = torch.where(self.mask.bool(), 0.0, -torch.inf)
        self._positions = self.mask.sum(1) - 1
        self._group_indices = torch.arange(len(prompts), device=model.device)
        self._group_offsets = torch.zeros_like(self._group_indices)
        self._completion_length, self.cache = 0, None

    @override
    def reorder_cache(self, rows: torch.Tensor) -> None:
        self._completion_kv = [cache[:, rows] for cache in self._completion_kv]
        self._positions = self._positions[rows]
        active_groups, self._group_indices = self._group_indices[rows].unique(return_inverse=True)
        if len(active_groups) < len(self._padding_pt):
            self._prompt_kv = [cache[:, active_groups] for cache in self._prompt_kv]
            self._padding_pt = self._padding_pt[active_groups]
        self._group_offsets = (self._group_indices[:, None] == self._group_indices).tril(-1).sum(1)

    @override
    def advance(self, tokens: torch.Tensor, is_running: torch.Tensor) -> None:
        self._positions = self._positions + is_running
        self._completion_length += 1
        if self._completion_length > (capacity := self._completion_kv[0].shape[3]):
            padding = (0, 0, 0, max(8, capacity // 2))
            self._completion_kv = [
                torch.nn.functional.pad(cache, padding) for cache in self._completion_kv
            ]
        self._grid_shape = len(self._padding_pt), int(self._group_offsets.max()) + 1
        self._slot_mapping = self._group_indices * self._grid_shape[1] + self._group_offsets
        self.logits = self.model(
            input_ids=tokens[:, None],
            position_ids=self._positions[:, None],
            use_cache=False,
            decode_state=self,
        ).logits[:, -1]

    def attend(self, layer: int, query_bhgd: torch.Tensor, new_2bhd: torch.Tensor) -> torch.Tensor:
        """Cache the new key and value of `layer`, and attend over prompt and completion."""
        self._completion_kv[layer][:, :, :, self._completion_length - 1] = new_2bhd
        completion_keys, completion_values = self._completion_kv[layer][
            :, :, :, : self._completion_length
        ]
        keys_phtd, values_phtd = self._prompt_kv[layer]
        prompt_scores = (
            self._group_by_prompt(query_bhgd) @ keys_phtd.mT + self._padding_pt[:, None, None]
        )
        weights = torch.cat(
            [self._ungroup_rows(prompt_scores), query_bhgd @ completion_keys.mT], dim=3
        ).softmax(3)
        prompt_weights, completion_weights = weights.split(
            [keys_phtd.shape[2], self._completion_length], dim=3
        )
        return (
            self._ungroup_rows(self._group_by_prompt(prompt_weights) @ values_phtd)
            + completion_weights @ completion_values
        )

    def _group_by_prompt(self, values_bhgx: torch.Tensor) -> torch.Tensor:
        """Reshape to [p, h, s × g, x], padding smaller groups with zeros."""
        grid = values_bhgx.new_zeros(
            self._grid_shape[0] * self._grid_shape[1], *values_bhgx.shape[1:]
        )
        grid.index_copy_(0, self._slot_mapping, values_bhgx)
        return grid.unflatten(0, self._grid_shape).transpose(1, 2).flatten(2, 3)

    def _ungroup_rows(self, values: torch.Tensor) -> torch.Tensor:
        grid = values.unflatten(2, (self._grid_shape[1], -1)).transpose(1, 2).flatten(0, 1)
        return grid.index_select(0, self._slot_mapping)


def _compute_shared_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    decode_state: SharedPrefixDecodeState,
    scaling: float,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    query_bhgd = query.float().reshape(*key.shape[:2], -1, key.shape[3]) * scaling
    new_2bhd = torch.stack([key, value])[:, :, :, 0]
    with torch.autocast(query.device.type, enabled=False):
        attended = decode_state.attend(module.layer_idx, query_bhgd, new_2bhd)
    return attended.flatten(1, 2)[:, None].to(value.dtype), None


AttentionInterface.register(SHARED_ATTENTION, _compute_shared_attention)


@contextmanager
def start_decoding(model: Any, prompts: Sequence[Sequence[int]]) -> Iterator[DecodeState]:
    """Prefill `prompts`, and yield the fastest `DecodeState` that `model` supports."""
    if not supports_shared_prefix(model):
        yield DecodeState(model, prompts)
        return
    decode_state, original_attention = (
        SharedPrefixDecodeState(model, prompts),
        model.config._attn_implementation,
    )
    model.config._attn_implementation = SHARED_ATTENTION
    try:
        yield decode_state
    finally:
        model.config._attn_implementation = original_attention
