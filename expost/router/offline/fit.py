"""Fit a policy's stopping prior and its corrections for selection to a labelled pool."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from expost.router.offline.evaluate import run_on_pool
from expost.router.offline.fit_agreement import fit_stopping_weights, fit_vote_weights
from expost.router.offline.pool import Pool
from expost.router.offline.simulate import (
    observe_candidates,
    observe_fallback_candidates,
    search_pool,
)
from expost.router.policy.compiled import CompiledPolicy
from expost.router.policy.config import Policy
from expost.router.policy.fitted import Correction, FallbackTuning, Prior, Tuning
from expost.router.selection.fallback import FallbackState
from expost.router.selection.score_model import FALLBACK, PROMPT, fit_prior
from expost.router.selection.state import ALL_PROMPTS, SelectionState
from expost.stats.arrays import Floats, logit, sigmoid
from expost.stats.logistic import fit_logistic

MAX_ORDERINGS = 16
MAX_SIMULATED_PROMPTS = 50_000
# Fitted weights are shrunk towards no change, with the weight of about this many prompts.
SHRINKAGE_PROMPT_COUNT = 4
MIN_SLOPE = 0.05
# Calibrating the release changes which prefixes are released, so the fit is repeated.
RELEASE_ITERATIONS = 3
NO_CORRECTION = Correction(own=1, peers=0, count=0, intercept=0)


def repeat_shuffled(pool: Pool) -> Pool:
    """Return copies of `pool` in several orders of drawing, end to end."""
    copies = max(1, min(MAX_ORDERINGS, MAX_SIMULATED_PROMPTS // len(pool)))
    return pool.shuffled(np.random.default_rng(0), copies)


def fit_tuning(
    policy: Policy,
    criteria: list[str],
    pool: Pool,
    scorer: str = "",
    generator: str | None = None,
    correction: Correction | None = None,
    fallback_generator: str | None = None,
) -> Policy:
    """Return `policy` with its `tuning` fitted to `pool`, under its `cancel_below`.

    Args:
        policy: The policy.
        criteria: The scorer's criteria.
        pool: The labelled pool.
        scorer: The scorer's fingerprint.
        generator: The identity of the generator that sampled the pool.
        correction: A selection correction to reuse, since fitting one takes the longest.
        fallback_generator: The identity of the generator of `pool.fallback`.
    """
    compiled = CompiledPolicy(policy, criteria)
    thresholds = np.full(len(pool.scores), policy.cancel_below or 0.0)
    observed, _ = observe_candidates(compiled, pool, np.arange(len(pool.scores)), thresholds)
    eligible = observed.allowed & compiled.meets_floors(observed.scores)
    quality = compiled.aggregate_scores(observed.scores) * eligible
    mean_tokens = pool.mean_tokens
    spent_share = observed.tokens[pool.is_sampled].mean() / mean_tokens if mean_tokens else 1.0
    tuning = Tuning(
        scorer=scorer,
        objective=policy.objective_digest,
        prior=_fit_joint_prior(compiled, pool, quality),
        correction=NO_CORRECTION,
        generator=generator,
        mean_tokens=mean_tokens and round(mean_tokens, 2),
        spent_share=max(round(spent_share, 4), 0.0001),
    )
    # Each fit simulates the policy with the earlier ones. The costs alone set its threshold.
    uncertified = policy.replace(max_risk=None, certificate=None)

    def compile_tuned() -> CompiledPolicy:
        return CompiledPolicy(uncertified.replace(tuning=tuning), criteria)

    if policy.agreement:
        tuning = tuning.model_copy(update={"votes": fit_vote_weights(compile_tuned(), pool)})
    correction = correction or _fit_correction(compile_tuned(), pool)
    tuning = tuning.model_copy(update={"correction": correction})
    if policy.has_fallback and pool.fallback is not None:
        fallback = _fit_fallback(compile_tuned(), pool, fallback_generator or "")
        tuning = tuning.model_copy(update={"fallback": fallback})
    if policy.agreement:
        tuning = tuning.model_copy(update={"stopping": fit_stopping_weights(compile_tuned(), pool)})
    return policy.replace(tuning=tuning)


def _fit_joint_prior(compiled: CompiledPolicy, pool: Pool, quality: Floats) -> Prior:
    """Fit one mixture to the primary candidates' `quality`, the fallback's and the prompts'."""
    parts = [(quality, pool.prompt_indices, pool.greedy.astype(int))]
    if compiled.policy.has_fallback and pool.fallback is not None:
        sources = [(pool.fallback.scores, pool.fallback.prompt_indices, FALLBACK)]
        if pool.prompt_scores is not None:
            sources.append((pool.prompt_scores, np.arange(len(pool)), PROMPT))
        for scores, prompts, source in sources:
            parts.append(
                (compiled.aggregate_scores(scores), prompts, np.full(len(prompts), source))
            )
    return fit_prior(*map(np.concatenate, zip(*parts, strict=True)))


