"""The buffered strategy: draw a wave, score it, and decide whether to draw another."""

import asyncio
import logging
import math
from collections.abc import AsyncGenerator, Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from expost.data.messages import get_completion_text
from expost.errors import GeneratorError, ScorerError
from expost.generator import Sampling
from expost.generator.base import request_deadline
from expost.router.candidate import ScoredCandidate
from expost.router.completeness import Completeness
from expost.router.decision import Decision, build_decision
from expost.router.policy.compiled import Action
from expost.router.search.base import SearchEvent, SearchRequest
from expost.router.search.budget import Budget, WavePlan
from expost.router.search.sampler import CandidateSampler, can_stream
from expost.router.selection.factory import create_state
from expost.router.selection.fallback import FallbackState
from expost.router.selection.records import Observation, Stop
from expost.router.selection.state import ALL_PROMPTS

log = logging.getLogger(__name__)

Draw = Coroutine[Any, Any, list[ScoredCandidate]]


class BestOfNSearch:
    """A `SearchStrategy` that releases no text before its decision."""

    def __init__(self, request: SearchRequest):
        self.request = request
        compiled, seed = request.compiled_policy, request.sampling.seed
        is_seeded = seed is not None and compiled.policy.softness
        rng = np.random.default_rng(abs(seed or 0)) if is_seeded else None
        self.state = create_state(compiled, 1, rng)
        self.budget = Budget(compiled.policy)
        self.candidates: list[ScoredCandidate] = []
        self._finished_texts: set[str] = set()
        self._prompt_scores: list[float] | None = None
        if isinstance(self.state, FallbackState) and request.fallback is None:
            self.state.can_fall_back[:] = False
        # A certificate bounds the risk of the one best answer.
        is_in_scope = request.identities == compiled.identities and request.answer_count == 1
        if not is_in_scope:
            self.state.mark_out_of_scope(ALL_PROMPTS)
        self._is_certified = compiled.certified and is_in_scope
        # The certified policy never shows a candidate that was cut off.
        caller_limit = None if self._is_certified else request.caller_limit
        self.sampler = CandidateSampler(request, caller_limit)

    async def run(self) -> AsyncGenerator[SearchEvent]:
        """Yield the decision."""
        yield await self.decide()

    async def decide(self) -> Decision:
        """Search until the policy stops, the deadline passes or a fault occurs."""
        request, state = self.request, self.state
        try:
            async with asyncio.timeout(request.timeout) as timeout:
                with request_deadline.set(timeout.when()):
                    await (self._search_with_fallback() if request.fallback else self._search())
        except TimeoutError:
            state.interrupt(ALL_PROMPTS, Stop.DEADLINE)
        except (GeneratorError, ScorerError) as error:
            state.interrupt(ALL_PROMPTS, Stop.FAULT)
            outcomes = state.get_outcomes()
            if outcomes.action[0] != Action.SHOW and not outcomes.released[0]:
                raise
            log.warning("Deciding on the candidates so far, since %s", error)
        decision = build_decision(
            request.compiled_policy,
            state.get_outcomes(),
            0,
            request.prompt,
            self.candidates,
            request.identities,
            request.wave_size,
            request.temperatures,
        )
        if self._prompt_scores is not None:
            decision = replace(decision, prompt_scores=self._prompt_scores)
        if request.answer_count == 1 or decision.action != "show":
            return decision
        return replace(decision, approved=self._find_approved()[: request.answer_count])

    async def _search(self) -> None:
        request, state = self.request, self.state
        wave_size = self._get_first_wave_size()
        while True:
            await self._draw_wave(min(wave_size, self.budget.remaining_samples))
            wave_size = request.wave_size
            continues = state.update_stop_reasons(ALL_PROMPTS, wave_size)[0]
            if not continues and not self._needs_more_answers():
                return
            if request.sampling.is_greedy:
                state.interrupt(ALL_PROMPTS, Stop.GREEDY)
                return

    async def _search_with_fallback(self) -> None:
        """Search, and draw from the fallback generator where that is worth its price."""
        request, state = self.request, self.state
        assert isinstance(state, FallbackState)
        # An observed request returns the primary's first candidate, and `n` needs several.
        if (
            state.compiled.can_skip_primary
            and request.answer_count == 1
            and not request.is_observed
        ):
            if request.batcher.scorer.scores_prefixes:
                self._prompt_scores = await self.sampler.score_prompt()
                state.observe_prompt(ALL_PROMPTS, np.array([self._prompt_scores]))
            if state.skip_primary(ALL_PROMPTS, request.temperatures.is_greedy_first)[0]:
                # A fallback generator that hangs must leave time for the primary one.
                with suppress(TimeoutError):
                    async with asyncio.timeout(request.timeout / 2):
                        if await self._draw_fallback(state):
                            return
        try:
            await self._search()
        except GeneratorError as error:
            state.interrupt(ALL_PROMPTS, Stop.FAULT)
            can_fall_back = state.needs_fallback(ALL_PROMPTS)[0] and not request.is_observed
            if not (can_fall_back and await self._draw_fallback(state)):
                raise
            log.warning("Falling back, since %s", error)
        else:
            if state.needs_fallback(ALL_PROMPTS)[0]:
                await self._draw_fallback(state)

    async def _draw_fallback(self, state: FallbackState) -> bool:
        """Observe the fallback generator's candidate, and return whether it gave one."""
        wave = self.budget.plan_wave(1, self.request.fallback_sampling)
        if wave.is_budget_limited:
            state.mark_out_of_scope(ALL_PROMPTS)
        try:
            scored = await self.sampler.sample_fallback(wave.sampling)
        except (GeneratorError, asyncio.CancelledError) as error:
            state.record_fallback_failure(ALL_PROMPTS)
            if isinstance(error, asyncio.CancelledError):
                raise
            log.warning("Deciding without the fallback generator: %s", error)
            return False
        self.observe([scored])
        return True

    def _get_first_wave_size(self) -> int:
        request = self.request
        is_alone = request.temperatures.is_greedy_first and request.compiled_policy.stops_early
        return 1 if is_alone or request.sampling.is_greedy else request.wave_size

    def _needs_more_answers(self) -> bool:
        if self.request.answer_count == 1 or self.budget.is_exhausted:
            return False
        return 0 < len(self._find_approved()) < self.request.answer_count

    def _find_approved(self) -> list[int]:
        """Return the indices of the candidates that would each be shown, best first."""
        scores = np.array([scored.scores for scored in self.candidates])
        observation = Observation(
            scores=scores,
            allowed=np.array([scored.allowed for scored in self.candidates]),
            tokens=np.zeros(len(scores)),
            uncertifiable=np.array([scored.uncertifiable for scored in self.candidates]),
            answer_ids=np.array([scored.answer_id for scored in self.candidates]),
        )
        passes = self.state.meets_threshold(0, observation)
        quality = self.request.compiled_policy.aggregate_scores(scores)
        ranking = [
            (index != self.state.choice[0], scored.completeness is not Completeness.FINISHED)
            for index, scored in enumerate(self.candidates)
        ]
        approved = np.flatnonzero(passes).tolist()
        return sorted(approved, key=lambda index: (ranking[index], -quality[index]))

    async def _draw_wave(self, wave_size: int) -> None:
        request = self.request
        wave = self.budget.plan_wave(wave_size, request.sampling.offset_seed(len(self.candidates)))
        if wave.is_budget_limited:
            self.state.mark_out_of_scope(ALL_PROMPTS)
        threshold = self._get_cancel_threshold(wave)
        draws: list[Draw] = []
        sampling, count, first = wave.sampling, wave.size, request.temperatures.first
        if not self.candidates and first != sampling.temperature:
            # The greedy candidate is the fallback if no retry is better, so it always finishes.
            first_threshold = 0.0 if request.temperatures.is_greedy_first else threshold
            draws += self._plan_draws(1, sampling.with_temperature(first), first_threshold, count)
            sampling, count = sampling.offset_seed(1), count - 1
        if count:
            draws += self._plan_draws(count, sampling, threshold, wave.size)
        if len(draws) == 1:
            self.observe(await draws[0])
        else:
            await self._collect(draws)

    def _get_cancel_threshold(self, wave: WavePlan) -> float:
        request = self.request
        must_finish = request.is_observed and len(self.candidates) < request.answer_count
        # Checking a finished candidate saves nothing, but the certified policy does it.
        is_useful = can_stream(wave.sampling) or self._is_certified
        if must_finish or not (is_useful and request.compiled_policy.policy.cancel_below):
            return 0.0
        return float(self.state.get_cancel_thresholds(ALL_PROMPTS, np.array([wave.is_final]))[0])

    def _plan_draws(
        self, count: int, sampling: Sampling, cancel_below: float, wave_size: int
    ) -> list[Draw]:
        """Return the calls that draw `count` of the `wave_size` candidates of a wave."""
        if not cancel_below and (count == 1 or self.request.generator.supports_batch(sampling)):
            return [self.sampler.sample(count, sampling)]
        samplings = map(sampling.offset_seed, range(count))
        if cancel_below:
            return [self.sampler.sample_with_checks(single, cancel_below) for single in samplings]
        return [self.sampler.sample(1, single) for single in samplings]

    async def _collect(self, draws: list[Draw]) -> None:
        """Observe the draws that complete, in order, even if others fail or time out."""
        tasks = [asyncio.create_task(draw) for draw in draws]
        errors = []
        try:
            await asyncio.wait(tasks)
        finally:
            for task in tasks:
                if task.cancel() or task.cancelled():
                    continue
                if error := task.exception():
                    errors.append(error)
                else:
                    self.observe(task.result())
        if errors:
            raise errors[0]

    @property
    def is_next_greedy(self) -> bool:
        """Whether the next candidate to be observed is the greedy first one."""
        return self.request.temperatures.is_greedy_first and not self.candidates

    def observe(self, candidates: list[ScoredCandidate]) -> None:
        """Add `candidates` to the selection state, and charge them to the budget."""
        for scored in candidates:
            token_count = self.budget.charge(scored.candidate)
            if scored.completeness is Completeness.ABORTED:
                self.state.mark_out_of_scope(ALL_PROMPTS)
            text = get_completion_text(scored.candidate.completion)
            observation = Observation(
                scores=np.array([scored.scores]),
                allowed=np.array([scored.allowed]),
                tokens=np.array([math.nan if token_count is None else token_count]),
                cut_off=scored.completeness is Completeness.CALLER_LIMIT,
                uncertifiable=scored.uncertifiable,
                greedy=self.is_next_greedy and not scored.is_fallback,
                repeated=text in self._finished_texts,
                partial=scored.cancelled,
                answer_ids=scored.answer_id,
            )
            if scored.is_fallback and isinstance(self.state, FallbackState):
                self.state.observe_fallback(ALL_PROMPTS, observation)
            else:
                self.state.observe(ALL_PROMPTS, observation)
            self.candidates.append(scored)
            if not scored.cancelled:
                self._finished_texts.add(text)
