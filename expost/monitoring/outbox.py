"""The queue of verdicts that the webhook has yet to receive, which all replicas share."""

import time
from dataclasses import dataclass

import sqlalchemy as sa

from expost.decision_log.records import Record
from expost.decision_log.schema import outbox
from expost.decision_log.store import DecisionLog, read_record


@dataclass(frozen=True, slots=True)
class Delivery:
    """A claim to send the current review state of one decision.

    Attributes:
        first_id: The decision's oldest event in the outbox. It holds the lease and the retry time.
        last_id: Its newest event. The state covers every event up to this one.
        created: When that event happened.
        attempt_count: The attempts so far, this one included.
        record: The decision.
    """

    first_id: int
    last_id: int
    created: float
    attempt_count: int
    record: Record


def claim_deliveries(store: DecisionLog, limit: int, lease_seconds: float) -> list[Delivery]:
    """Claim up to `limit` due decisions, which no replica can claim again for `lease_seconds`."""
    now = time.time()
    first_ids = sa.select(sa.func.min(outbox.c.id)).group_by(outbox.c.decision_id)
    query = outbox.select().where(outbox.c.due <= now, outbox.c.id.in_(first_ids.correlate(None)))
    with store.transaction() as connection:
        due_events = connection.execute(query.order_by(outbox.c.due).limit(limit)).all()
    deliveries = []
    for event in due_events:
        with store.transaction() as connection:
            if delivery := _claim_event(connection, event, now + lease_seconds):
                deliveries.append(delivery)
    return deliveries


def complete_delivery(store: DecisionLog, delivery: Delivery) -> None:
    """Delete the events that `delivery` covers."""
    is_covered = (outbox.c.decision_id == delivery.record["id"]) & (outbox.c.id <= delivery.last_id)
    with store.transaction() as connection:
        connection.execute(outbox.delete().where(is_covered))


def postpone_delivery(store: DecisionLog, delivery: Delivery, seconds: float) -> None:
    """End the lease of `delivery`, and make it due again after `seconds`."""
    is_claimed = (outbox.c.id == delivery.first_id) & (outbox.c.attempts == delivery.attempt_count)
    with store.transaction() as connection:
        connection.execute(outbox.update().where(is_claimed), {"due": time.time() + seconds})


def delete_expired_events(store: DecisionLog, max_age_seconds: float) -> int:
    """Delete the events older than `max_age_seconds`, and return their number."""
    is_expired = outbox.c.created < time.time() - max_age_seconds
    with store.transaction() as connection:
        # An idle poll takes no write lock.
        if not connection.scalar(sa.select(sa.exists().where(is_expired))):
            return 0
        return connection.execute(outbox.delete().where(is_expired)).rowcount


def count_events(store: DecisionLog) -> int:
    """Return the number of undelivered events."""
    with store.transaction() as connection:
        return connection.execute(sa.select(sa.func.count()).select_from(outbox)).scalar_one()


def _claim_event(connection: sa.Connection, event: sa.Row, lease_end: float) -> Delivery | None:
    is_unclaimed = (outbox.c.id == event.id) & (outbox.c.attempts == event.attempts)
    values = {"due": lease_end, "attempts": event.attempts + 1}
    if not connection.execute(outbox.update().where(is_unclaimed), values).rowcount:
        return None
    has_decision = outbox.c.decision_id == event.decision_id
    # The record is read last, so that it is at least as new as this event.
    newest_query = outbox.select().where(has_decision).order_by(outbox.c.id.desc()).limit(1)
    newest = connection.execute(newest_query).one()
    record = read_record(connection, event.decision_id)
    if record is None:
        # Retention has deleted the decision.
        connection.execute(outbox.delete().where(has_decision))
        return None
    return Delivery(event.id, newest.id, newest.created, event.attempts + 1, record)
