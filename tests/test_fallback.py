"""The fallback generator, follow-up questions, and the router's life cycle."""

import json

import numpy as np
import pytest

from expost import Policy, Router
from expost.data.records import Row
from expost.decision_log.records import make_record
from expost.decision_log.replay import replay_records
from expost.errors import GeneratorError, InputError
from expost.generator import Sampling
from expost.router.offline.tune import tune_policy
from expost.router.search.fallback import FallbackGenerator
from expost.utils.concurrency import run_sync
from support import tiny
from support.fakes import NumberScorer, ScriptedGenerator
from support.mock_upstream import MockUpstream

COSTS = {"bad": 10, "refuse": 3, "sample": 0.05, "fallback": 0.5}
POLICY = Policy(costs=COSTS, max_samples=2, wave=1)


class PromptScorer(NumberScorer):
    """An empty prefix gets the score in its prompt, or 0.5."""

    def score_many(self, candidates, caches=None, finished=None):
        texts = [(prompt, text or f"0.5 {prompt}") for prompt, text in candidates]
        return super().score_many(texts, caches, finished)


def make_strong(*script):
    generator = ScriptedGenerator(*script)
    generator.model = "strong"
    return generator


def make_router(weak_script, strong_script, policy=POLICY):
    weak, strong = ScriptedGenerator(*weak_script), make_strong(*strong_script)
    return Router(PromptScorer(), policy, weak, fallback_generator=strong)


@pytest.fixture
def upstream():
    server = MockUpstream()
    yield server
    server.stop()


def test_the_fallback_is_drawn_only_where_it_is_worth_its_price():
    assert not make_router(["0.97"], ["0.99"]).route("prompt").used_fallback
    expensive = POLICY.replace(costs=COSTS | {"fallback": 3})
    assert make_router(["0.2"], ["0.99"], expensive).route("prompt").action == "refuse"
    decision = make_router(["0.2 a", "0.3 b"], ["0.99 c d"]).route("prompt")
    assert (decision.action, decision.completion, decision.model) == ("show", "0.99 c d", "strong")
    assert [(usage.model, usage.completion_tokens) for usage in decision.usage] == [
        ("scripted", decision.tokens - 3),
        ("strong", 3),
    ]


def test_a_worse_fallback_answer_is_not_chosen():
    decision = make_router(["0.75"], ["0.1"]).route("prompt")
    assert (decision.used_fallback, decision.model, decision.completion) == (
        True,
        "scripted",
        "0.75",
    )


def test_a_hopeless_prompt_goes_to_the_fallback_at_once():
    decision = make_router(["0.01"], ["0.99"]).route("prompt 0.003")
    assert (decision.samples, decision.model) == (1, "strong")


@pytest.mark.parametrize("prompt", ["prompt", "prompt 0.003"])
@pytest.mark.parametrize("fault", [GeneratorError("down"), "0.99 hang"])
def test_the_other_actions_remain_if_the_fallback_fails(prompt, fault):
    fallback = FallbackGenerator(make_strong(fault), timeout=0.05)
    router = Router(PromptScorer(), POLICY, ScriptedGenerator("0.75"), fallback_generator=fallback)
    decision = router.route(prompt)
    assert (decision.action, decision.completion, decision.fallback_failed) == (
        "show",
        "0.75",
        True,
    )


def test_a_hung_fallback_leaves_part_of_the_deadline_to_the_primary():
    router = make_router(["0.75"], ["0.99 hang"], POLICY.replace(deadline=3, max_samples=1))
    assert router.route("prompt 0.003").completion == "0.75"


def test_the_fallback_answers_if_the_primary_fails():
    assert make_router([GeneratorError("down")], ["0.99"]).route("prompt").model == "strong"
    with pytest.raises(GeneratorError, match="primary"):
        make_router([GeneratorError("primary")], [GeneratorError("fallback")]).route("prompt")


def test_a_server_that_starts_late_is_used_and_gets_its_own_key(upstream, monkeypatch):
    monkeypatch.setenv("EXPOST_GENERATOR_KEY", "primary-key")
    monkeypatch.setenv("EXPOST_FALLBACK_KEY", "fallback-key")
    upstream.stop()
    weak = ScriptedGenerator("0.2")
    with Router(NumberScorer(), POLICY, weak, fallback_generator=upstream.url) as router:
        assert router.route("0.99").action == "refuse"
        upstream.start()
        assert router.route("0.99").completion == "0.99"
    assert "fallback-key" in str(upstream.requests) and "primary-key" not in str(upstream.requests)


def test_a_fallback_needs_a_price():
    with pytest.raises(InputError, match=r"costs\.fallback"):
        make_router(["0.2"], ["0.99"], Policy())


