"""Route requests: live through a generator, or among candidates that are given."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import TYPE_CHECKING, Self

from expost.data.messages import Text
from expost.data.records import Row
from expost.errors import InputError
from expost.generator import Generator, Sampling, open_generator
from expost.generator.factory import GeneratorSpec
from expost.router.decision import Decision
from expost.router.null_scorer import resolve_scorer
from expost.router.offline.decide import decide_groups
from expost.router.offline.generators import arrange_rows, get_tuned_fallback_model
from expost.router.offline.rows import Groups, flatten_groups
from expost.router.offline.scoring import RowScores, score_pool_rows, score_prompts
from expost.router.policy.compiled import CompiledPolicy, compile_policy
from expost.router.policy.config import Policy
from expost.router.reasons import find_certificate_mismatch
from expost.router.search.base import SearchEvent, SearchRequest, SearchStrategy, StageTimer
from expost.router.search.best_of_n import BestOfNSearch
from expost.router.search.fallback import FallbackGenerator
from expost.router.search.incremental import IncrementalSearch
from expost.router.search.sampler import can_stream
from expost.router.search.settings import resolve_settings
from expost.router.search.wave_size import CANDIDATES_IN_FLIGHT, LoadTracker, compute_wave_size
from expost.scorer.inference.batcher import ScoreBatcher
from expost.scorer.result import ScoreResult
from expost.utils.concurrency import iterate_sync, map_ordered, run_sync, submit_coroutine

if TYPE_CHECKING:
    from expost.scorer.scorer import Scorer

CHUNK_PROMPT_COUNT = 64


def choose_strategy(request: SearchRequest, can_release: bool) -> SearchStrategy:
    """Return the search strategy for `request`, whose caller takes text early if `can_release`."""
    compiled = request.compiled_policy
    if not (can_release and compiled.can_release and can_stream(request.sampling)):
        return BestOfNSearch(request)
    is_covered = compiled.policy.max_risk is None or request.identities == compiled.identities
    if not is_covered or request.answer_count > 1:
        return BestOfNSearch(request)
    return IncrementalSearch(replace(request, wave_size=compiled.get_wave_size(1)))


class Router:
    """Decides, for each prompt, whether to show a candidate, escalate, refuse or clarify.

    It is a context manager, sync or async, that closes the generators that it opened.

    Args:
        scorer: Scores the candidates. With None, the policy needs `agreement`.
        policy: The default policy. With None, every live request must pass its own.
        generator: Draws candidates: a `Generator`, or a value for `open_generator`. Without it,
            the router decides only among given candidates.
        sampling: The default sampling settings.
        fallback_generator: A stronger generator, priced by `costs.fallback`: a value for
            `open_generator`, or a `FallbackGenerator` with its own model, key and timeout.
        record_duration: Called with the name and the seconds of each generating or scoring stage.

    Raises:
        InputError: The policy doesn't fit the scorer.
    """

    def __init__(
        self,
        scorer: Scorer | None,
        policy: Policy | None,
        generator: GeneratorSpec | None = None,
        sampling: Sampling | None = None,
        *,
        fallback_generator: FallbackGenerator | GeneratorSpec | None = None,
        record_duration: StageTimer = lambda stage, seconds: None,
    ):
        self.scorer = scorer
        self._compiled_policy = compile_policy(policy, scorer) if policy else None
        if policy and fallback_generator is not None:
            policy.check_fallback_price()
        self.generator = None if generator is None else open_generator(generator)
        self._opened: list[Generator | FallbackGenerator] = []
        if self.generator and self.generator is not generator:
            self._opened.append(self.generator)
        if not isinstance(fallback_generator, FallbackGenerator | None):
            fallback_generator = FallbackGenerator(fallback_generator)
            self._opened.append(fallback_generator)
        self.fallback_generator = fallback_generator
        self.sampling = sampling or Sampling()
        self._record_duration = record_duration
        self._batcher = ScoreBatcher(resolve_scorer(scorer))
        self._load = LoadTracker()

    def close(self) -> None:
        """Close the generators that this router opened. The caller closes those it passed in."""
        run_sync(self._close_generators())

    async def close_async(self) -> None:
        """Like `close`, and also close the connections of the running event loop."""
        await self._close_generators()
        await asyncio.wrap_future(submit_coroutine(self._close_generators()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close_async()

    async def _close_generators(self) -> None:
        for generator in self._opened:
            await generator.close()

    @property
    def compiled_policy(self) -> CompiledPolicy:
        """The default policy, bound to the scorer."""
        if self._compiled_policy is None:
            raise InputError("this router has no default policy. Pass one to Router.")
        return self._compiled_policy

    def route(self, prompt: Text, candidates: Sequence[Text] | None = None) -> Decision:
        """Decide for one prompt, and block until done.

        Args:
            prompt: Text, or a list of chat messages.
            candidates: Completions to draw from, in order. By default, the generator samples.

        Raises:
            InputError: `candidates` is empty, or there are neither candidates nor a generator.
            GeneratorError, ScorerError: A fault left no candidate that could be shown.
        """
        if candidates is None:
            return run_sync(self.route_async(prompt))
        if isinstance(candidates, str) or not candidates:
            raise InputError("candidates must be a list with at least one completion.")
        return next(self.route_rows([[Row(prompt, completion) for completion in candidates]]))

    async def route_async(
        self, prompt: Text, sampling: Sampling | None = None, wave_size: int | None = None
    ) -> Decision:
        """Sample for one prompt until the policy stops, and return the decision.

        The arguments and errors are those of `search`.
        """
        async for event in self.search(prompt, sampling, wave_size=wave_size):
            decision = event
        assert isinstance(decision, Decision)
        return decision

    async def search(
        self,
        prompt: Text,
        sampling: Sampling | None = None,
        *,
        compiled_policy: CompiledPolicy | None = None,
        wave_size: int | None = None,
        queue_seconds: float = 0.0,
        has_caller_limit: bool | None = None,
        can_release: bool = False,
        answer_count: int = 1,
        is_observed: bool = False,
    ) -> AsyncGenerator[SearchEvent]:
        """Sample for one prompt, and yield any released text, then the `Decision`.

        Args:
            prompt: Text, or a list of chat messages.
            sampling: Replaces the default sampling settings.
            compiled_policy: From `compile_policy`; replaces the default policy.
            wave_size: Applies where the policy sets no `wave`. By default it follows the load.
            queue_seconds: How much of the policy's deadline the request has spent waiting.
            has_caller_limit: Whether the caller chose `sampling.max_tokens`, and so accepts an
                answer that it cuts off. By default, whether that field was set explicitly.
            can_release: Whether the caller accepts text before the decision, which the policy
                sends under `stream: incremental`.
            answer_count: How many answers to approve, if the policy's limits allow.
            is_observed: Whether the caller returns the first `answer_count` candidates whatever
                the decision, so that they must not be cancelled.

        Raises:
            InputError: The router has no generator.
            GeneratorError, ScorerError: A fault left no candidate that could be shown.
        """
        generator = self._require_generator()
        compiled, sampling = compiled_policy or self.compiled_policy, sampling or self.sampling
        if has_caller_limit is None:
            has_caller_limit = "max_tokens" in sampling.model_fields_set
        fallback = self._get_fallback(compiled)
        settings = resolve_settings(compiled, generator, fallback, sampling)
        with self._load.track_request(compiled.version, generator.wave) as default_wave_size:
            request = SearchRequest(
                prompt=prompt,
                compiled_policy=compiled,
                sampling=settings.sampling,
                temperatures=settings.temperatures,
                identities=settings.identities,
                answer_count=answer_count,
                is_observed=is_observed,
                caller_limit=sampling.max_tokens if has_caller_limit else None,
                wave_size=compiled.get_wave_size(wave_size or default_wave_size),
                timeout=compiled.policy.deadline - queue_seconds,
                generator=generator,
                fallback=fallback,
                fallback_sampling=settings.fallback_sampling,
                batcher=self._batcher,
                record_duration=self._record_duration,
            )
            async with aclosing(choose_strategy(request, can_release).run()) as events:
                async for event in events:
                    if isinstance(event, Decision):
                        self._load.record_sample_count(compiled.version, event.samples)
                    yield event

    def route_all(self, prompts: Sequence[Text]) -> Iterator[Decision]:
        """Sample for many prompts concurrently, and yield their decisions in order."""
        compiled = self.compiled_policy
        default_wave_size = compute_wave_size(self._require_generator().wave, len(prompts))
        wave_size = compiled.get_wave_size(default_wave_size)
        seed_stride = compiled.policy.max_samples
        requests = (
            self.route_async(prompt, self.sampling.offset_seed(index * seed_stride), wave_size)
            for index, prompt in enumerate(prompts)
        )
        return iterate_sync(map_ordered(requests, limit=max(1, CANDIDATES_IN_FLIGHT // wave_size)))

    def route_rows(
        self, groups: Iterable[Sequence[Row]], fallback_model: str | None = None
    ) -> Iterator[Decision]:
        """Yield a decision for each group of rows, which are the candidates of one prompt.

        Rows whose `generator` is `fallback_model`, by default the one that the policy was tuned
        with, are the fallback generator's.
        """
        compiled, scorer = self.compiled_policy, self._batcher.scorer
        policy = compiled.policy
        fallback_model = fallback_model or get_tuned_fallback_model(policy)
        usable_groups = (
            arrange_rows(policy, group, fallback_model, policy.max_samples) for group in groups
        )
        chunks = itertools.batched(usable_groups, CHUNK_PROMPT_COUNT, strict=False)
        for seed, chunk in enumerate(chunks, abs(self.sampling.seed or 0)):
            rows, with_prefixes = flatten_groups(chunk), bool(policy.cancel_below)
            scores = score_pool_rows(scorer, policy, rows, with_prefixes, show_progress=False)
            prompt_scores = score_prompts(scorer, compiled, chunk) if fallback_model else None
            yield from decide_groups(compiled, chunk, scores, seed, fallback_model, prompt_scores)

    def decide_scored(self, groups: Groups, scores: RowScores, seed: int = 0) -> list[Decision]:
        """Decide among one generator's rows, which are scored and in their order of drawing."""
        return decide_groups(self.compiled_policy, groups, scores, seed)

    async def score_async(self, prompt: Text, completions: Sequence[Text]) -> ScoreResult:
        """Score `completions`, in batches that are shared with live requests."""
        return await self._batcher.score(prompt, completions)

    async def is_scorer_up(self) -> bool:
        """Return whether the scorer is reachable and not stalled."""
        return await self._batcher.is_up()

    def find_certificate_mismatch(self, compiled: CompiledPolicy) -> str | None:
        """Return why requests with the default sampling settings are uncertified, or None."""
        if compiled.policy.max_risk is None:
            return None
        if self.generator is None:
            return compiled.certificate_problem
        fallback = self._get_fallback(compiled)
        settings = resolve_settings(compiled, self.generator, fallback, self.sampling)
        return find_certificate_mismatch(compiled, settings.identities)

    def _get_fallback(self, compiled: CompiledPolicy) -> FallbackGenerator | None:
        return self.fallback_generator if compiled.policy.has_fallback else None

    def _require_generator(self) -> Generator:
        if self.generator is None:
            raise InputError("give the router a generator, or pass candidates.")
        return self.generator
