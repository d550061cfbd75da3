"""The confidence sequence, the drift tests, and the monitor and the outbox on a log."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from expost.decision_log import verdicts
from expost.decision_log.store import DecisionLog
from expost.decision_log.verdicts import Reviewer, Verdict
from expost.monitoring import confidence, drift, outbox
from expost.monitoring.monitor import Monitor, MonitoredPolicy
from expost.monitoring.queries import Versions
from expost.monitoring.risk import assess_risk

VERSIONS = Versions("policy-1", "scorer-1")
REVIEWER = Reviewer("reviewer")


def test_false_alarms_are_rare_and_a_jump_after_a_long_good_run_is_caught():
    rng = np.random.default_rng(0)
    risks = np.repeat([0.05, 0.15], [10_000, 1000])
    ends = [confidence.find_exceedance(rng.random(11_000) < risks, 0.05).end for _ in range(200)]
    delays = np.array(ends) - 10_000
    assert (delays <= 0).mean() <= 0.05
    assert np.median(delays[delays > 0]) <= 200


def test_the_prior_on_the_change_index_sums_to_one():
    total = np.exp(confidence._compute_log_start_weights(np.arange(2_000_000))).sum()
    assert 0.99 < total <= 1


def test_the_interval_covers_a_changing_average_at_all_times():
    rng, miss_count = np.random.default_rng(0), 0
    risks = np.repeat([0.02, 0.3, 0.1], 300)
    for _ in range(40):
        outcomes = (rng.random(len(risks)) < risks).astype(float)
        estimates = {end: assess_risk(outcomes[:end], None).estimate for end in range(30, 901, 30)}
        miss_count += not all(
            estimate["lower"] <= risks[:end].mean() <= estimate["upper"]
            for end, estimate in estimates.items()
        )
    assert miss_count <= 2
    assert estimates[900]["upper"] - estimates[900]["lower"] < 0.1


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=60))
def test_skipping_any_items_only_widens_the_interval_and_adds_no_alarm(items):
    outcomes = np.array([is_bad for is_bad, _ in items] + [False], dtype=float)
    is_skipped = np.array([is_skipped for _, is_skipped in items] + [False])
    complete = assess_risk(outcomes, 0.3)
    partial = assess_risk(np.where(is_skipped, np.nan, outcomes), 0.3)
    assert partial.estimate["lower"] <= complete.estimate["lower"] + 1e-9
    assert partial.estimate["upper"] >= complete.estimate["upper"] - 1e-9
    assert complete.exceedance or not partial.exceedance


def test_reviewing_only_the_bad_items_warns_without_withdrawing():
    outcomes = np.full(1000, np.nan)
    outcomes[20::40] = 1
    assessment = assess_risk(outcomes, 0.05)
    assert assessment.exceedance is None and "reviewed spot checks were bad" in assessment.suspicion
    assert assessment.estimate["lower"] < 0.05 and assessment.estimate["upper"] == 1


def test_drift_needs_a_difference_that_matters():
    rng = np.random.default_rng(0)
    baseline = rng.beta(4, 1, 3000)
    assert not any(drift.find_score_drift(baseline[:end]) for end in range(0, 3000, 25))
    assert drift.find_score_drift(np.concatenate([baseline, rng.beta(1, 4, 50)]))
    assert drift.find_score_drift(np.concatenate([baseline, np.full(200, 0.999)]))
    assert not drift.find_score_drift(np.repeat([0.991, 0.992], 1000))
    flags = rng.random(3000) < 0.03
    assert not any(drift.find_flag_excess(flags[:end]) for end in range(0, 3000, 25))
    assert drift.find_flag_excess(np.concatenate([flags, np.ones(20, bool)]))


@pytest.fixture
def store(log_location):
    store = DecisionLog(log_location, create=True)
    yield store
    store.engine.dispose()


def append_decisions(store, prefix, count, versions=VERSIONS, **columns):
    search = {"criteria": ["label"], "in_use": ["label"], "choice": 0, "scores": [[0.9]]}
    base = {"caller": "app", "policy": "main", "action": "show", "observed": False, "reason": ""}
    base |= {"search": search, "probability": 0.9, "prompt": "p", "completions": ["c"]}
    ids = [f"{prefix}-{index:04}" for index in range(count)]
    values = base | versions._asdict() | columns
    store.append([values | {"id": name, "created": time.time()} for name in ids])
    return ids


def start_monitor(store, versions=VERSIONS, rate=1.0, max_spot_checks=1000):
    policies = [MonitoredPolicy("main", versions, 0.05)]
    monitor = Monitor(store, lambda: policies, rate, max_spot_checks)
    monitor.refresh()
    return monitor


def refresh_alarm_kinds(monitor):
    monitor.refresh()
    return {alarm["kind"] for alarm in monitor.get_status()["alarms"]}


def test_a_withdrawal_is_shared_survives_retention_and_follows_undo(store):
    ids = append_decisions(store, "check", 8, spot_check=True, review="pending")
    first, second = start_monitor(store), start_monitor(store)
    assert first.get_status()["policies"][0]["risk"] is None
    for decision_id in reversed(ids):
        verdicts.resolve_review(store, decision_id, Verdict(approve=False), REVIEWER)
    assert refresh_alarm_kinds(first) == refresh_alarm_kinds(second) == {"risk"}
    assert first.get_status()["alarms"] == second.get_status()["alarms"]

    other = start_monitor(store, Versions("policy-1", "scorer-2"))
    assert not other.get_status()["alarms"] and other.is_withdrawn(VERSIONS)
    assert not other.get_status()["policies"][0]["certificate_withdrawn"]

    for decision_id in ids[1:]:
        verdicts.undo_verdict(store, decision_id, REVIEWER)
    assert refresh_alarm_kinds(first) == set() and not start_monitor(store).is_withdrawn(VERSIONS)
    for decision_id in ids[1:]:
        verdicts.resolve_review(store, decision_id, Verdict(approve=False), REVIEWER)
    store.delete_expired(0)
    assert not list(store.iter_records()) and start_monitor(store).is_withdrawn(VERSIONS)


def test_drift_alarms_are_raised_and_cleared(store):
    append_decisions(store, "usual", 1200, out_of_distribution=False)
    append_decisions(store, "unscored", 5, probability=None)
    monitor = start_monitor(store)
    assert refresh_alarm_kinds(monitor) == set()
    append_decisions(store, "odd", 60, probability=0.2, out_of_distribution=True)
    assert refresh_alarm_kinds(monitor) == {"score_drift", "out_of_distribution"}
    assert not monitor.is_withdrawn(VERSIONS)
    append_decisions(store, "usual-again", 300, out_of_distribution=False)
    assert refresh_alarm_kinds(monitor) == set()


def test_spot_checks_follow_the_rate_and_stop_at_the_cap(tmp_path):
    store = DecisionLog(str(tmp_path / "log.db"), create=True)
    monitor = start_monitor(store, rate=0.2, max_spot_checks=10**6)
    monitor._random.seed(0)
    assert 1850 < sum(monitor.choose_spot_check() for _ in range(10_000)) < 2150
    append_decisions(store, "check", 3, spot_check=True, review="pending")
    monitor = start_monitor(store, max_spot_checks=5)
    assert sum(monitor.choose_spot_check() for _ in range(10)) == 2
    assert monitor.skipped_spot_check_count == 8


def test_an_event_has_one_sender_and_a_later_one_waits_for_it(store):
    ids = append_decisions(store, "check", 12, spot_check=True, review="pending")
    for decision_id in ids:
        verdicts.resolve_review(store, decision_id, Verdict(approve=True), REVIEWER)
    with ThreadPoolExecutor() as executor:
        batches = executor.map(lambda _: outbox.claim_deliveries(store, 20, 60), range(3))
        first, second, *others = (delivery for batch in batches for delivery in batch)
    assert sorted(delivery.record["id"] for delivery in (first, second, *others)) == ids

    verdicts.undo_verdict(store, first.record["id"], REVIEWER)
    assert not outbox.claim_deliveries(store, 20, 60)
    outbox.complete_delivery(store, first)
    # With a lease of 0, this stands for a replica that is killed during its attempt.
    (abandoned,) = outbox.claim_deliveries(store, 20, 0)
    (undone,) = outbox.claim_deliveries(store, 20, 60)
    assert (undone.last_id, undone.record["review"]) == (abandoned.last_id, "pending")
    outbox.postpone_delivery(store, abandoned, 0)
    outbox.postpone_delivery(store, second, 0)
    (retried,) = outbox.claim_deliveries(store, 20, 60)
    assert (retried.last_id, retried.attempt_count) == (second.last_id, 2)
    assert [outbox.delete_expired_events(store, age) for age in (3600, 0)] == [0, 12]
