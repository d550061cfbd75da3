"""Reliability diagrams."""

from typing import Any

from expost.reporting.axes import Curves, create_line_axes


def plot_reliability(curves: Curves) -> Any:
    """Plot a reliability diagram. Each curve holds the mean scores and mean labels of its bins."""
    axes = create_line_axes(
        curves, xlabel="score", ylabel="share that passed", xlim=(0, 1), ylim=(0, 1)
    )
    axes.axline((0, 0), slope=1, color="grey", linestyle=":", zorder=0)
    return axes.figure
