"""Draw candidates for one request, score them, and apply the policy's rules."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, replace

import numpy as np

from expost.data.messages import get_completion_text
from expost.generator import Candidate, Sampling
from expost.router.candidate import (
    Inspection,
    ScoredCandidate,
    TextScores,
    build_scored_candidate,
    inspect_candidate,
    split_result,
)
from expost.router.completeness import CANCELLED, Completeness
from expost.router.prefixes import PrefixCursor
from expost.router.search.base import SearchRequest
from expost.router.search.fallback import FallbackGenerator
from expost.router.tool_calls import get_scored_part
from expost.utils.concurrency import run_in_daemon_thread

# Streamed tool calls and log-probabilities come in fragments that can't be scored.
UNSTREAMABLE_FIELDS = ("tools", "logprobs")


@dataclass(frozen=True, slots=True)
class PrefixCheck:
    """The scores of `prefix`, which is a start of the text of the growing `candidate`."""

    candidate: Candidate
    prefix: str
    scores: list[float]
    truncated: bool
    out_of_distribution: bool


def can_stream(sampling: Sampling) -> bool:
    """Return whether a candidate with these settings can be scored while it grows."""
    return not any(map(sampling.extra.get, UNSTREAMABLE_FIELDS))


class CandidateSampler:
    """Produces the scored candidates of `request`. No text is scored twice.

    Args:
        request: The live request.
        caller_limit: The token limit at which a cut-off candidate stays eligible, if any.
    """

    def __init__(self, request: SearchRequest, caller_limit: int | None):
        self._request, self._caller_limit = request, caller_limit
        self._policy = request.compiled_policy.policy
        self._cache = request.batcher.scorer.create_cache()
        # By (text, finished).
        self._scores: dict[tuple[str, bool], TextScores] = {}
        self._pending: dict[tuple[str, bool], asyncio.Event] = {}

    async def sample(self, count: int, sampling: Sampling) -> list[ScoredCandidate]:
        """Draw `count` whole candidates in one call to the generator."""
        request, start_time = self._request, time.perf_counter()
        candidates = await request.generator.sample(request.prompt, count, sampling)
        request.record_duration("generate", time.perf_counter() - start_time)
        return await self._score_candidates(candidates, sampling)

    async def sample_fallback(self, sampling: Sampling) -> ScoredCandidate:
        """Draw the fallback generator's candidate."""
        request, start_time = self._request, time.perf_counter()
        assert request.fallback is not None
        candidate = await request.fallback.draw_candidate(request.prompt, sampling)
        request.record_duration("fallback", time.perf_counter() - start_time)
        return (await self._score_candidates([candidate], sampling, request.fallback))[0]

    async def score_prompt(self) -> list[float]:
        """Return the prompt's own scores: those of an empty prefix."""
        return (await self._score_texts([""], finished=False))[0].scores

    async def sample_with_checks(
        self,
        sampling: Sampling,
        cancel_below: float,
        on_check: Callable[[PrefixCheck], Awaitable[bool]] | None = None,
    ) -> list[ScoredCandidate]:
        """Draw one candidate, and score each of its prefixes in order.

        The result is independent of timing: every prefix is checked, even if the generator has
        finished by then.

        Args:
            sampling: The candidate's settings.
            cancel_below: The prefix quality below which the candidate is cancelled.
            on_check: Called with each prefix that isn't cancelled. If it returns True, the
                candidate is never cancelled afterwards.
        """
        cursor, compiled = PrefixCursor(), self._request.compiled_policy
        async with aclosing(self._stream_latest(sampling)) as snapshots:
            async for candidate in snapshots:
                prefixes = cursor.advance(get_completion_text(candidate.completion))
                results = await self._score_texts(prefixes, finished=False)
                for prefix, (scores, *flags) in zip(prefixes, results, strict=True):
                    if compiled.aggregate_scores(np.array(scores)) < cancel_below:
                        cancelled = replace(candidate, finish_reason=CANCELLED)
                        model = self._request.generator.model
                        return [
                            ScoredCandidate(cancelled, scores, Completeness.CANCELLED, model=model)
                        ]
                    check = PrefixCheck(candidate, prefix, scores, *flags)
                    if on_check and await on_check(check):
                        cancel_below = 0.0
        return await self._score_candidates([candidate], sampling)

    async def _stream_latest(self, sampling: Sampling) -> AsyncGenerator[Candidate]:
        """Yield the newest state of a candidate, skipping those that arrive during a check."""
        generator, prompt = self._request.generator, self._request.prompt
        start_time = time.perf_counter()
        latest, has_changed = Candidate("", 0), asyncio.Event()

        async def read_stream() -> None:
            nonlocal latest
            try:
                if not can_stream(sampling):
                    (latest,) = await generator.sample(prompt, 1, sampling)
                    return
                async with aclosing(generator.stream(prompt, sampling)) as stream:
                    async for latest in stream:  # noqa: B007  The enclosing scope reads it.
                        has_changed.set()
            finally:
                has_changed.set()
                self._request.record_duration("generate", time.perf_counter() - start_time)

        reader = asyncio.create_task(read_stream())
        try:
            while await has_changed.wait() and not reader.done():
                has_changed.clear()
                yield latest
            await reader
            yield latest
        finally:
            if not reader.cancel() and not reader.cancelled():
                reader.exception()  # After a cancellation, a later fault of the stream is moot.

    async def _score_texts(self, texts: list[str], finished: bool) -> list[TextScores]:
        keys = [(text, finished) for text in texts]
        # Wait for concurrent draws that are scoring the same texts.
        while pending := next(filter(None, map(self._pending.get, keys)), None):
            await pending.wait()
        if missing := [key for key in dict.fromkeys(keys) if key not in self._scores]:
            request, is_done = self._request, asyncio.Event()
            self._pending |= dict.fromkeys(missing, is_done)
            try:
                missing_texts = [text for text, _ in missing]
                result = await request.batcher.score(
                    request.prompt, missing_texts, self._cache, finished
                )
                self._scores.update(zip(missing, split_result(result), strict=True))
            finally:
                is_done.set()
                for key in missing:
                    del self._pending[key]
        return [self._scores[key] for key in keys]

    async def _score_candidates(
        self,
        candidates: list[Candidate],
        sampling: Sampling,
        fallback: FallbackGenerator | None = None,
    ) -> list[ScoredCandidate]:
        start_time = time.perf_counter()
        parts = [get_scored_part(self._policy, candidate.completion) for candidate in candidates]
        texts = [get_completion_text(part) for part in parts if part is not None]
        results = iter(await self._score_texts(texts, finished=True))
        inspections = [Inspection()] * len(candidates)
        if self._policy.rules or self._policy.agreement:
            inspections = await run_in_daemon_thread(self._inspect_candidates, candidates)
        self._request.record_duration("score", time.perf_counter() - start_time)
        limit = self._caller_limit if sampling.max_tokens == self._caller_limit else None
        unscored = TextScores([1.0] * len(self._request.compiled_policy.criteria))
        origin = (fallback or self._request.generator).model, fallback is not None
        scored_candidates = []
        for candidate, part, inspection in zip(candidates, parts, inspections, strict=True):
            scores = unscored if part is None else next(results)
            scored_candidates.append(
                build_scored_candidate(self._policy, candidate, scores, inspection, limit, *origin)
            )
        return scored_candidates

    def _inspect_candidates(self, candidates: list[Candidate]) -> list[Inspection]:
        prompt = self._request.prompt
        return [inspect_candidate(self._policy, prompt, candidate) for candidate in candidates]
