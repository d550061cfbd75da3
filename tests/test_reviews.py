"""Verdicts, undo, notes, the queue's order, exports and aggregates, without a service."""

import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from expost.data.reading import read_labelled, read_pool
from expost.data.records import Pair
from expost.decision_log import reviews, schema, sessions, traffic, verdicts
from expost.decision_log.store import DecisionLog
from expost.decision_log.verdicts import ConflictError, Reviewer, Verdict
from expost.errors import InputError
from support.console import build_record

CRITERIA = ("true", "kind")
REVIEWER = Reviewer("Agent 1", "desk")


@pytest.fixture
def store(log_location):
    return DecisionLog(log_location, create=True)


@pytest.fixture
def sqlite_store(tmp_path):
    return DecisionLog(str(tmp_path / "log.db"), create=True)


def append_record(store, *arguments, **columns):
    store.append([record := build_record(*arguments, **columns)])
    return record["id"]


def read_table(store, table):
    return list(store.iter_rows(table.select()))


def test_exactly_one_of_concurrent_verdicts_wins(store, log_location):
    decision_id = append_record(store, "0.99", spot_check=True)

    def settle(index):
        with suppress(ConflictError):
            verdict, reviewer = Verdict(correction=f"text\0{index}"), Reviewer(f"Agent {index}")
            verdicts.resolve_review(DecisionLog(log_location), decision_id, verdict, reviewer)
            return index

    with ThreadPoolExecutor(6) as executor:
        (winner,) = filter(None, executor.map(settle, range(1, 7)))
    record = store.get_record(decision_id)
    assert (record["reviewer"], record["correction"]) == (f"Agent {winner}", f"text\0{winner}")
    assert len(record["review_history"]) == len(read_table(store, schema.outbox)) == 1


def test_undo_reverts_the_verdict_everywhere_but_in_the_history(store):
    decision_id = append_record(store, "0.99", spot_check=True)
    before = store.get_record(decision_id)
    verdict = Verdict(approve=False, message="Sorry.", note="Wrong price.")
    first_time = verdicts.resolve_review(store, decision_id, verdict, REVIEWER)["reviewed"]
    assert read_table(store, schema.spot_checks)[0]["is_bad"] is True
    verdicts.undo_verdict(store, decision_id, Reviewer("Agent 2"), first_time)
    record = store.get_record(decision_id)
    assert record | {"review_history": None} == before
    assert [(e["event"], e["reviewer"], e["note"]) for e in record["review_history"]] == [
        ("rejected", "Agent 1", "Wrong price."),
        ("undone", "Agent 2", None),
    ]
    assert read_table(store, schema.spot_checks)[0]["is_bad"] is None
    with pytest.raises(ConflictError, match="no verdict"):
        verdicts.undo_verdict(store, decision_id, REVIEWER)
    verdicts.resolve_review(store, decision_id, Verdict(approve=True), Reviewer("Agent 3"))
    with pytest.raises(ConflictError, match="newer verdict, by Agent 3"):
        verdicts.undo_verdict(store, decision_id, REVIEWER, first_time)
    assert read_table(store, schema.spot_checks)[0]["is_bad"] is False
    assert len(read_table(store, schema.outbox)) == 3


