import asyncio
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from expost import Policy
from expost.data.reading import read_labelled
from expost.data.records import Row
from expost.decision_log.reader import LogReader
from expost.decision_log.replay import replay_records
from expost.decision_log.reviews import list_pending
from expost.decision_log.store import DecisionLog
from expost.decision_log.writer import LogWriter
from expost.errors import NotFoundError
from support.mock_upstream import MockUpstream
from support.servers import wait_until
from support.serving import POLICY, serve


@pytest.fixture(scope="module")
def upstream():
    return MockUpstream()


def test_two_replicas_share_one_database(tmp_path, upstream, postgres_url):
    with (
        serve(tmp_path / "one", upstream.url, log=postgres_url) as one,
        serve(tmp_path / "two", upstream.url, log=postgres_url) as two,
        ThreadPoolExecutor(2) as executor,
    ):
        for replica in (one, two) * 5:
            path = f"/{replica.ask('0.6 doubt').id}"
            replies = executor.map(
                lambda server, path=path: server.review(path, approve=True), (one, two)
            )
            assert sorted(reply.status_code for reply in replies) == [200, 400]
            for server in (one, two):
                assert server.http.get(f"/v1/decisions{path}").json()["completion"] == "0.6 doubt"


def test_escalations_survive_a_kill_and_become_training_rows(tmp_path, upstream, log_location, cli):
    with serve(tmp_path, upstream.url, log=log_location) as served:
        first, second, third = (served.ask(f"0.6 doubt\0 {n}").id for n in range(3))
    with serve(tmp_path, upstream.url, log=log_location, keep_text=True) as served:
        assert [review["id"] for review in served.review().json()["data"]] == [first, second, third]
        assert served.http.get(f"/v1/decisions/{first}").json()["completion"] is None
        assert served.review(f"/{first}", approve=True).status_code == 200
        assert served.review(f"/{first}", approve=False).status_code == 400
        assert cli("review", "reject", second, "--log", log_location).code == 0
        outcomes = [
            served.http.get(f"/v1/decisions/{decision_id}").json()
            for decision_id in (first, second)
        ]
        assert [(outcome["review"], outcome["completion"]) for outcome in outcomes] == [
            ("approved", "0.6 doubt\0 0"),
            ("rejected", None),
        ]
        feedback = {"id": served.ask("0.99 sure").id, "labels": {"label": False}}
        assert served.http.post("/v1/feedback", json=feedback).json()["exportable"]
        assert (
            served.http.post("/v1/feedback", json=feedback | {"labels": {"x": 1}}).status_code
            == 400
        )
    exported = cli("review", "export", "--log", log_location).rows
    assert [row["selected_by"] for row in exported] == ["escalation", "escalation", "feedback"]
    assert read_labelled([exported]).items[2] == Row(
        [{"role": "user", "content": "0.99 sure"}], "0.99 sure", {"label": 0}
    )
    DecisionLog(log_location).delete_expired(days=1)
    assert len(list(DecisionLog(log_location).iter_records())) == 4
    DecisionLog(log_location).delete_expired(days=1e-9)
    assert [record["id"] for record in DecisionLog(log_location).iter_records()] == [third]
    assert [row["id"] for row in cli("review", "list", "--log", log_location).rows] == [third]


def test_two_replicas_share_one_bounded_queue(tmp_path, upstream, log_location):
    with (
        serve(tmp_path / "a", upstream.url, log=log_location, max_escalations=7) as one,
        serve(tmp_path / "b", upstream.url, log=log_location, max_escalations=7) as other,
        ThreadPoolExecutor(10) as executor,
    ):
        replies = list(executor.map(lambda served: served.ask("0.6"), [one, other] * 10))
        actions = [reply.expost["action"] for reply in replies]
        assert (actions.count("escalate"), actions.count("refuse")) == (7, 13)
        assert len(one.review().json()["data"]) == 7


