"""The console's sessions and their claims on reviews, which every replica shares."""

import time
from collections.abc import Sequence

import sqlalchemy as sa

from expost.decision_log.records import Record
from expost.decision_log.reviews import select_reviews
from expost.decision_log.schema import decisions, sessions
from expost.decision_log.store import DecisionLog, read_record, require_record

CLAIM_SECONDS = 90
# More than the number of reviewers who are expected to race for the next review.
CANDIDATE_COUNT = 20


def create_session(store: DecisionLog, session_id: str, reviewer: str, seconds: float) -> None:
    """Store a session that lasts `seconds`, and delete the expired ones."""
    now = time.time()
    with store.transaction() as connection:
        connection.execute(sessions.delete().where(sessions.c.expires < now))
        values = {"id": session_id, "reviewer": reviewer, "expires": now + seconds}
        connection.execute(sessions.insert(), values)


def find_session(store: DecisionLog, session_ids: Sequence[str]) -> Record | None:
    """Return the unexpired session that has one of `session_ids`, or None."""
    is_live = sessions.c.id.in_(session_ids) & (sessions.c.expires > time.time())
    return next(iter(list(store.iter_rows(sessions.select().where(is_live)))), None)


def delete_session(store: DecisionLog, session_id: str) -> None:
    """End a session on every replica."""
    with store.transaction() as connection:
        connection.execute(sessions.delete().where(sessions.c.id == session_id))


def get_other_claimant(record: Record, claim: Record) -> str | None:
    """Return the reviewer who has `record` open in a session other than that of `claim`."""
    is_claimed = record["review"] == "pending" and (record["claim_expires"] or 0) > time.time()
    return record["claim"]["reviewer"] if is_claimed and record["claim"] != claim else None


def claim_review(store: DecisionLog, decision_id: str, claim: Record) -> Record:
    """Take or renew the claim on a pending review, unless another session holds it.

    A claim only steers other reviewers to other items. It never blocks a verdict.

    Args:
        store: The decision log.
        decision_id: The review's id.
        claim: The `session` and the `reviewer`.

    Returns:
        The record as it was before.
    """
    with store.transaction() as connection:
        record = require_record(read_record(connection, decision_id, lock=True), decision_id, None)
        if record["review"] == "pending" and not get_other_claimant(record, claim):
            statement = decisions.update().where(decisions.c.id == decision_id)
            expires = time.time() + CLAIM_SECONDS
            connection.execute(statement.values(claim=claim, claim_expires=expires))
    return record


def claim_next_review(store: DecisionLog, claim: Record, skipped_id: str) -> str | None:
    """Claim the first pending review that nobody has open, and return its id.

    The session's own earlier claims, which it has skipped, come last. `skipped_id` is left out.
    """
    is_claimed = sa.func.coalesce(decisions.c.claim_expires, 0) > time.time()
    query = select_reviews(decisions).with_only_columns(decisions.c.id, decisions.c.claim)
    unclaimed = list(store.iter_rows(query.where(~is_claimed).limit(CANDIDATE_COUNT)))
    claimed_query = query.where(is_claimed).order_by(None).order_by(decisions.c.claim_expires)
    claimed = [] if unclaimed else list(store.iter_rows(claimed_query))
    for row in unclaimed or [row for row in claimed if row["claim"] == claim]:
        if row["id"] != skipped_id:
            record = claim_review(store, row["id"], claim)
            if record["review"] == "pending" and not get_other_claimant(record, claim):
                return row["id"]
    return None
