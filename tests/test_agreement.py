"""Agreement: extraction, votes, stopping, tuning and replay, with and without a scorer."""

import json

import numpy as np
import pytest

from expost import Policy, Router
from expost.data.records import Row
from expost.decision_log.records import make_record
from expost.decision_log.replay import replay_records
from expost.errors import InputError
from expost.router.offline.evaluate import run_on_pool
from expost.router.offline.fit import fit_tuning
from expost.router.offline.pool import Pool
from expost.router.policy.answers import normalize_answer
from expost.router.policy.compiled import CompiledPolicy
from expost.stats.metrics import compute_calibration_error
from expost.utils.concurrency import run_sync
from support import tiny
from support.fakes import NumberScorer, ScriptedGenerator

AGREEMENT = {"pattern": r"= (\S+)"}
VOTING = Policy(agreement=AGREEMENT, selection="best_of_n")


def draw_answers(prompt_count, seed, sample_count=12):
    """Answer 0 is right. Each prompt has its own accuracy, and a few popular wrong answers."""
    rng = np.random.default_rng(seed)
    shape = prompt_count, sample_count
    is_right = rng.random(shape) < rng.beta(1.0, 0.6, (prompt_count, 1))
    return np.where(is_right, 0, rng.geometric(0.3, shape))


def make_pool(prompt_count, seed):
    answers = draw_answers(prompt_count, seed)
    labels = (answers == 0)[..., None].astype(float)
    return Pool.from_scores(np.full(labels.shape, 0.5), labels=labels, answer_ids=answers)


@pytest.mark.parametrize(
    "equal_answers",
    [
        ["42", "42.0", "$42", " 42. ", "**42**", r"\boxed{42}", 42, 42.0, "+42", "42 €", "84/2"],
        ["-1,200.5", "-$1200.50", "\u22121200.5"],
        ["B", "(b)", '"B"', "b."],
        [{"a": 1, "b": ["X"]}, {"b": ["x"], "a": "1.0"}],
    ],
)
def test_notations_of_one_answer_are_equal(equal_answers):
    assert len(set(map(normalize_answer, equal_answers))) == 1


def test_different_answers_stay_different():
    answers = ["42", "-42", "4.2", "4,2", "42%", "102", "10²", 2**53, 2**53 + 1, "(1, 2)", "1, 2"]
    assert len(set(map(normalize_answer, answers))) == len(answers)


@pytest.mark.parametrize(
    ("setting", "completion", "expected"),
    [
        ("exact", "<think>Rome?</think> Paris.", "paris"),
        ("exact", " ", None),
        (AGREEMENT, "x = 1 so y = $2", "2"),
        (AGREEMENT, "no idea", None),
        ({"json_field": "a.b"}, 'Sure:\n```json\n{"a": {"b": 0}}\n```', "0"),
        ({"json_field": "a"}, '{"a": ', None),
    ],
)
def test_extraction(setting, completion, expected):
    assert Policy(agreement=setting).agreement.extract_answer("prompt", completion) == expected


@pytest.mark.parametrize("setting", ["same", {}, {"pattern": "("}, {"python": "absent.py:f"}, True])
def test_invalid_settings_name_the_key(setting):
    with pytest.raises(InputError, match="agreement"):
        Policy.parse({"agreement": setting}, "the policy")


def test_python_extraction_is_relative_to_the_policy_and_part_of_its_digest(tmp_path):
    source = "def extract(prompt, completion):\n    return int(completion)\n"
    (tmp_path / "answers.py").write_text(source)
    (path := tmp_path / "policy.yaml").write_text("agreement: {python: 'answers.py:extract'}")
    policy = Policy.load(path)
    assert Router(None, policy).route("prompt", ["raises", "7", "07"]).votes == 2
    policy.save(path)
    assert str(tmp_path) not in path.read_text()
    assert Policy.load(path).decision_digest == policy.decision_digest
    (tmp_path / "answers.py").write_text(source.replace("int", "float"))
    assert Policy.load(path).objective_digest != policy.objective_digest


def test_the_digests_of_a_policy_with_agreement_are_stable():
    policy = Policy(agreement="exact")
    assert (policy.objective_digest, policy.decision_digest) == (
        "2a66998d2067d4d6",
        "60e1f5a0402ca1a7",
    )


def test_no_scorer_needs_agreement_and_no_criteria():
    for policy in (Policy(), Policy(agreement="exact", weights={"label": 1})):
        with pytest.raises(InputError, match="scorer"):
            Router(None, policy)


