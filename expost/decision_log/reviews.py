"""The review queue, which holds escalations and spot checks, and what its items look like."""

from typing import Any, Literal

import sqlalchemy as sa

from expost.decision_log.records import Record, get_returned_index
from expost.decision_log.schema import acquire_write_lock
from expost.decision_log.store import IS_PENDING_ESCALATION, DecisionLog, insert_records
from expost.errors import NotFoundError

ReviewKind = Literal["escalation", "spot_check"]
ReviewState = Literal["pending", "settled"]

SUMMARY_COLUMNS = ("id", "created", "policy", "probability", "reason", "user", "metadata")
# The one criterion of a decision that no scorer took part in.
DEFAULT_CRITERION = "label"


def enqueue(store: DecisionLog, record: Record, capacity: int) -> bool:
    """Insert an escalation unless `capacity` are already pending. Returns whether it did."""
    with store.transaction() as connection:
        # Replicas must count and insert one at a time.
        acquire_write_lock(connection)
        count_query = sa.select(sa.func.count()).where(IS_PENDING_ESCALATION)
        if connection.execute(count_query).scalar_one() >= capacity:
            return False
        insert_records(connection, [record])
        return True


def select_reviews(
    table: sa.FromClause, state: ReviewState = "pending", kind: ReviewKind | None = None
) -> sa.Select[Any]:
    """Return the query for one list of reviews.

    Pending escalations come before spot checks, since somebody waits for them, and each oldest
    first. Settled reviews are in order of their verdicts, newest first.
    """
    query = table.select()
    if kind:
        query = query.where(table.c.spot_check == (kind == "spot_check"))
    if state == "settled":
        return query.where(table.c.reviewed.is_not(None)).order_by(table.c.reviewed.desc())
    return query.where(table.c.review == "pending").order_by(table.c.spot_check, table.c.created)


def count_reviews(
    store: DecisionLog, state: ReviewState = "pending", kind: ReviewKind | None = None
) -> int:
    """Return the length of one list of reviews."""
    query = select_reviews(store.get_table(), state, kind).order_by(None)
    with store.transaction() as connection:
        count_query = query.with_only_columns(sa.func.count(), maintain_column_froms=True)
        return connection.execute(count_query).scalar_one()


def list_records(
    store: DecisionLog,
    state: ReviewState = "pending",
    kind: ReviewKind | None = None,
    limit: int | None = None,
    offset: int = 0,
) -> list[Record]:
    """Return at most `limit` records of one list of reviews, starting at `offset`."""
    query = select_reviews(store.get_table(), state, kind)
    return list(store.iter_rows(query.limit(limit).offset(offset)))


def list_pending(store: DecisionLog) -> list[Record]:
    """Return every pending review, as `describe_review` does."""
    return list(map(describe_review, list_records(store)))


def require_review(record: Record) -> Record:
    """Return `record`. Raises `NotFoundError` unless it is an escalation or a spot check."""
    if record["review"] is None:
        raise NotFoundError(f"{record['id']} is neither an escalation nor a spot check.")
    return record


def get_kind(record: Record) -> ReviewKind:
    """Return why `record` is in the queue."""
    return "spot_check" if record["spot_check"] else "escalation"


def get_criteria_in_use(record: Record) -> list[str]:
    """Return the criteria that a verdict on `record` labels."""
    return record["search"]["in_use"] or [DEFAULT_CRITERION]


def get_text_and_scores(record: Record) -> Record:
    """Return the `prompt`, and the `completion` and `scores` of the candidate under review."""
    index, search = get_returned_index(record), record["search"]
    return {
        "prompt": record["prompt"],
        "completion": record["completions"][index],
        "scores": dict(zip(search["criteria"], search["scores"][index], strict=True)),
    }


def describe_review(record: Record) -> Record:
    """Return what a reviewer may see of an escalation or a spot check."""
    return {
        **{column: record[column] for column in SUMMARY_COLUMNS},
        **get_text_and_scores(record),
        **_describe_verdict(record),
        "kind": get_kind(record),
        "criteria": get_criteria_in_use(record),
        "out_of_distribution": record["out_of_distribution"],
        "labels": record["labels"],
        "correction": record["correction"],
        "history": record["review_history"] or [],
    }


def describe_outcome(record: Record, refusal_message: str | None = None) -> Record:
    """Return what the caller may see of a decision. It has no note, and no unapproved text.

    Args:
        record: Any decision.
        refusal_message: The `message` of an escalation that was rejected without one.
    """
    outcome = {name: record[name] for name in ("id", "action", "spot_check", "user", "metadata")}
    outcome |= _describe_verdict(record) | {"completion": record["correction"]}
    if record["review"] == "approved":
        outcome["completion"] = record["completions"][get_returned_index(record)]
    elif record["review"] == "rejected" and not record["spot_check"]:
        outcome["message"] = record["message"] or refusal_message
    elif record["review"] == "pending" and record["spot_check"]:
        # The answer was shown, so the caller has nothing to wait for.
        outcome["review"] = None
    return outcome


def _describe_verdict(record: Record) -> Record:
    return {
        "review": record["review"],
        "reviewer": record["reviewer"],
        "reviewed": record["reviewed"] if record["reviewer"] else None,
        "message": record["message"],
    }