def test_text_is_kept_only_for_escalations_and_only_for_the_owner(tmp_path, upstream):
    with serve(tmp_path, upstream.url) as served:
        for script in ("0.99 private", "0.1 private", "0.6 queued"):
            served.ask(script)
        files = list(tmp_path.glob("log.db*"))
        stored = b"".join(path.read_bytes() for path in files)
        assert b"queued" in stored and b"private" not in stored
        assert {path.stat().st_mode & 0o777 for path in files} == {0o600}


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_full_disk_loses_nothing_and_acknowledges_no_escalation(tmp_path, upstream):
    with serve(tmp_path, upstream.url) as served:
        original_limits = resource.prlimit(served.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(served.process.pid, resource.RLIMIT_FSIZE, (0, original_limits[1]))
        assert served.post("0.6").status_code == 503
        shown = served.ask("0.99")
        wait_until(lambda: served.http.get("/ready").status_code == 503)
        resource.prlimit(served.process.pid, resource.RLIMIT_FSIZE, original_limits)
        wait_until(lambda: served.http.get("/ready").status_code == 200)
        assert served.http.get(f"/v1/decisions/{shown.id}").json()["action"] == "show"
        assert served.post("0.6").status_code == 200


def test_replay(tmp_path, upstream, cli):
    policy = POLICY.replace("wave: 4", "wave: 1")
    with serve(tmp_path, upstream.url, policy) as served:
        for script in ("0.999", "0.1", "0.85"):
            served.ask(script)
    records = list(DecisionLog(str(tmp_path / "log.db")).iter_records())
    logged_policy = Policy.load(tmp_path / "policy.yaml")
    unchanged = replay_records(records, logged_policy)
    assert unchanged.actions == {(action, action): 1 for action in ("show", "refuse", "escalate")}
    assert unchanged.samples_logged == unchanged.samples_replayed
    assert (
        replay_records(
            records, logged_policy.replace(costs={"bad": 4, "refuse": 2, "sample": 1})
        ).actions["escalate", "show"]
        == 1
    )
    assert (
        replay_records(records, logged_policy.replace(selection="best_of_n")).needs_more_candidates
        == 1
    )
    assert replay_records(records, logged_policy.replace(rules=[{"min_length": 1}])).needs_text == 3
    assert (
        "3 of 3"
        in cli("replay", "--policy", tmp_path / "policy.yaml", "--log", tmp_path / "log.db").out
    )


@contextmanager
def lock_database(location):
    with DecisionLog(location).transaction() as connection:
        is_sqlite = connection.dialect.name == "sqlite"
        connection.exec_driver_sql("BEGIN IMMEDIATE" if is_sqlite else "LOCK expost_decisions")
        yield


def test_a_locked_database_gives_503_and_shutdown_loses_nothing(tmp_path, upstream, log_location):
    settings = {"log": log_location, "spill_directory": tmp_path / "spill"}
    with serve(tmp_path, upstream.url, **settings) as served, lock_database(log_location):
        readiness = served.http.get("/ready")
        assert (readiness.status_code, readiness.json()["log"]) == (503, False)
        assert served.post("0.6").status_code == 503
        shown = served.ask("0.99")
        assert served.http.get(f"/v1/decisions/{shown.id}").json()["action"] == "show"
        served.process.terminate()
        assert served.process.wait(30) == 0
    (spill_file,) = (tmp_path / "spill").iterdir()
    assert spill_file.stat().st_mode & 0o777 == 0o600
    LogWriter(DecisionLog(log_location), tmp_path / "spill")
    assert [record["id"] for record in DecisionLog(log_location).iter_records()] == [shown.id]
    assert not spill_file.exists()


def test_lost_decisions_give_a_nonzero_exit_status(tmp_path, upstream):
    settings = {"spill_directory": tmp_path / "policy.yaml" / "unwritable"}
    log_location = str(tmp_path / "log.db")
    with serve(tmp_path, upstream.url, **settings) as served, lock_database(log_location):
        served.ask("0.99")
        served.process.terminate()
        assert served.process.wait(30) == 1
    assert "1 decisions are lost" in (tmp_path / "stderr").read_text()


def test_a_hung_write_times_out_and_is_spilled(tmp_path, monkeypatch):
    monkeypatch.setattr("expost.decision_log.writer.CALL_TIMEOUT_SECONDS", 0.1)
    store, released = DecisionLog(str(tmp_path / "log.db"), create=True), threading.Event()
    monkeypatch.setattr(store, "append", lambda _: released.wait(30))
    writer = LogWriter(store)
    writer.append({"id": "hung"})
    assert not asyncio.run(writer.is_up())
    asyncio.run(writer.close())
    released.set()
    assert [path.read_text() for path in tmp_path.glob("*.jsonl")] == ['{"id": "hung"}\n']


def make_minimal_record(decision_id):
    text_columns = ("caller", "policy", "policy_version", "scorer_version", "action", "reason")
    record = {"id": decision_id, "created": 0.0, "observed": False, "search": {}}
    return record | dict.fromkeys(text_columns, "text")


def test_reads_do_not_wait_for_a_hung_write(log_location, monkeypatch):
    store = DecisionLog(log_location, create=True)
    store.append([make_minimal_record("committed")])
    started, released = threading.Event(), threading.Event()
    monkeypatch.setattr(store, "append", lambda _: (started.set(), released.wait(30)))
    writer = LogWriter(store)
    reader = LogReader(writer)

    async def read_during_write():
        writer.append(make_minimal_record("buffered"))
        write = asyncio.create_task(writer.is_up())
        await asyncio.to_thread(started.wait, 30)
        for decision_id in ("committed", "buffered"):
            assert (await reader.get_record(decision_id, "text"))["id"] == decision_id
            with pytest.raises(NotFoundError):
                await reader.get_record(decision_id, "another caller")
        assert await reader.call(list_pending, store) == []
        released.set()
        await write

    asyncio.run(read_during_write())


@pytest.mark.parametrize("line", ["{", "[]", "{}", '{"id": "a"}', '{"id": "a", "unknown": 1}'])
def test_an_invalid_spill_file_is_kept(tmp_path, line):
    path = tmp_path / "log.db.spill-0.jsonl"
    path.write_text(line)
    LogWriter(DecisionLog(str(tmp_path / "log.db"), create=True))
    assert path.exists()
