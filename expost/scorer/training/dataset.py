"""Training examples, and the batches of an epoch."""

import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from expost.data.records import Pair, Row, get_rows
from expost.scorer.splits import Items, Splits, get_pair_outcomes
from expost.scorer.tokenization import RenderedCandidate, Renderer, TruncationStats


@dataclass(frozen=True, slots=True)
class Example:
    """One candidate, or the chosen and the rejected one of a pair."""

    candidates: list[RenderedCandidate]
    labels: list[list[float]]  # [candidate][criterion]; NaN where there is none.
    preference: float | None = None  # The probability that the first wins: 1, or 0.5 for a tie.
    criterion: int | None = None  # The preference's criterion index; None for all criteria.

    @property
    def length(self) -> int:
        """The token count of the longest candidate's first window."""
        return max(len(candidate.windows[0].ids) for candidate in self.candidates)


def make_examples(
    items: Items, splits: Splits, renderer: Renderer, truncation_stats: TruncationStats
) -> list[Example]:
    """Tokenize `items`, and add their truncation counts to `truncation_stats`."""
    rows = [row for item in items for row in get_rows(item)]
    rendered = renderer.render([(row.prompt, row.completion) for row in rows])
    truncation_stats.count(rendered)
    remaining = iter(rendered)
    return [_make_example(item, remaining, splits) for item in items]


def _make_example(
    item: Row | Pair, rendered: Iterator[RenderedCandidate], splits: Splits
) -> Example:
    # A pair's winner may still be unacceptable, so outcomes are labels only for a win rate.
    if isinstance(item, Pair) and splits.meaning == "win_rate":
        rows = get_pair_outcomes(item, splits.criteria)
    else:
        rows = get_rows(item)
    labels = [[row.labels.get(name, math.nan) for name in splits.criteria] for row in rows]
    candidates = [next(rendered) for _ in rows]
    if isinstance(item, Row):
        return Example(candidates, labels)
    criterion = splits.criteria.index(item.criterion) if item.criterion else None
    return Example(candidates, labels, 0.5 if item.tie else 1.0, criterion)


# Examples of one prompt, which go through the model together.
PromptGroup = list[Example]


def make_epoch_batches(
    examples: list[Example], batch_size: int, group_size: int | None, seed: str
) -> list[list[PromptGroup]]:
    """Shuffle `examples` into the batches of one epoch.

    Args:
        examples: The examples of the epoch.
        batch_size: The number of examples per batch.
        group_size: The maximum number of examples per prompt group. With None, every example is
            a group, and a batch holds examples of similar length.
        seed: Determines the order.
    """
    rng = random.Random(seed)
    ordered = rng.sample(examples, len(examples))
    if group_size is None:
        ordered.sort(key=lambda example: example.length * rng.uniform(0.9, 1.1))
    else:
        groups = _group_by_prompt(ordered, group_size)
        ordered = flatten_groups(rng.sample(groups, len(groups)))
    batches = [
        _group_by_prompt(batch, group_size or 1)
        for batch in _split_into_chunks(ordered, batch_size)
    ]
    return rng.sample(batches, len(batches))


def get_candidates(examples: Sequence[Example]) -> list[RenderedCandidate]:
    """Return the candidates of `examples`, in order."""
    return [candidate for example in examples for candidate in example.candidates]


def flatten_groups(groups: list[PromptGroup]) -> list[Example]:
    """Return the examples of `groups`, in order."""
    return [example for group in groups for example in group]


def _group_by_prompt(examples: list[Example], size: int) -> list[PromptGroup]:
    by_prompt = defaultdict(list)
    for example in examples:
        window = example.candidates[0].windows[0]
        by_prompt[tuple(window.ids[: window.start])].append(example)
    return [
        group for siblings in by_prompt.values() for group in _split_into_chunks(siblings, size)
    ]


def _split_into_chunks(examples: list[Example], size: int) -> list[list[Example]]:
    return [examples[start : start + size] for start in range(0, len(examples), size)]


def split_evenly(batch: list[PromptGroup], count: int) -> list[list[PromptGroup]]:
    """Split `batch` into `count` contiguous parts, whose sizes differ by at most one group."""
    return [batch[len(batch) * i // count : len(batch) * (i + 1) // count] for i in range(count)]
