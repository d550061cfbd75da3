"""Fit the probability of an answer, and when to stop voting, to a labelled pool.

Axes: p prompt, g group, f feature, t draw.
"""

from collections.abc import Iterator

import numpy as np

from expost.router.offline.pool import Pool
from expost.router.offline.simulate import observe_candidates, observe_fallback_candidates
from expost.router.policy.compiled import CompiledPolicy
from expost.router.policy.fitted import StoppingWeights, VoteWeights
from expost.router.selection.agreement import AgreementState
from expost.stats.arrays import Floats, Ints

MAX_ORDERINGS = 16
MAX_SIMULATED_DRAWS = 150_000
# The precision of the prior about the default weights, where each prompt is one observation.
VOTE_PENALTY, STOPPING_PENALTY = 0.25, 0.25
# These features never count against an answer.
INCREASING_FEATURES = ("log_votes", "votes", "dissent", "best_score", "mean_score", "fallback")
BACKWARD_PASSES = 4


def _repeat_shuffled(compiled: CompiledPolicy, pool: Pool, max_orderings: int) -> Pool:
    draw_count = np.minimum(pool.sizes, compiled.policy.max_samples).sum()
    copies = np.clip(MAX_SIMULATED_DRAWS // draw_count, 1, max_orderings)
    return pool.shuffled(np.random.default_rng(0), int(copies))


def iterate_draws(compiled: CompiledPolicy, pool: Pool) -> Iterator[tuple[AgreementState, Ints]]:
    """Draw without stopping. After each draw, yield the state and the prompts that had one."""
    state = AgreementState(compiled, len(pool))
    for index in range(min(compiled.policy.max_samples, int(pool.sizes.max()))):
        prompts = np.flatnonzero(pool.sizes > index)
        candidates = pool.starts[prompts] + index
        observation, _ = observe_candidates(compiled, pool, candidates, np.zeros(len(prompts)))
        state.observe(prompts, observation)
        yield state, prompts


def fit_vote_weights(compiled: CompiledPolicy, pool: Pool) -> VoteWeights:
    """Fit the softmax over groups by maximum likelihood, after 1, 2, 4... draws in many orders."""
    from scipy.optimize import Bounds, minimize

    copies = _repeat_shuffled(compiled, pool, MAX_ORDERINGS // 2)
    features, gold, contests = [], [], []
    contest_count = 0
    for state, prompts in _iterate_snapshots(compiled, copies):
        groups_pg = state.groups_pg[prompts]
        rows, slots = np.nonzero(groups_pg["tier"] > 0)
        members, owners = groups_pg["index"][rows, slots], prompts[rows]
        labels = copies.get_labels(owners, members, members == state.samples[owners])
        features.append(state.get_vote_features(prompts)[rows, slots])
        gold.append(compiled.aggregate_scores(labels))
        contests.append(rows + contest_count)
        contest_count += len(prompts)
    features_gf, contest_g, target_g = np.vstack(features), np.hstack(contests), np.hstack(gold)
    # Where several answers pass, they share the target.
    target_g = target_g / np.maximum(np.bincount(contest_g, target_g), 1)[contest_g]
    default, scale = VoteWeights().weights, len(pool) / contest_count

    def compute_loss_and_gradient(weights: Floats) -> tuple[float, Floats]:
        logits_g, offset = np.minimum(features_gf @ weights, 300), weights - default
        totals = 1 + np.bincount(contest_g, np.exp(logits_g))
        loss = scale * (np.log(totals).sum() - target_g @ logits_g)
        gradient = scale * (np.exp(logits_g) / totals[contest_g] - target_g) @ features_gf
        return loss + VOTE_PENALTY * offset @ offset / 2, gradient + VOTE_PENALTY * offset

    lower_bounds = np.where(
        np.isin(list(VoteWeights.model_fields), INCREASING_FEATURES), 0, -np.inf
    )
    result = minimize(compute_loss_and_gradient, default, jac=True, bounds=Bounds(lower_bounds))
    return VoteWeights.from_weights(result.x)


def _iterate_snapshots(
    compiled: CompiledPolicy, pool: Pool
) -> Iterator[tuple[AgreementState, Ints]]:
    """Yield the state after each power of 2 of draws, and again with the fallback's candidate."""
    for count, (state, prompts) in enumerate(iterate_draws(compiled, pool), 1):
        if count.bit_count() == 1:
            yield state, prompts
            if pool.fallback is not None:
                trial = state.copy(slice(None))
                observe_fallback_candidates(trial, pool, prompts)
                yield trial, prompts


def fit_stopping_weights(compiled: CompiledPolicy, pool: Pool) -> StoppingWeights:
    """Fit the saving per further draw by backward induction.

    A backward pass finds, for every state of every ordering, the realised saving and the number of
    draws if the search goes on under the current rule. Their ratio is regressed on the state's
    features, and the rule stops where that is below the price. The passes repeat, since the weights
    are shared by all draws. `compiled` must have the fitted vote weights and correction.
    """
    copies = _repeat_shuffled(compiled, pool, MAX_ORDERINGS)
    limits = np.minimum(copies.sizes, compiled.policy.max_samples)
    shape = int(limits.max()), len(copies)
    cost_tp, features_tpf = np.zeros(shape), np.zeros((*shape, len(StoppingWeights.model_fields)))
    for index, (state, prompts) in enumerate(iterate_draws(compiled, copies)):
        outcomes = state.get_outcomes()
        gold = compiled.aggregate_scores(copies.get_chosen_labels(outcomes))
        cost_tp[index] = compiled.compute_realised_cost(outcomes.action, gold) / compiled.bad_cost
        remaining = limits[prompts] - index - 1
        features_tpf[index, prompts] = state.get_stopping_features(prompts, remaining)
    can_continue_tp = np.arange(1, shape[0] + 1)[:, None] < limits
    log_price = np.log(max(compiled.sample_price / compiled.bad_cost, 1e-6))
    weights = StoppingWeights().weights
    for _ in range(BACKWARD_PASSES if can_continue_tp.any() else 0):
        continues_tp = can_continue_tp & (features_tpf @ weights > log_price)
        saving_tp, draws_tp = np.zeros(shape), np.ones(shape)
        for index in reversed(range(shape[0] - 1)):
            goes_on = continues_tp[index + 1]
            saving_tp[index] = cost_tp[index] - cost_tp[index + 1] + goes_on * saving_tp[index + 1]
            draws_tp[index] += goes_on * draws_tp[index + 1]
        # The fit must be accurate in the states that the rule reaches.
        is_reached_tp = np.vstack([np.ones(shape[1], bool), continues_tp[:-1].cumprod(0) > 0])
        used = is_reached_tp & can_continue_tp
        scale = len(pool) / len(copies)
        weights = _fit_log_ratio(
            features_tpf[used], scale * saving_tp[used], scale * draws_tp[used]
        )
    return StoppingWeights.from_weights(weights)


def _fit_log_ratio(features: Floats, savings: Floats, draws: Floats) -> Floats:
    """Return weights for log(E[savings] / E[draws]), by penalised Poisson quasi-likelihood."""
    from scipy.optimize import Bounds, minimize

    default = StoppingWeights().weights

    def compute_loss_and_gradient(weights: Floats) -> tuple[float, Floats]:
        log_ratios, offset = features @ weights, weights - default
        expected = draws * np.exp(np.minimum(log_ratios, 20))
        loss = expected.sum() - savings @ log_ratios + STOPPING_PENALTY * offset @ offset / 2
        return float(loss), (expected - savings) @ features + STOPPING_PENALTY * offset

    # The value of information alone depends on the costs, so it must keep some weight.
    lower_bounds = np.where(np.arange(len(default)) == 0, 0.5, -np.inf)
    result = minimize(compute_loss_and_gradient, default, jac=True, bounds=Bounds(lower_bounds))
    return np.asarray(result.x)
