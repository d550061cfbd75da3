"""The console's pages on a large log, and what they cost an escalation. docs/performance.md.

Usage: benchmarks/console.py [sqlite|postgres] [DECISION_COUNT]

The log is written in format version 1 and then migrated. Its decisions span six days, so that the
default overview adds up all of them.
"""

import os
import random
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import psutil
import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from common import WORK_DIRECTORY, choose_size, format_median_range, time_call

from expost.decision_log import migrations, schema
from expost.decision_log.store import SPOT_CHECK_COLUMNS, DecisionLog
from support import servers
from support.console import ConsoleClient, build_record
from support.mock_upstream import MockUpstream
from support.serving import serve

DECISION_COUNT = choose_size(1_000_000, 2000)
TEMPLATE_COUNT = 1000
SPAN_SECONDS = 6 * 86_400
PENDING_COUNT = 900
SPOT_CHECK_SHARE = 0.02
REPEAT_COUNT = choose_size(5, 1)
ESCALATION_COUNT = choose_size(60, 3)
WHAT_IF_PATH = "/console/what-if?bad=5&refuse=2&escalate=0.8&sample=0.02"


def write_version_1_log(url, decision_count):
    """Route `TEMPLATE_COUNT` requests, and copy them in SQL with new ids and times."""
    rng, engine = random.Random(0), sa.create_engine(url)
    templates = []
    for index in range(TEMPLATE_COUNT):
        record = build_record(f"{rng.betavariate(8, 0.3):.3f}", "question " * 40, "answer " * 60)
        templates.append(record | {"created": index, "review": record["review"] and "approved"})
    with engine.begin() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(migrations.SCRIPT_DIRECTORY))
        command.upgrade(config, "1")
        names = [
            column["name"] for column in sa.inspect(connection).get_columns("expost_decisions")
        ]
        columns = [sa.Column(name, schema.decisions.c[name].type) for name in names]
        source = sa.Table("templates", sa.MetaData(), *columns, prefixes=["TEMPORARY"])
        source.create(connection)
        connection.execute(source.insert(), [{n: row[n] for n in names} for row in templates])
        offset, step = sa.bindparam("offset", type_=sa.Double), SPAN_SECONDS / decision_count
        changes = {
            "id": source.c.id + sa.bindparam("suffix", type_=sa.String),
            "created": source.c.created * step + offset,
        }
        copies = sa.select(*(changes.get(name, source.c[name]) for name in names))
        statement = sa.table("expost_decisions", *map(sa.column, names)).insert()
        start_time = time.time() - SPAN_SECONDS
        for index in range(0, decision_count, TEMPLATE_COUNT):
            parameters = {"suffix": f"-{index}", "offset": start_time + index * step}
            connection.execute(statement.from_select(names, copies), parameters)
    engine.dispose()


def fill_new_columns(store):
    """Give every decision the values that version 2 logs, and add spot checks and a backlog."""
    decisions = schema.decisions
    with store.transaction() as connection:
        shown_ids = sa.select(decisions.c.id).where(decisions.c.action == "show")
        first_ids = connection.scalars(shown_ids.order_by("created").limit(TEMPLATE_COUNT)).all()
        template_ids = [name[:41] for name in first_ids[: int(SPOT_CHECK_SHARE * TEMPLATE_COUNT)]]
        is_checked = sa.func.substr(decisions.c.id, 1, 41).in_(template_ids)
        values = {"latency": 0.5 + decisions.c.probability, "tokens": 120}
        connection.execute(decisions.update().values(**values, out_of_distribution=False))
        sample = build_record("0.99", spot_check=True)
        values = {name: sample[name] for name in ("prompt", "completions", "spot_check")}
        values |= {"review": "approved", "reviewed": decisions.c.created + 600}
        connection.execute(decisions.update().where(is_checked).values(values))
        outcomes = sa.select(*decisions.c["id", "reviewed", *SPOT_CHECK_COLUMNS], sa.false())
        names = ["decision_id", "updated", *SPOT_CHECK_COLUMNS, "is_bad"]
        outcomes = outcomes.where(decisions.c.reviewed.is_not(None), decisions.c.spot_check)
        connection.execute(schema.spot_checks.insert().from_select(names, outcomes))
    pending = build_record("0.6", "question " * 40, "answer " * 60)
    store.append([pending | {"id": f"pending-{index}"} for index in range(PENDING_COUNT)])
    if not store.is_sqlite:
        # What autovacuum does in a running database.
        with store.engine.execution_options(isolation_level="AUTOCOMMIT").connect() as connection:
            connection.exec_driver_sql("VACUUM ANALYZE")


