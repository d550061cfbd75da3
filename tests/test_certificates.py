"""A certificate is true, applies where it should, and is cautious elsewhere."""

import random
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from expost import Policy, Router, Sampling
from expost.data.records import Row
from expost.errors import GeneratorError, InputError
from expost.generator import Candidate
from expost.router.offline.tune import tune_policy
from support import tiny
from support.fakes import NumberScorer, ScriptedGenerator

IDENTITY = ScriptedGenerator().get_identity(Sampling())
TEMPERATURES = {"first_temperature": 1, "retry_temperature": 1}
BOUNDED = Policy(
    costs={"bad": 2, "refuse": 1, "sample": 0.02}, max_risk=0.05, max_samples=4, **TEMPERATURES
)


def make_groups(prompt_count, get_pass_rate, size=4, seed=0):
    """Rows with uniform scores, which pass with the probability `get_pass_rate(score)`."""
    rng = random.Random(seed)
    groups = []
    for index in range(prompt_count):
        scores = [rng.uniform(0.01, 0.99) for _ in range(size)]
        labels = [{"label": float(rng.random() < get_pass_rate(score))} for score in scores]
        rows = zip(scores, labels, strict=True)
        groups.append([Row(f"p{index}", f"{s:.4f}", y, 5, "stop", IDENTITY) for s, y in rows])
    return groups


@pytest.fixture(scope="module")
def certified_policy():
    """The scorer underrates, so a score of 0.6 is certified, and corrected to nearly 1."""
    groups = make_groups(600, lambda score: 0.995 if score > 0.3 else 0.5)
    policy = tune_policy(NumberScorer(), BOUNDED, groups).policy
    assert policy.certificate.show_from == 0.5
    return policy


def route(policy, *script, sampling=None, prompt="prompt"):
    return Router(NumberScorer(), policy, ScriptedGenerator(*script), sampling).route(prompt)


def test_a_pool_sorted_by_label_does_not_certify_a_false_bound():
    groups = make_groups(900, lambda score: 0.85, size=8)
    good_first = [sorted(group, key=lambda row: -row.labels["label"]) for group in groups]
    assert tune_policy(NumberScorer(), BOUNDED, good_first).policy.certificate is None


@pytest.mark.parametrize("changes", [{}, {"max_risk": None}])
def test_tuning_is_independent_of_row_order(changes):
    groups, rng = make_groups(300, lambda score: score**0.2), random.Random(1)
    shuffled = [rng.sample(group, len(group)) for group in rng.sample(groups, len(groups))]
    first, second = (
        tune_policy(NumberScorer(), BOUNDED.replace(**changes), g) for g in (groups, shuffled)
    )
    assert (first.policy, first.notes, first.curve) == (second.policy, second.notes, second.curve)


def test_policy_comparison_is_independent_of_row_order(tmp_path, cli):
    BOUNDED.replace(max_risk=None).save(tmp_path / "policy.yaml")
    records = [
        {"prompt": row.prompt, "completion": "same", "scores": {"label": float(row.completion)}}
        | row.labels
        for group in make_groups(50, lambda score: score)
        for row in group
    ]
    reports = []
    for ordered in (records, sorted(records, key=lambda record: record["label"]), records[::-1]):
        pool = tiny.write_jsonl(tmp_path / "pool.jsonl", ordered)
        reports.append(cli("policy", tmp_path / "policy.yaml", "--pool", pool).out)
    assert "risk" in reports[0] and len(set(reports)) == 1


def test_rows_selected_by_reviews_never_certify():
    groups = make_groups(600, lambda score: 1.0)
    selected = [[replace(row, selected_by="feedback") for row in group] for group in groups]
    assert tune_policy(NumberScorer(), BOUNDED, groups).policy.certificate
    assert (
        tune_policy(NumberScorer(), BOUNDED, groups[:30] + selected[30:]).policy.certificate is None
    )
    with pytest.raises(InputError, match="selected_by"):
        tune_policy(NumberScorer(), BOUNDED, selected)


def test_a_request_without_a_token_limit_gets_the_tuning_pools(certified_policy):
    generator = ScriptedGenerator("0.6")
    router = Router(NumberScorer(), certified_policy, generator, Sampling(max_tokens=None))
    decision = router.route("prompt")
    assert (decision.action, decision.certified) == ("show", True)
    assert generator.samplings[0].max_tokens == 512
    assert router.find_certificate_mismatch(router.compiled_policy) is None


@pytest.mark.parametrize(
    ("sampling", "cause"),
    [
        (Sampling(temperature=2), "temperature is 2.0, but 1.0"),
        (Sampling(max_tokens=9), "max_tokens is 9, but 512"),
        (Sampling(extra={"stop": ["private"]}), "stop differs"),
        (Sampling(extra={"logit_bias": {"5": 3}}), "logit_bias differs"),
    ],
)
def test_a_request_outside_the_certificate_is_held_to_the_bound(certified_policy, sampling, cause):
    decision = route(certified_policy, "0.94", sampling=sampling)
    assert (decision.action, decision.probability, decision.certified) == ("refuse", 0.94, False)
    assert cause in decision.reason and "private" not in decision.reason
    assert route(certified_policy, "0.95", sampling=sampling).action == "show"
    router = Router(NumberScorer(), certified_policy, ScriptedGenerator(), sampling)
    assert cause in router.find_certificate_mismatch(router.compiled_policy)


def test_given_rows_from_another_generator_are_held_to_the_bound(certified_policy):
    groups = [[Row("p", "0.9", generator=name)] * 4 for name in (IDENTITY, "other")]
    decisions = list(Router(NumberScorer(), certified_policy).route_rows(groups))
    assert [(d.action, d.certified) for d in decisions] == [("show", True), ("refuse", False)]


def test_fields_without_effect_keep_the_certificate(certified_policy):
    extra = {"user": "u", "store": True, "service_tier": "auto", "logprobs": True, "min_p": 0}
    extra |= {"repetition_penalty": 1.0, "stop": [], "tool_choice": "none", "presence_penalty": 0}
    assert route(certified_policy, "0.6", sampling=Sampling(seed=3, extra=extra)).certified


def test_an_interrupted_request_is_held_to_the_bound(certified_policy):
    with pytest.raises(GeneratorError):
        route(certified_policy, "0.25", GeneratorError("down"))
    decision = route(certified_policy, Candidate("0.9", 1, "abort"), "0.9")
    assert (decision.action, decision.certified) == ("refuse", False)


def test_a_truncated_decision_is_uncorrected_and_never_certified(certified_policy):
    decision = route(certified_policy, "0.9", prompt="overlong")
    assert (decision.action, decision.probability) == ("refuse", 0.9)
    assert (decision.to_dict()["truncated"], decision.certified) == (True, False)
    assert not route(certified_policy, "0.9").truncated


def test_truncated_rows_do_not_count_towards_a_certificate():
    groups = make_groups(600, lambda score: 1.0)
    overlong = [[replace(row, completion="0.99 overlong") for row in group] for group in groups]
    assert (
        tune_policy(NumberScorer(), BOUNDED, groups[:30] + overlong[30:]).policy.certificate is None
    )


def test_tuning_memory_follows_the_rows():
    def measure_peak_bytes(groups):
        tracemalloc.start()
        tune_policy(NumberScorer(), BOUNDED.replace(max_risk=None), groups)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    groups = make_groups(300, np.sqrt)
    large_group = [replace(row, prompt="large") for row in make_groups(1, np.sqrt, size=1200)[0]]
    assert measure_peak_bytes([*groups, large_group]) < 3 * measure_peak_bytes(groups)
