"""The result of scoring a batch of candidates."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from expost.stats.arrays import Bools, Floats


@dataclass(frozen=True, slots=True)
class ScoreResult:
    """Scores, with the conditions under which they were computed.

    Attributes:
        scores: Probabilities, with shape [candidate, criterion].
        truncated: Per candidate, whether prompt and candidate exceeded the scorer's `max_length`.
        out_of_distribution: Per candidate, whether it or its prompt is unlike the scorer's data.
    """

    scores: Floats
    truncated: Bools
    out_of_distribution: Bools

    def __getitem__(self, index: Any) -> ScoreResult:
        return ScoreResult(
            self.scores[index], self.truncated[index], self.out_of_distribution[index]
        )


def concatenate_results(results: Sequence[ScoreResult], criterion_count: int) -> ScoreResult:
    """Join `results`, of which there may be none, along the candidate axis."""
    no_flags = np.empty(0, dtype=bool)
    return ScoreResult(
        np.concatenate([np.empty((0, criterion_count)), *(result.scores for result in results)]),
        np.concatenate([no_flags, *(result.truncated for result in results)]),
        np.concatenate([no_flags, *(result.out_of_distribution for result in results)]),
    )