def _iterate_fixed_searches(compiled: CompiledPolicy, pool: Pool) -> Iterator[SelectionState]:
    """Yield the state after 1, 2, 4... primary draws, and after all that the policy allows."""
    policy = compiled.policy
    largest = min(policy.max_samples, int(pool.sizes.max()))
    for n in sorted({min(2**power, largest) for power in range(largest.bit_length() + 1)}):
        fixed_policy = policy.replace(
            selection="soft_best_of_n" if policy.softness else "best_of_n",
            max_samples=n,
            **dict.fromkeys(["good_enough", "wave", "max_tokens"]),
            stream="buffered",
        )
        yield search_pool(
            CompiledPolicy(fixed_policy, compiled.criteria), replace(pool, fallback=None)
        )


def _fit_correction(compiled: CompiledPolicy, pool: Pool) -> Correction:
    """Regress the chosen candidate's gold on its features, over orderings and sample counts."""
    copies = repeat_shuffled(pool)
    features, gold = [], []
    for state in _iterate_fixed_searches(compiled, copies):
        snapshots = [state]
        if compiled.policy.agreement and isinstance(state, FallbackState) and copies.fallback:
            # Under agreement, the correction also applies after the fallback's vote.
            snapshots.append(voted := state.copy(ALL_PROMPTS))
            observe_fallback_candidates(voted, copies, np.arange(len(copies)))
        for snapshot in snapshots:
            prompts = np.flatnonzero(snapshot.eligible & ~snapshot.uncertifiable)
            features.append(snapshot.get_correction_features(prompts))
            gold.append(
                compiled.aggregate_scores(
                    copies.get_chosen_labels(snapshot.get_outcomes())[prompts]
                )
            )
    return _regress_gold(np.concatenate(features), np.concatenate(gold), len(pool))


def _fit_fallback(compiled: CompiledPolicy, pool: Pool, generator: str) -> FallbackTuning:
    """Regress the fallback candidate's gold on its score and on those drawn before it."""
    copies = repeat_shuffled(pool)
    fallback = copies.fallback
    assert fallback is not None and fallback.labels is not None
    is_usable = fallback.allowed & compiled.meets_floors(fallback.scores) & ~fallback.uncertifiable
    prompts, quality = (
        fallback.prompt_indices[is_usable],
        compiled.aggregate_scores(fallback.scores[is_usable]),
    )
    features = []
    for state in _iterate_fixed_searches(compiled, copies):
        assert isinstance(state, FallbackState)
        features.append(state.get_fallback_features(prompts, quality))
    gold = np.tile(compiled.aggregate_scores(fallback.labels[is_usable]), len(features))
    return FallbackTuning(
        generator=generator,
        correction=_regress_gold(np.concatenate(features), gold, len(pool)),
        usable_share=round(float(is_usable.mean()), 4),
    )


def _regress_gold(features: Floats, gold: Floats, prompt_count: int) -> Correction:
    lower_bounds = np.where(NO_CORRECTION.weights > 0, MIN_SLOPE, -np.inf)
    l2_penalty = max(1.0, len(gold) / prompt_count / SHRINKAGE_PROMPT_COUNT)
    weights = fit_logistic(features, gold, NO_CORRECTION.weights, lower_bounds, l2_penalty)
    return Correction.from_weights(weights)


def fit_release(policy: Policy, criteria: list[str], pool: Pool) -> Policy:
    """Calibrate the probability at which streamed candidates are committed to.

    A prefix is released the first time that its score is high enough, which selects the scorer's
    overestimates. `policy` must have its tuning.
    """
    assert policy.tuning is not None
    tuning, copies = policy.tuning, repeat_shuffled(pool)
    offset = 0.0
    for _ in range(RELEASE_ITERATIONS):
        results = run_on_pool(CompiledPolicy(policy, criteria), copies, incremental=True)
        released = results.outcomes.released
        logits = logit(results.outcomes.release_probability[released])
        offset += _fit_offset(logits, results.gold[released], len(copies) / len(pool))
        policy = policy.replace(
            tuning=tuning.model_copy(update={"release_offset": round(offset, 4)})
        )
    return policy


def _fit_offset(logits: Floats, labels: Floats, l2_penalty: float) -> float:
    """Return the shift of `logits` that minimises the penalised log loss."""
    from scipy.optimize import brentq

    def compute_gradient(offset: float) -> float:
        return float((sigmoid(logits + offset) - labels).sum() + l2_penalty * offset)

    bound = len(logits) / l2_penalty + 1
    return float(brentq(compute_gradient, -bound, bound))
