from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from expost import Policy
from expost.router.offline.pool import Pool
from expost.router.offline.simulate import decide_pool
from expost.router.policy.compiled import Action, CompiledPolicy
from expost.router.policy.fitted import Prior, Tuning
from expost.router.selection.records import Observation, Stop
from expost.router.selection.score_model import BIN_CENTERS
from expost.router.selection.state import SelectionState

COSTS = {"bad": 10, "refuse": 2, "escalate": 0.8}
amounts = st.floats(0.01, 20)
probabilities = st.floats(0, 1)


def decide(scores, criteria=("a",), tokens=None, **policy):
    """One prompt, whose candidates have these scores."""
    scores_pnc = np.array(scores, dtype=float).reshape(1, -1, len(criteria))
    extra = {"tokens": np.array([tokens], dtype=float)} if tokens else {}
    outcomes = decide_pool(
        CompiledPolicy(Policy(**policy), criteria), Pool.from_scores(scores_pnc, **extra)
    )
    return type(outcomes)(*(value[0] for value in vars(outcomes).values()))


@pytest.mark.parametrize(
    ("costs", "q", "action"),
    [
        (COSTS, 0.9, Action.SHOW),
        (COSTS, 0.899, Action.ESCALATE),
        (COSTS, 0.4, Action.ESCALATE),
        (COSTS, 0.399, Action.REFUSE),
        ({"bad": 10, "refuse": 2}, 0.8, Action.SHOW),
        ({"bad": 10, "refuse": 2}, 0.799, Action.REFUSE),
        ({"bad": 10}, 0.0, Action.SHOW),
    ],
)
def test_thresholds(costs, q, action):
    assert decide([q], costs=costs).action == action


@given(amounts, amounts, amounts, probabilities)
def test_the_cheapest_action_is_taken(bad, refuse, escalate, q):
    expected = [(1 - q) * bad, escalate + (1 - q) * refuse, refuse]
    action = decide([q], costs={"bad": bad, "refuse": refuse, "escalate": escalate}).action
    assert expected[action] == pytest.approx(min(expected), abs=1e-9)


@given(st.lists(probabilities, min_size=1, max_size=6), amounts, amounts)
def test_a_higher_bad_cost_never_shows_what_was_withheld(scores, bad, extra):
    before, after = (decide(scores, costs=COSTS | {"bad": value}) for value in (bad, bad + extra))
    assert before.action == Action.SHOW or after.action != Action.SHOW


def test_criteria_multiply_unless_weighted_and_floors_come_first():
    scores, criteria = [[1.0, 0.3], [0.6, 0.6]], ("fluent", "safe")
    unweighted = decide(scores, criteria)
    assert (unweighted.choice, unweighted.probability) == (1, pytest.approx(0.36))
    weighted = decide(scores, criteria, weights={"fluent": 4, "safe": 1})
    assert (weighted.choice, weighted.probability) == (0, pytest.approx(0.86))
    assert decide(scores, criteria, weights={"fluent": 1}, floors={"safe": 0.5}).choice == 1
    assert decide(scores, criteria, floors={"safe": 0.7}).action == Action.REFUSE


def test_high_scoring_prompts_stop_at_once_and_low_scoring_ones_early():
    costs = {"bad": 10, "refuse": 2, "sample": 0.05}
    assert decide([0.995] * 16, costs=costs).samples == 1
    low_scoring = decide([0.01] * 16, costs=costs)
    assert 1 < low_scoring.samples < 10 and low_scoring.stop == Stop.NOT_WORTH_IT
    assert decide([0.6, 0.7, 0.5, 0.999, 0.5], costs=costs).samples == 4
    assert decide([0.995] * 20, costs=costs, selection="best_of_n").samples == 16


def test_waves_budgets_and_thresholds_bound_the_draws():
    scores = [0.1, 0.2, 0.8, 0.3, 0.9, 0.1]
    assert decide(scores, good_enough=0.75).samples == 3
    assert decide(scores, good_enough=0.75, wave=2).samples == 4
    assert decide(scores, max_samples=5, wave=4).samples == 5
    assert decide(scores, tokens=[10] * 6, max_tokens=20).stop == Stop.MAX_TOKENS
    assert decide(scores).stop == Stop.NO_MORE


def test_soft_best_of_n_approaches_the_tilt():
    rng, q, base = np.random.default_rng(1), np.array([0.2, 0.6, 0.9]), np.array([0.6, 0.3, 0.1])
    drawn = rng.choice(3, (4000, 64), p=base)
    compiled = CompiledPolicy(
        Policy(selection="soft_best_of_n", softness=0.3, max_samples=64), ["a"]
    )
    choice = decide_pool(compiled, Pool.from_scores(q[drawn][..., None])).choice
    tilt = base * np.exp(q / 0.3)
    np.testing.assert_allclose(
        np.bincount(drawn[np.arange(4000), choice]) / 4000, tilt / tilt.sum(), atol=0.025
    )


LEVELS = [6, 13, 19]


def compute_stopping_costs(components, price, limit):
    """The exact expected cost of the best stopping rule, and of ours, where q has three levels."""
    histograms = np.full((len(components), len(BIN_CENTERS)), 1e-12)
    histograms[:, LEVELS] = components
    policy = Policy(costs={"bad": 4, "refuse": 2, "sample": price}, max_samples=limit)
    tuning = Tuning(
        scorer="",
        objective=policy.objective_digest,
        prior=Prior(shares=[1.0] * len(components), histograms=histograms.tolist()),
        correction={"own": 1, "peers": 0, "count": 0, "intercept": 0},
    )
    compiled = CompiledPolicy(policy.replace(tuning=tuning), ["a"])

    def continues_after(seen):
        state = SelectionState(compiled, 1)
        for level in seen:
            scores = np.array([[BIN_CENTERS[LEVELS[level]]]])
            state.observe([0], Observation(scores, np.array([True]), np.zeros(1)))
        return state.update_stop_reasons([0], 1)[0]

    @cache
    def compute_cost(seen, optimal):
        stop = min(2, 4 * (1 - BIN_CENTERS[LEVELS[max(seen)]])) if seen else np.inf
        if len(seen) == limit:
            return stop
        posterior = np.array(components)[:, list(seen)].prod(1)
        chances = posterior @ components / posterior.sum()
        continuation_cost = price + sum(
            p * compute_cost(tuple(sorted((*seen, i))), optimal) for i, p in enumerate(chances)
        )
        if optimal:
            return min(stop, continuation_cost)
        return continuation_cost if not seen or continues_after(seen) else stop

    return compute_cost((), True), compute_cost((), False)


@pytest.mark.parametrize("price", [0.01, 0.05, 0.15, 0.4])
def test_stopping_matches_dynamic_programming(price):
    best, actual = compute_stopping_costs([[0.6, 0.3, 0.1]], price, 8)
    assert actual == pytest.approx(best)
    # Looking one wave ahead ignores what a draw teaches, which costs little.
    best, actual = compute_stopping_costs(
        [[0.96, 0.03, 0.01], [0.5, 0.4, 0.1], [0.2, 0.2, 0.6]], price, 8
    )
    assert best <= actual + 1e-9 <= 1.01 * best
