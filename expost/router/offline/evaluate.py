"""What a policy achieves on a labelled pool."""

from dataclasses import dataclass

import numpy as np

from expost.router.offline.pool import Pool
from expost.router.offline.simulate import decide_pool
from expost.router.policy.compiled import Action, CompiledPolicy
from expost.router.selection.records import Outcomes
from expost.stats import intervals
from expost.stats.arrays import Bools, Floats
from expost.stats.intervals import Estimate


@dataclass
class PolicyResults:
    """The outcomes of a policy and their gold values, with one entry per prompt."""

    outcomes: Outcomes
    gold: Floats  # Of the chosen candidate, combined as q is.
    shown: Bools
    is_bad: Bools
    cost: Floats | None

    @property
    def exposed(self) -> Bools:
        """Whether the user saw the chosen candidate, or a part of it that was then retracted."""
        return self.shown | self.outcomes.released


def run_on_pool(
    compiled: CompiledPolicy,
    pool: Pool,
    wave: int = 1,
    out_of_scope: Bools | bool = False,
    incremental: bool = False,
) -> PolicyResults:
    """Simulate the policy on a labelled pool. The arguments are those of `search_pool`."""
    outcomes = decide_pool(compiled, pool, wave, out_of_scope=out_of_scope, incremental=incremental)
    labels_pc = pool.get_chosen_labels(outcomes)
    gold, shown = compiled.aggregate_scores(labels_pc), outcomes.action == Action.SHOW
    in_use_c = np.isin(compiled.criteria, compiled.policy.get_answer_criteria(compiled.criteria))
    # A share of raters passes by a majority.
    is_bad = np.asarray((labels_pc[:, in_use_c] <= 0.5).any(1))
    cost = None
    if costs := compiled.policy.costs:
        cost = compiled.compute_realised_cost(outcomes.action, gold)
        if compiled.clarity_index is not None:
            clarify_cost = compiled.compute_clarify_cost(labels_pc[:, compiled.clarity_index])
            cost = np.where(outcomes.action == Action.CLARIFY, clarify_cost, cost)
        primary_samples = outcomes.samples - outcomes.used_fallback
        draws = outcomes.primary_tokens / pool.mean_tokens if pool.mean_tokens else primary_samples
        cost += costs.sample * draws + (costs.fallback or 0) * outcomes.used_fallback
    return PolicyResults(outcomes, gold, shown, is_bad, cost)


def evaluate_policy(compiled: CompiledPolicy, pool: Pool) -> dict[str, Estimate]:
    """Simulate the policy on a labelled pool, and return its summary metrics."""
    return summarise_results(run_on_pool(compiled, pool))


def summarise_results(results: PolicyResults) -> dict[str, Estimate]:
    """Return the action shares, risk, samples, tokens and cost that are defined."""
    outcomes, shown = results.outcomes, results.shown.astype(float)
    metrics = {
        **{
            action.name.lower(): intervals.compute_wilson_interval(outcomes.action == action)
            for action in Action
            if action != Action.CLARIFY or (outcomes.action == action).any()
        },
        "risk": intervals.compute_wilson_interval(results.is_bad[results.shown]),
        "gold when shown": intervals.estimate_ratio(results.gold * shown, shown).clip(0, 1),
        "samples": intervals.estimate_mean(outcomes.samples.astype(float)),
        "tokens": intervals.estimate_mean(outcomes.tokens),
    }
    if outcomes.used_fallback.any():
        metrics["fallback"] = intervals.compute_wilson_interval(outcomes.used_fallback)
    if results.cost is not None:
        metrics["cost"] = intervals.estimate_mean(results.cost)
    return {name: estimate for name, estimate in metrics.items() if not np.isnan(estimate.value)}


def summarise_release(results: PolicyResults) -> dict[str, Estimate]:
    """Return the share of streams that release text early, and how those candidates end."""
    released = results.outcomes.released
    metrics = {"released early": intervals.compute_wilson_interval(released)}
    if released.any():
        predicted = 1 - results.outcomes.release_probability[released]
        metrics |= {
            "retracted": intervals.compute_wilson_interval(~results.shown[released]),
            "bad": intervals.estimate_bounded_mean(1 - results.gold[released]),
            "predicted bad": intervals.estimate_bounded_mean(predicted),
        }
    return metrics