def test_the_fallback_is_a_vote_under_agreement():
    policy = Policy(agreement="exact", costs=COSTS, max_samples=2)
    router = Router(None, policy, ScriptedGenerator("1", "2"), fallback_generator=lambda _: "2.0")
    decision = router.route("prompt")
    assert (decision.action, decision.completion, decision.votes) == ("show", "2", 2)


def test_replay_repeats_fallback_decisions_and_knows_what_is_missing():
    records = []
    for prompt, weak in (("prompt", "0.2"), ("prompt", "0.97"), ("prompt 0.003", "0.01")):
        router = make_router([weak], ["0.99"])
        columns = {"observed": False, "scorer_version": "numbers"}
        records.append(make_record(router.route(prompt), router.compiled_policy, False, **columns))
    result = replay_records(records, POLICY)
    assert result.actions == {("show", "show"): 3}
    assert (result.other_answer, result.samples_replayed) == (0, result.samples_logged)
    assert result.expected_bad == pytest.approx(0.05)
    free = POLICY.replace(costs=COSTS | {"fallback": 0})
    assert replay_records(records[1:2], free).actions == {}


def test_tuning_calibrates_each_generator_and_certifies_both():
    # The scorer gives the strong generator 0.4, although it passes 97% of the time.
    rng, groups = np.random.default_rng(0), []
    weak_identity = ScriptedGenerator().get_identity(Sampling(temperature=0.8))
    strong_identity = make_strong().get_identity(Sampling(temperature=0.0, max_tokens=99))
    for index, score in enumerate(rng.choice([0.1, 0.99], 400)):
        weak_label, strong_label = (rng.random(2) < [score, 0.97]).astype(float)
        groups.append(
            [
                Row(f"q{index}", f"{score}", {"label": weak_label}, generator=weak_identity),
                Row(f"q{index}", "0.4", {"label": strong_label}, generator=strong_identity),
            ]
        )
    policy = POLICY.replace(max_risk=0.1, first_temperature=0.8)
    tuned = tune_policy(PromptScorer(), policy, groups).policy
    router = make_router(["0.1"], ["0.4"], tuned)
    offline = next(router.route_rows([next(g for g in groups if g[0].completion == "0.1")]))
    for decision in (router.route("prompt"), offline):
        assert (decision.action, decision.model, decision.certified) == ("show", "strong", True)
        assert decision.probability == pytest.approx(0.97, abs=0.05)
    assert make_router(["0.1"], ["0.4 unfamiliar"], tuned).route("prompt").action == "refuse"
    alone = Router(PromptScorer(), tuned, ScriptedGenerator("0.99")).route("prompt")
    assert not alone.certified and "fallback generator" in alone.reason


def test_route_takes_the_fallback_from_the_generator_column(cli, tmp_path):
    answers = [("1", "weak"), ("2", "weak"), ("2", "strong")]
    rows = [{"prompt": "p", "completion": text, "generator": name} for text, name in answers]
    Policy(agreement="exact", costs=COSTS).save(policy := tmp_path / "policy.yaml")
    command = "route", tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "--policy", policy
    assert "strong, weak" in cli(*command).err
    decision = json.loads(cli(*command, "--fallback-generator", "strong").out)
    assert (decision["completion"], decision["used_fallback"]) == ("2", True)


@pytest.mark.parametrize(
    ("candidate", "cost", "expected"),
    [
        ("0.9 0.1", 0.5, "clarify"),
        ("0.9 0.1", 2.9, "refuse"),
        ("0.1 0.7", 0.0, "refuse"),
        ("0.9 0.9", 0.5, "show"),
    ],
)
def test_clarify_needs_a_probably_ambiguous_request_and_the_lowest_cost(candidate, cost, expected):
    policy = Policy(costs={"bad": 10, "refuse": 3}, clarify={"criterion": "Clear", "cost": cost})
    decision = Router(NumberScorer(["right", "clear"]), policy).route("prompt", [candidate])
    assert decision.action == expected
    assert (decision.completion is None) == (expected != "show")


def test_clarify_names_a_criterion_of_the_scorer():
    with pytest.raises(InputError, match="clarify: the scorer has no criterion"):
        Router(NumberScorer(), POLICY.replace(clarify={"criterion": "clear", "cost": 1}))


def test_a_router_closes_only_what_it_opened(upstream):
    passed_in = ScriptedGenerator("0.99")
    passed_in.close = None
    Router(NumberScorer(), POLICY, passed_in, fallback_generator=passed_in).close()

    async def route_and_close(router):
        async with router:
            await router.route_async("0.99")
            assert router.generator._sessions

    run_sync(route_and_close(router := Router(NumberScorer(), Policy(), upstream.url)))
    assert not router.generator._sessions
