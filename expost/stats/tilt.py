"""Exponential tilting: the maximiser of E[r] − λ·KL is proportional to reference·exp(r/λ).

The last axis of every array indexes answers.
"""

import numpy as np

from expost.stats.arrays import Floats

MIN_KL_PRICE, MAX_KL_PRICE = 1e-9, 1e9


def compute_tilt(reference: Floats, reward: Floats, kl_price: float) -> Floats:
    """Return `reference * exp(reward / kl_price)`, normalised. `reference` need not sum to 1."""
    reward = np.where(reference > 0, reward, -np.inf)
    weights = reference * np.exp((reward - reward.max(-1, keepdims=True)) / kl_price)
    return weights / weights.sum(-1, keepdims=True)


def compute_kl(probabilities: Floats, reference: Floats) -> Floats:
    """Return the KL divergence of `probabilities` from `reference`, in nats."""
    ratio = np.divide(
        probabilities, reference, out=np.ones_like(probabilities), where=probabilities > 0
    )
    return (probabilities * np.log(ratio)).sum(-1)


def compute_effective_sample_size(probabilities: Floats) -> Floats:
    """Return the effective sample size of normalised importance weights."""
    return 1 / (probabilities**2).sum(-1)


def maximize_within_kl(reference: Floats, reward: Floats, max_kl: float) -> Floats:
    """Return the distribution with the highest mean reward within `max_kl` of `reference`."""
    low, high = MIN_KL_PRICE, MAX_KL_PRICE
    for _ in range(60):
        middle = (low * high) ** 0.5
        is_feasible = compute_kl(compute_tilt(reference, reward, middle), reference) <= max_kl
        low, high = (low, middle) if is_feasible else (middle, high)
    return compute_tilt(reference, reward, high)
