"""What the router uses in place of a scorer, where votes are the only evidence."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from expost.router.policy.compiled import NO_SCORER, NULL_CRITERIA, NULL_SCORE
from expost.scorer.result import ScoreResult

if TYPE_CHECKING:
    from expost.scorer.scorer import Scorer


class NullScorer:
    """The part of `Scorer` that the router calls. Every candidate scores `NULL_SCORE`."""

    criteria = NULL_CRITERIA
    meaning = "acceptability"
    fingerprint = NO_SCORER
    scores_prefixes = False
    held_out_scores = ()

    def create_cache(self) -> None:
        """Return no cache."""

    async def is_up(self) -> bool:
        """Return True."""
        return True

    def score_candidates(self, candidates: Sequence[Any], *_: Any, **__: Any) -> ScoreResult:
        """Return `NULL_SCORE` and no flag for each of `candidates`."""
        flags = np.zeros(len(candidates), dtype=bool)
        return ScoreResult(np.full((len(candidates), 1), NULL_SCORE), flags, flags)

    async def score_async(self, candidates: Sequence[Any], *_: Any) -> ScoreResult:
        """Like `score_candidates`."""
        return self.score_candidates(candidates)


def resolve_scorer(scorer: Scorer | None) -> Scorer:
    """Return `scorer`, or a `NullScorer` for None."""
    return cast("Scorer", NullScorer()) if scorer is None else scorer
