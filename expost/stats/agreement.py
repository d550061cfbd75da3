"""How often a judge agrees with labels that the pool already has."""

from dataclasses import dataclass

import numpy as np

from expost.stats.arrays import Floats, Ints
from expost.stats.intervals import Estimate, compute_wilson_interval, estimate_clustered_mean


@dataclass(frozen=True)
class Agreement:
    """A comparison of verdicts, where a label of at least 0.5 is a pass.

    Attributes:
        column: The column of the existing labels.
        source: Who or what made them.
        row_count: The rows that have both labels.
        rate: The share of equal verdicts, with an interval clustered by prompt.
        kappa: Cohen's kappa, or NaN if all verdicts are the same.
        false_pass_count: The rows that only the judge passes.
        false_fail_count: The rows that only the judge fails.
    """

    column: str
    source: str
    row_count: int
    rate: Estimate
    kappa: float
    false_pass_count: int
    false_fail_count: int

    def __str__(self) -> str:
        return (
            f"agreement with the {self.source} labels in {self.column!r} is {self.rate} on "
            f"{self.row_count:,} rows (kappa {self.kappa:.2f}). The judge passes "
            f"{self.false_pass_count:,} that they fail, and fails {self.false_fail_count:,} "
            "that they pass."
        )


def compute_agreement(
    column: str, source: str, existing_labels: Floats, judge_labels: Floats, prompt_ids: Ints
) -> Agreement:
    """Compare `judge_labels` with `existing_labels`, which `source` made and `column` holds."""
    existing_passes, judge_passes = existing_labels >= 0.5, judge_labels >= 0.5
    is_equal = existing_passes == judge_passes
    rate = estimate_clustered_mean(is_equal.astype(float), prompt_ids).clip(0, 1)
    if not rate.low < rate.high:
        # The variance is zero or unknown, so count each prompt as one observation.
        first_indices = np.unique(prompt_ids, return_index=True)[1]
        rate = compute_wilson_interval(np.full(len(first_indices), rate.value))
    existing_rate, judge_rate = existing_passes.mean(), judge_passes.mean()
    chance = float(existing_rate * judge_rate + (1 - existing_rate) * (1 - judge_rate))
    return Agreement(
        column,
        source,
        len(is_equal),
        rate,
        (rate.value - chance) / (1 - chance) if chance < 1 else np.nan,
        int(np.sum(judge_passes & ~is_equal)),
        int(np.sum(existing_passes & ~is_equal)),
    )
