"""`expost tune`: fit a policy to a labelled pool, and certify the result."""

import itertools
import logging
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from expost.data.provenance import LabelSource, combine_label_sources
from expost.data.splits import assign_splits, compute_prompt_digest
from expost.errors import InputError
from expost.generator.identity import parse_identity, remove_first_temperature
from expost.generator.temperatures import resolve_temperatures
from expost.router.null_scorer import resolve_scorer
from expost.router.offline.certify import Certification, certify_policy
from expost.router.offline.evaluate import run_on_pool, summarise_release
from expost.router.offline.fit import fit_release, fit_tuning
from expost.router.offline.generators import (
    arrange_rows,
    find_fallback_model,
    get_identities,
    select_paired_groups,
)
from expost.router.offline.goodhart import GoodhartCurve, compute_goodhart_curve
from expost.router.offline.options import choose_cancel_threshold, estimate_greedy_saving
from expost.router.offline.pool import Pool
from expost.router.offline.rows import (
    Groups,
    build_gold_labels,
    flatten_groups,
    is_spot_check,
    select_evaluation_rows,
)
from expost.router.offline.scoring import build_pool, check_rows, score_pool_rows, score_prompts
from expost.router.policy.compiled import CompiledPolicy, compile_policy
from expost.router.policy.config import Policy
from expost.stats.arrays import Bools

if TYPE_CHECKING:
    from expost.scorer.scorer import Scorer

log = logging.getLogger(__name__)

MIN_PROMPTS = 10
CERTIFYING_SHARE = 2 / 3


@dataclass
class TuningResult:
    """The tuned policy, its best-of-n curve, and messages for the user.

    Attributes:
        pool: The prompts that the certificate was tested on; without `max_risk`, the fitted ones.
    """

    policy: Policy
    curve: GoodhartCurve
    pool: Pool
    notes: list[str]


def tune_policy(
    scorer: Scorer | None,
    policy: Policy,
    groups: Groups,
    seen: Collection[str] = (),
    cancel: bool | None = None,
    fallback_model: str | None = None,
) -> TuningResult:
    """Fit `policy` to a labelled pool, and certify it if it has `max_risk`.

    Args:
        scorer: Scores the pool. With None, the policy needs `agreement`, and rows a `label`.
        policy: The policy to tune. Any earlier tuning and certificate are replaced.
        groups: The labelled rows of each prompt.
        seen: Digests of the prompts that trained or calibrated the scorer.
        cancel: Whether to choose `cancel_below`. By default, if that is possible and it is unset.
        fallback_model: The fallback generator's model in the `generator` column. By default, the
            better of two.

    Raises:
        InputError: The pool has too few usable prompts, or the policy doesn't fit the scorer.
    """
    groups = select_evaluation_rows(groups)
    fallback_model = find_fallback_model(policy, groups, fallback_model)
    if policy.has_fallback and policy.max_risk and fallback_model is None:
        raise InputError("max_risk with costs.fallback needs a pool with both generators' rows.")
    policy = policy.replace(tuning=None, certificate=None)
    if cancel is False:
        policy = policy.replace(cancel_below=None)
    compiled = compile_policy(policy.replace(cancel_below=0.1) if cancel else policy, scorer)
    scorer = resolve_scorer(scorer)
    groups = _select_unseen_groups(select_paired_groups(groups, fallback_model), seen, policy)
    groups = [arrange_rows(policy, group, fallback_model) for group in groups]
    rows = flatten_groups(groups)
    is_priced = bool(policy.costs and policy.costs.sample and all(row.tokens for row in rows))
    if cancel and not is_priced:
        raise InputError("--cancel needs `costs.sample` in the policy and `tokens` in the pool.")
    if cancel is None:
        is_unset = (
            policy.cancel_below is None and policy.max_tokens is None and not policy.agreement
        )
        cancel = (
            is_unset and is_priced and scorer.scores_prefixes and policy.selection == "adaptive"
        )
    with_prefixes = cancel or bool(policy.cancel_below) or _is_streamed(policy)
    result, prefixes = score_pool_rows(scorer, policy, rows, with_prefixes)
    labels = build_gold_labels(policy, scorer.criteria, rows)
    checked = check_rows(policy, rows, result, fallback_model)
    prompt_scores = score_prompts(scorer, compiled, groups)
    pool = build_pool(policy, groups, checked, labels, prefixes, prompt_scores)
    # A spot check is an answer that was shown, and no draw. Beside draws, it only fits.
    is_drawn = [not any(map(is_spot_check, group)) for group in groups]
    drawn_groups = list(itertools.compress(groups, is_drawn))
    # Prompts that differ only in case or spacing are no independent draws: one of them is used.
    keys = [compute_prompt_digest(group[0].prompt) for group in groups]
    certifying_keys = list(itertools.compress(keys, is_drawn)) or keys
    splits = assign_splits(certifying_keys, [CERTIFYING_SHARE], 0)
    is_held_out = np.array(
        [
            (drawn or not drawn_groups) and splits.pop(key, 0) == 1
            for key, drawn in zip(keys, is_drawn, strict=True)
        ]
    )
    identities = get_identities(flatten_groups(drawn_groups), fallback_model)
    held_out_rows = flatten_groups(list(itertools.compress(groups, is_held_out)))
    return tune_pool(
        policy,
        scorer.criteria,
        pool,
        scorer.fingerprint,
        identities.primary,
        is_held_out,
        cancel,
        identities.fallback,
        combine_label_sources(row.label_source for row in held_out_rows),
    )


