"""What each scorer achieves under a policy."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from expost.data.messages import get_completion_text, get_turns
from expost.data.reading import group_by_prompt
from expost.data.records import Row
from expost.errors import InputError
from expost.eval.comparison.data import EvaluationData
from expost.eval.comparison.metrics import MetricComparison, compare_means
from expost.router.offline.decide import run_on_groups
from expost.router.offline.evaluate import PolicyResults
from expost.router.offline.generators import find_fallback_model, select_paired_groups
from expost.router.offline.rows import (
    select_evaluation_rows,
)
from expost.router.offline.scoring import RowScores, score_pool_rows
from expost.router.policy.compiled import compile_policy
from expost.router.policy.config import Policy
from expost.scorer.manifest import Manifest
from expost.scorer.result import ScoreResult

if TYPE_CHECKING:
    from expost.scorer.scorer import Scorer

PolicySpec = Policy | str | Path


def assign_policies(
    specs: Sequence[PolicySpec], manifests: Sequence[Manifest], notes: list[str]
) -> list[Policy]:
    """Return a policy for each scorer, from one for all or one for each.

    Raises:
        InputError: If the count is neither, a policy does not fit its scorer, or the costs differ.
    """
    policies = [spec if isinstance(spec, Policy) else Policy.load(spec) for spec in specs]
    if len(policies) == 1 < len(manifests):
        if policies[0].tuning or policies[0].certificate:
            notes.append(
                "The policy's tuning and certificate fit one scorer, so none uses them. To "
                "compare tuned policies, give --policy once for each scorer."
            )
        policies = [policies[0].replace(tuning=None, certificate=None)] * len(manifests)
    if len(policies) != len(manifests):
        raise InputError(
            f"--policy is given {len(policies)} times. Give it once, or once for each scorer."
        )
    objectives = []
    for policy, manifest in zip(policies, manifests, strict=True):
        criteria = list(manifest.criteria)
        policy.check_scorer(criteria, manifest.meaning)
        objectives.append((policy.costs, policy.weights, set(policy.get_criteria_in_use(criteria))))
    if any(objective != objectives[0] for objective in objectives):
        raise InputError(
            "--policy: realised costs are comparable only under the same costs, weights and "
            "criteria. Where the scorers' criteria differ, name the shared ones in `weights`."
        )
    return policies


class PolicyEvaluation:
    """Simulates policies on the rows of `data` that have all of `criteria`.

    Raises:
        InputError: If there are no such rows.
    """

    def __init__(self, data: EvaluationData, criteria: Sequence[str]):
        self._indices = {_get_key(row): index for index, row in enumerate(data.rows)}
        self._results: list[PolicyResults] = []
        rows = []
        groups_by_prompt: dict[object, set[str]] = {}
        for row, group in zip(data.rows, data.row_groups, strict=True):
            if row.labels.keys() >= set(criteria):
                rows.append(row)
                groups_by_prompt.setdefault(get_turns(row.prompt), set()).add(group)
        if not rows:
            raise InputError(f"--policy needs rows with labels for {', '.join(criteria)}.")
        if unlabelled_count := len(data.rows) - len(rows):
            data.notes.append(f"The policy leaves out {unlabelled_count:,} partly labelled rows.")
        self._pools = select_evaluation_rows(group_by_prompt(rows))
        self._groups = [groups_by_prompt[get_turns(pool[0].prompt)] for pool in self._pools]
        if any(len(groups) > 1 for groups in self._groups):
            data.notes.append(
                "--by splits a prompt's rows, so the policy is measured only overall."
            )
            self._groups = []

    def add_scorer(self, scorer: Scorer, policy: Policy, result: ScoreResult) -> None:
        """Simulate `policy` with `scorer`, which gave `result` for the rows of the data."""

        def score_rows(rows: list[Row]) -> RowScores:
            if policy.cancel_below or policy.tool_calls == "allow":
                return score_pool_rows(scorer, policy, rows, bool(policy.cancel_below))
            return RowScores(result[[self._indices[_get_key(row)] for row in rows]])

        compiled, fallback_model = (
            compile_policy(policy, scorer),
            find_fallback_model(policy, self._pools),
        )
        if len(select_paired_groups(self._pools, fallback_model)) < len(self._pools):
            raise InputError(
                "--policy: costs.fallback needs both generators' rows for each prompt."
            )
        self._results.append(
            run_on_groups(compiled, self._pools, score_rows, scorer, fallback_model)
        )

    def compare(self, group: str | None) -> Iterator[MetricComparison]:
        """Yield the metrics per prompt, on all prompts or on those of `group`."""
        indices = np.arange(len(self._pools))
        if group is not None:
            indices = np.flatnonzero([group in groups for groups in self._groups])
        if not len(indices):
            return
        values_by_metric = {
            "shown": [results.shown for results in self._results],
            "shown_and_bad": [results.shown & results.is_bad for results in self._results],
            "samples": [results.outcomes.samples for results in self._results],
            "cost": [results.cost for results in self._results if results.cost is not None],
        }
        for metric, values in values_by_metric.items():
            if values:
                yield compare_means(metric, np.array(values, dtype=float)[:, indices], indices)


def _get_key(row: Row) -> tuple[object, str]:
    return get_turns(row.prompt), get_completion_text(row.completion)
