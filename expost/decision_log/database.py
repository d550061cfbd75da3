"""Connections to the decision log, in SQLite or PostgreSQL."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import orjson
import sqlalchemy as sa

from expost.decision_log import schema
from expost.errors import InputError, LogError, get_first_line, make_missing_extra_error

LOCK_TIMEOUT_SECONDS = 2
# How long a starting replica waits for another one's migration.
MIGRATION_LOCK_TIMEOUT_SECONDS = 600
# An arbitrary key for PostgreSQL's advisory lock.
MIGRATION_LOCK_KEY = 0x6578706F
# These close a connection to a host that has stopped responding.
POSTGRES_OPTIONS = {
    "connect_timeout": 10,
    "tcp_user_timeout": 10_000,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
}
INVALID_LOCATION_MESSAGE = "the log must be a file, or postgresql://USER@HOST/NAME."


class Database:
    """A connection pool to a decision log.

    Args:
        location: A SQLite path or a SQLAlchemy URL.
        create: Create or migrate the tables if necessary. Otherwise, opening writes nothing.

    Raises:
        InputError: The log is missing, unreachable or of a later format version.
    """

    def __init__(self, location: str, create: bool = False):
        url = _parse_location(location)
        self.is_sqlite = url.get_backend_name() == "sqlite"
        self.name = str(url.database or "") if self.is_sqlite else str(url.set(query={}))
        try:
            self.engine = _create_engine(url, create)
        except ModuleNotFoundError:
            raise make_missing_extra_error("postgres") from None
        except sa.exc.ArgumentError:
            raise InputError(INVALID_LOCATION_MESSAGE) from None
        self._sets_lock_timeout = create and not self.is_sqlite
        try:
            self.format_version = self._read_format_version(create)
            if create:
                self.migrate()
        except LogError as error:
            raise InputError(str(error)) from None
        self._check_format_version()

    def check_writable(self) -> None:
        """Take the locks that a write needs, and change nothing.

        Raises:
            LogError: The database is locked, read-only or unreachable.
        """
        with self.transaction() as connection:
            schema.acquire_write_lock(connection)
            connection.execute(schema.decisions.delete().where(sa.false()))
            connection.rollback()

    @contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        """Yield a connection of the caller's own, and commit on success.

        Raises:
            LogError: A statement or the commit failed.
        """
        with self._translate_errors(), self.engine.begin() as connection:
            if self._sets_lock_timeout:
                _set_lock_timeout(connection, LOCK_TIMEOUT_SECONDS)
            yield connection

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (sa.exc.StatementError, sa.exc.TimeoutError, sqlite3.Error) as error:
            cause = get_first_line(getattr(error, "orig", error))
            raise LogError(f"can't use the decision log {self.name}: {cause}") from None

    def migrate(self) -> None:
        """Create the tables, or bring them to the current format version if they are older.

        Raises:
            LogError: The migration failed, and changed nothing.
        """
        if not _is_outdated(self.format_version):
            return
        # Imported late, since Alembic is slow to import.
        from expost.decision_log.migrations import upgrade_schema

        with self.transaction() as connection:
            _acquire_migration_lock(connection)
            # Another replica may have migrated the log while this one waited for the lock.
            if _is_outdated(version := schema.read_format_version(connection)):
                upgrade_schema(connection, version)
            version = schema.read_format_version(connection)
        self.format_version = version
        # Discards the connection, which has the migration's lock timeout.
        self.engine.dispose()

    def _read_format_version(self, create: bool) -> int | None:
        with self._translate_errors():
            if create and self.is_sqlite:
                _enable_write_ahead_log(self.name)
            with self.engine.connect() as connection:
                return schema.read_format_version(connection)

    def _check_format_version(self) -> None:
        if self.format_version is None:
            raise InputError(f"{self.name} holds no decision log. `expost serve` writes one.")
        if self.format_version > schema.FORMAT_VERSION:
            raise InputError(
                f"{self.name} has format version {self.format_version}, and this release uses "
                f"version {schema.FORMAT_VERSION}. Upgrade expost to read it."
            )


def _parse_location(location: str) -> sa.URL:
    if "://" not in location:
        return sa.URL.create("sqlite", database=location)
    try:
        return sa.make_url(location)
    except sa.exc.ArgumentError, ValueError:
        raise InputError(INVALID_LOCATION_MESSAGE) from None


def _is_outdated(version: int | None) -> bool:
    return version is None or version < schema.FORMAT_VERSION


def _create_engine(url: sa.URL, create: bool) -> sa.Engine:
    options: dict[str, Any] = {
        "hide_parameters": True,
        "json_serializer": lambda value: orjson.dumps(value).decode(),
        "json_deserializer": orjson.loads,
    }
    if url.get_backend_name() != "sqlite":
        return sa.create_engine(url, pool_pre_ping=True, connect_args=POSTGRES_OPTIONS, **options)
    path = Path(url.database or "")
    if create:
        # SQLite gives its journal the same permissions.
        path.touch(0o600)
        path.chmod(0o600)
        options["connect_args"] = {"timeout": LOCK_TIMEOUT_SECONDS}
    elif not path.is_file():
        raise InputError(f"{path}: no such decision log. `expost serve` writes one.")
    elif _is_closed_and_read_only(path):
        # Otherwise SQLite creates its `-wal` and `-shm` files even to read.
        url = url.set(database=path.resolve().as_uri(), query={"immutable": "1", "uri": "true"})
    engine = sa.create_engine(url, **options)

    @sa.event.listens_for(engine, "connect")
    def configure_connection(connection: Any, _: Any) -> None:
        connection.execute("PRAGMA synchronous=FULL")
        connection.execute("PRAGMA secure_delete=ON")

    return engine


def _is_closed_and_read_only(path: Path) -> bool:
    path = path.resolve()
    is_writable = os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)
    return not is_writable and not Path(f"{path}-wal").exists()


def _enable_write_ahead_log(path: str) -> None:
    """Switch the file to WAL mode, in which reads and a write don't block each other."""
    deadline = time.monotonic() + MIGRATION_LOCK_TIMEOUT_SECONDS
    with closing(sqlite3.connect(path)) as connection:
        while True:
            try:
                connection.execute("PRAGMA journal_mode=WAL")
                return
            except sqlite3.OperationalError as error:
                # When two processes switch at once, SQLite fails one without waiting.
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
            time.sleep(0.01)


def _set_lock_timeout(connection: sa.Connection, seconds: int) -> None:
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql(f"PRAGMA busy_timeout={1000 * seconds}")
    else:
        connection.exec_driver_sql(f"SET LOCAL lock_timeout='{seconds}s'")


def _acquire_migration_lock(connection: sa.Connection) -> None:
    _set_lock_timeout(connection, MIGRATION_LOCK_TIMEOUT_SECONDS)
    if connection.dialect.name == "sqlite":
        # Also makes the DDL transactional: the driver opens no transaction for it.
        connection.exec_driver_sql("BEGIN IMMEDIATE")
    else:
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(MIGRATION_LOCK_KEY)))
