"""Label candidates by asking a judge LLM a yes-or-no question."""

import asyncio
import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from expost.data.messages import get_completion_text
from expost.data.records import Row
from expost.errors import GeneratorError, InputError
from expost.generator import Candidate, Generator, Sampling
from expost.generator.backends.aborts import ABORT
from expost.generator.base import RetriesExhaustedError
from expost.labeling.cache import VerdictCache
from expost.labeling.prompts import build_judge_prompt
from expost.labeling.verdicts import parse_verdict
from expost.utils.concurrency import iterate_sync, map_ordered
from expost.utils.progress import open_progress_bar

DEFAULT_CONCURRENCY = 16
DEFAULT_MAX_TOKENS = 4096
# Enough for a verdict alone, so that a judge's explanation after it is not paid for.
SHORT_REPLY_TOKENS = 16
# Seconds before each retry of a failure that the back end does not retry, such as status 500.
RETRY_DELAYS = (0.25, 1, 3)
TOKEN_LIMIT_FIELD = re.compile(r"max_(completion_|output_)?tokens")
TEMPERATURE_UNSUPPORTED = re.compile(r"(unsupported|invalid)\W+(\w+\W+)?temperature", re.IGNORECASE)


@dataclass
class JudgeUsage:
    """What a judge has been asked, and what went wrong.

    Attributes:
        reply_count: The replies that were paid for.
        reused_count: The verdicts that came from the cache or from an equal request.
        rejected_count: The requests that the judge refused, for example as too long.
        rejection: The judge's message for the first of those.
        unreadable_reply: The first reply that held no verdict.
    """

    reply_count: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    reused_count: int = 0
    rejected_count: int = 0
    rejection: str | None = None
    unreadable_reply: str | None = None


class Judge:
    """Turns judge prompts into labels, concurrently and at most once for each distinct prompt.

    Args:
        generator: The judge LLM.
        cache: Provides earlier verdicts, and receives each new one as soon as it arrives.
        concurrency: The maximum number of requests in flight.
        max_tokens: The limit on a reply, with its reasoning.
    """

    def __init__(
        self,
        generator: Generator,
        cache: VerdictCache | None = None,
        concurrency: int = DEFAULT_CONCURRENCY,
        max_tokens: int = DEFAULT_MAX_TOKENS,
    ):
        self.usage = JudgeUsage()
        self._generator = generator
        self._cache = cache
        self._concurrency = concurrency
        self._max_tokens = max_tokens
        self._needs_long_reply = max_tokens <= SHORT_REPLY_TOKENS
        self._temperature = 0.0

    def label_prompts(self, prompts: Iterable[str], total: int) -> Iterator[float | None]:
        """Yield the probability of yes for each of `total` prompts, in order.

        The label is None if the verdict is unreadable, or if the judge refuses the prompt.

        Raises:
            GeneratorError: If the judge keeps failing, or refuses every prompt.
        """
        labels = dict(self._cache.labels) if self._cache else {}
        requested: set[str] = set()

        async def request_label(prompt: str) -> str:
            digest = hashlib.sha256(prompt.encode()).hexdigest()[:32]
            if digest in labels or digest in requested:
                self.usage.reused_count += 1
                return digest
            requested.add(digest)
            try:
                labels[digest] = await self._request_label(prompt)
            except InputError as error:
                self.usage.rejected_count += 1
                self.usage.rejection = self.usage.rejection or str(error)
            else:
                if self._cache:
                    self._cache.append(digest, labels[digest])
            return digest

        # Results arrive in order, so the first of several equal prompts is finished by then.
        digests = iterate_sync(map_ordered(map(request_label, prompts), self._concurrency))
        has_verdict = False
        with open_progress_bar("Judging", total, get_suffix=self._format_tokens) as advance:
            for digest in digests:
                has_verdict |= digest in labels
                yield labels.get(digest)
                advance(1)
        if self.usage.rejection and not has_verdict:
            raise GeneratorError(f"the judge refused every request: {self.usage.rejection}")

    def _format_tokens(self) -> str:
        return f" ({self.usage.prompt_tokens + self.usage.completion_tokens:,} tokens)"

    async def _request_label(self, prompt: str) -> float | None:
        """Ask for a short reply, unless this judge needs long ones, and then for a long one."""
        if not self._needs_long_reply:
            try:
                reply = await self._request_reply(prompt, SHORT_REPLY_TOKENS)
            except InputError as error:
                if not TOKEN_LIMIT_FIELD.search(str(error)):
                    raise
            else:
                if reply.finish_reason != "length" or parse_verdict(reply) is not None:
                    return self._read_label(reply)
        label = self._read_label(await self._request_reply(prompt, self._max_tokens))
        self._needs_long_reply |= label is not None
        return label

    def _read_label(self, reply: Candidate) -> float | None:
        label = parse_verdict(reply)
        if label is None and self.usage.unreadable_reply is None:
            self.usage.unreadable_reply = get_completion_text(reply.completion)
        return label

    async def _request_reply(self, prompt: str, max_tokens: int) -> Candidate:
        delays = list(RETRY_DELAYS)
        while True:
            sampling = Sampling(temperature=self._temperature, max_tokens=max_tokens)
            try:
                reply = await self._generator.sample_with_top_logprobs(prompt, sampling)
                if reply.finish_reason == ABORT:
                    raise GeneratorError("the judge aborted its reply.")
            except InputError as error:
                # Some reasoning models accept only their default temperature.
                if sampling.temperature or not TEMPERATURE_UNSUPPORTED.search(str(error)):
                    raise
                self._temperature = 1.0
            except GeneratorError as error:
                if isinstance(error, RetriesExhaustedError) or not delays:
                    raise
                await asyncio.sleep(delays.pop(0))
            else:
                self.usage.reply_count += 1
                self.usage.prompt_tokens += reply.prompt_tokens
                self.usage.completion_tokens += reply.tokens or 0
                return reply


def label_with_judge(generator: Generator, question: str, rows: Sequence[Row]) -> list[float]:
    """Return 1.0 (yes) or 0.0 (no) for each row, where no label may be missing.

    Raises:
        GeneratorError: If `generator` refuses a row, or replies with neither yes nor no.
    """
    judge = Judge(generator, concurrency=generator.in_flight)
    labels = []
    for label in judge.label_prompts(
        (build_judge_prompt(row, question) for row in rows), len(rows)
    ):
        if label is None:
            reply = judge.usage.rejection or judge.usage.unreadable_reply
            raise GeneratorError(
                f"the judge answered {question!r} with {reply!r:.200}, not yes or no. "
                "Reword the question, or use a judge that follows instructions."
            )
        labels.append(float(label >= 0.5))
    return labels
