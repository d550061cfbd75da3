"""The first candidate is greedy, in live routing, pools, tuning and replay alike."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from expost import Policy, Router, Sampling
from expost.data.records import Row
from expost.decision_log.records import make_record
from expost.decision_log.replay import replay_records
from expost.generator.pool import sample_routing_pool
from expost.router.offline.goodhart import compute_goodhart_curve
from expost.router.offline.pool import Pool
from expost.router.offline.tune import tune_policy
from expost.router.policy.compiled import CompiledPolicy
from support.fakes import NumberScorer, ScriptedGenerator

COSTS = {"bad": 2, "refuse": 1, "sample": 0.02}


@pytest.mark.parametrize(
    ("sampling", "keys", "expected"),
    [
        ({}, {}, [0, 0.8, 0.8]),
        ({"temperature": 0}, {"retry_temperature": 0.5}, [0, 0.5, 0.5]),
        ({"temperature": 1}, {"retry_temperature": 0.5}, [1, 1, 1]),
        ({"temperature": 1}, {"first_temperature": 0}, [0, 1, 1]),
        ({}, {"first_temperature": 0.3}, [0.3, 0.8, 0.8]),
        ({}, {"selection": "best_of_n"}, [0, 0.8, 0.8]),
        ({}, {"selection": "soft_best_of_n", "softness": 0.1}, [0.8, 0.8, 0.8]),
    ],
)
def test_temperatures(sampling, keys, expected):
    generator = ScriptedGenerator("0.5", wave=4)
    Router(NumberScorer(), Policy(max_samples=3, **keys), generator, Sampling(**sampling)).route(
        "p"
    )
    assert [drawn.temperature for drawn in generator.samplings] == expected


def test_a_good_greedy_candidate_is_the_only_draw():
    generator = ScriptedGenerator("0.999", wave=4)
    assert Router(NumberScorer(), Policy(costs=COSTS), generator).route("p").samples == 1


@pytest.mark.parametrize(
    ("n", "sampling", "temperatures", "marks"),
    [
        (3, {}, [0, 0.8, 0.8], [True, False, False]),
        (2, {"temperature": 0}, [0, 0.8], [True, False]),
        (2, {"temperature": 1}, [1, 1], [None, None]),
        (1, {}, [1], [None]),
    ],
)
def test_sampled_pools_follow_the_routers_rule(n, sampling, temperatures, marks):
    generator = ScriptedGenerator("0.5")
    (rows,) = sample_routing_pool(generator, ["p"], n, Sampling(**sampling))
    assert [drawn.temperature for drawn in generator.samplings] == temperatures
    assert [row.get("greedy") for row in rows] == marks


def make_groups(greedy_pass_rate, prompt_count=400, tokens=10):
    """Pools as `expost sample` writes them. Scores are nearly exact, and samples pass at 0.3."""
    rng, groups = random.Random(0), []
    pool = sample_routing_pool(ScriptedGenerator("0.5"), ["p"], 6, Sampling())
    (records,) = pool
    for index in range(prompt_count):
        rows = []
        for record in records:
            passes = rng.random() < (greedy_pass_rate if record["greedy"] else 0.3)
            score = rng.uniform(0.9, 0.99) if passes else rng.uniform(0.01, 0.1)
            row = record | {"prompt": f"p{index}", "completion": f"{score:.4f}", "tokens": tokens}
            rows.append(Row(**row, labels={"label": float(passes)}))
        groups.append(rng.sample(rows, len(rows)))
    return groups


@pytest.mark.parametrize(("greedy_pass_rate", "first_temperature"), [(0.7, 0), (0.05, 0.8)])
def test_tuning_keeps_greedy_first_only_if_it_pays(greedy_pass_rate, first_temperature):
    policy = Policy(costs=COSTS, max_risk=0.05)
    tuned = tune_policy(NumberScorer(), policy, make_groups(greedy_pass_rate))
    assert ("doesn't pay" in tuned.notes[0]) == bool(first_temperature)
    generator = ScriptedGenerator("0.95")
    router = Router(NumberScorer(), tuned.policy, generator, Sampling(max_tokens=None))
    assert router.route("new").certified
    assert generator.samplings[0].temperature == first_temperature
    assert all(decision.certified for decision in router.route_rows(make_groups(0.5, 5)))


def test_shuffling_and_best_of_n_keep_the_greedy_candidate():
    scores = np.array([[[0.5], [0.2], [0.9], [0.1]]])
    pool = Pool.from_scores(scores, greedy=np.array([[True, False, False, False]]), labels=scores)
    copies = pool.shuffled(np.random.default_rng(0), 50)
    first, second = copies.pad(copies.scores)[:, :2, 0].T
    assert set(first) == {0.5} and set(second) == {0.2, 0.9, 0.1}
    curve = compute_goodhart_curve(CompiledPolicy(Policy(), ["label"]), pool)
    assert curve.proxy == pytest.approx([0.5, 0.5 + 0.4 / 3, 0.5 + 0.8 / 3, 0.9])


@pytest.fixture(scope="module")
def tuned_policy():
    return tune_policy(NumberScorer(), Policy(costs=COSTS), make_groups(0.7), cancel=False).policy


TEXTS = st.builds(
    lambda final, prefix, length: f"{final} {prefix}" + " word" * length,
    st.sampled_from([0.02, 0.3, 0.6, 0.95]),
    st.sampled_from([0.01, 0.5]),
    st.sampled_from([0, 9]),
)


@given(st.lists(TEXTS, min_size=6, max_size=6), st.integers(1, 3), st.sampled_from([None, 0.1]))
def test_live_offline_and_replayed_decisions_agree(tuned_policy, texts, wave, cancel_below):
    policy = tuned_policy.replace(wave=wave, cancel_below=cancel_below, max_samples=6)
    router = Router(NumberScorer(), policy, ScriptedGenerator(*texts))
    live = router.route("p")
    rows = [Row("p", text, tokens=len(text.split()), greedy=not i) for i, text in enumerate(texts)]
    (offline,) = router.route_rows([rows])
    for name in ("action", "choice", "samples", "stop"):
        assert getattr(live, name) == getattr(offline, name)
    assert live.probability == pytest.approx(offline.probability)
    record = make_record(
        live, router.compiled_policy, False, observed=False, scorer_version="numbers"
    )
    replayed = replay_records([record], policy)
    assert replayed.actions == {(live.action, live.action): 1}
    assert (replayed.samples_replayed, replayed.other_answer) == (live.samples, 0)
    assert replay_records([record], policy.replace(first_temperature=1)).needs_more_candidates == 1


def test_long_candidates_are_retried_less(tuned_policy):
    def count_samples(tokens):
        rows = [Row("p", f"0.05{i}", tokens=tokens, greedy=not i) for i in range(6)]
        return next(Router(NumberScorer(), tuned_policy).route_rows([rows])).samples

    assert count_samples(1000) == 1 < count_samples(10)


def test_repeats_are_scored_once_and_end_the_search_sooner():
    policy, scorer = Policy(costs={"bad": 1, "sample": 0.01}, wave=2), NumberScorer()
    repeated = Router(scorer, policy, ScriptedGenerator("0.7")).route("p")
    assert scorer.candidate_count == 1
    distinct = ScriptedGenerator(*(f"0.7 {index}" for index in range(16)))
    assert 1 < repeated.samples < Router(scorer, policy, distinct).route("p").samples


def test_an_untuned_policy_stops_by_the_scorers_held_out_scores():
    """Passing candidates are rare here, but every prompt has them, so drawing on pays."""
    scorer, rng = NumberScorer(), np.random.default_rng(0)
    candidates = [f"0.02 {index}" for index in range(15)] + ["0.99"]
    policy = Policy(costs={"bad": 1, "sample": 0.03})
    assert Router(scorer, policy).route("p", candidates).samples < 16
    scorer.held_out_scores = list(rng.choice([0.02, 0.99], (400, 16, 1), p=[0.88, 0.12]))
    assert Router(scorer, policy).route("p", candidates).completion == "0.99"
