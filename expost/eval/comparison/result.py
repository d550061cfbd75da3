"""The result of `expost evaluate`, as a table, JSON, a plot or a page."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from expost.eval.comparison.metrics import MetricComparison
from expost.reporting.axes import Curves
from expost.reporting.comparison import plot_comparison
from expost.reporting.page import Report, Section, Table
from expost.reporting.results import to_json
from expost.utils.files import open_atomic


@dataclass
class Comparison:
    """Scorers compared on the same data. The first is the baseline.

    Attributes:
        scorers: The name of each scorer.
        n: The number of candidates in `best_of_n`.
        by: The column that groups the metrics.
        tolerance: The largest loss in a metric that is not a regression.
        metrics: Those on all the data, then those of each group.
        notes: What was left out, and what limits the comparison.
        curves: By criterion, each scorer's reliability curve and its best-of-n curve.
    """

    scorers: list[str]
    n: int
    by: str | None
    tolerance: float
    metrics: list[MetricComparison] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    curves: dict[str, tuple[Curves, Curves]] = field(default_factory=dict)

    @property
    def regressions(self) -> list[str]:
        """A sentence for each overall metric in which a scorer is worse than the first."""
        sentences = []
        for index, name in enumerate(self.scorers[1:], 1):
            for metric in self.metrics:
                if metric.group is None and metric.is_regression(index, self.tolerance):
                    sentences.append(
                        f"{name} is worse than {self.scorers[0]} in {self._format_name(metric)}: "
                        f"{metric.differences[index - 1]:+z.3f}."
                    )
        return sentences

    @property
    def verdict(self) -> str:
        """Whether there is a regression, in one sentence."""
        if len(self.scorers) == 1:
            return f"{self.scorers[0]} has no baseline to be compared with."
        if self.regressions:
            return "There is a regression."
        return f"No scorer is significantly worse than {self.scorers[0]}."

    def to_tables(self) -> dict[str, Table]:
        """Return a table for all the data and one for each group, by heading."""
        baseline, *others = self.scorers
        header = ["", "count", *self.scorers, *(f"{name} minus {baseline}" for name in others)]
        rows_by_heading: dict[str, list[list[str]]] = {}
        for metric in self.metrics:
            heading = "All data" if metric.group is None else f"{self.by} = {metric.group}"
            cells = [f"{value:.3f}" for value in metric.values]
            cells += [f"{difference:+z.3f}" for difference in metric.differences]
            row = [self._format_name(metric), f"{metric.count:,}", *cells]
            rows_by_heading.setdefault(heading, []).append(row)
        return {heading: Table(header, rows) for heading, rows in rows_by_heading.items()}

    def json(self) -> str:
        """Return everything but the curves as JSON, with one entry per metric and scorer."""
        records = []
        for metric in self.metrics:
            for index, name in enumerate(self.scorers):
                record = {key: getattr(metric, key) for key in ("group", "criterion", "metric")}
                record |= {"scorer": name, "count": metric.count, "value": metric.values[index]}
                if index:
                    record["difference"] = metric.differences[index - 1]
                records.append(record)
        summary = {
            key: getattr(self, key) for key in ("scorers", "n", "by", "regressions", "notes")
        }
        return to_json(summary | {"metrics": records})

    def plot(self) -> Any:
        """Return a matplotlib figure: the paired differences, and each criterion's curves."""
        differences: dict[str, dict[str, Any]] = {name: {} for name in self.scorers[1:]}
        for metric in self.metrics:
            if metric.group is None and metric.metric != "samples":
                for name, difference in zip(differences, metric.differences, strict=True):
                    differences[name][self._format_name(metric)] = difference
        return plot_comparison(self.scorers[0], differences, self.curves)

    def to_report(self) -> Report:
        """Return the page with the verdict, the plot and the tables."""
        sections = [Section("Plots", figures=[self.plot()])]
        sections += [
            Section(heading, tables=[table]) for heading, table in self.to_tables().items()
        ]
        return Report(
            "Comparison of scorers", self.verdict, self.regressions + self.notes, sections
        )

    def save(self, path: Path) -> None:
        """Write the report if `path` ends in .html, or else the plot, in its suffix's format."""
        suffix = path.suffix.lower()
        with open_atomic(path) as file:
            if suffix == ".html":
                file.write(self.to_report().html())
            else:
                self.plot().savefig(file.buffer, format=suffix.removeprefix("."))

    def _format_name(self, metric: MetricComparison) -> str:
        headings = {"auc": "AUC", "best_of_n": f"best of {self.n}"}
        name = headings.get(metric.metric, metric.metric.replace("_", " "))
        return f"{metric.criterion}: {name}" if metric.criterion else name
