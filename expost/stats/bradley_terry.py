"""Fits one Bradley–Terry reward to the expected preferences of heterogeneous raters.

In array suffixes, `r` is the rater type and `a` is the answer.
"""

import numpy as np

from expost.stats.arrays import Floats, sigmoid

TOLERANCE = 1e-10
MAX_ITERATIONS = 20_000


def compute_win_rates(
    utilities_ra: Floats, rater_weights_r: Floats, inverse_temperature: float
) -> Floats:
    """Return the [answer, opponent] probabilities that a random rater prefers the answer."""
    gaps_raa = utilities_ra[:, :, None] - utilities_ra[:, None]
    return np.asarray(
        np.einsum("r,rab->ab", rater_weights_r, sigmoid(inverse_temperature * gaps_raa))
    )


def fit_reward(win_rates_aa: Floats, answer_probabilities_a: Floats) -> Floats:
    """Fit the reward for pairs whose two answers are drawn from `answer_probabilities_a`.

    At the optimum, each answer wins as often as the reward predicts. Zermelo's iteration solves
    this accurately even for very rare answers, whose gradient vanishes.

    Returns:
        One reward per answer, with mean 0 under `answer_probabilities_a`.
    """
    reward_a = np.zeros(len(answer_probabilities_a))
    for _ in range(MAX_ITERATIONS):
        expected_aa = sigmoid(reward_a[:, None] - reward_a)
        # Self-comparisons carry no information, and slow convergence for frequent answers.
        opponent_weights_aa = answer_probabilities_a * (1 - np.eye(len(answer_probabilities_a)))
        observed_wins_a = (win_rates_aa * opponent_weights_aa).sum(1)
        expected_wins_a = (expected_aa * opponent_weights_aa).sum(1)
        step_a = np.log(observed_wins_a / expected_wins_a)
        reward_a += step_a / 2
        if np.ptp(step_a) < TOLERANCE:
            break
    return reward_a - answer_probabilities_a @ reward_a
