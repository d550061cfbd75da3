"""Verdicts, undo, notes and feedback. Each locks its record, so replicas can't conflict."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Literal, Self

import sqlalchemy as sa
from pydantic import AfterValidator, Field, StringConstraints, model_validator

from expost.data.messages import get_completion_text
from expost.decision_log import schema
from expost.decision_log.records import Record
from expost.decision_log.reviews import get_criteria_in_use, get_text_and_scores, require_review
from expost.decision_log.store import DecisionLog, read_record, require_record
from expost.errors import InputError
from expost.utils.settings import StrictModel, suggest_name

MAX_NAME_LENGTH = 80
MAX_NOTE_LENGTH = 2000
MAX_MESSAGE_LENGTH = 2000
MAX_CORRECTION_LENGTH = 50_000
# Beyond this, a review takes no more notes or undos.
MAX_HISTORY_LENGTH = 100


class ConflictError(InputError):
    """The review is not in the state that the change needs: somebody else changed it first."""


def _check_printable(name: str) -> str:
    if not name.isprintable():
        raise ValueError("must be one line of printable characters")
    return name


Trimmed = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
ReviewerName = Annotated[
    Trimmed, Field(max_length=MAX_NAME_LENGTH), AfterValidator(_check_printable)
]
Note = Annotated[Trimmed, Field(max_length=MAX_NOTE_LENGTH)]
Labels = dict[str, bool | Annotated[float, Field(ge=0, le=1)]]


@dataclass(frozen=True, slots=True)
class Reviewer:
    """A person's own `name`, and the name of the API key that they used, if any."""

    name: str
    key: str | None = None


class ReviewerRequest(StrictModel):
    """`reviewer` is the name to record, by default that of the key."""

    reviewer: ReviewerName | None = None


class NoteRequest(ReviewerRequest):
    """A note for other reviewers. The caller never sees it."""

    note: Note


class UndoRequest(ReviewerRequest):
    """With `reviewed`, only the verdict of that time is undone."""

    reviewed: float | None = None


class Verdict(StrictModel):
    """A reviewer's approval, rejection or corrected answer.

    Attributes:
        approve: Whether the candidate is acceptable. It is ignored with a `correction`.
        failed: The criteria that the candidate fails. It passes the others.
        labels: Override the labels that the rest implies.
        message: For the end user.
        correction: The answer to give in place of the candidate.
        note: For other reviewers.
    """

    approve: bool | None = None
    failed: list[str] = Field(default_factory=list)
    labels: Labels = Field(default_factory=dict)
    message: Annotated[Trimmed, Field(max_length=MAX_MESSAGE_LENGTH)] | None = None
    correction: Annotated[Trimmed, Field(max_length=MAX_CORRECTION_LENGTH)] | None = None
    note: Note | None = None

    @model_validator(mode="after")
    def _validate_choice(self) -> Self:
        if self.approve is None and self.correction is None:
            raise ValueError("set `approve` to true or false, or give a `correction`")
        if self.failed and self.state == "approved":
            raise ValueError("`failed` needs a rejection or a `correction`")
        return self

    @property
    def state(self) -> Literal["approved", "rejected", "corrected"]:
        """The review's state after this verdict."""
        if self.correction is not None:
            return "corrected"
        return "approved" if self.approve else "rejected"


def resolve_review(
    store: DecisionLog, decision_id: str, verdict: Verdict, reviewer: Reviewer
) -> Record:
    """Settle a pending review, queue its webhook, and return its record.

    Raises:
        NotFoundError: There is no such decision.
        ConflictError: It is not pending.
        InputError: The verdict names an unknown criterion, or doesn't fit the candidate.
    """
    with _edit_record(store, decision_id) as (connection, record):
        if record["review"] != "pending":
            cause = f": {record['reviewer']} {record['review']} it" if record["reviewer"] else ""
            raise ConflictError(f"{decision_id} is not waiting for a review{cause}.")
        candidate = get_text_and_scores(record)["completion"]
        if verdict.correction == get_completion_text(candidate).strip():
            raise InputError("the correction equals the original answer. Change it, or approve.")
        labels = _derive_labels(verdict, record)
        event = _append_event(record, verdict.state, reviewer, verdict.note)
        record.update(
            review=verdict.state,
            labels=labels,
            reviewer=reviewer.name,
            reviewed=event["time"],
            message=verdict.message,
            correction=verdict.correction,
        )
        is_bad = verdict.state != "approved" or bool(_find_failed_criteria(labels, record))
        _publish_change(connection, decision_id, is_bad)
    return record


