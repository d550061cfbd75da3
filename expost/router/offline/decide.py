"""Run a policy on rows: for their decisions, or for its results against their labels."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from expost.data.records import Row
from expost.router.decision import Decision, build_decision
from expost.router.offline.evaluate import PolicyResults, run_on_pool
from expost.router.offline.generators import arrange_rows, get_identities
from expost.router.offline.rows import Groups, build_gold_labels, flatten_groups
from expost.router.offline.scoring import RowScores, build_pool, check_rows, score_prompts
from expost.router.offline.simulate import decide_pool
from expost.router.policy.compiled import CompiledPolicy
from expost.stats.arrays import Bools, Floats

if TYPE_CHECKING:
    from expost.scorer.scorer import Scorer


def decide_groups(
    compiled: CompiledPolicy,
    groups: Groups,
    scores: RowScores,
    seed: int = 0,
    fallback_model: str | None = None,
    prompt_scores: Floats | None = None,
) -> list[Decision]:
    """Return the decision for each of `groups`, which come from `arrange_rows` and are scored."""
    policy = compiled.policy
    checked = check_rows(policy, flatten_groups(groups), scores.result, fallback_model)
    pool = build_pool(policy, groups, checked, None, scores.prefixes, prompt_scores)
    out_of_scope = _find_out_of_scope(compiled, groups, fallback_model)
    outcomes = decide_pool(compiled, pool, seed=seed, out_of_scope=out_of_scope)
    decisions, start = [], 0
    for index, group in enumerate(groups):
        drawn = checked[start : start + outcomes.samples[index] - outcomes.used_fallback[index]]
        start += len(group)
        if outcomes.used_fallback[index]:
            drawn.append(checked[start - 1])
        identities, prompt = get_identities(group, fallback_model), group[0].prompt
        decisions.append(
            build_decision(compiled, outcomes, index, prompt, drawn, identities, policy.wave or 1)
        )
    return decisions


def run_on_groups(
    compiled: CompiledPolicy,
    groups: Groups,
    score_rows: Callable[[list[Row]], RowScores],
    scorer: Scorer | None = None,
    fallback_model: str | None = None,
) -> PolicyResults:
    """Simulate the policy on labelled rows.

    Args:
        compiled: The policy.
        groups: The rows of each prompt, from `select_evaluation_rows` and `select_paired_groups`.
        score_rows: Returns the scores of the rows that the policy can draw.
        scorer: Scores the prompts themselves, where the policy uses that.
        fallback_model: The result of `find_fallback_model`.
    """
    policy = compiled.policy
    groups = [arrange_rows(policy, group, fallback_model) for group in groups]
    rows = flatten_groups(groups)
    result, prefixes = score_rows(rows)
    checked = check_rows(policy, rows, result, fallback_model)
    labels = build_gold_labels(policy, compiled.criteria, rows)
    prompt_scores = score_prompts(scorer, compiled, groups)
    pool = build_pool(policy, groups, checked, labels, prefixes, prompt_scores)
    return run_on_pool(
        compiled, pool, out_of_scope=_find_out_of_scope(compiled, groups, fallback_model)
    )


def _find_out_of_scope(
    compiled: CompiledPolicy, groups: Groups, fallback_model: str | None
) -> Bools:
    """Mark the prompts whose rows come from other generators than the tuning pool's."""
    return np.array(
        [get_identities(group, fallback_model) != compiled.identities for group in groups]
    )