@pytest.mark.parametrize(
    ("is_spot_check", "fields", "expected"),
    [
        (False, {"approve": True}, {"true": 1, "kind": 1}),
        (False, {"approve": False}, {}),
        (False, {"approve": False, "labels": {"true": False}}, {"true": 0}),
        (False, {"approve": False, "failed": ["true"]}, {"true": 0, "kind": 1}),
        (True, {"approve": False, "labels": {"true": False}}, {"true": 0, "kind": 1}),
        (True, {"correction": "better", "failed": ["kind"]}, {"true": 1, "kind": 0}),
        (True, {"approve": False}, "say which criteria"),
        (False, {"approve": False, "failed": ["tru"]}, "no criterion 'tru'"),
        (False, {"correction": " answer\n"}, "equals the original"),
        (False, {"correction": " "}, "correction"),
        (False, {"approve": True, "failed": ["true"]}, "needs a rejection"),
        (False, {"approve": True, "note": "x" * 2001}, "note"),
        (False, {"note": "no verdict"}, "set `approve`"),
    ],
)
def test_labels_of_a_verdict(sqlite_store, is_spot_check, fields, expected):
    scores = "0.99 0.99" if is_spot_check else "0.8 0.8"
    decision_id = append_record(sqlite_store, scores, criteria=CRITERIA, spot_check=is_spot_check)

    def settle():
        verdict = Verdict.parse(fields, "test")
        return verdicts.resolve_review(sqlite_store, decision_id, verdict, REVIEWER)

    if isinstance(expected, dict):
        assert settle()["labels"] == expected
    else:
        with pytest.raises(InputError, match=expected):
            settle()
        assert sqlite_store.get_record(decision_id)["review"] == "pending"


def test_history_is_capped_but_a_verdict_always_fits(sqlite_store, monkeypatch):
    monkeypatch.setattr(verdicts, "MAX_HISTORY_LENGTH", 1)
    decision_id = append_record(sqlite_store, "0.6")
    verdicts.add_note(sqlite_store, decision_id, "first", REVIEWER)
    with pytest.raises(InputError, match="at most 1 notes"):
        verdicts.add_note(sqlite_store, decision_id, "second", REVIEWER)
    verdicts.resolve_review(sqlite_store, decision_id, Verdict(approve=True), REVIEWER)


def test_feedback_never_becomes_the_label_of_a_spot_check(sqlite_store, cli):
    decision_id = append_record(sqlite_store, "0.99", spot_check=True)
    verdicts.add_feedback(sqlite_store, decision_id, "default", {"label": 0})
    (row,) = cli("review", "export", "--log", sqlite_store.name).rows
    assert (row["selected_by"], row["label"]) == ("feedback", 0)
    verdicts.resolve_review(sqlite_store, decision_id, Verdict(approve=True), REVIEWER)
    verdicts.add_feedback(sqlite_store, decision_id, "default", {"label": 0})
    (row,) = cli("review", "export", "--log", sqlite_store.name).rows
    assert (row["selected_by"], row["label"]) == ("spot_check", 1)


def test_commands_settle_reviews_and_export_training_data(sqlite_store, cli):
    def run(*arguments):
        return cli("review", *arguments, "--log", sqlite_store.name).rows

    spot_check = append_record(sqlite_store, "0.99 0.99", criteria=CRITERIA, spot_check=True)
    first, second = (append_record(sqlite_store, "0.8 0.8", q, criteria=CRITERIA) for q in "ab")
    assert [row["id"] for row in run("list")] == [first, second, spot_check]
    assert [row["id"] for row in run("list", "--offset", 1, "--limit", 1)] == [second]
    run("approve", second)
    run("undo", second)
    run("note", second, "Ask billing.")
    run("reject", first, "--failed", "kind", "--message", "We will call you.")
    run("correct", spot_check, "better", "--failed", "true", "--reviewer", "Agent 9")
    corrected, rejected = run("list", "--state", "settled")
    assert (corrected["reviewer"], rejected["message"]) == ("Agent 9", "We will call you.")
    assert run("list")[0]["history"][-1]["note"] == "Ask billing."

    data = read_labelled([run("export")])
    assert sorted(data.criteria) == sorted(CRITERIA)
    assert {item.label_source for item in data.items} == {"human"}
    shown, correction, pair, escalated = data.items
    assert (shown.selected_by, shown.labels) == ("spot_check", {"true": 0, "kind": 1})
    assert (correction.completion, correction.labels) == ("better", {"true": 1, "kind": 1})
    assert pair == Pair(shown.prompt, "better", "answer")
    assert [item.is_selection_biased for item in data.items] == [False, True, True, True]
    assert escalated.selected_by == "escalation"
    assert read_pool(run("export", "--selected-by", "spot_check"), CRITERIA)[0] == [shown]


