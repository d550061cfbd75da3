"""Flagged input, withdrawn certificates, and whose labels certify."""

import numpy as np
import pytest

from expost import Policy, Router
from expost.data.records import Row
from expost.decision_log.records import make_record
from expost.decision_log.replay import replay_records
from expost.router.offline.scoring import build_pool, check_rows, score_pool_rows
from expost.router.offline.simulate import decide_pool
from expost.router.offline.tune import tune_policy
from expost.router.policy.explain import explain_policy
from expost.utils.concurrency import run_sync
from support.fakes import NumberScorer, ScriptedGenerator

POLICY = Policy(costs={"bad": 2, "refuse": 1}, max_risk=0.1, max_samples=1)


def make_groups(name, count, **fields):
    """Every answer scores 0.7 and passes, so tuning raises that probability."""
    return [[Row(f"{name} {index}", "0.7", {"label": 1.0}, **fields)] for index in range(count)]


@pytest.fixture(scope="module")
def certified_policy():
    return tune_policy(
        NumberScorer(), POLICY, make_groups("judged", 90, label_source="judge")
    ).policy


def test_a_flagged_choice_is_uncorrected_and_uncertified(certified_policy):
    router = Router(NumberScorer(), certified_policy)
    usual, flagged = router.route("usual", ["0.7"]), router.route("unfamiliar", ["0.7"])
    assert (usual.action, usual.certified, usual.out_of_distribution) == ("show", True, False)
    assert (flagged.action, flagged.certified, flagged.probability) == ("refuse", False, 0.7)
    assert flagged.to_dict()["out_of_distribution"] and "unlike the scorer's" in flagged.reason
    columns = {"observed": False, "scorer_version": "numbers"}
    records = [make_record(d, router.compiled_policy, False, **columns) for d in (usual, flagged)]
    expected = {("show", "show"): 1, ("refuse", "refuse"): 1}
    assert replay_records(records, certified_policy).actions == expected


@pytest.mark.parametrize("first_word", ["usual", "unfamiliar"])
def test_a_flagged_prefix_is_never_released(first_word):
    policy, text = Policy(stream="incremental"), f"{first_word} 0.995 a b c d e f"
    router = Router(NumberScorer(), policy, ScriptedGenerator(text))

    async def decide():
        return [event async for event in router.search("prompt", can_release=True)][-1]

    rows = [Row("prompt", text)]
    result, prefixes = score_pool_rows(NumberScorer(), policy, rows, with_prefixes=True)
    pool = build_pool(policy, [rows], check_rows(policy, rows, result), prefixes=prefixes)
    simulated = decide_pool(router.compiled_policy, pool, incremental=True)
    assert run_sync(decide()).released == np.all(simulated.released) == (first_word == "usual")


def test_a_withdrawn_certificate_raises_the_threshold(certified_policy):
    compiled = Router(NumberScorer(), certified_policy).compiled_policy
    withdrawn = compiled.withdraw_certificate("live risk is too high")
    assert (withdrawn.certified, withdrawn.show_from) == (False, 0.9)
    assert compiled.certified and compiled.show_from < 0.9 and withdrawn.version == compiled.version


def test_a_bound_against_a_judge_says_so(certified_policy):
    assert "against a judge's labels" in explain_policy(certified_policy)[-1]
    assert "judge's labels" in Router(NumberScorer(), certified_policy).route("p", ["0.7"]).reason


@pytest.mark.parametrize("other", [{"label_source": "judge"}, {"selected_by": "spot_check"}])
def test_only_peoples_labels_on_drawn_candidates_certify(other):
    groups = make_groups("human", 90, label_source="human") + make_groups("other", 300, **other)
    certificate = tune_policy(NumberScorer(), POLICY, groups).policy.certificate
    assert (certificate.prompts, certificate.label_source) == (60, "human")


def test_spot_checks_alone_tune_but_never_certify_a_live_generator():
    groups = make_groups("shown", 90, selected_by="spot_check", generator="model")
    assert tune_policy(NumberScorer(), POLICY, groups).policy.certificate.generator is None


@pytest.mark.parametrize("option", ["--scorer", "--pool", "--criteria", "--dtype"])
def test_policy_rejects_a_repeated_option(cli, option):
    result = cli("policy", "policy.yaml", option, "a", option, "b")
    assert f"{option} takes one value" in result.err
