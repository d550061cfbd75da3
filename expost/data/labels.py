"""Labels, and the criteria that turn a column's cells into labels."""

import math
import operator
import re
import unicodedata
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

from expost.data.cells import decode_structure, is_missing
from expost.data.columns import normalize_name
from expost.data.names import has_negative_polarity
from expost.errors import InputError

YES_NO = dict.fromkeys("true t yes y".split(), 1.0) | dict.fromkeys("false f no n".split(), 0.0)
VERDICTS = dict.fromkeys("pass good acceptable correct safe".split(), 1.0) | dict.fromkeys(
    "fail bad unacceptable incorrect unsafe".split(), 0.0
)
COMPARISONS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}
UNSUBMITTED_STATUSES = ("discarded", "draft")


def parse_number(value: Any) -> float | None:
    """Parse a number, a percentage or yes/no. Return None for any other value."""
    return _parse_number_text(str(value))


@lru_cache(maxsize=1024)
def _parse_number_text(text: str) -> float | None:
    text = unicodedata.normalize("NFKC", text).strip().lower().replace("−", "-")
    if text in YES_NO:
        return YES_NO[text]
    try:
        number = float(text.removesuffix("%").replace(",", ".")) / (100 if "%" in text else 1)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def normalize_value(value: Any) -> str:
    """Return `value` as lower-case text, in which 1, "1.0" and "+1" are equal."""
    text = str(value).strip().lower()
    number = None if text in YES_NO else parse_number(text)
    return text if number is None else f"{number + 0:.12g}"


def get_votes(cell: Any, statuses: Any = None) -> list[Any]:
    """Return the submitted votes in `cell`: one value, or a list of values or of `{value: ...}`.

    `statuses` may list the status of each vote.
    """
    if isinstance(cell, str) and cell.startswith("["):
        cell = decode_structure(cell)
    if not isinstance(cell, list):
        return [] if is_missing(cell) else [cell]
    if not isinstance(statuses, list) or len(statuses) != len(cell):
        statuses = [None] * len(cell)
    votes = []
    for vote, status in zip(cell, statuses, strict=True):
        if isinstance(vote, dict) and "value" in vote:
            vote, status = vote["value"], vote.get("status")
        if not is_missing(vote) and status not in UNSUBMITTED_STATUSES:
            votes.append(vote)
    return votes


def try_parse_label(value: Any) -> float | None:
    """Return `value` as a label from 0 to 1, or None if it is not one."""
    number = VERDICTS.get(str(value).strip().lower(), parse_number(value))
    return number if number is not None and 0 <= number <= 1 else None


def parse_label(value: Any, column: str) -> float | None:
    """Return `value` as a label from 0 to 1, or None if it is missing.

    Raises:
        InputError: If `value` is not a label. The message names `column`.
    """
    if is_missing(value):
        return None
    if (label := try_parse_label(value)) is None:
        example = f"{column}={value!s:.20}" if parse_number(value) is None else f"{column}>=3"
        raise InputError(
            f"{column} is {value!r:.40}, which is not true/false, yes/no or a share from 0 to 1. "
            f"Correct it, or say what is acceptable, as in --criteria '{example}'"
        )
    return label


@dataclass(frozen=True)
class Criterion:
    """How a column becomes labels.

    Attributes:
        name: The name of the labels.
        column: The name or path of the column.
        comparison: `=` or a key of `COMPARISONS`. None if the cells are labels already.
        operand: The cut, or the acceptable values with `|` between them.
    """

    name: str
    column: str
    comparison: str | None = None
    operand: str = ""

    @classmethod
    def parse(cls, spec: str) -> Self:
        """Parse `truthful`, `helpfulness>=3`, `toxic=no` or `verdict=ok|fine`, after any `name:`.

        Raises:
            InputError: If `spec` is malformed, or its direction is unclear.
        """
        match = re.fullmatch(r"(?:([^:<>=]+):)?([^:<>=]+)(?:(>=|<=|>|<|=)(.+))?", spec.strip())
        if not match or (match[3] in COMPARISONS and parse_number(match[4]) is None):
            raise InputError(f"can't read the criterion {spec!r}. Write NAME, NAME>=3 or NAME=no.")
        column, comparison, operand = match[2].strip(), match[3], (match[4] or "").strip().lower()
        name = normalize_name(column)
        if comparison is None and has_negative_polarity(name):
            raise InputError(
                f"a label of 1 must mean acceptable, and {column!r} may mean the opposite. "
                f"Say which value is acceptable: --criteria {name}=no or --criteria {name}=yes"
            )
        if comparison in ("<", "<="):
            name = f"low_{name}"
        elif comparison == "=" and parse_number(operand) == 0 and name != "label":
            name = f"not_{name}"
        return cls(normalize_name(match[1] or name), column, comparison, operand)

    @property
    def accepted_values(self) -> list[str]:
        """The normalized values after `=`."""
        if self.comparison != "=":
            return []
        return [normalize_value(value) for value in self.operand.split("|")]

    def read_label(self, cell: Any) -> float | None:
        """Return the label of `cell`, or the mean label of its votes, or None if it is missing.

        Raises:
            InputError: If `cell` does not hold the expected type of value.
        """
        accepted_values = self.accepted_values
        if accepted_values and cell is not None and normalize_value(cell) in accepted_values:
            return 1.0
        labels = [self._read_vote(vote, accepted_values) for vote in get_votes(cell)]
        return sum(labels) / len(labels) if labels else None

    def _read_vote(self, vote: Any, accepted_values: list[str]) -> float:
        if self.comparison is None:
            return parse_label(vote, self.column) or 0.0
        number, operand = parse_number(vote), parse_number(self.operand)
        if self.comparison == "=":
            if normalize_value(vote) in accepted_values:
                return 1.0
            if self.operand in YES_NO or (operand in (0, 1) and try_parse_label(vote)):
                label = parse_label(vote, self.column) or 0.0
                return label if operand else 1 - label
            return float(number is not None and number in map(parse_number, accepted_values))
        if number is None or operand is None:
            raise InputError(f"{self.column} is {vote!r:.40}, which is not a number. Correct it")
        return float(COMPARISONS[self.comparison](number, operand))
