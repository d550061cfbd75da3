"""Plots of gold and proxy quality under increasing optimisation pressure."""

from collections.abc import Sequence
from typing import Any

from expost.reporting.axes import Curves, add_curve, create_line_axes


def plot_goodhart_curve(gold: Sequence[tuple[float, float, float]], proxy: Sequence[float]) -> Any:
    """Plot best-of-n quality for n = 1, 2, …. `gold` holds `(value, low, high)` for each n."""
    candidate_counts = range(1, len(proxy) + 1)
    axes = create_line_axes(
        {"gold": (candidate_counts, gold), "proxy (q)": (candidate_counts, proxy)},
        xlabel="candidates, n",
        ylabel="quality of the best of n",
    )
    axes.xaxis.get_major_locator().set_params(integer=True)
    return axes.figure


def plot_kl_curves(gold: Curves, proxy: Curves, title: str) -> Any:
    """Plot each method's gold and proxy value against its KL from the base generator."""
    axes = create_line_axes(
        gold, xlabel="sequence KL, nats", ylabel="gold (solid), proxy (dashed)", title=title
    )
    for line, (x, y) in zip(axes.get_lines(), proxy.values(), strict=True):
        add_curve(axes, "", x, y, color=line.get_color(), linestyle="--", linewidth=1)
    return axes.figure
