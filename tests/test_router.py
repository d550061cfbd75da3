import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from expost import Policy, Router, Sampling
from expost.data.records import Row
from expost.errors import GeneratorError, ScorerError
from expost.generator import Candidate
from expost.utils.concurrency import iterate_sync
from support.fakes import NumberScorer, ScriptedGenerator

COSTS = {"bad": 10, "refuse": 2, "escalate": 0.8, "sample": 0.02}


SAMPLED = Sampling(temperature=1)


def route(generator, sampling=None, **policy):
    """Every candidate is sampled, unless `sampling` sets a temperature."""
    sampling = sampling or SAMPLED
    sampling = sampling.with_temperature(sampling.temperature)
    return Router(NumberScorer(), Policy(**policy), generator, sampling).route("prompt")


@given(st.lists(st.floats(0, 1).map("{:.3f}".format), min_size=8, max_size=8), st.integers(1, 3))
def test_live_and_offline_routing_agree(texts, wave):
    policy = Policy(costs=COSTS, floors={"label": 0.3}, max_samples=8, wave=wave)
    router = Router(NumberScorer(), policy, ScriptedGenerator(*texts), SAMPLED)
    live, offline = router.route("p").to_dict(), router.route("p", texts).to_dict()
    assert live == offline | {"tokens": live["samples"]}


def test_a_decision_says_why():
    rules = [{"forbid": "hunter2"}]
    generator = ScriptedGenerator("0.99 hunter2", "0.1", "0.6 maybe")
    decision = route(generator, costs=COSTS, rules=rules, floors={"label": 0.2}, max_samples=3)
    assert (decision.action, decision.completion, decision.tokens) == ("escalate", "0.6 maybe", 5)
    for part in (
        "0.600",
        "0.9 needed",
        "1 broke rule 1 (forbid)",
        "1 fell below the floor on label",
    ):
        assert part in decision.reason
    assert "hunter2" not in decision.reason


def test_a_refusal_has_no_completion():
    assert route(ScriptedGenerator("0.1"), costs=COSTS).completion is None


def test_later_waves_and_prompts_get_fresh_seeds():
    generator = ScriptedGenerator("0.5")
    router = Router(NumberScorer(), Policy(max_samples=5, wave=2), generator, Sampling(seed=10))
    assert [item.prompt for item in router.route_all(["a", "b"])] == ["a", "b"]
    assert sorted(item.seed for item in generator.samplings) == list(range(10, 20))


@pytest.mark.parametrize(("score", "wave"), [("0.99", 1), ("0.5", 2)])
def test_under_load_waves_widen_only_where_requests_need_many_candidates(score, wave):
    generator = ScriptedGenerator(score, wave=4)
    router = Router(NumberScorer(), Policy(good_enough=0.9), generator)

    async def route_concurrently():
        return (await asyncio.gather(*(router.route_async("p") for _ in range(32))))[-1]

    assert [asyncio.run(route_concurrently()).wave for _ in range(2)] == [1, wave]


def test_greedy_sampling_draws_once():
    assert route(ScriptedGenerator("0.5"), Sampling(top_k=1)).samples == 1
    assert (
        route(ScriptedGenerator("0.5"), Sampling(temperature=0), retry_temperature=0).samples == 1
    )


@given(st.integers(1, 40), st.integers(1, 5), st.sampled_from([None, 4, 30]))
def test_the_token_budget_is_never_overspent(budget, wave, item):
    generator = ScriptedGenerator("0.5 b c d e f", "0.4 b")
    decision = route(generator, Sampling(max_tokens=item), max_tokens=budget, wave=wave)
    assert 0 < decision.tokens == generator.tokens <= budget


def test_the_deadline_decides_on_what_is_scored():
    decision = route(ScriptedGenerator("0.92", "hang"), costs=COSTS, deadline=1)
    assert (decision.completion, decision.samples) == ("0.92", 1) and "deadline" in decision.reason
    nothing = route(ScriptedGenerator("hang"), costs={"bad": 1}, deadline=0.05)
    assert (nothing.action, nothing.completion) == ("refuse", None)


@pytest.mark.parametrize(
    ("fault", "error"), [(GeneratorError("down"), GeneratorError), ("nan", ScorerError)]
)
def test_a_fault_gives_an_approved_answer_or_an_error(fault, error):
    assert route(ScriptedGenerator("0.91", fault), costs=COSTS).completion == "0.91"
    with pytest.raises(error):
        route(ScriptedGenerator("0.5", fault), costs=COSTS)


def test_concurrent_requests_do_not_share_faults():
    scorer = NumberScorer()
    router = Router(scorer, Policy(max_samples=1), ScriptedGenerator(*["0.5"] * 199, "nan"))

    async def route_concurrently():
        return await asyncio.gather(
            *(router.route_async("p") for _ in range(200)), return_exceptions=True
        )

    results = asyncio.run(route_concurrently())
    assert [isinstance(result, ScorerError) for result in results] == [False] * 199 + [True]


def test_a_weak_prefix_is_cancelled_at_the_generator():
    generator = ScriptedGenerator(
        "0.01 b c d hang e", "0.99 b c d e f g h i", seconds_per_token=0.001
    )
    decision = route(generator, good_enough=0.9, cancel_below=0.1)
    assert (decision.action, decision.samples, decision.tokens, generator.tokens) == (
        "show",
        2,
        13,
        13,
    )
    assert "1 cancelled" in decision.reason


