"""Line plots in the style that all reports share."""

from collections.abc import Mapping, Sequence
from typing import Any

Curves = Mapping[str, tuple[Sequence[float], Sequence[Any]]]
MAX_MARKERS = 20


def create_line_axes(curves: Curves, **properties: Any) -> Any:
    """Return the axes of a new figure with one line per curve. `properties` go to `Axes.set`."""
    from matplotlib.figure import Figure

    axes = Figure(figsize=(5.5, 4.2), dpi=130, layout="constrained").subplots()
    for name, (x, y) in curves.items():
        add_curve(axes, name, x, y)
    for key, value in properties.items():
        if isinstance(value, str):
            properties[key] = escape_mathtext(value)
    axes.set(**properties)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return axes


def add_curve(axes: Any, name: str, x: Sequence[float], y: Sequence[Any], **style: Any) -> None:
    """Plot a line, with a confidence band if `y` holds `(value, low, high)` tuples."""
    values, *band = zip(*y, strict=True) if isinstance(y[0], tuple) else [y]
    marker = "o" if len(x) <= MAX_MARKERS else None
    (line,) = axes.plot(
        x, values, marker=marker, markersize=4, label=escape_mathtext(name), **style
    )
    if band:
        axes.fill_between(x, *band, color=line.get_color(), alpha=0.13, linewidth=0)


def add_baseline(axes: Any, y: float = 0) -> Any:
    """Draw a dotted horizontal line at `y`, and return the figure."""
    axes.axhline(y, color="grey", linestyle=":", zorder=0)
    return axes.figure


def escape_mathtext(text: str) -> str:
    """Escape dollar signs, between which Matplotlib parses a formula."""
    return text.replace("$", r"\$")
