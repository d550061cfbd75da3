"""Changes in traffic that show without labels: in the scores, and in the flagged share.

Traffic is not independent, and these tests are repeated without end. So each needs both a very
small p-value and an effect that is large enough to matter.
"""

import math

import numpy as np

from expost.stats.arrays import Bools, Floats

# The numbers of newest decisions that are tested: few for a sudden change, many for a small one.
WINDOW_SIZES = (50, 200, 1000)
# Scores are compared with at most this many of the version's first decisions.
BASELINE_SIZE = 1000
MIN_BASELINE_SIZE = 50
# An alarm is raised at the first level and holds at the second, so that it doesn't oscillate.
RAISE_LEVEL, HOLD_LEVEL = 1e-4, 0.1
# Ignored differences: between two probabilities, and between two distribution functions.
SCORE_TOLERANCE, DISTANCE_TOLERANCE = 0.01, 0.1
# The scorer's check flags about 2% of familiar input.
MAX_FLAGGED_SHARE = 0.1


def find_score_drift(probabilities: Floats, is_raised: bool = False) -> str | None:
    """Return a sentence if the newest `probabilities` are distributed unlike the first, or None.

    Args:
        probabilities: Of the chosen candidates, oldest first. Those between the first
            `BASELINE_SIZE` and the largest window are not read.
        is_raised: Whether the alarm is active already.
    """
    level = HOLD_LEVEL if is_raised else RAISE_LEVEL
    for size in WINDOW_SIZES:
        baseline, window = probabilities[:-size][:BASELINE_SIZE], probabilities[-size:]
        if len(baseline) < MIN_BASELINE_SIZE:
            break
        # The asymptotic critical value of the two-sample Kolmogorov-Smirnov test.
        margin = math.sqrt(math.log(2 / level) / 2 * (1 / size + 1 / len(baseline)))
        distance = max(_compute_shift(window, baseline), _compute_shift(baseline, window))
        if distance > DISTANCE_TOLERANCE + margin:
            return (
                f"Scores have drifted: the mean probability of the last {size:,} decisions is "
                f"{window.mean():.3f} (standard deviation {window.std():.3f}), and that of the "
                f"first {len(baseline):,} was {baseline.mean():.3f} ({baseline.std():.3f})."
            )
    return None


def find_flag_excess(is_flagged: Bools, is_raised: bool = False) -> str | None:
    """Return a sentence if the newest decisions' flagged share exceeds `MAX_FLAGGED_SHARE`."""
    if not is_flagged.any():
        return None
    # Imported late, so that the service starts without SciPy.
    from scipy.special import bdtrc

    level = HOLD_LEVEL if is_raised else RAISE_LEVEL
    for size in WINDOW_SIZES:
        window = is_flagged[-size:]
        flagged_count = int(window.sum())
        if flagged_count and bdtrc(flagged_count - 1, len(window), MAX_FLAGGED_SHARE) < level:
            return (
                f"{flagged_count:,} of the last {len(window):,} decisions were on input unlike "
                "the scorer's training data."
            )
    return None


def _compute_shift(lower: Floats, higher: Floats) -> float:
    """Return the one-sided Kolmogorov-Smirnov distance, after moving `lower` by the tolerance."""
    points = np.sort(lower) + SCORE_TOLERANCE
    lower_cdf = np.arange(1, len(lower) + 1) / len(lower)
    higher_cdf = np.searchsorted(np.sort(higher), points, side="right") / len(higher)
    return float((lower_cdf - higher_cdf).max())
