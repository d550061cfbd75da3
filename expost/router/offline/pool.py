"""Candidates that are already drawn and scored, grouped by prompt.

The arrays are ragged (one entry per candidate), so memory is proportional to the number of rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from expost.router.selection.records import NO_ANSWER, Outcomes
from expost.stats.arrays import Bools, Floats, Ints


def expand_ranges(starts: Ints, lengths: Ints) -> Ints:
    """Concatenate `range(start, start + length)` for every pair of entries."""
    offsets = lengths.cumsum() - lengths
    return np.repeat(starts - offsets, lengths) + np.arange(lengths.sum())


class Prefixes(NamedTuple):
    """The checks of growing candidates: scores as [check, criterion], and tokens generated.

    The flags are those of `ScoreResult`. None means that no check is flagged.
    """

    scores: Floats
    tokens: Floats
    truncated: Bools | None = None
    out_of_distribution: Bools | None = None


def _concatenate_prefixes(prefixes: list[Prefixes]) -> Prefixes:
    columns = zip(*prefixes, strict=True)
    return Prefixes._make(None if parts[0] is None else np.concatenate(parts) for parts in columns)


@dataclass
class Pool:
    """Prompt p owns `sizes[p]` consecutive entries of each per-candidate array.

    Attributes:
        sizes: The number of candidates of each prompt.
        scores: [candidate, criterion].
        allowed: Whether the candidate may be shown, floors apart.
        tokens: Generated tokens; NaN where unknown.
        cut_off: Whether the caller's own token limit ended the candidate.
        uncertifiable: Whether it was truncated or out of distribution, or had unscored tool calls.
        greedy: Whether it was drawn at temperature 0. Only a prompt's first candidate can be.
        cancelled: Whether it is the prefix at which a live request cancelled a candidate.
        text_ids: Equal for the candidates of a prompt that have the same text.
        answer_ids: The same for their answers under `agreement`, or `NO_ANSWER`.
        prefix_ranges: [candidate, 2]: the start and length of its entries in `prefixes`.
        labels: Gold labels, [candidate, criterion].
        fallback: The fallback generator's candidates: at most one for each of the same prompts.
        prompt_scores: Each prompt's own scores, [prompt, criterion].
    """

    sizes: Ints
    scores: Floats
    allowed: Bools
    tokens: Floats
    cut_off: Bools
    uncertifiable: Bools
    greedy: Bools
    cancelled: Bools
    text_ids: Ints
    answer_ids: Ints
    prefix_ranges: Ints
    labels: Floats | None = None
    prefixes: Prefixes | None = None
    fallback: Pool | None = None
    prompt_scores: Floats | None = None

    @classmethod
    def from_flat(
        cls,
        sizes: ArrayLike,
        scores: ArrayLike,
        prefixes: list[Prefixes] | None = None,
        **arrays: ArrayLike | None,
    ) -> Self:
        """Build a pool from per-candidate values, prompt after prompt.

        Args:
            sizes: The number of candidates of each prompt.
            scores: [candidate, criterion].
            prefixes: Each candidate's checks.
            **arrays: Other per-candidate attributes. By default, candidates are allowed and whole.
        """
        scores = np.asarray(scores, dtype=float)
        values: dict[str, Any] = {
            "allowed": np.ones(len(scores), dtype=bool),
            "tokens": np.full(len(scores), np.nan),
            "text_ids": np.arange(len(scores)),
            "answer_ids": np.full(len(scores), NO_ANSWER),
            "prefix_ranges": np.zeros((len(scores), 2), dtype=np.int64),
        }
        for name in ("cut_off", "uncertifiable", "greedy", "cancelled"):
            values[name] = np.zeros(len(scores), dtype=bool)
        values |= {name: np.asarray(array) for name, array in arrays.items() if array is not None}
        if prefixes is not None:
            lengths = np.array([len(checks.scores) for checks in prefixes])
            values["prefix_ranges"] = np.column_stack([lengths.cumsum() - lengths, lengths])
            values["prefixes"] = _concatenate_prefixes(prefixes)
        return cls(np.asarray(sizes), scores, **values)

    @classmethod
    def from_scores(cls, scores_pnc: Floats, **arrays_pn: Any) -> Self:
        """Build a pool in which every prompt has the same number of candidates."""
        prompt_count, size, criterion_count = scores_pnc.shape
        flat = {name: array.reshape(-1, *array.shape[2:]) for name, array in arrays_pn.items()}
        scores = scores_pnc.reshape(-1, criterion_count)
        return cls.from_flat(np.full(prompt_count, size), scores, **flat)

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def starts(self) -> Ints:
        """The index of each prompt's first candidate."""
        return self.sizes.cumsum() - self.sizes

    @cached_property
    def prompt_indices(self) -> Ints:
        """The index of each candidate's prompt."""
        return np.repeat(np.arange(len(self)), self.sizes)

    @cached_property
    def is_sampled(self) -> Bools:
        """Whether each candidate stays if greedy first is off: it is sampled, or the only one."""
        return ~self.greedy | (self.sizes == 1)[self.prompt_indices]

    @cached_property
    def repeated(self) -> Bools:
        """Whether an earlier candidate of the same prompt has the same text."""
        keys = self.prompt_indices * (self.text_ids.max(initial=0) + 1) + self.text_ids
        repeated = np.ones(len(keys), dtype=bool)
        repeated[np.unique(keys, return_index=True)[1]] = False
        return repeated

    @cached_property
    def mean_tokens(self) -> float | None:
        """The tokens of an average sampled candidate, or None unless all are known."""
        mean = float(self.tokens[self.is_sampled].mean())
        return mean if mean > 0 and not np.isnan(self.tokens).any() else None

    def get_labels(self, prompts: Ints, draws: Ints, is_fallback: Bools) -> Floats:
        """Return the labels of draw `draws` of each of `prompts`, or of its fallback candidate."""
        assert self.labels is not None
        labels = self.labels[self.starts[prompts] + draws * ~is_fallback]
        if self.fallback is not None:
            assert self.fallback.labels is not None
            labels[is_fallback] = self.fallback.labels[self.fallback.starts[prompts[is_fallback]]]
        return labels

    def get_chosen_labels(self, outcomes: Outcomes) -> Floats:
        """Return the labels of each prompt's chosen candidate."""
        return self.get_labels(np.arange(len(self)), outcomes.choice, outcomes.chose_fallback)

    def get_checks(self, candidates: Ints) -> tuple[Ints, Ints]:
        """Return the entries of `candidates` in `prefixes`, and their owners in `candidates`."""
        starts, lengths = self.prefix_ranges[candidates].T
        return expand_ranges(starts, lengths), np.repeat(np.arange(len(candidates)), lengths)

    @cached_property
    def present_pn(self) -> Bools:
        """Which entries of a padded array are candidates."""
        return np.arange(self.sizes.max()) < self.sizes[:, None]

    def pad(self, values: Any) -> Any:
        """Arrange per-candidate `values` as [prompt, candidate, ...], padded with zeros."""
        padded = np.zeros(self.present_pn.shape + values.shape[1:], values.dtype)
        padded[self.present_pn] = values
        return padded

    def group_by_size(self) -> Iterator[tuple[Ints, Ints]]:
        """Yield the prompts of each size, and their candidate indices as [prompt, candidate]."""
        for size in np.unique(self.sizes):
            prompts = np.flatnonzero(self.sizes == size)
            yield prompts, self.starts[prompts, None] + np.arange(size)

    def take(self, prompts: Any) -> Self:
        """Select prompts by indices, a mask or a slice."""
        sizes = self.sizes[prompts]
        return self._gather(prompts, sizes, expand_ranges(self.starts[prompts], sizes))

    def select_candidates(self, mask: Bools) -> Self:
        """Keep the candidates in `mask`."""
        sizes = np.bincount(self.prompt_indices[mask], minlength=len(self))
        return self._gather(slice(None), sizes, np.flatnonzero(mask))

    def separate_fallback(self, is_fallback: Bools) -> Self:
        """Return a pool in which the candidates in `is_fallback` have moved to `fallback`."""
        pool = self.select_candidates(~is_fallback)
        pool.fallback = self.select_candidates(is_fallback)
        return pool

    def shuffled(self, rng: np.random.Generator, copies: int = 1) -> Self:
        """Concatenate `copies` of the pool, each with its sampled candidates in a random order."""
        offsets = rng.uniform(0.1, 0.9, (copies, len(self.scores))) * ~self.greedy
        order = (self.prompt_indices + offsets).argsort(axis=1)
        prompts = np.tile(np.arange(len(self)), copies)
        return self._gather(prompts, self.sizes[prompts], order.ravel())

    def _gather(self, prompts: Any, sizes: Ints, candidates: Ints) -> Self:
        arrays = {
            field.name: array[candidates]
            for field in fields(self)
            if field.name not in ("sizes", "prefixes", "fallback", "prompt_scores")
            and (array := getattr(self, field.name)) is not None
        }
        if self.fallback is not None:
            arrays["fallback"] = self.fallback.take(prompts)
        if self.prompt_scores is not None:
            arrays["prompt_scores"] = self.prompt_scores[prompts]
        return type(self)(sizes=sizes, prefixes=self.prefixes, **arrays)