def _is_streamed(policy: Policy) -> bool:
    return policy.stream == "incremental" and policy.agreement is None


def _select_unseen_groups(groups: Groups, seen: Collection[str], policy: Policy) -> Groups:
    unseen = [group for group in groups if compute_prompt_digest(group[0].prompt) not in seen]
    if len(groups) < MIN_PROMPTS:
        raise InputError(f"the pool has {len(groups)} prompts; tuning needs {MIN_PROMPTS} or more.")
    if len(unseen) < MIN_PROMPTS:
        problem = f"only {len(unseen)} of the pool's {len(groups)} prompts are new to the scorer"
        if policy.max_risk:
            raise InputError(f"{problem}, and only those can certify it. Label other prompts.")
        log.warning("The fit will be optimistic: %s.", problem)
        return groups
    if seen_count := len(groups) - len(unseen):
        log.warning("%d prompts are left out: the scorer learned from them.", seen_count)
    return unseen


def tune_pool(
    policy: Policy,
    criteria: list[str],
    pool: Pool,
    scorer: str = "",
    generator: str | None = None,
    is_held_out: Bools | None = None,
    cancel: bool = False,
    fallback_generator: str | None = None,
    label_source: LabelSource | None = None,
) -> TuningResult:
    """Tune `policy` on a scored pool, whose sampled candidates are in random order.

    Args:
        policy: The policy to tune.
        criteria: The scorer's criteria.
        pool: The labelled pool.
        scorer: The scorer's fingerprint.
        generator: The identity of the generator that sampled the pool.
        is_held_out: Under `max_risk`, the prompts that are used for nothing but the test.
        cancel: Whether to choose `cancel_below`.
        fallback_generator: The identity of the generator of `pool.fallback`.
        label_source: Who made the labels of the held-out prompts.
    """
    if is_held_out is None:
        is_held_out = np.arange(len(pool)) >= (1 - CERTIFYING_SHARE) * len(pool)
    fitting_prompts = ~is_held_out if policy.max_risk else slice(None)
    notes: list[str] = []
    if pool.greedy.any():
        policy = _tune_greedy_first(policy, criteria, pool.take(fitting_prompts), generator, notes)
        if not policy.draws_greedy_first:
            pool, generator = (
                pool.select_candidates(pool.is_sampled),
                remove_first_temperature(generator),
            )
    fitting = pool.take(fitting_prompts)
    curve = compute_goodhart_curve(CompiledPolicy(policy, criteria), fitting)
    if curve.plateau_sample_count < len(curve.gold) and not (policy.softness or policy.agreement):
        policy = policy.replace(max_samples=curve.plateau_sample_count)
        notes.append(
            f"Gold stops rising at {policy.max_samples} candidates, so that is the new max_samples."
        )
    smallest = int(pool.sizes[is_held_out].min(initial=policy.max_samples))
    if policy.max_risk and generator and smallest < policy.max_samples:
        policy = policy.replace(max_samples=smallest)
        notes.append(f"max_samples is {smallest}: some prompts have no more candidates to certify.")
    # Live, the wave size would follow the load, and the certificate must know it.
    if policy.max_risk and (policy.selection == "adaptive" or policy.cancel_below or cancel):
        policy = policy.replace(wave=policy.wave or 1)
    if cancel:
        threshold, saving = choose_cancel_threshold(policy, criteria, fitting)
        policy = policy.replace(cancel_below=threshold)
        verdict = (
            f"Cancelling pays: cancel_below is {threshold}" if threshold else "Cancelling is off"
        )
        notes.append(f"{verdict}. It saves {saving} per prompt.")
    policy = fit_tuning(policy, criteria, fitting, scorer, generator, None, fallback_generator)
    if _is_streamed(policy):
        policy = fit_release(policy, criteria, fitting)
    if policy.max_risk:
        pool = pool.take(is_held_out)
        result = certify_policy(policy, criteria, fitting, pool, scorer, generator, label_source)
        policy = result.policy
        notes += _describe_certification(result, pool, generator)
    compiled = CompiledPolicy(policy, criteria)
    if compiled.can_release:
        metrics = summarise_release(run_on_pool(compiled, pool, incremental=True))
        notes.append(
            "Streaming: " + "; ".join(f"{k} {value}" for k, value in metrics.items()) + "."
        )
    return TuningResult(policy, curve, pool, notes)


