"""Gold and proxy quality against the number of candidates."""

from dataclasses import dataclass

import numpy as np

from expost.router.offline.fit_agreement import iterate_draws
from expost.router.offline.pool import Pool
from expost.router.policy.compiled import CompiledPolicy
from expost.stats import intervals
from expost.stats.arrays import Floats
from expost.stats.best_of_n import estimate_best_of_n
from expost.stats.intervals import Estimate

# Gold has stopped rising once it is this close to its peak.
PLATEAU_TOLERANCE = 0.002


@dataclass
class GoodhartCurve:
    """Entry n − 1 is best-of-n. A request with no candidate that may be shown counts as 0."""

    gold: list[Estimate]
    proxy: list[float]

    @property
    def plateau_sample_count(self) -> int:
        """The smallest n whose gold is within `PLATEAU_TOLERANCE` of the peak."""
        values = np.array([estimate.value for estimate in self.gold])
        return int(np.argmax(values >= values.max() - PLATEAU_TOLERANCE)) + 1


def compute_goodhart_curve(compiled: CompiledPolicy, pool: Pool) -> GoodhartCurve:
    """Estimate the gold and proxy value of best-of-n, for every n up to `max_samples`.

    A prompt's greedy candidate is always one of the n, and the others are a random subset.
    """
    assert pool.labels is not None
    if compiled.policy.agreement:
        return _compute_voting_curve(compiled, pool)
    eligible = pool.allowed & compiled.meets_floors(pool.scores)
    proxy = compiled.aggregate_scores(pool.scores) * eligible
    gold = compiled.aggregate_scores(pool.labels) * eligible
    # Replace each sample that loses to its prompt's greedy candidate by that candidate.
    firsts = pool.starts[pool.prompt_indices]
    winners = np.where(
        pool.greedy[firsts] & (proxy <= proxy[firsts]), firsts, np.arange(len(proxy))
    )
    groups = []
    for prompts, candidates in pool.group_by_size():
        for greedy_count in (0, 1):
            selected = pool.greedy[candidates[:, 0]] == greedy_count
            if selected.any():
                groups.append((prompts[selected], winners[candidates[selected]], greedy_count))

    def estimate_per_prompt(values: Floats, n: int) -> Floats:
        estimates = values[pool.starts]
        for prompts, candidates, greedy_count in groups:
            samples, count = candidates[:, greedy_count:], n - greedy_count
            if count and samples.size:
                sizes = pool.sizes[prompts] - greedy_count
                estimates[prompts] = estimate_best_of_n(
                    proxy[samples], values[samples], sizes, count
                )
        return estimates

    sample_counts = range(1, min(compiled.policy.max_samples, int(pool.sizes.max())) + 1)
    return GoodhartCurve(
        gold=[intervals.estimate_bounded_mean(estimate_per_prompt(gold, n)) for n in sample_counts],
        proxy=[float(estimate_per_prompt(proxy, n).mean()) for n in sample_counts],
    )


def _compute_voting_curve(compiled: CompiledPolicy, pool: Pool) -> GoodhartCurve:
    """Return the gold and the probability of the answer that wins among the first n."""
    curve = GoodhartCurve([], [])
    for state, _ in iterate_draws(compiled, pool):
        outcomes = state.get_outcomes()
        gold = compiled.aggregate_scores(pool.get_chosen_labels(outcomes)) * outcomes.eligible
        curve.gold.append(intervals.estimate_bounded_mean(gold))
        curve.proxy.append(float((outcomes.probability * outcomes.eligible).mean()))
    return curve
