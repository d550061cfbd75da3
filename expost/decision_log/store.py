"""Insert, read, update and delete the records of the decision log."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from expost.decision_log import schema
from expost.decision_log.database import Database
from expost.decision_log.records import Record
from expost.decision_log.schema import decisions
from expost.errors import NotFoundError

DAY_SECONDS = 86_400
FETCH_ROW_COUNT = 1000
DELETE_ROW_COUNT = 1000
DEFAULT_VALUES = dict.fromkeys(decisions.columns.keys()) | {"spot_check": False}
SPOT_CHECK_COLUMNS = ("created", "policy", "policy_version", "scorer_version", "probability")
IS_PENDING_ESCALATION = (decisions.c.review == "pending") & (decisions.c.spot_check == sa.false())


def require_record(record: Record | None, decision_id: str, caller: str | None) -> Record:
    """Return `record`. Raises `NotFoundError` if it is None or belongs to another `caller`."""
    if record is None or caller not in (None, record["caller"]):
        raise NotFoundError(f"there is no decision {decision_id!r:.80}.")
    return record


def complete_record(record: Record) -> Record:
    """Return `record` with every column. A spill file of format version 1 lacks some."""
    token_counts = record.get("search", {}).get("tokens")
    tokens = sum(token_counts) if token_counts and None not in token_counts else None
    return DEFAULT_VALUES | {"tokens": tokens} | record


def insert_records(connection: sa.Connection, records: Sequence[Record]) -> None:
    """Insert `records`, and an outcome row for each spot check among them."""
    rows = list(map(complete_record, records))
    connection.execute(decisions.insert(), rows)
    spot_checks = []
    for row in rows:
        if row["spot_check"] and not row["observed"]:
            values = {name: row[name] for name in SPOT_CHECK_COLUMNS}
            spot_checks.append(values | {"decision_id": row["id"], "updated": row["created"]})
    if spot_checks:
        connection.execute(schema.spot_checks.insert(), spot_checks)


def read_record(connection: sa.Connection, decision_id: str, lock: bool = False) -> Record | None:
    """Return the record with `decision_id`. `lock` blocks its other writers until the commit."""
    # PostgreSQL rejects a NUL in a parameter.
    if not decision_id.isprintable():
        return None
    has_id = decisions.c.id == decision_id
    if lock:
        # SQLite has no SELECT FOR UPDATE.
        connection.execute(decisions.update().where(has_id).values(reason=decisions.c.reason))
    row = connection.execute(decisions.select().where(has_id)).mappings().first()
    return dict(row) if row else None


class DecisionLog(Database):
    """One record per routed request. Every method blocks, and raises `LogError` on failure."""

    def append(self, records: Sequence[Record]) -> None:
        """Insert `records` in one transaction."""
        with self.transaction() as connection:
            insert_records(connection, records)

    def append_missing(self, records: Sequence[Record]) -> None:
        """Insert the `records` whose ids are new. A commit that seemed to fail may be stored."""
        ids = [record["id"] for record in records]
        with self.transaction() as connection:
            query = sa.select(decisions.c.id).where(decisions.c.id.in_(ids))
            stored_ids = set(connection.scalars(query))
        if missing := [record for record in records if record["id"] not in stored_ids]:
            self.append(missing)

    def get_table(self) -> sa.FromClause:
        """Return the decisions table. For a log that isn't migrated, a query with its columns."""
        if self.format_version == schema.FORMAT_VERSION:
            return decisions
        with self.transaction() as connection:
            stored_columns = sa.inspect(connection).get_columns(decisions.name)
        stored_names = {column["name"] for column in stored_columns}
        is_settled = decisions.c.review != "pending"
        defaults: dict[str, sa.ColumnElement[Any]] = {
            "spot_check": sa.cast(sa.false(), sa.Boolean),
            "reviewed": sa.case((is_settled, decisions.c.created)),
        }
        columns: list[sa.ColumnElement[Any]] = []
        for name, column in decisions.columns.items():
            default = defaults.get(name, sa.cast(sa.null(), column.type))
            columns.append(column if name in stored_names else default.label(name))
        return sa.select(*columns).subquery()

    def iter_rows(self, query: sa.Select[Any]) -> Iterator[Record]:
        """Yield the rows of `query`, fetched in batches."""
        with self.transaction() as connection:
            rows = connection.execute(query, execution_options={"yield_per": FETCH_ROW_COUNT})
            column_names = list(rows.keys())
            for row in rows:
                yield dict(zip(column_names, row, strict=True))

    def iter_records(self) -> Iterator[Record]:
        """Yield every record, oldest first."""
        table = self.get_table()
        return self.iter_rows(table.select().order_by(table.c.created))

    def get_record(self, decision_id: str, caller: str | None = None) -> Record:
        """Return the record with `decision_id`.

        Raises:
            NotFoundError: There is none, or `caller` is given and did not make the request.
        """
        with self.transaction() as connection:
            return require_record(read_record(connection, decision_id), decision_id, caller)

    def delete_expired(self, days: float) -> bool:
        """Delete a batch of the rows older than `days`, except pending escalations.

        Returns:
            Whether more may remain. Batches keep the write lock short.
        """
        cutoff = time.time() - days * DAY_SECONDS
        is_kept = sa.func.coalesce(IS_PENDING_ESCALATION, False)
        expired_keys = [
            (decisions.c.id, (decisions.c.created < cutoff) & ~is_kept),
            (schema.outbox.c.id, schema.outbox.c.created < cutoff),
            (schema.shadow_scores.c.decision_id, schema.shadow_scores.c.created < cutoff),
        ]
        has_more = False
        with self.transaction() as connection:
            for key, is_expired in expired_keys:
                batch = sa.select(key).where(is_expired).limit(DELETE_ROW_COUNT)
                # PostgreSQL tests `is_expired` again on a row that an undo has just changed.
                statement = key.table.delete().where(key.in_(batch.correlate(None)), is_expired)
                has_more |= connection.execute(statement).rowcount == DELETE_ROW_COUNT
        return has_more