def load_page(console, path):
    seconds, reply = time_call(console.get, path)
    assert reply.status_code == 200, (path, reply.status_code)
    return seconds


def measure_escalations(service, console=None, path=None):
    """Return the milliseconds of escalations, while `console` reloads `path` without a pause."""
    is_done = threading.Event()

    def reload_page():
        while console and not is_done.is_set():
            load_page(console, path)

    (thread := threading.Thread(target=reload_page)).start()
    milliseconds = []
    for _ in range(ESCALATION_COUNT):
        seconds, reply = time_call(service.post, "0.6")
        assert reply.json()["expost"]["action"] == "escalate"
        milliseconds.append(1000 * seconds)
        time.sleep(0.02)
    is_done.set()
    thread.join()
    return milliseconds


def find_server_processes(service, store):
    """Return the service's process, and PostgreSQL's main one."""
    processes = [psutil.Process(service.process.pid)]
    if not store.is_sqlite:
        with store.transaction() as connection:
            backend_pid = connection.scalar(sa.select(sa.func.pg_backend_pid()))
            processes.append(psutil.Process(backend_pid).parent())
    return processes


def read_cpu_seconds(processes):
    """Return the CPU time of `processes`, and of their running and finished children."""
    seconds = 0.0
    for parent in processes:
        for process in (parent, *parent.children()):
            with suppress(psutil.NoSuchProcess):
                seconds += sum(process.cpu_times()[:4])
    return seconds


def measure_console(service, processes):
    console = ConsoleClient(service.url)
    paths = {
        "queue": "/console",
        "queue, last page": "/console?page=999999",
        "done, last page": "/console?state=settled&page=999999",
        "one review": "/console/reviews/pending-0",
        "overview": "/console/overview",
        "overview, one policy, all time": "/console/overview?policy=main&period=all",
        "overview, unused policy": "/console/overview?policy=unused",
        "what-if": WHAT_IF_PATH,
        "what-if, unused policy": f"{WHAT_IF_PATH}&policy=unused",
    }
    for name, path in paths.items():
        cpu_start = read_cpu_seconds(processes)
        seconds = [load_page(console, path) for _ in range(REPEAT_COUNT)]
        cpu_seconds = (read_cpu_seconds(processes) - cpu_start) / REPEAT_COUNT
        print(f"{name}: {format_median_range(seconds)} s, CPU {cpu_seconds:.2f} s", flush=True)
    for name in ("nothing", "queue", "overview", "what-if"):
        arguments = (console, paths[name]) if name in paths else ()
        median, tail = np.quantile(measure_escalations(service, *arguments), [0.5, 0.95])
        print(f"escalation beside {name}: median {median:.0f} ms, p95 {tail:.0f} ms", flush=True)


def main(database="sqlite", decision_count=DECISION_COUNT):
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=WORK_DIRECTORY)))
        url = f"sqlite:///{directory}/log.db"
        if database == "postgres":
            url = stack.enter_context(servers.run_postgres(servers.find_initdb())) + "/postgres"
        write_version_1_log(url, int(decision_count))
        seconds, store = time_call(DecisionLog, url, True)
        print(
            f"{database}, {int(decision_count):,} decisions. Migration: {seconds:.1f} s", flush=True
        )
        fill_new_columns(store)
        store.engine.dispose()
        (directory / "keys.yaml").write_text(
            "keys: {app: {env: EXPOST_API_KEY, policies: [main]}, "
            "desk: {env: EXPOST_REVIEW_KEY, review: true}}"
        )
        settings = {
            "log": url,
            "keys": directory / "keys.yaml",
            "policies": dict.fromkeys(["main", "unused"], directory / "policy.yaml"),
            "max_escalations": 10_000,
        }
        service = stack.enter_context(serve(directory, MockUpstream().url, **settings))
        measure_console(service, find_server_processes(service, store))
        print(f"Load average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    main(*sys.argv[1:])