def test_only_prompts_logged_under_keep_text_are_exported(sqlite_store, cli):
    for scores in ("0.6", "0.99", "0.6"):
        append_record(sqlite_store, scores, "left out")
    result = cli("review", "export", "--prompts", "--log", sqlite_store.name)
    assert result.code and "--keep-text" in result.err
    for scores in ("0.99", "0.6", "0.1"):
        append_record(sqlite_store, scores, scores, keep_text=True)
    rows = cli("review", "export", "--prompts", "--log", sqlite_store.name).rows
    assert rows == [{"prompt": [{"role": "user", "content": q}]} for q in ("0.99", "0.6", "0.1")]


def test_spot_checks_do_not_count_against_the_escalation_limit(store):
    append_record(store, "0.99", spot_check=True)
    assert [reviews.enqueue(store, build_record("0.6"), 1) for _ in range(2)] == [True, False]


def test_retention_keeps_only_pending_escalations_and_spot_check_outcomes(store, monkeypatch):
    monkeypatch.setattr("expost.decision_log.store.DELETE_ROW_COUNT", 2)
    pending, corrected = (append_record(store, "0.6") for _ in range(2))
    append_record(store, "0.99", user="secret", metadata={"secret": 1})
    append_record(store, "0.99", "secret", spot_check=True)
    verdicts.resolve_review(store, corrected, Verdict(correction="secret"), REVIEWER)
    assert [store.delete_expired(days=1e-12) for _ in range(2)] == [True, False]
    assert [record["id"] for record in store.iter_records()] == [pending]
    assert len(read_table(store, schema.spot_checks)) == 1
    assert read_table(store, schema.outbox) == []
    assert "secret" not in json.dumps([read_table(store, t) for t in schema.metadata.sorted_tables])


def test_concurrent_reviewers_claim_different_reviews(store, monkeypatch):
    decision_ids = [append_record(store, "0.6") for _ in range(4)]
    claims = [{"session": str(index), "reviewer": "Agent"} for index in range(5)]
    with ThreadPoolExecutor(5) as executor:
        claimed = list(executor.map(lambda c: sessions.claim_next_review(store, c, ""), claims))
    assert Counter(claimed) == Counter([*decision_ids, None])
    later = time.time() + sessions.CLAIM_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert sessions.claim_next_review(store, claims[0], decision_ids[0]) == decision_ids[1]


def test_traffic_is_summarized_by_bucket_and_policy(store, monkeypatch):
    append_record(store, "0.99", created=50, latency=9)
    append_record(store, "0.99", created=100, latency=1, tokens=10, out_of_distribution=True)
    append_record(store, "0.1", created=190, latency=3, tokens=30, out_of_distribution=False)
    append_record(store, "0.1", created=195, latency=7, policy="other")
    settled = append_record(store, "0.95", created=160, spot_check=True)
    append_record(store, "0.6", created=280)
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: 370.0)
        verdicts.resolve_review(store, settled, Verdict(approve=False), REVIEWER)

    period = traffic.Period(end=400, bucket_seconds=100, bucket_count=3)
    buckets = traffic.summarize_traffic(store, period, "main")
    assert [bucket.actions for bucket in buckets] == [{"show": 2, "refuse": 1}, {"escalate": 1}, {}]
    assert [bucket.backlog for bucket in buckets] == [1, 2, 1]
    names = ("latency", "tokens", "out_of_distribution", "is_bad", "expected_bad")
    assert list(map(buckets[0].get_mean, names)) == pytest.approx([2, 20, 0.5, 1, 0.05])
    assert (
        traffic.merge_buckets(traffic.summarize_traffic(store, period, None)).actions.total() == 5
    )
    assert traffic.sample_latencies(store, None, 100, 3) == [7, 3]
    sample = traffic.sample_records(store, "main", 2)
    assert {(record["created"], record["prompt"]) for record in sample} == {
        (190, None),
        (280, None),
    }

    monkeypatch.setattr(traffic, "MAX_SUMMARIZED_DECISIONS", 1)
    assert [bucket.start for bucket in traffic.summarize_traffic(store, period, None)] == [200, 300]
