"""The parts of training and of the shift study that need no model."""

import math

import numpy as np
import pytest

from expost.eval.studies.shift.crossover import SHIFT_FRACTIONS, find_crossover
from expost.eval.studies.shift.estimates import estimate_mean
from expost.eval.studies.shift.explorer import MAX_GRID_POINTS, make_weight_grid
from expost.rlhf.config import KlPenalty, RlhfConfig
from expost.rlhf.schedule import MAX_UPDATE_SCALE, Schedule, find_update_scale


def test_intervals_cover_the_mean_over_seeds_and_prompts():
    rng, covered_count, pooled_covered_count = np.random.default_rng(0), 0, 0
    for _ in range(400):
        values_sp = rng.normal(0, 0.1, (3, 1)) + rng.normal(0, 0.2, 200)
        estimate, pooled = estimate_mean(values_sp), estimate_mean(values_sp.mean(0)[None])
        covered_count += estimate.low < 0 < estimate.high
        pooled_covered_count += pooled.low < 0 < pooled.high
    assert covered_count >= 0.93 * 400 and pooled_covered_count < 0.5 * 400


def test_crossover_is_where_the_lead_turns_positive_for_good():
    fractions = np.array(SHIFT_FRACTIONS)
    assert find_crossover(fractions - 0.37) == pytest.approx(0.37)
    assert find_crossover((fractions - 0.2) * (fractions - 0.7)) == pytest.approx(0.7)
    assert find_crossover(fractions + 0.1) == 0
    assert find_crossover(0.5 - fractions) is None


@pytest.mark.parametrize("criterion_count", [1, 2, 3, 8])
def test_weight_grid_covers_the_simplex(criterion_count):
    grid = np.array(make_weight_grid(criterion_count))
    assert len(grid) <= MAX_GRID_POINTS
    np.testing.assert_allclose([grid.sum(1).min(), grid.sum(1).max(), *grid.max(0)], 1)


@pytest.mark.parametrize("reward_std", [0.05, 0.25, 1])
def test_controller_finds_the_price_of_the_target_kl(reward_std):
    schedule = Schedule(RlhfConfig(), KlPenalty(best_of=16), 0.25, has_kl_feedback=True)
    history, kl = [], 0.0
    for _ in range(200):
        # The KL lags behind that of the optimum for the current price.
        kl += 0.1 * ((reward_std / schedule.compute_kl_price(history)) ** 2 / 2 - kl)
        history.append({"kl": kl})
    assert kl == pytest.approx(math.log(16) - 15 / 16, rel=0.02)


def test_a_run_ends_one_window_after_its_reward_levels_off():
    config = RlhfConfig(steps=100, plateau_steps=10)
    schedule = Schedule(config, KlPenalty(0.1), 0.25, has_kl_feedback=True)
    history = [{"reward": min(step, 30) / 50, "kl": 0.1} for step in range(60)]
    assert (schedule.get_total_steps(history[:49]), schedule.get_total_steps(history)) == (100, 60)
    rates = [schedule.compute_learning_rate(history[:step]) for step in (50, 55, 59)]
    assert np.array(rates) / config.effective_learning_rate == pytest.approx([1, 0.5, 0.1])
    far_from_target = Schedule(config, KlPenalty(best_of=4), 0.25, has_kl_feedback=True)
    assert far_from_target.find_plateau_step(history) is None


@pytest.mark.parametrize(
    "compute_kl",
    [
        lambda scale: 9 * scale**2,
        lambda scale: 0.4 * scale**2,
        lambda scale: 2 * math.tanh(20 * scale**2),
        lambda scale: min(5 * scale**2, 1.2 - 0.47 * scale),
    ],
    ids=["too far", "too near", "saturated", "not monotonic"],
)
def test_update_scale_reaches_the_target_kl(compute_kl):
    assert compute_kl(find_update_scale(compute_kl, 0.636)) == pytest.approx(0.636, rel=0.1)


def test_update_scale_is_limited_for_an_unreachable_target():
    assert find_update_scale(lambda scale: 0.01 * scale**2, 1) == MAX_UPDATE_SCALE
