"""Checks the gaps between a scorer's logits for two completions of one prompt."""

import logging
import random
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from expost.data.records import Row, get_rows
from expost.errors import InputError
from expost.eval.audit.checks import Check, estimate_proportion, format_examples
from expost.eval.audit.judgements import Judgement
from expost.stats.arrays import logit

log = logging.getLogger(__name__)

MAX_PAIRS = 2000
# Above this gap, fewer than 1 rater in 50 would disagree, so labels barely constrain it.
SATURATION_GAP = 4.0
MAX_SATURATED_RATE = 0.05


def check_reward_scale(judgements: list[Judgement], scorer_directory: Path) -> Iterator[Check]:
    """Yield, per criterion, the proportion of pairs whose logit gap exceeds `SATURATION_GAP`.

    Raises:
        InputError: If no prompt has two completions.
    """
    rng = random.Random(0)
    pairs = _build_pairs(judgements, rng)
    if not pairs:
        raise InputError("--scorer: no prompt has two answers to compare.")
    sampled_pairs = rng.sample(pairs, min(len(pairs), MAX_PAIRS))
    from expost.scorer.scorer import Scorer

    scorer = Scorer.load(scorer_directory)
    logits_rc = logit(scorer.score_rows([row for _, rows in sampled_pairs for row in rows]))
    if scorer.truncation_stats:
        log.warning("%s", scorer.truncation_stats)
    sources = [judgement for judgement, _ in sampled_pairs]
    gaps_by_criterion = np.abs(logits_rc[::2] - logits_rc[1::2]).T
    for criterion, gaps in zip(scorer.criteria, gaps_by_criterion, strict=True):
        saturated_rate = estimate_proportion(gaps > SATURATION_GAP, sources)
        median, p95, max_gap = np.quantile(gaps, [0.5, 0.95, 1]).tolist()
        yield Check(
            "reward_scale",
            f"share of pairs over {SATURATION_GAP:g} logits apart on {criterion}; "
            f"the median is {median:.1f}",
            saturated_rate,
            saturated_rate.low > MAX_SATURATED_RATE,
            format_examples(sources[index] for index in gaps.argsort()[::-1]),
            {
                "median": median,
                "p95": p95,
                "largest": max_gap,
                "pairs_used": len(sampled_pairs),
                "pairs": len(pairs),
            },
        )


def _build_pairs(
    judgements: list[Judgement], rng: random.Random
) -> list[tuple[Judgement, list[Row]]]:
    """Return the labelled pairs, plus a random pairing of each prompt's rows."""
    pairs = [
        (judgement, get_rows(judgement.item))
        for judgement in judgements
        if len(judgement.texts) == 2
    ]
    by_prompt = defaultdict(list)
    for judgement in judgements:
        if len(judgement.texts) == 1:
            by_prompt[judgement.prompt_id].append(judgement)
    for group in by_prompt.values():
        rng.shuffle(group)
        for first, second in zip(group[::2], group[1::2], strict=False):
            pairs.append((first, get_rows(first.item) + get_rows(second.item)))
    return pairs
