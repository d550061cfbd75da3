"""Files that a release wrote must open in every later one. Never regenerate them."""

import shutil
from pathlib import Path

import pytest

from expost import Policy, Router, Scorer
from expost.data.reading import read_labelled
from expost.data.records import Pair, Row
from expost.decision_log.reviews import list_pending
from expost.decision_log.store import DecisionLog
from expost.eval.studies.stages import Stages
from expost.rlhf.job import read_finished_record

STORED = Path(__file__).with_name("stored")


def test_a_scorer_and_its_policy_whose_certificate_method_is_outdated():
    router = Router(Scorer.load(STORED / "scorer", "float32"), Policy.load(STORED / "policy.yaml"))
    assert (
        router.compiled_policy.policy.certificate.policy == router.compiled_policy.version
        and router.compiled_policy.tuning
    )
    decision = router.route("question", ["wrong thanks", "right thanks"])
    assert (decision.action, decision.completion) == ("show", "right thanks")
    assert decision.probability == pytest.approx(0.9975, abs=1e-3)
    assert decision.certified is False and "run `expost tune` again" in decision.reason
    assert router.compiled_policy.show_from == 0.9


def test_stored_decision_log_opens(tmp_path, cli):
    log = shutil.copy(STORED / "expost.db", tmp_path)
    assert len(list_pending(DecisionLog(log))) == 1
    (row,) = cli("review", "export", "--log", log).rows
    assert row["label"] and "0.6 doubt" in str(row["completion"])


def test_stored_decision_log_of_format_2_opens(tmp_path, cli):
    log = shutil.copy(STORED / "expost-2.db", tmp_path)
    pending = cli("review", "list", "--log", log).rows
    assert [(row["kind"], row["metadata"]["ticket"]) for row in pending] == [
        ("escalation", "T-1"),
        ("spot_check", "T-1"),
    ]
    _, rejected, corrected = cli("review", "list", "--state", "settled", "--log", log).rows
    assert (corrected["reviewer"], corrected["correction"]) == ("Agent 1", "better")
    assert [event["event"] for event in rejected["history"]] == ["approved", "undone", "rejected"]
    assert rejected["message"] == "We will call you."
    selections = [row["selected_by"] for row in cli("review", "export", "--log", log).rows]
    assert selections == "spot_check correction correction feedback escalation escalation".split()


def test_stored_study_stage_opens():
    assert Stages(STORED).get_or_compute("stage", ["inputs", 1], None).value == [0.25, 1]


def test_stored_label_sheet_opens():
    assert read_labelled([STORED / "pairs.csv"]).items == [
        Pair("Sum?", "2", "=1+1", chosen_first=False),
        Row("Sum?", "2", {"label": 1}),
        Row("Sum?", "=1+1", {"label": 0}),
    ]


def test_stored_rlhf_record_opens():
    assert len(read_finished_record(STORED, "35e343ea8a09")["history"]) == 2
