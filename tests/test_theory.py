"""Closed forms and published values, against numerical optimisation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq, minimize, minimize_scalar

from expost.eval.studies import distortion
from expost.stats import information, text_quality, tilt
from expost.stats.arrays import sigmoid
from expost.stats.best_of_n import compute_kl_bound, compute_selection_probabilities
from expost.stats.bradley_terry import compute_win_rates, fit_reward
from expost.stats.intervals import Estimate

BASE, GOLD = np.array([0.49, 0.49, 0.02]), np.array([0.9, 0.6, 0.4])
PROXY = 0.6 * GOLD + 0.4 * np.array([0.2, 0.3, 1])
probabilities, class_weights = st.floats(0.05, 0.95), st.floats(0.2, 5)


def minimize_bounded(function, low=1e-6, high=1 - 1e-6):
    return minimize_scalar(function, bounds=(low, high), options={"xatol": 1e-10})


@pytest.mark.parametrize(
    ("price", "expected"), [(1e9, 0.743), (0.1, 0.8237), (0.01, 0.7841), (0.001, 0.4)]
)
def test_tilt_on_misspecified_reward_gives_expected_gold(price, expected):
    assert tilt.compute_tilt(BASE, PROXY, price) @ GOLD == pytest.approx(expected, abs=1e-4)


def test_gold_drops_below_base_at_published_kl_price():
    price = brentq(
        lambda kl_price: tilt.compute_tilt(BASE, PROXY, kl_price) @ GOLD - 0.743, 0.001, 0.1
    )
    assert price == pytest.approx(0.00827, abs=1e-5)


def test_tilt_is_optimal_and_meets_kl_budget():
    def compute_loss(logits):
        policy = np.exp(logits) / np.exp(logits).sum()
        return 0.1 * tilt.compute_kl(policy, BASE) - policy @ PROXY

    optimum = np.exp(minimize(compute_loss, np.zeros(3), tol=1e-10).x)
    np.testing.assert_allclose(
        optimum / optimum.sum(), tilt.compute_tilt(BASE, PROXY, 0.1), atol=1e-3
    )
    assert tilt.compute_kl(tilt.maximize_within_kl(BASE, GOLD, 0.143), BASE) == pytest.approx(0.143)
    np.testing.assert_allclose(tilt.maximize_within_kl(BASE, GOLD, 50), [1, 0, 0], atol=1e-9)


@pytest.mark.parametrize(("n", "expected"), [(4, 0.636), (16, 1.835), (64, 3.175)])
def test_best_of_n_kl_matches_closed_form(n, expected):
    assert compute_kl_bound(np.array(n)) == pytest.approx(expected, abs=1e-3)
    size = 50_000
    selection_probabilities = compute_selection_probabilities(
        np.arange(size, dtype=float)[None], np.array([size]), n
    )
    assert tilt.compute_kl(selection_probabilities, np.full(size, 1 / size))[0] == pytest.approx(
        expected, abs=5e-3
    )


@given(probabilities, class_weights, class_weights)
def test_weighted_loss_minimiser_risk_and_curvature_match_numerical_values(q, passing, failing):
    solution = minimize_bounded(
        lambda p: -passing * q * np.log(p) - failing * (1 - q) * np.log(1 - p)
    )
    assert information.compute_weighted_prediction(q, passing, failing) == pytest.approx(
        solution.x, abs=1e-5
    )
    assert information.compute_weighted_risk(q, passing, failing) == pytest.approx(
        solution.fun, abs=1e-8
    )
    neighbouring_risks = information.compute_weighted_risk(
        q + np.array([-1e-4, 0, 1e-4]), passing, failing
    )
    curvature = -information.compute_curvature_ratio(q, passing, failing) / (q * (1 - q))
    assert neighbouring_risks @ [1, -2, 1] / 1e-8 == pytest.approx(curvature, rel=1e-3)


@given(probabilities, st.floats(0.5, 50))
def test_embedding_contracts_posterior_in_quadratic_example(mean, friction):
    curves, levels = [], np.linspace(0, 1, 21)
    for embedding in (0.2, 0.8):
        moment = min(mean**2 + (1 - embedding) / friction, mean)
        solution = minimize_bounded(
            lambda x, t=embedding: friction / 2 * (x - mean**2) ** 2 - (1 - t) * x, mean**2, mean
        )
        assert solution.x == pytest.approx(moment, abs=1e-6)
        curves.append(
            mean**2 / moment * information.compute_stop_loss(np.array([moment / mean]), levels)
        )
    assert (curves[0] >= curves[1] - 1e-12).all()


def test_contraction_welfare_loss_matches_closed_form():
    wide, narrow, threshold = np.array([0.2, 0.8]), np.array([0.45, 0.55]), 0.6
    value_lost = information.compute_value_of_information(wide, threshold)
    value_lost -= information.compute_value_of_information(narrow, threshold)
    assert value_lost == pytest.approx((0.8 * (1 - threshold) - 0.2 * threshold) / 2)


def test_attention_prices_are_roots_of_welfare_difference():
    scorers = np.array([0.02, 0.98]), np.array([0.2, 0.8])
    values = [information.compute_value_of_information(q, 0.5) for q in scorers]
    nats = [information.compute_mutual_information(q) for q in scorers]
    assert nats[1] == pytest.approx(0.8 * np.log(1.6) + 0.2 * np.log(0.4))

    def compute_welfare(index, price):
        return values[index] - price * nats[index]

    break_even_price = brentq(lambda price: compute_welfare(0, price), 0, 100)
    assert information.compute_attention_price(values[0], nats[0]) == pytest.approx(
        break_even_price
    )
    reversal = brentq(lambda price: compute_welfare(0, price) - compute_welfare(1, price), 0, 100)
    assert information.compute_attention_price(*-np.diff([values, nats])[:, 0]) == pytest.approx(
        reversal
    )


def test_convex_order_verdicts():
    above, below, inconclusive = Estimate(2, 1, 3), Estimate(-2, -3, -1), Estimate(0, -1, 1)
    bands = [above, inconclusive], [below, inconclusive], [above, below], [inconclusive]
    verdicts = [information.classify_convex_order(band) for band in bands]
    assert verdicts == ["dominates", "dominated", "crosses", "can't tell"]


def test_tie_counts_as_half_win():
    differences = np.repeat([1.0, 0.0, -1.0], [48, 36, 16])
    assert text_quality.compute_win_scores(differences, np.zeros(100)).mean() == pytest.approx(0.66)


def test_diversity_and_qtext_match_expected_values():
    assert text_quality.compute_diversity("a b c d e") == 1
    assert text_quality.compute_diversity("a b a b a") == pytest.approx(2 / 4 * 2 / 3 * 2 / 2)
    assert np.isnan(text_quality.compute_diversity("too few words"))
    qtext = text_quality.compute_qtext(np.array([-1, -4, np.nan]), np.array([1, 0.5, 1]))
    np.testing.assert_allclose(qtext, [100, 100 * 2 / (4 + 2), np.nan])


@given(st.lists(st.floats(0, 1), min_size=2, max_size=5), st.floats(0, 12))
def test_fitted_reward_recovers_utilities_of_identical_raters(utilities, mismatch):
    _, data = distortion.make_distributions(len(utilities), mismatch)
    reward = fit_reward(compute_win_rates(np.array([utilities]), np.ones(1), 5), data)
    np.testing.assert_allclose(reward, 5 * (utilities - data @ utilities), atol=1e-4)


def test_fitted_reward_minimises_loss_for_heterogeneous_raters():
    rng = np.random.default_rng(0)
    wins, data = (
        compute_win_rates(rng.random((3, 4)), np.full(3, 1 / 3), 10),
        rng.dirichlet(np.ones(4)),
    )
    solution = minimize(
        lambda r: -data @ (wins * np.log(sigmoid(r[:, None] - r))) @ data, data, tol=1e-10
    )
    np.testing.assert_allclose(fit_reward(wins, data), solution.x - data @ solution.x, atol=1e-3)


def test_distortion_grows_under_mismatch_and_vanishes_without():
    config = distortion.Config()
    reference, data = distortion.make_distributions(3, config.mismatch)
    assert np.abs(np.log(data / reference)).max() == pytest.approx(11.5)
    trajectory = [
        distortion.compute_distortions(config, 10, 11.5, budget_fraction)
        for budget_fraction in (0, 0.3, 1)
    ]
    assert (np.diff([point["mismatched"] for point in trajectory]) > 0.1).all()
    assert trajectory[0]["matched"] > 1.2 and trajectory[-1]["matched"] == pytest.approx(
        1, abs=1e-3
    )
    sweep = [
        distortion.compute_distortions(config, 10, mismatch)["mismatched"]
        for mismatch in config.mismatches
    ]
    assert (np.diff(sweep) > 0).all()
