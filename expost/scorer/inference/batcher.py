"""Score for concurrent requests without blocking the event loop."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from expost.data.messages import Text
from expost.errors import ExpostError, ScorerError
from expost.scorer.inference.engine import PromptCache
from expost.scorer.result import ScoreResult

if TYPE_CHECKING:
    from expost.scorer.scorer import Scorer


class ScoreBatcher:
    """The router's access to `scorer`, whose engine batches and schedules concurrent calls."""

    def __init__(self, scorer: Scorer):
        self.scorer = scorer

    async def score(
        self,
        prompt: Text,
        completions: Sequence[Text],
        cache: PromptCache | None = None,
        finished: bool = True,
    ) -> ScoreResult:
        """Score `completions`. Cancelling drops the work that has not started.

        Args:
            prompt: The prompt of all completions.
            completions: Candidates, or several prefixes of one candidate.
            cache: The request's handle from `Scorer.create_cache`.
            finished: False if the completions are prefixes.

        Raises:
            InputError: If `finished` is false and the scorer has no prefix calibrator.
            ScorerError: If the scorer fails, or returns a value that is not a probability.
        """
        count = len(completions)
        candidates = [(prompt, completion) for completion in completions]
        caches = None if cache is None else [cache] * count
        try:
            result = await self.scorer.score_async(candidates, caches, [finished] * count)
        except ExpostError:
            raise
        except Exception as error:
            # The router handles a failed scorer alike for every cause, such as lack of memory.
            raise ScorerError(f"the scorer failed with {type(error).__name__}.") from error
        scores, expected_shape = result.scores, (count, len(self.scorer.criteria))
        if scores.shape != expected_shape:
            raise ScorerError(f"the scores have shape {scores.shape}; expected {expected_shape}.")
        if not ((scores >= 0) & (scores <= 1)).all():
            raise ScorerError("the scorer gave a value that is not a probability.")
        return result

    async def is_up(self) -> bool:
        """Return whether the scorer is reachable and not stalled."""
        return await self.scorer.is_up()
