"""Choose the criteria of labelled data, and check stated criteria against its cells."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from expost.data import names
from expost.data.columns import normalize_name
from expost.data.labels import Criterion, get_votes, normalize_value, parse_number, try_parse_label
from expost.errors import InputError
from expost.utils.settings import suggest_name

# Column name to the column's cells.
ColumnCells = Mapping[str, Sequence[Any]]

# Above this share of labels, a column holds labels, and its other cells are reported as errors.
MIN_LABEL_SHARE = 0.6


def collect_cells(records: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Transpose `records` into the cells of each column."""
    columns = defaultdict(list)
    for record in records:
        for name, value in record.items():
            columns[name].append(value)
    return dict(columns)


def detect_criteria(
    columns: ColumnCells, judgement_names: Collection[str] = (), is_optional: bool = False
) -> list[Criterion]:
    """Return `label`, or else the columns that plainly judge the answer.

    A column of labels under an unfamiliar name counts only if the data has no other kind of
    column, apart from bookkeeping.

    Args:
        columns: The cells that belong to no field.
        judgement_names: The columns that are known to judge the answer.
        is_optional: Whether the data is usable without labels, so that doubtful columns are
            left unused.

    Returns:
        The criteria. The list is empty if no column might hold labels.

    Raises:
        InputError: If the choice of columns, a cut or a direction would be a guess.
    """
    if "label" in columns and (not is_optional or _holds_labels(_get_all_votes(columns["label"]))):
        return [Criterion.parse("label")]
    groups: list[list[str]] = [[] for _ in range(6)]
    plain, unfamiliar, unrelated, ratings, categories, others = groups
    has_numeric_labels = False
    for name, cells in columns.items():
        is_declared = name in judgement_names
        if not is_declared and (
            not name or name in names.OUTPUT_NAMES or names.BOOKKEEPING.search(name)
        ):
            continue
        if not (votes := _get_all_votes(cells)):
            continue
        is_unrelated = not is_declared and bool(names.NOT_JUDGEMENT.search(name))
        is_judgement = is_declared or (
            not is_unrelated
            and bool(names.JUDGEMENT.search(name) or names.NEGATIVE_POLARITY.search(name))
        )
        is_rating_name = is_judgement or bool(names.RATING.search(name))
        if _holds_labels(votes):
            group = unrelated if is_unrelated else plain if is_judgement else unfamiliar
            has_numeric_labels |= not is_unrelated and str(votes[0]).strip().isdigit()
        elif is_rating_name and parse_number(votes[0]) is not None:
            group = ratings
        else:
            group = categories if is_rating_name else others
        group.append(name)

    if is_optional:
        return [Criterion.parse(name) for name in plain]
    has_unfamiliar_flag = any(name.startswith(("is_", "has_", "was_")) for name in unfamiliar)
    is_doubtful = has_unfamiliar_flag or unrelated or ratings or categories or others
    detected = [name for name in columns if name in plain or name in unfamiliar]
    # Beside ratings, a column of 0 and 1 may be on the same scale.
    if detected and not (unfamiliar and is_doubtful) and not (ratings and has_numeric_labels):
        return [Criterion.parse(name) for name in detected]
    if choices := [*ratings, *detected, *categories, *unrelated]:
        examples = [f"{name}>=3" for name in ratings] + plain
        examples += [f"{name}={_get_all_votes(columns[name])[0]!s:.30}" for name in categories]
        advice = "For ratings, state the cut, as in" if ratings else "For example:"
        raise InputError(
            f"choose the columns that judge the answer with --criteria, from {', '.join(choices)}. "
            f"{advice} --criteria '{[*examples, *choices][0]}'."
        )
    return []


def check_criterion(criterion: Criterion, columns: ColumnCells) -> None:
    """Raise an InputError if the column of `criterion`, or a value that it accepts, is absent."""
    cells = columns.get(normalize_name(criterion.column))
    if cells is None:
        suggestion = suggest_name(criterion.column, list(columns) or ["(none)"])
        raise InputError(f"there is no column {criterion.column!r}. {suggestion}")
    votes = _get_all_votes(cells)
    if not votes:
        raise InputError(f"--criteria: every cell of {criterion.column!r} is empty.")
    expected = [value for value in criterion.accepted_values if parse_number(value) not in (0, 1)]
    if not expected:
        return
    values = dict.fromkeys(map(normalize_value, [*votes, *cells]))
    for value in expected:
        if value not in values:
            examples = list(dict.fromkeys(map(normalize_value, votes)))[:10]
            raise InputError(
                f"--criteria: no cell of {criterion.column!r} is {value!r}. "
                f"Its values include {', '.join(examples):.200}."
            )


def _get_all_votes(cells: Sequence[Any]) -> list[Any]:
    return [vote for cell in cells for vote in get_votes(cell)]


def _holds_labels(votes: Sequence[Any]) -> bool:
    label_count = sum(try_parse_label(vote) is not None for vote in votes)
    return bool(votes) and label_count >= MIN_LABEL_SHARE * len(votes)