def _tune_greedy_first(
    policy: Policy, criteria: list[str], pool: Pool, generator: str | None, notes: list[str]
) -> Policy:
    """Give `policy` the pool's retry temperature, and turn greedy first off unless it pays."""
    try:
        temperature = float(parse_identity(generator or "")["temperature"])
    except KeyError, ValueError:
        temperature = resolve_temperatures(None, retry=policy.retry_temperature).retry
    if policy.retry_temperature is None:
        policy = policy.replace(retry_temperature=temperature)
    if not (pool.sizes > 1).any():
        return policy
    saving = estimate_greedy_saving(policy, criteria, pool)
    pays = saving.value >= 0
    is_kept = pays or policy.first_temperature is not None
    verdict = "pays" if pays else "doesn't pay" if is_kept else "doesn't pay, and is turned off"
    notes.append(f"Greedy first {verdict}. It saves {saving} per prompt.")
    return policy if is_kept else policy.replace(first_temperature=temperature)


def _describe_certification(
    result: Certification, held_out: Pool, generator: str | None
) -> list[str]:
    notes = []
    if result.prompts_needed:
        prompt_count = math.ceil(result.prompts_needed / CERTIFYING_SHARE)
        label_count = math.ceil(prompt_count * held_out.sizes.mean())
        notes.append(
            f"Uncertified: it needs about {prompt_count:,} more prompts "
            f"({label_count:,} more labels)."
        )
    elif result.policy.certificate is None:
        notes.append(
            "Uncertified: too many answers are bad at every threshold, so more labels alone are "
            "unlikely to help. Improve the scorer, or raise max_risk."
        )
    elif generator is None or " and " in generator:
        cause = "has no `generator` column" if generator is None else "mixes several generators"
        notes.append(
            f"The pool {cause}, so the certificate covers only given rows like its own. "
            "For live routing, make the pool with one run of `expost sample`."
        )
    return notes
