"""The plot of quality against generated tokens."""

from typing import Any

from expost.reporting.axes import Curves, create_line_axes


def plot_frontier(curves: Curves) -> Any:
    """Return a figure with each method's gold value against its tokens per prompt."""
    axes = create_line_axes(
        curves,
        xlabel="generated tokens per prompt",
        ylabel="share of correct answers",
        xscale="log",
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(lambda value, _: f"{value:g}" if f"{value:g}"[0] in "25" else "")
    return axes.figure
