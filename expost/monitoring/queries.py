"""Monitoring's reads and writes in the decision log."""

import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa

from expost.decision_log.schema import acquire_write_lock, alarms, decisions, spot_checks
from expost.stats.arrays import Floats

# How far a verdict's timestamp may lag behind the newest one when it is committed.
MAX_CLOCK_SKEW_SECONDS = 600


class Versions(NamedTuple):
    """The pair that live risk and drift are kept for."""

    policy_version: str
    scorer_version: str


@dataclass(frozen=True, slots=True)
class Alarm:
    """An active alarm. `raised` is in seconds since the epoch."""

    kind: str
    versions: Versions
    policy: str
    message: str
    raised: float


def count_pending_reviews(connection: sa.Connection) -> tuple[int, int]:
    """Return the numbers of pending escalations and of pending spot checks."""
    query = sa.select(decisions.c.spot_check, sa.func.count()).group_by(decisions.c.spot_check)
    counts = dict(connection.execute(query.where(decisions.c.review == "pending")).all())
    return counts.get(False, 0), counts.get(True, 0)


def read_spot_check_revision(connection: sa.Connection) -> tuple[float, ...]:
    """Return a value that changes with every new spot check, verdict and undo."""
    updated = spot_checks.c.updated
    newest = connection.scalar(sa.select(sa.func.max(updated))) or 0.0
    query = sa.select(sa.func.count(), sa.func.sum(newest - updated))
    count, total = connection.execute(query.where(updated > newest - MAX_CLOCK_SKEW_SECONDS)).one()
    return newest, count, total


def read_outcomes(connection: sa.Connection, versions: Versions) -> Floats:
    """Return the spot checks in the order of their decisions: 1 if bad, NaN if unreviewed."""
    query = sa.select(spot_checks.c.is_bad).where(_has_versions(spot_checks, versions))
    query = query.order_by(spot_checks.c.created, spot_checks.c.decision_id)
    return np.array(connection.scalars(query).all(), dtype=float)


def read_newest_decision_time(connection: sa.Connection, versions: Versions) -> float | None:
    """Return when the newest decision of `versions` was made, or None if there is none."""
    query = sa.select(sa.func.max(decisions.c.created))
    return connection.scalar(query.where(_has_versions(decisions, versions)))


def read_traffic(
    connection: sa.Connection, versions: Versions, oldest_count: int, newest_count: int
) -> tuple[Floats, Floats]:
    """Return the probabilities and the flags of the oldest and the newest decisions, in order.

    No decision is returned twice. A missing value is NaN.
    """
    created = decisions.c.created
    query = sa.select(created, decisions.c.probability, decisions.c.out_of_distribution)
    query = query.where(_has_versions(decisions, versions))
    rows = list(connection.execute(query.order_by(created.desc()).limit(newest_count)))[::-1]
    if len(rows) == newest_count:
        earlier = query.where(created < rows[0].created).order_by(created).limit(oldest_count)
        rows = [*connection.execute(earlier), *rows]
    table = np.array(list(map(tuple, rows)), dtype=float).reshape(-1, 3)
    return table[:, 1], table[:, 2]


def read_active_alarms(connection: sa.Connection) -> list[Alarm]:
    """Return the alarms that have not been cleared, of any version."""
    active = []
    for row in connection.execute(alarms.select().where(alarms.c.cleared.is_(None))):
        versions = Versions(row.policy_version, row.scorer_version)
        active.append(Alarm(row.kind, versions, row.policy, row.message, row.raised))
    return active


def write_alarms(
    connection: sa.Connection, raised: Iterable[Alarm], cleared: Iterable[Alarm]
) -> None:
    """Store the `raised` alarms in place of earlier ones of their kind, and end the `cleared`."""
    acquire_write_lock(connection)
    for alarm in raised:
        values = asdict(alarm) | alarm.versions._asdict()
        del values["versions"]
        connection.execute(alarms.delete().where(_is_same_alarm(alarm)))
        connection.execute(alarms.insert(), values)
    for alarm in cleared:
        connection.execute(alarms.update().where(_is_same_alarm(alarm)), {"cleared": time.time()})


def _has_versions(table: sa.Table, versions: Versions) -> sa.ColumnElement[Any]:
    has_policy = table.c.policy_version == versions.policy_version
    return has_policy & (table.c.scorer_version == versions.scorer_version)


def _is_same_alarm(alarm: Alarm) -> sa.ColumnElement[Any]:
    return _has_versions(alarms, alarm.versions) & (alarms.c.kind == alarm.kind)