def test_final_wave_is_not_cancelled_without_eligible_candidate():
    text = "0.01" + " word" * 20
    generator = ScriptedGenerator(text, seconds_per_token=0.002)
    assert (
        route(generator, costs={"bad": 1}, cancel_below=0.1, max_samples=3, wave=1).completion
        == text
    )


@pytest.mark.parametrize("costs", [None, {"bad": 1}, {"bad": 10, "refuse": 2}])
def test_free_draws_stop_once_no_candidate_could_be_much_better(costs):
    assert route(ScriptedGenerator("0.9", "0.999"), costs=costs).samples == 2
    assert route(ScriptedGenerator("0.95"), costs=costs).samples == 16


REASONING_ONLY = [{"role": "assistant", "content": None, "reasoning": "0.99"}]
INCOMPLETE = [
    Candidate("0.99", 3, "length"),
    Candidate("0.99", 3, "abort"),
    Candidate("0.99", 3, "content_filter"),
    Candidate(REASONING_ONLY, 3, "stop"),
    Candidate(REASONING_ONLY, 3, "length"),
]


@pytest.mark.parametrize("incomplete", INCOMPLETE)
def test_a_finished_candidate_always_wins(incomplete):
    router = Router(
        NumberScorer(),
        Policy(max_samples=2, wave=2),
        ScriptedGenerator(incomplete, "0.5"),
        Sampling(max_tokens=3, temperature=1),
    )
    rows = [
        Row("p", incomplete.completion, finish_reason=incomplete.finish_reason),
        Row("p", "0.5"),
    ]
    assert router.route("p").completion == next(router.route_rows([rows])).completion == "0.5"


@pytest.mark.parametrize("incomplete", INCOMPLETE)
def test_an_incomplete_candidate_is_shown_only_at_the_callers_own_limit(incomplete):
    for sampling in (None, Sampling(max_tokens=None), Sampling(max_tokens=50)):
        assert route(ScriptedGenerator(incomplete), sampling).action == "refuse"
    decision = route(ScriptedGenerator(incomplete), Sampling(max_tokens=3))
    assert (decision.action == "show") == (incomplete is INCOMPLETE[0])


def test_the_policys_token_budget_is_not_the_callers_limit():
    generator = ScriptedGenerator("0.99 b c d e f")
    assert route(generator, Sampling(max_tokens=5), max_tokens=3).action == "refuse"


@pytest.mark.parametrize("failure", [GeneratorError("overloaded"), "hang"])
def test_one_failed_draw_does_not_lose_its_wave(failure):
    generator = ScriptedGenerator("0.5", failure, "0.95", "0.2")
    decision = route(generator, costs=COSTS, wave=4, deadline=1)
    assert (decision.action, decision.completion, decision.samples) == ("show", "0.95", 3)


def test_queue_time_counts_towards_the_deadline():
    router = Router(NumberScorer(), Policy(), ScriptedGenerator("0.99", seconds_per_token=0.05))
    (decision,) = iterate_sync(router.search("p", queue_seconds=120))
    assert decision.samples == 0 and "deadline" in decision.reason


def make_call(content=None):
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"x": 0.01}'}}
    message = {"role": "assistant", "content": content, "tool_calls": [call]}
    return Candidate([message], 3, "tool_calls")


def test_a_withheld_tool_call_names_the_key_that_allows_it():
    decision = route(ScriptedGenerator(make_call()), costs=COSTS)
    assert decision.action == "refuse" and "tool_calls: allow" in decision.reason


def test_allowed_tool_calls_pass_on_the_rules_alone():
    keys = {"costs": COSTS, "tool_calls": "allow", "max_risk": 0.05}
    live = route(ScriptedGenerator(make_call()), **keys)
    offline = Router(NumberScorer(), Policy(**keys)).route("p", [make_call().completion])
    for decision in (live, offline):
        assert (decision.action, decision.samples, decision.certified) == ("show", 1, False)
        assert (decision.scored, decision.probability, decision.scores) == (False, None, {})
    assert route(ScriptedGenerator(make_call()), rules=[{"forbid": "x"}], **keys).action == "refuse"


@pytest.mark.parametrize(("content", "action"), [("0.99", "show"), ("0.1", "refuse")])
def test_text_beside_an_allowed_call_is_scored(content, action):
    decision = route(ScriptedGenerator(make_call(content)), costs=COSTS, tool_calls="allow")
    assert (decision.action, decision.probability) == (action, float(content))


def test_several_answers_are_each_held_to_the_policy():
    generator = ScriptedGenerator("0.995", "0.5", "0.99 secret", "0.999", "0.2", "0.95")
    policy = Policy(costs=COSTS, rules=[{"forbid": "secret"}], max_samples=6)
    router = Router(NumberScorer(), policy, generator)
    for answer_count, expected in [(9, [3, 0, 5]), (2, [3, 0])]:
        (decision,) = iterate_sync(router.search("p", answer_count=answer_count))
        assert decision.approved == expected


def test_an_observed_request_finishes_its_first_candidate_and_cancels_later_ones():
    policy = Policy(good_enough=0.9, cancel_below=0.1, max_samples=3, wave=1)
    router = Router(NumberScorer(), policy, ScriptedGenerator("0.01 b c d e"), SAMPLED)
    (decision,) = iterate_sync(router.search("p", is_observed=True))
    assert [scored.cancelled for scored in decision.drawn] == [False, True, True]
