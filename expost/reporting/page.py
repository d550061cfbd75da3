"""Renders a report as one self-contained HTML file. All text is escaped."""

import base64
import hashlib
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Table:
    """A table of formatted cells."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    # Whether cells hold long text, such as completions, and should wrap.
    prose: bool = False


def build_metrics_table(records: Iterable[Mapping[str, Any]], columns: Mapping[str, str]) -> Table:
    """Format `records` as a table, omitting empty columns. `columns` maps keys to headings."""
    rows = [[_format_cell(record.get(key)) for key in columns] for record in records]
    nonempty_columns = [index for index in range(len(columns)) if any(row[index] for row in rows)]

    def drop_empty_columns(cells: Sequence[str]) -> list[str]:
        return [cells[index] for index in nonempty_columns]

    header = drop_empty_columns(list(columns.values()))
    return Table(header, [drop_empty_columns(row) for row in rows])


def _format_cell(value: Any) -> str:
    """Format a value or an `Estimate`. None and NaN give an empty cell."""
    number = value[0] if isinstance(value, tuple) else value
    if number is None or number != number:
        return ""
    if not isinstance(number, float):
        return str(value)
    if abs(number) >= 20:
        return format(value, ",.0f")
    return format(value, ".2f" if abs(number) >= 1 else "z.3f")


@dataclass
class Section:
    """A report section: paragraphs, then matplotlib figures, then tables.

    Attributes:
        markup: HTML that follows the paragraphs. The caller must have escaped any text in it.
        script: A constant inline script, which the page's content security policy allows by hash.
    """

    heading: str
    text: Sequence[str] = ()
    figures: Sequence[Any] = ()
    tables: Sequence[Table] = ()
    markup: str = ""
    script: str = ""


@dataclass
class Report:
    """A conclusion (`verdict`), the reasons for it, and sections with the details."""

    title: str
    verdict: str
    reasons: Sequence[str] = ()
    sections: list[Section] = field(default_factory=list)

    def html(self) -> str:
        """Render the report, with its figures embedded as PNG images."""
        from jinja2 import Environment, PackageLoader

        environment = Environment(loader=PackageLoader("expost.reporting", ""), autoescape=True)
        return environment.get_template("page.html").render(
            report=self, png=_encode_png, alt=_format_alt_text, hash_script=_hash_script
        )


def _hash_script(script: str) -> str:
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()


def _encode_png(figure: Any) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return base64.b64encode(buffer.getvalue()).decode()


def _format_alt_text(figure: Any) -> str:
    axes = figure.axes[0]
    return f"{axes.get_ylabel()} against {axes.get_xlabel()}"
