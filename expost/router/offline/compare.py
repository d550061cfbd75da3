"""Several policies on one labelled pool."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from expost.data.labels import parse_label
from expost.data.reading import ColumnMap, Source, group_by_prompt, read_entries
from expost.data.records import Entry, Row
from expost.errors import InputError
from expost.router.candidate import TextScores
from expost.router.null_scorer import resolve_scorer
from expost.router.offline.decide import run_on_groups
from expost.router.offline.evaluate import PolicyResults, summarise_results
from expost.router.offline.generators import find_fallback_model, select_paired_groups
from expost.router.offline.reading import read_labelled_pool
from expost.router.offline.rows import Groups, select_evaluation_rows
from expost.router.offline.scoring import RowScores, score_pool_rows
from expost.router.policy.compiled import CompiledPolicy, compile_policy
from expost.router.policy.config import Policy
from expost.scorer.manifest import Manifest
from expost.scorer.result import ScoreResult
from expost.stats import intervals
from expost.stats.intervals import Estimate

log = logging.getLogger(__name__)

# Simulates a policy on each prompt's rows, given the fallback generator's model.
PolicyRunner = Callable[[Policy, Groups, str | None], PolicyResults]


def compare_on_pool(
    policies: Mapping[str, Policy],
    source: Source,
    scorer: Path | None,
    specs: Sequence[str] = (),
    columns: ColumnMap = None,
    dtype: str = "auto",
    fallback_model: str | None = None,
) -> dict[str, dict[str, Estimate]]:
    """Return the metrics of each policy on the labelled pool in `source`.

    Without `scorer`, each row must hold its `scores`, unless every policy has `agreement`. Every
    policy after the first also gets the paired difference between its cost and the first's.
    """
    criteria: list[str] | None = None
    if scorer:
        criteria = list(Manifest.read(scorer).criteria)
    else:
        first_entry = next(read_entries(source, columns))
        if "scores" in first_entry.record or not all(p.agreement for p in policies.values()):
            criteria = sorted(_read_stored_scores(first_entry))
    needed = criteria and sorted(
        {name for policy in policies.values() for name in policy.get_criteria_in_use(criteria)}
    )
    rows, entries = read_labelled_pool(source, needed, specs, columns)
    if scorer:
        run = _make_model_runner(scorer, dtype, any(p.cancel_below for p in policies.values()))
    elif criteria is None:
        run = _run_without_scorer
    else:
        run = _make_stored_runner(entries, criteria)
        # Rows that differ only in their stored scores must not keep their file order either.
        keys = {id(entry.item): repr(_read_stored_result(entry, criteria)) for entry in entries}
        rows.sort(key=lambda row: keys[id(row)])
    groups: Groups = select_evaluation_rows(group_by_prompt(rows))
    # A policy that doesn't fall back must not draw the fallback generator's rows either.
    falling_back = max(policies.values(), key=lambda policy: policy.has_fallback)
    fallback_model = find_fallback_model(falling_back, groups, fallback_model)
    groups = select_paired_groups(groups, fallback_model)

    metrics, baseline_cost = {}, None
    for index, (name, policy) in enumerate(policies.items()):
        results = run(policy, groups, fallback_model)
        metrics[name] = summarise_results(results)
        if index == 0:
            baseline_cost = results.cost
        elif results.cost is not None and baseline_cost is not None:
            difference = intervals.estimate_mean(results.cost - baseline_cost)
            metrics[name]["cost minus the first's"] = difference
    return metrics


def _run_without_scorer(
    policy: Policy, groups: Groups, fallback_model: str | None
) -> PolicyResults:
    score_rows = partial(score_pool_rows, resolve_scorer(None), policy, show_progress=False)
    return run_on_groups(compile_policy(policy, None), groups, score_rows, None, fallback_model)


def _make_model_runner(directory: Path, dtype: str, with_prefixes: bool) -> PolicyRunner:
    from expost.scorer.scorer import Scorer

    scorer = Scorer.load(directory, dtype)
    cache: dict[object, RowScores] = {}

    def run(policy: Policy, groups: Groups, fallback_model: str | None) -> PolicyResults:
        def score_rows(rows: list[Row]) -> RowScores:
            key = policy.draws_greedy_first, policy.tool_calls, policy.has_fallback
            if key not in cache:
                cache[key] = score_pool_rows(scorer, policy, rows, with_prefixes)
            return cache[key]

        return run_on_groups(
            compile_policy(policy, scorer), groups, score_rows, scorer, fallback_model
        )

    return run


def _make_stored_runner(entries: list[Entry], criteria: list[str]) -> PolicyRunner:
    # `order_greedy_first` can copy a row, and the copy shares its dictionary of labels.
    stored = {
        id(entry.item.labels): _read_stored_result(entry, criteria)
        for entry in entries
        if isinstance(entry.item, Row)
    }

    def score_rows(rows: list[Row]) -> RowScores:
        scores, *flags = zip(*(stored[id(row.labels)] for row in rows), strict=True)
        return RowScores(ScoreResult(np.array(scores, dtype=float), *map(np.array, flags)))

    def run(policy: Policy, groups: Groups, fallback_model: str | None) -> PolicyResults:
        if policy.cancel_below:
            log.warning("cancel_below is not simulated on stored scores. Pass --scorer for that.")
        return run_on_groups(
            CompiledPolicy(policy, criteria), groups, score_rows, None, fallback_model
        )

    return run


def _read_stored_result(entry: Entry, criteria: list[str]) -> TextScores:
    flags = (parse_label(entry.record.get(name), name) == 1 for name in TextScores._fields[1:])
    return TextScores(list(_read_stored_scores(entry, criteria).values()), *flags)


def _read_stored_scores(entry: Entry, names: Sequence[str] = ()) -> dict[str, float]:
    scores = entry.record.get("scores")
    if isinstance(scores, dict) and scores:
        selected = {name: scores.get(name) for name in names or scores}
        if all(isinstance(score, int | float) and 0 <= score <= 1 for score in selected.values()):
            return selected  # type: ignore[return-value]
    raise InputError(
        f"{entry.source_location} lacks `scores`. Pass --scorer, or run `expost score` first."
    )
