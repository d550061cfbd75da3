"""The geometry of the overview's SVG charts, in percent of the plot area."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from expost.stats.intervals import Estimate

BAR_WIDTH_SHARE = 0.72
# Half of each is the middle gridline, which must be a round number too.
ROUND_MAXIMA = (2, 4, 6, 8, 10)

Formatter = Callable[[float | None], str]


@dataclass(frozen=True, slots=True)
class Series:
    """A value or None per bucket. `style` is a CSS class, and `intervals` are drawn as lines."""

    label: str
    style: str
    values: Sequence[float | None]
    intervals: Sequence[Estimate | None] = ()


@dataclass(frozen=True, slots=True)
class Mark:
    """A bar, a dot or an interval, of the bucket at `index`. `top` is measured downwards."""

    shape: str
    series: Series
    index: int
    center: float
    top: float
    height: float = 0.0


@dataclass
class Chart:
    """What the `chart` macro draws."""

    start_times: Sequence[float]
    series: Sequence[Series]
    format_value: Formatter
    maximum: float
    marks: list[Mark] = field(default_factory=list)

    @property
    def bar_width(self) -> float:
        """The width of a bar."""
        return 100 * BAR_WIDTH_SHARE / len(self.start_times)

    def add_mark(self, shape: str, series: Series, index: int, low: float, high: float) -> None:
        """Add a mark that spans the values `low` to `high`."""
        center, scale = 100 * (index + 0.5) / len(series.values), 100 / self.maximum
        self.marks.append(
            Mark(shape, series, index, center, 100 - high * scale, (high - low) * scale)
        )


def _round_up(value: float) -> float:
    magnitude = 10 ** math.floor(math.log10(value))
    return next(step * magnitude for step in ROUND_MAXIMA if step * magnitude >= value * 0.9999)


def build_bar_chart(
    start_times: Sequence[float], series: Sequence[Series], format_value: Formatter
) -> Chart:
    """Stack the values of `series` in one bar per bucket."""
    stacks = list(zip(*(entry.values for entry in series), strict=True))
    tallest = max(sum(filter(None, stack)) for stack in stacks)
    chart = Chart(start_times, series, format_value, _round_up(tallest) if tallest else 1)
    for index, stack in enumerate(stacks):
        base = 0.0
        for entry, value in zip(series, stack, strict=True):
            if value:
                chart.add_mark("bar", entry, index, base, base + value)
                base += value
    return chart


def build_share_chart(
    start_times: Sequence[float], series: Sequence[Series], format_value: Formatter
) -> Chart:
    """Draw each of `series`, whose values are shares, as dots with their intervals."""
    spans = []
    for entry in series:
        for index, interval in enumerate(entry.intervals):
            if interval:
                spans.append(("interval", entry, index, interval.low, interval.high))
        for index, value in enumerate(entry.values):
            if value is not None:
                spans.append(("dot", entry, index, value, value))
    highest = max((span[-1] for span in spans), default=0)
    chart = Chart(start_times, series, format_value, min(1, _round_up(highest)) if highest else 1)
    for span in spans:
        chart.add_mark(*span)
    return chart
