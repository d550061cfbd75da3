"""The streaming strategy: release a candidate's text as its prefixes pass."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import replace

import numpy as np

from expost.generator import Sampling
from expost.router.candidate import ScoredCandidate
from expost.router.completeness import Completeness
from expost.router.search.base import ReleasedText, SearchEvent, SearchRequest
from expost.router.search.best_of_n import BestOfNSearch, Draw
from expost.router.search.release import ReleaseTracker, find_releasable_length
from expost.router.search.sampler import PrefixCheck
from expost.router.selection.records import Observation
from expost.router.selection.state import ALL_PROMPTS
from expost.router.tool_calls import has_tool_calls
from expost.utils.concurrency import run_in_daemon_thread


class IncrementalSearch(BestOfNSearch):
    """A `SearchStrategy` that commits to a candidate before it has finished.

    It commits once showing is the cheapest action at the candidate's prefix score, and another
    draw isn't worth its price. After that, a prefix is released only if it passes. If the finished
    candidate fails, the decision is `retracted`. Only a candidate that is alone in its wave can be
    committed to, since otherwise timing would choose among them.
    """

    def __init__(self, request: SearchRequest):
        super().__init__(request)
        self._tracker = ReleaseTracker()
        # None marks the end of the search.
        self._pieces: asyncio.Queue[ReleasedText | None] = asyncio.Queue()
        self._last_check: PrefixCheck | None = None

    async def run(self) -> AsyncGenerator[SearchEvent]:
        """Yield released text, then the decision."""
        search = asyncio.create_task(self.decide())
        search.add_done_callback(lambda _: self._pieces.put_nowait(None))
        try:
            while piece := await self._pieces.get():
                yield piece
            decision = await search
        finally:
            search.cancel()
        if decision.released and decision.completion is not None and not decision.retracted:
            for piece in self._tracker.release(decision.completion):
                yield piece
        yield decision

    def _get_first_wave_size(self) -> int:
        return 1

    def _plan_draws(
        self, count: int, sampling: Sampling, cancel_below: float, wave_size: int
    ) -> list[Draw]:
        if wave_size > 1:
            return super()._plan_draws(count, sampling, cancel_below, wave_size)
        return [self._draw_releasing(sampling, cancel_below)]

    async def _draw_releasing(
        self, sampling: Sampling, cancel_below: float
    ) -> list[ScoredCandidate]:
        try:
            (scored,) = await self.sampler.sample_with_checks(
                sampling, cancel_below, self._release_prefix
            )
        except BaseException:
            # The user has seen part of this candidate, so the decision must be about it.
            if self.state.released[0] and (check := self._last_check):
                aborted = replace(check.candidate, finish_reason="abort")
                model = self.request.generator.model
                self.observe(
                    [ScoredCandidate(aborted, check.scores, Completeness.ABORTED, model=model)]
                )
            raise
        completion = scored.candidate.completion
        if self.state.released[0] and (
            has_tool_calls(completion) or not self._tracker.is_consistent(completion)
        ):
            scored = replace(scored, completeness=Completeness.ABORTED)
        return [scored]

    async def _release_prefix(self, check: PrefixCheck) -> bool:
        """Release `check.prefix` if it passes. Return whether the candidate is committed to."""
        self._last_check, completion = check, check.candidate.completion
        observation = Observation(
            scores=np.array([check.scores]),
            allowed=np.array(
                [self._tracker.is_consistent(completion) and not check.out_of_distribution]
            ),
            tokens=np.zeros(1),
            uncertifiable=check.truncated,
            greedy=self.is_next_greedy,
            partial=True,
        )
        passes, probability = self.state.assess_prefix(
            ALL_PROMPTS, observation, self.request.wave_size
        )
        length: int | None = len(check.prefix) if passes[0] else None
        if length and (rules := self.request.compiled_policy.policy.rules):
            length = await run_in_daemon_thread(find_releasable_length, rules, check.prefix)
        if length and (pieces := self._tracker.release(completion, length)):
            if not self.state.released[0]:
                self.state.commit(ALL_PROMPTS, probability)
            for piece in pieces:
                self._pieces.put_nowait(piece)
        return bool(self.state.released[0])