def test_the_best_scored_member_of_the_winning_group_is_shown():
    candidates = ["0.7 = 9", "0.5 = 42", "0.6 = $42", "0.55 = 42.0"]
    decision = Router(NumberScorer(), VOTING).route("prompt", candidates)
    assert (decision.completion, decision.votes) == ("0.6 = $42", 3)
    assert decision.probability > 0.6
    assert Router(NumberScorer(), VOTING).route("p", ["0.1 = 1", "0.1 = 1", "0.9 = 2"]).choice == 2


def test_candidates_that_break_a_rule_cast_no_vote():
    policy = VOTING.replace(rules=[{"forbid": "rude"}])
    decision = Router(None, policy).route("prompt", ["rude = 1", "rude = 1", "= 2", "none"])
    assert (decision.choice, decision.votes, decision.scores) == (2, 1, {})


def test_votes_never_lift_a_flagged_candidate():
    decision = Router(NumberScorer(), VOTING).route("unfamiliar", ["0.4 = 1"] * 8)
    assert decision.out_of_distribution and decision.probability == pytest.approx(0.4)


def test_live_routing_offline_routing_and_replay_agree():
    policy = Policy(agreement=AGREEMENT, costs={"bad": 1, "refuse": 0.5, "sample": 0.01})
    records, sample_counts = [], set()
    for answers in draw_answers(12, 0, 16):
        script = [f"secret = {answer}" for answer in answers]
        router = Router(None, policy, ScriptedGenerator(*script))
        live, offline = router.route("prompt"), router.route("prompt", script)
        assert (live.action, live.choice, live.samples) == (
            offline.action,
            offline.choice,
            offline.samples,
        )
        sample_counts.add(live.samples)
        records.append(
            make_record(live, router.compiled_policy, False, observed=False, scorer_version="none")
        )
    assert min(sample_counts) <= 4 < max(sample_counts)
    assert "secret" not in json.dumps(records)
    result = replay_records(records, policy)
    assert result.actions.total() == 12 and all(old == new for old, new in result.actions)
    assert (result.other_answer, result.samples_replayed) == (0, result.samples_logged)
    assert replay_records(records, policy.replace(agreement="exact")).needs_text == 12


def test_several_answers_all_come_from_the_winning_group():
    router = Router(None, VOTING.replace(max_samples=4), ScriptedGenerator("= 1", "= 2", "= 1"))

    async def decide():
        return [event async for event in router.search("prompt", answer_count=4)][-1]

    decision = run_sync(decide())
    assert [decision.drawn[index].answer for index in decision.approved] == ["1"] * 3


def test_tuned_votes_are_calibrated_and_cheaper_than_any_fixed_count():
    policy = Policy(agreement="exact", costs={"bad": 1, "sample": 0.01}, max_samples=12)
    tuned, pool = fit_tuning(policy, ["label"], make_pool(300, 1)), make_pool(4000, 2)
    results = run_on_pool(CompiledPolicy(tuned, ["label"]), pool)
    assert compute_calibration_error(results.outcomes.probability, results.gold) < 0.05
    for count in (1, 3, 5, 8, 12):
        fixed = tuned.replace(selection="best_of_n", max_samples=count)
        assert results.cost.mean() < run_on_pool(CompiledPolicy(fixed, ["label"]), pool).cost.mean()


def test_tune_certifies_and_route_decides_with_no_scorer(cli, tmp_path):
    records = []
    for index, answers in enumerate(draw_answers(240, 3, 6).tolist()):
        for answer in answers:
            record = {"prompt": f"question {index}", "completion": f"= {answer}"}
            records.append(record | {"correct": answer == 0, "label_source": "rule"})
    pool = tiny.write_jsonl(tmp_path / "pool.jsonl", records)
    policy, tuned = tmp_path / "policy.yaml", tmp_path / "tuned.yaml"
    Policy(agreement=AGREEMENT, max_risk=0.25, max_samples=6).save(policy)
    assert "against a rule's labels" in cli("tune", pool, "--policy", policy, "--out", tuned).out
    assert "gold when shown" in cli("policy", tuned, "--pool", pool).out
    decisions = list(map(json.loads, cli("route", pool, "--policy", tuned).out.splitlines()))
    shown = [decision for decision in decisions if decision["action"] == "show"]
    assert len(shown) > 100 and all(decision["certified"] for decision in shown)
    assert np.mean([decision["completion"] != "= 0" for decision in shown]) < 0.25


def test_given_rows_without_an_answer_are_no_group():
    decision = next(Router(None, VOTING).route_rows([[Row("p", "a"), Row("p", "a")]]))
    assert decision.votes == 0 and decision.probability < 0.2
