"""Each scorer's scores on the evaluation data, and the metrics that need no policy."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from expost.data.records import Pair, Row, get_rows
from expost.data.splits import get_prompt_key
from expost.eval.comparison.data import EvaluationData
from expost.eval.comparison.metrics import (
    MetricComparison,
    compare_means,
    compare_rows,
    compute_best_of_n,
)
from expost.reporting.axes import Curves
from expost.scorer.result import ScoreResult
from expost.stats.arrays import Bools, Floats, Ints
from expost.stats.metrics import compute_reliability_bins

if TYPE_CHECKING:
    from expost.scorer.scorer import Scorer

MAX_CURVE_N = 16


class ScoreTable:
    """Collects the scores of `data` from one scorer after another.

    Args:
        data: The rows and pairs.
        criteria: The compared criteria, by their names in the data.
    """

    def __init__(self, data: EvaluationData, criteria: list[str]):
        self._data = data
        self._criteria = criteria
        self._scores_by_scorer: list[Floats] = []
        self._pair_wins_by_scorer: list[Floats] = []
        items: list[Row | Pair] = [*data.rows, *data.pairs]
        keys = [get_prompt_key(item.prompt) for item in items]
        index_by_key = {key: index for index, key in enumerate(sorted(set(keys)))}
        prompt_ids = np.array([index_by_key[key] for key in keys])
        self._row_prompt_ids, self._pair_prompt_ids = np.split(prompt_ids, [len(data.rows)])

    @property
    def max_pool_size(self) -> int:
        """The most rows that one prompt has."""
        return int(np.bincount(self._row_prompt_ids).max(initial=0))

    def add_scorer(self, scorer: Scorer, own_names: Mapping[str, str]) -> ScoreResult:
        """Score the rows and then both sides of each pair, and return that result.

        `own_names` gives the scorer's name for each compared criterion.
        """
        data = self._data
        sides = [row for pair in data.pairs for row in get_rows(pair)]
        candidates = [(row.prompt, row.completion) for row in data.rows + sides]
        result = scorer.score_candidates(candidates, show_progress=True)
        columns = {name: scorer.criteria.index(own_names[name]) for name in self._criteria}
        row_scores, side_scores = np.split(result.scores, [len(data.rows)])
        self._scores_by_scorer.append(row_scores[:, list(columns.values())])
        wins = []
        for pair, chosen, rejected in zip(
            data.pairs, side_scores[::2], side_scores[1::2], strict=True
        ):
            used = [columns[pair.criterion]] if pair.criterion in columns else slice(None)
            wins.append((1 + np.sign(chosen[used].prod() - rejected[used].prod())) / 2)
        self._pair_wins_by_scorer.append(np.array(wins))
        return result

    def compare(self, group: str | None, n: int) -> Iterator[MetricComparison]:
        """Yield the metrics on all the data, or on `group`."""
        for criterion in self._criteria:
            scores_sr, labels, prompt_ids = self._select_rows(criterion, group)
            if len(labels):
                for metric in compare_rows(scores_sr, labels, prompt_ids, n):
                    yield replace(metric, criterion=criterion)
        if (in_group := _find_group(self._data.pair_groups, group)).any():
            wins_sr = np.array(self._pair_wins_by_scorer)[:, in_group]
            yield compare_means("pair_accuracy", wins_sr, self._pair_prompt_ids[in_group])

    def compute_curves(self, scorer_names: list[str]) -> dict[str, tuple[Curves, Curves]]:
        """Return each criterion's reliability curves and best-of-n curves, by scorer."""
        curves: dict[str, tuple[Curves, Curves]] = {}
        for criterion in self._criteria:
            scores_sr, labels, prompt_ids = self._select_rows(criterion, None)
            if not len(labels):
                continue
            counts = list(range(1, min(int(np.bincount(prompt_ids).max()), MAX_CURVE_N) + 1))
            qualities = [compute_best_of_n(scores_sr, labels, prompt_ids, n) for n in counts]
            reliability, best_of_n = {}, {}
            for index, name in enumerate(scorer_names):
                mean_scores, mean_labels, _ = compute_reliability_bins(scores_sr[index], labels)
                reliability[name] = mean_scores.tolist(), mean_labels.tolist()
                if len(counts) > 1:
                    best_of_n[name] = counts, [quality_sp[index].mean() for quality_sp in qualities]
            curves[criterion] = reliability, best_of_n
        return curves

    def _select_rows(self, criterion: str, group: str | None) -> tuple[Floats, Floats, Ints]:
        """Return the scores as [scorer, row], the labels and the prompt ids."""
        labels = np.array([row.labels.get(criterion, np.nan) for row in self._data.rows])
        is_selected = ~np.isnan(labels) & _find_group(self._data.row_groups, group)
        column = self._criteria.index(criterion)
        scores_sr = np.array([scores[is_selected, column] for scores in self._scores_by_scorer])
        return scores_sr, labels[is_selected], self._row_prompt_ids[is_selected]


def _find_group(groups: list[str], group: str | None) -> Bools:
    return np.array([group in (None, value) for value in groups], dtype=bool)
