"""Decide on a labelled pool whether greedy first and cancelling lower a policy's cost."""

from expost.router.offline.evaluate import run_on_pool
from expost.router.offline.fit import fit_tuning, repeat_shuffled
from expost.router.offline.pool import Pool
from expost.router.policy.compiled import CompiledPolicy
from expost.router.policy.config import Policy
from expost.stats import intervals
from expost.stats.arrays import Floats
from expost.stats.intervals import Estimate

CANCEL_THRESHOLDS = (0.01, 0.02, 0.03, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5)
# Cancelling adds prefix checks, so it must save at least this share of the cost of sampling.
MIN_SAVING_SHARE = 0.1


def estimate_prompt_costs(policy: Policy, criteria: list[str], pool: Pool) -> Floats:
    """Return each prompt's mean cost over orders of drawing. Without costs, that is 1 − gold."""
    # The certified threshold isn't known yet, so the costs alone set it.
    compiled = CompiledPolicy(policy.replace(max_risk=None), criteria)
    results = run_on_pool(compiled, repeat_shuffled(pool))
    costs = 1 - results.gold * results.shown if results.cost is None else results.cost
    return costs.reshape(-1, len(pool)).mean(0)


def estimate_greedy_saving(policy: Policy, criteria: list[str], pool: Pool) -> Estimate:
    """Return the cost per prompt that drawing the greedy candidate first saves."""
    # Both sides get as many candidates as the pool without its greedy ones has.
    sampled_pool = pool.select_candidates(pool.is_sampled)
    policy = policy.replace(max_samples=min(policy.max_samples, int(sampled_pool.sizes.max())))
    with_greedy, without_greedy = (
        estimate_prompt_costs(fit_tuning(policy, criteria, variant), criteria, variant)
        for variant in (pool, sampled_pool)
    )
    return intervals.estimate_mean(without_greedy - with_greedy)


def choose_cancel_threshold(
    policy: Policy, criteria: list[str], pool: Pool
) -> tuple[float | None, Estimate]:
    """Return the cheapest `cancel_below`, and the cost per prompt that it saves.

    The threshold is None unless the saving is significant, and worth the prefix checks.
    """
    baseline = fit_tuning(policy.replace(cancel_below=None), criteria, pool)
    assert baseline.tuning is not None
    baseline_costs, savings = estimate_prompt_costs(baseline, criteria, pool), {}
    for threshold in CANCEL_THRESHOLDS:
        variant = policy.replace(cancel_below=threshold)
        variant = fit_tuning(variant, criteria, pool, correction=baseline.tuning.correction)
        costs = estimate_prompt_costs(variant, criteria, pool)
        savings[threshold] = intervals.estimate_mean(baseline_costs - costs)
    results = run_on_pool(CompiledPolicy(baseline.replace(max_risk=None), criteria), pool)
    assert policy.costs is not None and pool.mean_tokens is not None
    sampling_cost = policy.costs.sample * results.outcomes.tokens.mean() / pool.mean_tokens
    significant = [
        threshold
        for threshold, saving in savings.items()
        if saving.low > 0 and saving.value >= MIN_SAVING_SHARE * sampling_cost
    ]
    best = max(significant or savings, key=lambda threshold: savings[threshold].value)
    return best if significant else None, savings[best]
