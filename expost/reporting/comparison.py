"""The plot of `expost evaluate`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from expost.reporting.axes import Curves, add_curve, escape_mathtext
from expost.stats.intervals import Estimate

PANEL_INCHES = (5.0, 3.6)
# A longer name in a legend would leave its panel no space.
MAX_NAME_LENGTH = 40


def plot_comparison(
    baseline: str,
    differences: Mapping[str, Mapping[str, Estimate]],
    curves: Mapping[str, tuple[Curves, Curves]],
) -> Any:
    """Return a figure with a panel of paired differences, and two panels for each criterion.

    Args:
        baseline: The name of the first scorer.
        differences: By other scorer and by metric, the difference from `baseline`.
        curves: By criterion, the reliability curves and the best-of-n curves, which may be empty.
    """
    from matplotlib.figure import Figure

    layout = [["differences"] * 2] if differences or not curves else []
    for index, (_, best_of_n) in enumerate(curves.values()):
        layout.append([f"reliability {index}", f"best of n {index}" if best_of_n else "."])
    width, height = PANEL_INCHES
    figure = Figure(figsize=(2 * width, height * len(layout)), dpi=130, layout="constrained")
    panels = figure.subplot_mosaic(layout)  # type: ignore[arg-type]
    if differences:
        _draw_differences(panels["differences"], baseline, differences)
    for index, (criterion, (reliability, best_of_n)) in enumerate(curves.items()):
        axes = panels[f"reliability {index}"]
        _draw_curves(axes, reliability, title=criterion, xlabel="score", ylabel="share that passed")
        axes.plot((0, 1), (0, 1), color="grey", linestyle=":", zorder=0)
        if best_of_n:
            axes = panels[f"best of n {index}"]
            _draw_curves(axes, best_of_n, title=criterion, xlabel="n", ylabel="label of best of n")
            axes.locator_params("x", integer=True)
    for axes in panels.values():
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _shorten_name(name: str) -> str:
    return name if len(name) <= MAX_NAME_LENGTH else f"…{name[1 - MAX_NAME_LENGTH :]}"


def _draw_curves(axes: Any, curves: Curves, **texts: str) -> None:
    for name, (x, y) in curves.items():
        add_curve(axes, _shorten_name(name), x, y)
    axes.set(**texts)
    axes.legend(frameon=False)


def _draw_differences(
    axes: Any, baseline: str, differences: Mapping[str, Mapping[str, Estimate]]
) -> None:
    for index, (name, estimates) in enumerate(differences.items()):
        values, lows, highs = np.array(list(estimates.values())).T
        positions = np.arange(len(values)) + 0.6 * index / len(differences)
        # The baseline has the first colour in the other panels.
        colour = f"C{index + 1}"
        axes.hlines(positions, lows, highs, color=colour)
        axes.plot(values, positions, "o", color=colour, label=escape_mathtext(_shorten_name(name)))
        axes.set_yticks(range(len(values)), estimates)
    axes.axvline(0, color="grey", linestyle=":", zorder=0)
    axes.invert_yaxis()
    label = f"difference from {_shorten_name(baseline)}, with its 95% interval"
    axes.set(xlabel=escape_mathtext(label))
    axes.legend(frameon=False)
