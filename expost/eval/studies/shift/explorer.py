"""The interactive section of the report, in which a reader moves the deployment weights.

Every value is computed here, on a grid of weights. The script only shows the nearest grid point.
"""

import itertools
import math
from importlib import resources

import numpy as np
from jinja2 import Environment

from expost.eval.studies.shift.arms import Arm
from expost.eval.studies.shift.crossover import (
    SHIFT_FRACTIONS,
    estimate_lead,
    format_crossover,
    make_path,
)
from expost.eval.studies.shift.estimates import estimate_bounded_mean
from expost.eval.studies.shift.measures import Comparison, Metrics
from expost.reporting.page import Section
from expost.stats.arrays import Floats
from expost.stats.intervals import Estimate

MAX_GRID_POINTS, MAX_GRID_RESOLUTION = 70, 20


def make_weight_grid(criterion_count: int) -> list[Floats]:
    """Return the finest regular grid on the simplex that has at most `MAX_GRID_POINTS` points.

    The corners are always included.
    """
    resolution = MAX_GRID_RESOLUTION
    while (
        resolution > 1 and math.comb(resolution + criterion_count - 1, resolution) > MAX_GRID_POINTS
    ):
        resolution -= 1
    draws = itertools.combinations_with_replacement(range(criterion_count), resolution)
    return [np.bincount(draw, minlength=criterion_count) / resolution for draw in draws]


def build_explorer_section(
    comparison: Comparison, crossovers: list[Metrics], rival: Arm
) -> Section:
    """Build the section. `crossovers` has the row of `rival` for each shift."""
    arms = [arm for arm in comparison.arms if not arm.misspecified]
    # The training weights come first, and then the points of each shift's path.
    weight_vectors = [comparison.training_weights_c]
    shifts = []
    for row in crossovers:
        shifts.append(row | {"first_point": len(weight_vectors), "text": format_crossover(row)})
        weight_vectors += make_path(comparison, comparison.shifts[row["shift"]])
    weight_vectors += make_weight_grid(len(comparison.config.criteria))
    points = []
    for weights_c in weight_vectors:
        gold = [_round(estimate_bounded_mean(arm.compute_gold(weights_c))) for arm in arms]
        lead = _round(estimate_lead(comparison, rival, weights_c))
        points.append({"weights": weights_c.round(4).tolist(), "gold": gold, "lead": lead})
    files = resources.files(__package__)
    template = Environment(autoescape=True).from_string(
        files.joinpath("explorer.html").read_text("utf-8")
    )
    markup = template.render(
        criteria=comparison.config.criteria,
        arms=arms,
        rival=rival,
        shifts=shifts,
        step_count=len(SHIFT_FRACTIONS) - 1,
        points=points,
    )
    text = (
        "Move the weights that apply at deployment. The router and best of n select by them, while "
        "a trained generator stays as it was trained. Values are those at the nearest of "
        "the precomputed weights, with 95% intervals."
    )
    script = files.joinpath("explorer.js").read_text("utf-8")
    return Section("Move the weights", [text], markup=markup, script=script)


def _round(estimate: Estimate) -> list[float]:
    return [round(value, 4) for value in estimate]
