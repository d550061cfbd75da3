"""Aggregates of logged traffic over time, and samples of it. Every read is bounded."""

import heapq
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from expost.decision_log.records import Record
from expost.decision_log.schema import decisions, spot_checks
from expost.decision_log.store import DEFAULT_VALUES, DecisionLog
from expost.router.policy.compiled import Action

ACTIONS = [action.name.lower() for action in Action]
# Once the newest buckets hold this many decisions, the older ones are left out.
MAX_SUMMARIZED_DECISIONS = 2_000_000
# `summarize_traffic` averages these columns, which the traffic index covers.
MEASURED_COLUMNS = {
    "tokens": decisions.c.tokens,
    "latency": decisions.c.latency,
    "out_of_distribution": sa.cast(decisions.c.out_of_distribution, sa.Integer),
}
REPLAY_COLUMNS = ("action", "observed", "scorer_version", "search", "out_of_distribution")


@dataclass(frozen=True, slots=True)
class Period:
    """`bucket_count` intervals of `bucket_seconds` each, which end at the Unix time `end`."""

    end: float
    bucket_seconds: float
    bucket_count: int

    @property
    def start(self) -> float:
        """The Unix time at which the oldest bucket starts."""
        return self.end - self.bucket_seconds * self.bucket_count


@dataclass
class Bucket:
    """The decisions of one interval.

    Attributes:
        start: Its Unix time.
        actions: The number of decisions with each action.
        sums: For each of `MEASURED_COLUMNS`, the sum of its values. For the reviewed spot checks
            of these decisions, `is_bad` and `expected_bad`, which is 1 - `probability`.
        counts: The number of values in each of `sums`.
        backlog: How many reviews were pending at its end, for all policies.
    """

    start: float
    actions: Counter[str] = field(default_factory=Counter)
    sums: Counter[str] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)
    backlog: int = 0

    def get_mean(self, name: str) -> float | None:
        """Return the mean of the values in `sums[name]`, or None if there are none."""
        return self.sums[name] / self.counts[name] if self.counts[name] else None


def merge_buckets(buckets: list[Bucket]) -> Bucket:
    """Return the totals of `buckets`, which are in order of time."""
    total = Bucket(buckets[0].start, backlog=buckets[-1].backlog)
    for bucket in buckets:
        total.actions.update(bucket.actions)
        total.sums.update(bucket.sums)
        total.counts.update(bucket.counts)
    return total


def find_first_decision_time(store: DecisionLog) -> float | None:
    """Return the Unix time of the oldest decision, or None if the log is empty."""
    with store.transaction() as connection:
        return connection.scalar(sa.select(sa.func.min(decisions.c.created)))


def summarize_traffic(store: DecisionLog, period: Period, policy: str | None) -> list[Bucket]:
    """Return the buckets of `period`, oldest first, for `policy` or with None for all policies."""
    has_policy = [decisions.c.policy == policy] if policy else []
    query = sa.select(decisions.c.action, sa.func.count(), *_aggregate(MEASURED_COLUMNS.values()))
    query = query.where(decisions.c.action.in_(ACTIONS), *has_policy).group_by(decisions.c.action)
    # Newest first, so that a bucket's index is its age.
    buckets: list[Bucket] = []
    decision_count = 0
    with store.transaction() as connection:
        while len(buckets) < period.bucket_count and decision_count < MAX_SUMMARIZED_DECISIONS:
            end = period.end - len(buckets) * period.bucket_seconds
            bucket = Bucket(end - period.bucket_seconds)
            # One range per bucket, since grouping by a computed bucket would sort every row.
            in_bucket = decisions.c.created >= bucket.start, decisions.c.created < end
            for action, count, *aggregates in connection.execute(query.where(*in_bucket)):
                bucket.actions[action] = count
                _add_aggregates(bucket, MEASURED_COLUMNS, aggregates)
            decision_count += bucket.actions.total()
            buckets.append(bucket)
        period = Period(period.end, period.bucket_seconds, len(buckets))
        _add_spot_checks(connection, period, policy, buckets)
        _add_backlog(connection, period, buckets)
    return buckets[::-1]


