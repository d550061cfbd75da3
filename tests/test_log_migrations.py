"""Creation, migration and read-only use of the decision log, on SQLite and PostgreSQL."""

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from expost.decision_log import migrations, reviews, schema
from expost.decision_log.spill import SpillFiles
from expost.decision_log.store import DecisionLog
from expost.errors import InputError

STORED = Path(__file__).with_name("stored")
NEXT_REVISION = """
import sqlalchemy as sa
from alembic import op

revision, down_revision = "{version}", "{previous_version}"

def upgrade():
    op.add_column("expost_decisions", sa.Column("added", sa.Text))
    {last_statement}
"""


def read_rows(location):
    """Return every decision, without `DecisionLog`."""
    engine = sa.create_engine(location if "://" in location else f"sqlite:///{location}")
    with engine.connect() as connection:
        table = sa.Table("expost_decisions", sa.MetaData(), autoload_with=connection)
        rows = connection.execute(table.select().order_by(table.c.id)).mappings().all()
    engine.dispose()
    return [dict(row) for row in rows]


@pytest.fixture
def stored_log(log_location, tmp_path):
    """The tables and rows that release 0.1.0 wrote, in either database."""
    path = str(shutil.copy(STORED / "expost.db", tmp_path / "stored.db"))
    if "://" not in log_location:
        return path
    metadata = sa.MetaData()
    source, target = sa.create_engine(f"sqlite:///{path}"), sa.create_engine(log_location)
    metadata.reflect(source)
    with source.connect() as reading, target.begin() as writing:
        for table in metadata.tables.values():
            rows = reading.execute(table.select()).mappings().all()
            for column in table.columns:
                column.type = column.type.as_generic()
            table.create(writing)
            writing.execute(table.insert(), [dict(row) for row in rows])
    source.dispose()
    target.dispose()
    return log_location


@pytest.fixture
def add_revision(tmp_path, monkeypatch):
    """Return a function that simulates a later release, whose revision adds a column."""

    def add(last_statement=""):
        directory = shutil.copytree(migrations.SCRIPT_DIRECTORY, tmp_path / "migrations")
        version = schema.FORMAT_VERSION + 1
        source = NEXT_REVISION.format(
            version=version, previous_version=version - 1, last_statement=last_statement
        )
        (directory / "versions" / "next.py").write_text(source)
        monkeypatch.setattr(migrations, "SCRIPT_DIRECTORY", directory)
        monkeypatch.setattr(schema, "FORMAT_VERSION", version)

    return add


def open_concurrently(location, replica_count=6):
    with ThreadPoolExecutor(replica_count) as executor:
        return list(executor.map(lambda _: DecisionLog(location, True), range(replica_count)))


def test_migrations_produce_the_declared_schema(log_location):
    head = ScriptDirectory(migrations.SCRIPT_DIRECTORY).get_current_head()
    assert head == str(schema.FORMAT_VERSION)
    with DecisionLog(log_location, create=True).transaction() as connection:
        options = {"version_table": "expost_alembic_version"}
        context = MigrationContext.configure(connection, opts=options)
        assert compare_metadata(context, schema.metadata) == []


def test_concurrent_starts_create_the_log_once(log_location):
    with open_concurrently(log_location)[0].transaction() as connection:
        assert connection.execute(schema.log_format.select()).all() == [(schema.FORMAT_VERSION,)]


def assert_values_kept(records, expected):
    records = sorted(records, key=lambda record: record["id"])
    assert (
        expected
        and [{name: record[name] for name in expected[0]} for record in records] == expected
    )


def test_version_1_log_is_migrated_with_all_rows(stored_log):
    expected = read_rows(stored_log)
    store = DecisionLog(stored_log, create=True)
    records = list(store.iter_records())
    assert_values_kept(records, expected)
    assert {(record["tokens"], record["spot_check"]) for record in records} == {(12, False)}
    (settled,) = map(reviews.describe_review, reviews.list_records(store, "settled"))
    assert (settled["review"], settled["reviewer"], settled["reviewed"]) == ("approved", None, None)


def test_version_1_log_is_read_unchanged_and_migrated_by_a_verdict(stored_log, cli):
    expected = read_rows(stored_log)
    assert_values_kept(DecisionLog(stored_log).iter_records(), expected)
    (pending,) = cli("review", "list", "--log", stored_log).rows
    (exported,) = cli("review", "export", "--log", stored_log).rows
    (settled,) = cli("review", "list", "--state", "settled", "--log", stored_log).rows
    assert (exported["selected_by"], settled["review"]) == ("escalation", "approved")
    assert read_rows(stored_log) == expected
    assert cli("review", "approve", pending["id"], "--log", stored_log).code == 0
    assert DecisionLog(stored_log).format_version == schema.FORMAT_VERSION
    assert len(cli("review", "export", "--log", stored_log).rows) == 2


def test_version_1_spill_file_is_ingested(stored_log, tmp_path):
    spilled = [row | {"id": f"spilled-{row['id']}"} for row in read_rows(stored_log)]
    store = DecisionLog(stored_log, create=True)
    SpillFiles(store, tmp_path).write(spilled)
    SpillFiles(store, tmp_path).ingest()
    assert_values_kept([store.get_record(record["id"]) for record in spilled], spilled)


def test_concurrent_starts_migrate_a_version_1_log_once(stored_log, add_revision):
    expected = [row | {"added": None} for row in read_rows(stored_log)]
    add_revision()
    open_concurrently(stored_log)
    assert_values_kept(read_rows(stored_log), expected)


def test_failed_migration_changes_nothing(stored_log, add_revision):
    expected = read_rows(stored_log)
    add_revision('op.execute("SELECT * FROM missing_table")')
    with pytest.raises(InputError, match="missing_table"):
        DecisionLog(stored_log, create=True)
    assert read_rows(stored_log) == expected


@pytest.mark.parametrize("create", [False, True])
def test_log_of_a_later_release_is_refused(log_location, create):
    with DecisionLog(log_location, create=True).transaction() as connection:
        connection.execute(schema.log_format.update().values(version=99))
    with pytest.raises(InputError, match=r"format version 99.*Upgrade expost"):
        DecisionLog(log_location, create)


def test_missing_log_is_reported(log_location):
    with pytest.raises(InputError, match=r"decision log\. `expost serve` writes one"):
        DecisionLog(log_location)


def test_reading_postgres_needs_no_write_access(postgres_url, cli):
    DecisionLog(postgres_url, create=True)
    read_only_url = f"{postgres_url}?options=-cdefault_transaction_read_only%3Don"
    assert cli("review", "list", "--log", read_only_url).rows == []


def test_reading_sqlite_needs_no_write_access_and_no_alembic():
    script = (
        "import os, sys, urllib.request\n"
        "import expost.decision_log.replay, sqlalchemy.dialects.sqlite\n"
        "from expost.decision_log import reviews, store\n"
        # File permissions don't apply to root. Another user may be unable to import modules.
        "if os.geteuid() == 0: os.setuid(65534)\n"
        "print(len(reviews.list_pending(store.DecisionLog(sys.argv[1]))), 'alembic' in sys.modules)"
    )
    with tempfile.TemporaryDirectory(suffix=" #1") as directory:
        path = shutil.copy(STORED / "expost.db", directory)
        DecisionLog(path, create=True).engine.dispose()
        os.chmod(path, 0o444)
        os.chmod(directory, 0o555)
        output = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    assert output.split() == ["1", "False"]
