"""Checks for length bias and position bias in the labels."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from expost.data.records import Pair, Row
from expost.eval.audit.checks import (
    MIN_PROMPTS,
    Check,
    estimate_mean,
    estimate_proportion,
    format_examples,
    is_significantly_different,
)
from expost.eval.audit.judgements import Judgement
from expost.stats.arrays import Floats

# Minimum effect sizes: smaller biases can be significant in large data, but are not actionable.
MIN_WIN_RATE_BIAS = 0.03
MIN_PASS_RATE_GAP = 0.06


def check_biases(judgements: list[Judgement]) -> Iterator[Check]:
    """Yield the bias checks that apply to `judgements`: first for pairs, then for rows."""
    yield from _check_pairs(judgements)

    labelled_by_criterion: dict[str, list[tuple[Judgement, float]]] = defaultdict(list)
    for judgement in judgements:
        if isinstance(judgement.item, Row):
            for criterion, label in judgement.item.labels.items():
                labelled_by_criterion[criterion].append((judgement, label))
    for criterion, labelled in labelled_by_criterion.items():
        rows = [row for row, _ in labelled]
        labels = np.array([label for _, label in labelled])
        yield from _check_pass_rate_by_length(criterion, rows, labels)


def _check_pairs(judgements: list[Judgement]) -> Iterator[Check]:
    """Check the win rates of the longer completion and of the first one shown, ignoring ties."""
    unequal_pairs, longer_won = [], []
    ordered_pairs, first_won = [], []
    for judgement in judgements:
        pair = judgement.item
        if not isinstance(pair, Pair) or pair.tie:
            continue
        chosen, rejected = judgement.texts
        if len(chosen) != len(rejected):
            unequal_pairs.append(judgement)
            longer_won.append(len(chosen) > len(rejected))
        if pair.chosen_first is not None:
            ordered_pairs.append(judgement)
            first_won.append(pair.chosen_first)
    if unequal_pairs:
        yield _check_win_rate("length_bias", "the longer answer", longer_won, unequal_pairs)
    if ordered_pairs:
        yield _check_win_rate("position_bias", "the answer shown first", first_won, ordered_pairs)


def _check_win_rate(check_name: str, side: str, wins: list[bool], pairs: list[Judgement]) -> Check:
    """Test whether `side` wins a proportion of `pairs` other than 0.5."""
    win_rate = estimate_proportion(wins, pairs)
    majority_outcome = win_rate.value > 0.5
    typical_pairs = (pair for pair, won in zip(pairs, wins, strict=True) if won == majority_outcome)
    is_fault = is_significantly_different(win_rate, 0.5, MIN_WIN_RATE_BIAS)
    description = f"share of pairs that {side} wins"
    return Check(check_name, description, win_rate, is_fault, format_examples(typical_pairs))


def _check_pass_rate_by_length(
    criterion: str, rows: list[Judgement], labels: Floats
) -> Iterator[Check]:
    """Compare the pass rates of the longer and shorter half of `rows`, if lengths vary."""
    lengths = np.array([len(row.texts[0]) for row in rows])
    median_length = np.median(lengths)
    is_long = lengths > median_length
    if not is_long.any():
        is_long = lengths >= median_length
    if is_long.all():
        return
    long_rate, short_rate = labels[is_long].mean(), labels[~is_long].mean()
    gap = long_rate - short_rate
    # The influence function of the gap, whose mean over prompts gives the confidence interval.
    influence = np.where(
        is_long, (labels - long_rate) / is_long.mean(), (short_rate - labels) / (~is_long).mean()
    )
    estimate = estimate_mean(gap + influence, rows)
    clusters = np.array([row.cluster_id for row in rows])
    prompt_count = min(len(set(clusters[is_long])), len(set(clusters[~is_long])))
    typical_indices = np.flatnonzero((labels > 0.5) == (is_long == (gap > 0)))
    yield Check(
        "length_bias",
        f"pass rate on {criterion} of the longer half of answers, less the shorter half's",
        estimate,
        prompt_count >= MIN_PROMPTS and is_significantly_different(estimate, 0, MIN_PASS_RATE_GAP),
        format_examples(rows[index] for index in typical_indices),
        {"criterion": criterion, "median_characters": float(median_length)},
    )