def _aggregate(columns: Iterable[sa.ColumnElement[Any]]) -> list[sa.ColumnElement[Any]]:
    aggregates: list[sa.ColumnElement[Any]] = []
    for column in columns:
        aggregates += [sa.func.sum(column), sa.func.count(column)]
    return aggregates


def _add_aggregates(bucket: Bucket, names: Iterable[str], aggregates: list[Any]) -> None:
    for name, total, count in zip(names, aggregates[::2], aggregates[1::2], strict=True):
        bucket.sums[name] += total or 0
        bucket.counts[name] += count


def _compute_age(
    connection: sa.Connection, period: Period, time_column: sa.ColumnElement[float]
) -> sa.ColumnElement[int]:
    """Return the SQL for the index of a time's bucket, counted from the newest."""
    age = (period.end - time_column) / period.bucket_seconds
    # PostgreSQL's cast rounds. SQLite's truncates, and its `floor` would call back into Python.
    return sa.cast(age if connection.dialect.name == "sqlite" else sa.func.trunc(age), sa.Integer)


def _add_spot_checks(
    connection: sa.Connection, period: Period, policy: str | None, buckets: list[Bucket]
) -> None:
    columns = {
        "is_bad": sa.cast(spot_checks.c.is_bad, sa.Integer),
        "expected_bad": 1 - spot_checks.c.probability,
    }
    age_label = _compute_age(connection, period, spot_checks.c.created).label("age")
    query = sa.select(age_label, *_aggregate(columns.values())).group_by("age")
    query = query.where(spot_checks.c.created > period.start, spot_checks.c.is_bad.is_not(None))
    if policy:
        query = query.where(spot_checks.c.policy == policy)
    for age, *aggregates in connection.execute(query):
        _add_aggregates(buckets[min(max(age, 0), len(buckets) - 1)], columns, aggregates)


def _add_backlog(connection: sa.Connection, period: Period, buckets: list[Bucket]) -> None:
    created_age = _compute_age(connection, period, decisions.c.created)
    reviewed_age = _compute_age(connection, period, decisions.c.reviewed)
    pending = sa.select(created_age.label("oldest"), sa.literal(-1), sa.func.count())
    pending = pending.where(decisions.c.review == "pending").group_by("oldest")
    settled = sa.select(created_age.label("oldest"), reviewed_age.label("newest"), sa.func.count())
    settled = settled.where(decisions.c.reviewed > period.start, created_age > reviewed_age)
    for query in (pending, settled.group_by("oldest", "newest")):
        for oldest, newest, count in connection.execute(query):
            for bucket in buckets[max(newest + 1, 0) : max(oldest + 1, 0)]:
                bucket.backlog += count


def _read_latest(
    store: DecisionLog, policy: str | None, start: float, row_count: int
) -> list[tuple[float, float | None]]:
    """Return the time and the latency of the newest decisions, from the traffic index alone."""
    query = sa.select(decisions.c.created, decisions.c.latency).where(decisions.c.created >= start)
    if policy:
        query = query.where(decisions.c.policy == policy)
    query = query.order_by(decisions.c.created.desc()).limit(row_count)
    rows: list[Any] = []
    with store.transaction() as connection:
        for action in ACTIONS:
            rows += connection.execute(query.where(decisions.c.action == action)).all()
    return heapq.nlargest(row_count, rows, key=lambda row: row[0])


def sample_latencies(
    store: DecisionLog, policy: str | None, start: float, row_count: int
) -> list[float]:
    """Return the known latencies of the newest `row_count` decisions since the time `start`."""
    rows = _read_latest(store, policy, start, row_count)
    return [latency for _, latency in rows if latency is not None]


def sample_records(store: DecisionLog, policy: str, row_count: int) -> list[Record]:
    """Return the newest `row_count` decisions of `policy` for replay, without their text."""
    if not (latest := _read_latest(store, policy, 0, row_count)):
        return []
    query = sa.select(decisions.c.created, *decisions.c[REPLAY_COLUMNS]).limit(row_count)
    query = query.where(
        decisions.c.action.in_(ACTIONS),
        decisions.c.created.between(latest[-1][0], latest[0][0]),
        decisions.c.policy == policy,
    )
    return [DEFAULT_VALUES | row for row in store.iter_rows(query)]
