"""The size of shift at which the router overtakes a trained generator."""

from collections.abc import Sequence

import numpy as np

from expost.eval.studies.shift.arms import Arm
from expost.eval.studies.shift.estimates import estimate_mean
from expost.eval.studies.shift.measures import Comparison, Metrics
from expost.stats.arrays import Floats
from expost.stats.intervals import Estimate

# The points on the line from the training weights (0) to a shift (1).
SHIFT_FRACTIONS = [index / 10 for index in range(11)]
# A smaller lead is a tie, up to rounding.
MIN_LEAD = 1e-9


def make_path(comparison: Comparison, shifted_weights_c: Floats) -> list[Floats]:
    """Return the weights at each of `SHIFT_FRACTIONS`."""
    start_c = comparison.training_weights_c
    return [(1 - share) * start_c + share * shifted_weights_c for share in SHIFT_FRACTIONS]


def estimate_lead(comparison: Comparison, rival: Arm, weights_c: Floats) -> Estimate:
    """Estimate the router's gold value less that of `rival`, under `weights_c`."""
    return estimate_mean(comparison.router.compute_gold(weights_c) - rival.compute_gold(weights_c))


def find_crossover(leads: Sequence[float]) -> float | None:
    """Return the fraction from which `leads` stays positive, or None if it ends non-positive.

    `leads` has a value for each of `SHIFT_FRACTIONS`, and is linear between them.
    """
    if not leads[-1] > MIN_LEAD:
        return None
    for index in reversed(range(len(leads) - 1)):
        if not leads[index] > MIN_LEAD:
            segment = slice(index, index + 2)
            return float(np.interp(0, leads[segment], SHIFT_FRACTIONS[segment]))
    return 0.0


def compute_crossovers(comparison: Comparison) -> list[Metrics]:
    """Return one row per shift and rival.

    `fraction` is the share of the way to the shift from which the router leads. Its interval holds
    the fractions at which the upper and the lower bound of the lead cross 0. None means that there
    is no crossing up to the shift. `weight_moved` is the total variation distance at `fraction`.
    """
    rows = []
    for name, shifted_weights_c in comparison.shifts.items():
        path = make_path(comparison, shifted_weights_c)
        distance = float(np.abs(path[-1] - path[0]).sum() / 2)
        for rival in comparison.get_rivals():
            leads = [estimate_lead(comparison, rival, weights_c) for weights_c in path]
            fraction, latest, earliest = map(find_crossover, zip(*leads, strict=True))
            rows.append(
                {
                    "shift": name,
                    "rival": rival.name,
                    "fraction": fraction,
                    "fraction_interval": [earliest, latest],
                    "weight_moved": None if fraction is None else fraction * distance,
                }
            )
    return rows


def format_crossover(row: Metrics) -> str:
    """Describe a row of `compute_crossovers` in one sentence."""
    prefix, rival, fraction = f"Towards {row['shift']}, the router", row["rival"], row["fraction"]
    if fraction is None:
        return f"{prefix} does not lead {rival} at the full shift."
    text = f"{prefix} leads {rival} with no shift"
    if fraction:
        text = (
            f"{prefix} overtakes {rival} at {fraction:.0%} of the way, once "
            f"{row['weight_moved']:.0%} of the weight has moved"
        )
    clear_fraction = row["fraction_interval"][1]
    if clear_fraction is None:
        return f"{text}, but its lead is not clear at the full shift."
    return f"{text}, and clearly from {clear_fraction:.0%}." if clear_fraction else f"{text}."
