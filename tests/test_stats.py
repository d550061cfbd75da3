import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom
from sklearn import metrics as reference

from expost.stats import intervals, metrics, risk
from expost.stats.arrays import sigmoid
from expost.stats.best_of_n import estimate_best_of_n
from expost.stats.calibration import fit_calibrator


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@given(st.lists(st.integers(0, 20), min_size=1, max_size=40))
def test_a_score_is_in_the_bin_of_its_lowest_rank(numerators):
    scores = np.array(numerators) / 20
    bins = [(scores < score).sum() * metrics.BIN_COUNT // len(scores) for score in scores]
    counts = metrics.compute_reliability_bins(scores, scores)[2]
    assert counts.tolist() == np.unique(bins, return_counts=True)[1].tolist()


def test_metrics_agree_with_scikit_learn(rng):
    scores = rng.uniform(0.1, 0.9, 500).round(1)
    labels = (rng.random(500) < scores).astype(float)
    assert metrics.compute_auc(scores, labels) == pytest.approx(
        reference.roc_auc_score(labels, scores)
    )
    assert metrics.compute_log_loss(scores, labels) == pytest.approx(
        reference.log_loss(labels, scores)
    )
    assert metrics.compute_brier_score(scores, labels) == pytest.approx(
        reference.brier_score_loss(labels, scores)
    )


@pytest.mark.parametrize(
    "metric", [metrics.compute_auc, metrics.compute_log_loss, metrics.compute_brier_score]
)
def test_soft_labels_are_equivalent_to_individual_votes(metric):
    votes = metric(np.repeat([0.2, 0.7], 4), np.array([1.0, 0, 0, 0, 1, 1, 0, 0]))
    assert metric(np.array([0.2, 0.7]), np.array([0.25, 0.5])) == pytest.approx(votes)


def test_calibration_error_and_its_floor(rng):
    scores = rng.uniform(0.2, 0.8, 2000)
    assert metrics.compute_calibration_error(scores, scores - 0.1) == pytest.approx(0.1)
    assert metrics.compute_calibration_error(np.full(100, 0.5), np.repeat([0.0, 1.0], 50)) == 0
    # The mean absolute error of a proportion over 200 Bernoulli trials.
    assert metrics.simulate_calibration_floor(scores) == pytest.approx(
        0.8 * 0.47 / 200**0.5, rel=0.1
    )


@pytest.mark.parametrize(
    ("true_mapping", "expected_methods"),
    [
        (lambda z: z, {"identity", "platt"}),
        (lambda z: 0.4 * z - 1, {"platt"}),
        (lambda z: np.where(z > 0, 1.5 * z, 0.2 * z), {"two_slopes", "spline"}),
    ],
)
def test_selected_calibrator_recovers_the_true_mapping(rng, true_mapping, expected_methods):
    logits = rng.normal(0, 3, 4000)
    probabilities = sigmoid(true_mapping(logits))
    calibrator = fit_calibrator(
        logits, (rng.random(4000) < probabilities) * 1.0, np.arange(4000) // 4
    )
    assert calibrator.method in expected_methods
    assert np.abs(calibrator(logits) - probabilities).mean() < 0.02


@given(st.lists(st.tuples(st.floats(-20, 20), st.booleans()), min_size=1, max_size=20))
def test_calibration_never_reverses_a_ranking(rows):
    logits, labels = np.array(rows, dtype=float).T
    scores = fit_calibrator(logits, labels, np.arange(len(rows)))(np.linspace(-30, 30, 61))
    assert (np.diff(scores) >= 0).all() and scores[0] < scores[-1]


def test_intervals_are_clustered_by_prompt(rng):
    values = rng.normal(size=200)
    copies = np.repeat(values, 10)
    clustered = intervals.compute_bootstrap_interval(
        lambda rows: copies[rows].mean(), np.arange(2000) // 10
    )
    assert clustered == pytest.approx(intervals.estimate_mean(values), abs=0.03)
    assert intervals.compute_wilson_interval(np.zeros(20, dtype=bool)).high == pytest.approx(
        0.161, abs=1e-3
    )


@given(st.lists(st.sampled_from([0.0, 1.0]) | st.floats(0, 1), min_size=2, max_size=8))
def test_proportion_interval_stays_between_0_and_1(values):
    value, low, high = intervals.estimate_bounded_mean(np.array(values))
    assert value == pytest.approx(np.mean(values))
    assert 0 <= low <= value <= high <= 1


def test_small_all_positive_sample_has_a_wide_interval():
    assert intervals.estimate_bounded_mean(np.ones(8)) == pytest.approx((1, 0.676, 1), abs=1e-3)


@given(
    st.lists(st.tuples(st.integers(0, 3), st.floats(0, 1)), min_size=1, max_size=5),
    st.integers(1, 5),
)
def test_best_of_n_is_the_mean_over_all_draws(candidates, n):
    draws = itertools.permutations(candidates, min(n, len(candidates)))
    expected = np.mean([max(draw, key=lambda candidate: candidate[0])[1] for draw in draws])
    proxy, value = np.array([candidates], dtype=float).transpose(2, 0, 1)
    assert estimate_best_of_n(proxy, value, np.array([len(candidates)]), n)[0] == pytest.approx(
        expected
    )


@pytest.mark.parametrize(("n", "expected"), [(2, 0.8082), (4, 0.8439), (16, 0.7619), (64, 0.5372)])
def test_best_of_n_on_a_misspecified_proxy_peaks_and_falls(n, expected):
    counts = [49_000, 49_000, 2_000]
    gold, spurious = np.repeat([0.9, 0.6, 0.4], counts), np.repeat([0.2, 0.3, 1.0], counts)
    proxy = 0.6 * gold + 0.4 * spurious
    value = estimate_best_of_n(proxy[None], gold[None], np.array([100_000]), n)[0]
    assert value == pytest.approx(expected, abs=2e-4)


def test_p_values_and_sample_sizes_match_the_binomial_distribution():
    assert (
        risk.compute_required_sample_size(0, 0.05),
        risk.compute_required_sample_size(0, 0.01),
    ) == (59, 299)
    assert risk.compute_required_sample_size(0.06, 0.05) is None
    assert risk.compute_p_values(3, 200, 0.05) == pytest.approx(binom.cdf(3, 200, 0.05))
    assert risk.compute_p_values(0, 0, 0.05) == 1