def undo_verdict(
    store: DecisionLog, decision_id: str, reviewer: Reviewer, reviewed: float | None = None
) -> Record:
    """Put a settled review back in the queue, queue its webhook, and return its record.

    Args:
        store: The decision log.
        decision_id: The review's id.
        reviewer: Who undoes it.
        reviewed: The time of the verdict to undo. If it is given, a later one is left alone.

    Raises:
        NotFoundError: There is no such review.
        ConflictError: It has no verdict, or another one.
    """
    with _edit_record(store, decision_id) as (connection, record):
        if require_review(record)["review"] == "pending":
            raise ConflictError(f"{decision_id} has no verdict to undo.")
        if reviewed not in (None, record["reviewed"]):
            raise ConflictError(f"{decision_id} has a newer verdict, by {record['reviewer']}.")
        _check_history_length(record)
        _append_event(record, "undone", reviewer)
        record.update(dict.fromkeys(("labels", "reviewer", "reviewed", "message", "correction")))
        record["review"] = "pending"
        _publish_change(connection, decision_id, is_bad=None)
    return record


def add_note(store: DecisionLog, decision_id: str, note: str, reviewer: Reviewer) -> Record:
    """Add `note` to a review in any state, and return its record."""
    with _edit_record(store, decision_id) as (_, record):
        _check_history_length(require_review(record))
        _append_event(record, "note", reviewer, note)
    return record


def add_feedback(
    store: DecisionLog, decision_id: str, caller: str, labels: Mapping[str, float]
) -> bool:
    """Add `labels` to a shown answer. Returns whether its text was kept, so it can be exported.

    Raises:
        NotFoundError: `caller` has no such decision.
        InputError: No answer was shown, or `labels` names an unknown criterion.
    """
    with _edit_record(store, decision_id, caller) as (_, record):
        if record["action"] != "show" and not record["observed"]:
            raise InputError(f"{decision_id} showed no answer to give feedback on.")
        column = "feedback" if record["spot_check"] else "labels"
        record[column] = (record[column] or {}) | _validate_labels(labels, record)
    return record["prompt"] is not None


@contextmanager
def _edit_record(
    store: DecisionLog, decision_id: str, caller: str | None = None
) -> Iterator[tuple[sa.Connection, Record]]:
    """Yield a locked record, and then store the values that were replaced in it."""
    store.migrate()
    with store.transaction() as connection:
        stored = read_record(connection, decision_id, lock=True)
        record = dict(original := require_record(stored, decision_id, caller))
        yield connection, record
        if changes := {name: value for name, value in record.items() if value != original[name]}:
            has_id = schema.decisions.c.id == decision_id
            connection.execute(schema.decisions.update().where(has_id).values(changes))


def _publish_change(connection: sa.Connection, decision_id: str, is_bad: bool | None) -> None:
    now, spot_checks = time.time(), schema.spot_checks
    has_id = spot_checks.c.decision_id == decision_id
    connection.execute(spot_checks.update().where(has_id).values(is_bad=is_bad, updated=now))
    connection.execute(
        schema.outbox.insert().values(decision_id=decision_id, created=now, due=now, attempts=0)
    )


def _append_event(record: Record, name: str, reviewer: Reviewer, note: str | None = None) -> Record:
    event = {
        "event": name,
        "time": time.time(),
        "reviewer": reviewer.name,
        "key": reviewer.key,
        "note": note,
    }
    record["review_history"] = [*(record["review_history"] or []), event]
    return event


def _check_history_length(record: Record) -> None:
    if len(record["review_history"] or []) >= MAX_HISTORY_LENGTH:
        raise InputError(f"a review takes at most {MAX_HISTORY_LENGTH} notes, verdicts and undos.")


def _derive_labels(verdict: Verdict, record: Record) -> dict[str, float]:
    criteria, is_approved = get_criteria_in_use(record), verdict.state == "approved"
    stated = _validate_labels(dict.fromkeys(verdict.failed, 0.0) | verdict.labels, record)
    implied = {}
    if len(criteria) == 1:
        implied = {criteria[0]: float(is_approved)}
    elif is_approved or verdict.failed or record["spot_check"]:
        implied = dict.fromkeys(criteria, 1.0)
    labels = implied | stated
    # An export that lacked only the bad spot checks would be no random sample.
    if record["spot_check"] and not is_approved and not _find_failed_criteria(labels, record):
        raise InputError(f"say which criteria the spot check failed: {', '.join(criteria)}.")
    return labels


def _find_failed_criteria(labels: Mapping[str, float], record: Record) -> list[str]:
    return [name for name in get_criteria_in_use(record) if labels.get(name, 1.0) < 0.5]


def _validate_labels(labels: Mapping[str, float], record: Record) -> dict[str, float]:
    criteria = record["search"]["criteria"] or get_criteria_in_use(record)
    for name in labels:
        if name not in criteria:
            raise InputError(f"there is no criterion {name!r:.60}. {suggest_name(name, criteria)}")
    return {name: float(label) for name, label in labels.items()}
