"""Learn-then-Test: bound the proportion of bad answers among those shown."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from expost.stats.arrays import Floats, Ints

SIGNIFICANCE_LEVEL = 0.05
MAX_SAMPLE_SIZE = 10_000_000


def compute_p_values(bad_counts: ArrayLike, shown_counts: ArrayLike, max_risk: float) -> Floats:
    """Return exact binomial p-values for the null hypothesis that risk exceeds `max_risk`.

    Counts may be fractional, for sample size planning.
    """
    from scipy.special import betainc

    bad_counts, shown_counts = (
        np.asarray(bad_counts, dtype=float),
        np.asarray(shown_counts, dtype=float),
    )
    good_counts = shown_counts - bad_counts
    return np.where(
        good_counts > 0, betainc(np.maximum(good_counts, 1e-9), bad_counts + 1, 1 - max_risk), 1.0
    )


def choose_testing_order(bad_counts: Ints, shown_counts: Ints, max_risk: float) -> Ints:
    """Return the threshold indices to test, from the one most likely to pass to the loosest.

    The counts are ordered from the strictest threshold to the loosest. They must come from prompts
    that the tests do not use.
    """
    # A pseudocount of one bad answer penalises thresholds that show very few answers.
    margin = (max_risk * shown_counts - bad_counts - 1) / np.sqrt(np.maximum(shown_counts, 1))
    return np.arange(int(np.argmax(margin)), len(shown_counts))


def find_last_passing(
    order: Ints, get_counts: Callable[[int], tuple[int, int]], max_risk: float
) -> int | None:
    """Run fixed-sequence testing, and return the last index that passes, if any.

    Stopping at the first failure keeps the family-wise error rate at `SIGNIFICANCE_LEVEL`.
    `get_counts` maps an index in `order` to `(bad_count, shown_count)`.
    """
    last_passed = None
    for index in order.tolist():
        if compute_p_values(*get_counts(index), max_risk) > SIGNIFICANCE_LEVEL:
            break
        last_passed = index
    return last_passed


def compute_required_sample_size(risk: float, max_risk: float) -> int | None:
    """Return the number of shown answers that certifies `max_risk` at an observed `risk`.

    The result is None if `MAX_SAMPLE_SIZE` answers are not enough.
    """
    if risk >= max_risk:
        return None
    if compute_p_values(risk * MAX_SAMPLE_SIZE, MAX_SAMPLE_SIZE, max_risk) > SIGNIFICANCE_LEVEL:
        return None
    low, high = 0, MAX_SAMPLE_SIZE
    while high - low > 1:
        middle = math.ceil((low + high) / 2)
        is_certified = compute_p_values(risk * middle, middle, max_risk) <= SIGNIFICANCE_LEVEL
        low, high = (low, middle) if is_certified else (middle, high)
    return high
