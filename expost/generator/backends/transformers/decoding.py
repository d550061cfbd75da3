"""Decode a batch in which every sequence has its own seed, sampling settings and length.

`model.generate` can't seed or drop one row, and repeats the prefill for every candidate.
"""

import random
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from expost.generator.backends.transformers.decode_state import DecodeState, start_decoding
from expost.generator.base import Sampling

# Dropping rows copies the KV cache, so it waits until this fraction of them has finished.
MIN_FINISHED_FRACTION = 0.15

# A row of the batch, and a token that extends it.
type Branch = tuple[int, int]


@dataclass(eq=False)
class SequenceState:
    """One candidate that is being decoded.

    Attributes:
        on_token: Called on the decoding thread after every token.
        aborted: Set by the caller to stop decoding.
    """

    prompt: tuple[int, ...]
    max_tokens: int
    sampling: Sampling
    rng: random.Random
    on_token: Callable[[SequenceState], None]
    tokens: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    error: Exception | None = None
    aborted: bool = False

    @property
    def is_running(self) -> bool:
        """Whether the sequence needs more tokens."""
        return self.finish_reason is None and not self.aborted


@torch.inference_mode()
def decode(model: Any, sequences: list[SequenceState], end_tokens: set[int]) -> None:
    """Extend `sequences` in place until each finishes or is aborted.

    Sequences with equal prompts and equal tokens share one row of the batch until they diverge.
    """
    prompts = list(dict.fromkeys(sequence.prompt for sequence in sequences))
    rows = [prompts.index(sequence.prompt) for sequence in sequences]
    with start_decoding(model, prompts) as state:
        while True:
            next_tokens = choose_tokens(state.logits[rows], sequences)
            branches: dict[Branch, list[SequenceState]] = defaultdict(list)
            for sequence, row, token in zip(sequences, rows, next_tokens, strict=True):
                if sequence.is_running:
                    _append_token(sequence, token, end_tokens)
                if sequence.is_running:
                    branches[row, token].append(sequence)
            if not branches:
                return
            sequences, rows = [], []
            new_rows = _advance_branches(state, list(branches), model.device)
            for row, members in zip(new_rows, branches.values(), strict=True):
                sequences += members
                rows += [row] * len(members)


def _advance_branches(state: DecodeState, branches: list[Branch], device: Any) -> list[int]:
    """Give each branch a row of its own, append its token, and return those rows."""
    rows, row_count = [row for row, _ in branches], len(state.logits)
    has_fork = len(set(rows)) < len(rows)
    if has_fork or len(rows) <= (1 - MIN_FINISHED_FRACTION) * row_count:
        state.reorder_cache(torch.tensor(rows, device=device))
        rows, row_count = list(range(len(rows))), len(rows)
    tokens, is_running = [0] * row_count, [False] * row_count
    for row, (_, token) in zip(rows, branches, strict=True):
        tokens[row], is_running[row] = token, True
    state.advance(torch.tensor(tokens, device=device), torch.tensor(is_running, device=device))
    return rows


def _append_token(sequence: SequenceState, token: int, end_tokens: set[int]) -> None:
    sequence.tokens.append(token)
    if token in end_tokens:
        sequence.finish_reason = "stop"
    elif len(sequence.tokens) >= sequence.max_tokens:
        sequence.finish_reason = "length"
    sequence.on_token(sequence)


def choose_tokens(logits_bv: torch.Tensor, sequences: list[SequenceState]) -> list[int]:
    """Sample a token per row by inverse transform, with the random generator of that row only."""
    device = logits_bv.device
    temperatures = [[max(sequence.sampling.temperature, 1e-5)] for sequence in sequences]
    probabilities_bv = logits_bv.to(torch.float32, copy=True)
    probabilities_bv.sub_(probabilities_bv.amax(1, keepdim=True))
    probabilities_bv.div_(torch.tensor(temperatures, device=device)).exp_()
    rows_by_filter = defaultdict(list)
    for index, sequence in enumerate(sequences):
        top_k = 1 if sequence.sampling.is_greedy else sequence.sampling.top_k
        if top_k or sequence.sampling.top_p < 1:
            rows_by_filter[top_k, sequence.sampling.top_p].append(index)
    for (top_k, top_p), rows in rows_by_filter.items():
        probabilities_bv[rows] = _apply_top_k_top_p(probabilities_bv[rows], top_k, top_p)
    cumulative_bv = probabilities_bv.cumsum_(-1)
    quantiles = torch.tensor([[1 - sequence.rng.random()] for sequence in sequences], device=device)
    return torch.searchsorted(cumulative_bv, quantiles * cumulative_bv[:, -1:])[:, 0].tolist()


def _apply_top_k_top_p(probabilities_bv: torch.Tensor, top_k: int, top_p: float) -> torch.Tensor:
    vocabulary_size = probabilities_bv.shape[1]
    top_bk, tokens_bk = probabilities_bv.topk(min(top_k or vocabulary_size, vocabulary_size))
    kept_bk = top_bk.cumsum(1) - top_bk < top_p * top_bk.sum(1, keepdim=True)
    return probabilities_bv.zero_().scatter_(1, tokens_bk, top_bk * kept_bk)
