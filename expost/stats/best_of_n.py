"""Unbiased, closed-form estimates of best-of-n from a larger pool of candidates.

The suffix `_pn` marks a [prompt, candidate] array, padded beyond `pool_sizes`.
"""

import numpy as np

from expost.stats.arrays import Floats, Ints


def compute_rank_weights(pool_size: int, n: int) -> Floats:
    """Return, per rank (best first), the probability of winning a random subset of size `n`."""
    ranks = np.arange(pool_size - 1)
    successive_ratios = np.maximum(pool_size - ranks - n, 0) / (pool_size - ranks - 1)
    return n / pool_size * np.concatenate([[1.0], np.cumprod(successive_ratios)])


def compute_selection_probabilities(proxy_pn: Floats, pool_sizes: Ints, n: int) -> Floats:
    """Return each candidate's probability of having the highest proxy score among `n`.

    A prompt with fewer than `n` candidates uses all of them.
    """
    probabilities_pn = np.zeros(proxy_pn.shape)
    for pool_size in np.unique(pool_sizes).tolist():
        prompt_indices = np.flatnonzero(pool_sizes == pool_size)[:, None]
        order = np.argsort(-proxy_pn[prompt_indices[:, 0], :pool_size], axis=1)
        # Tied candidates win equally often.
        tie_groups = (
            np.cumsum(np.diff(proxy_pn[prompt_indices, order], prepend=np.inf, axis=1) != 0) - 1
        )
        rank_weights = np.tile(
            compute_rank_weights(pool_size, min(n, pool_size)), len(prompt_indices)
        )
        tie_group_weights = np.bincount(tie_groups, rank_weights) / np.bincount(tie_groups)
        probabilities_pn[prompt_indices, order] = tie_group_weights[tie_groups].reshape(order.shape)
    return probabilities_pn


def estimate_best_of_n(proxy_pn: Floats, value_pn: Floats, pool_sizes: Ints, n: int) -> Floats:
    """Return each prompt's expected value of the candidate with the highest proxy among `n`."""
    return (compute_selection_probabilities(proxy_pn, pool_sizes, n) * value_pn).sum(1)


def compute_kl_bound(n: Ints) -> Floats:
    """Return an upper bound on the KL divergence of best-of-n from the generator.

    The bound is exact if no two candidates tie (Beirami et al.).
    """
    return np.log(n) - (n - 1) / n
