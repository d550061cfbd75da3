"""A vLLM server, or any other that speaks OpenAI's chat API."""

import asyncio
import os
import traceback
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Any, Self, override

import aiohttp
import orjson
from yarl import URL

from expost.data.messages import Text
from expost.errors import ExpostError, GeneratorError, InputError, RejectedError, get_first_line
from expost.generator.backends.aborts import ABORT, redraw_aborted
from expost.generator.backends.openai.allowlist import PARSE_ERRORS
from expost.generator.backends.openai.dialects import Dialect
from expost.generator.backends.openai.liveness import SILENCE_TIMEOUT_SECONDS, LivenessMonitor
from expost.generator.backends.openai.responses import (
    StreamAccumulator,
    parse_candidates,
    read_events,
    read_json,
)
from expost.generator.backends.openai.retries import (
    TRANSIENT_STATUSES,
    Backoff,
    TransientError,
    parse_retry_after,
)
from expost.generator.base import KEY_VARIABLE, Candidate, Generator, Sampling, request_deadline
from expost.utils.concurrency import gather_or_cancel, run_sync

# The request's deadline or `LivenessMonitor` limits the wait for a non-streamed reply.
TIMEOUT = aiohttp.ClientTimeout(sock_connect=10)
STREAM_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=SILENCE_TIMEOUT_SECONDS)
MODEL_LIST_TIMEOUT_SECONDS = 30
READINESS_TIMEOUT_SECONDS = 2
# vLLM closes idle connections after 5 s; reusing one at that moment would fail a request.
KEEPALIVE_SECONDS = 3
REJECTION_STATUSES = (400, 413, 422)
# The values of `top_logprobs` to try: the limits of OpenAI and vLLM, and of Azure, then none.
TOP_LOGPROB_COUNTS = (20, 5, 0)


class ServerGenerator(Generator):
    """Samples over HTTP and retries transient failures. `connect` detects the server's kind.

    Args:
        url: The base URL, ending in /v1.
        model: The model's name on the server.
        key: The server's API key, or "" for none.
        key_variable: The environment variable that holds the key if `key` is None.
    """

    def __init__(self, url: str, model: str, key: str | None, key_variable: str):
        self.url = url.rstrip("/")
        self.model = model
        self._dialect = Dialect()
        self._key = os.environ.get(key_variable) if key is None else key
        self._key_variable = key_variable
        self._top_logprob_counts: Sequence[int] = TOP_LOGPROB_COUNTS
        self._label = f"the generator at {URL(self.url).with_user(None)}"
        self._liveness = LivenessMonitor(
            self._label, lambda: self._probe(MODEL_LIST_TIMEOUT_SECONDS)
        )
        self._sessions: dict[asyncio.AbstractEventLoop, aiohttp.ClientSession] = {}

    @property
    def is_vllm(self) -> bool:
        """Whether the server identified itself as vLLM."""
        return self._dialect.kind == "vllm"

    @classmethod
    def connect(
        cls,
        url: str,
        model: str | None = None,
        key: str | None = None,
        key_variable: str = KEY_VARIABLE,
    ) -> Self:
        """Read the server's model list, and return a generator for `model` or for its only model.

        Raises:
            InputError: `url` does not end in /v1, or `model` is missing or unknown.
            GeneratorError: The server is unreachable.
        """
        if not url.rstrip("/").endswith("/v1"):
            raise InputError("a generator's URL must end in /v1, as in http://localhost:8000/v1")
        generator = cls(url, model or "", key, key_variable)
        owners = run_sync(generator._list_models())
        if model is None and len(owners) == 1:
            (generator.model,) = owners
        generator._dialect = Dialect(owners.values())
        # Other servers accept aliases that they don't list.
        if not generator.model or (generator.is_vllm and generator.model not in owners):
            raise InputError(f"pass --model, one of: {', '.join(owners)}")
        return generator

    async def _list_models(self) -> dict[str, str]:
        try:
            async with (
                asyncio.timeout(MODEL_LIST_TIMEOUT_SECONDS),
                self._request("GET", "models") as response,
            ):
                entries = (await read_json(response))["data"]
                return {entry["id"]: entry.get("owned_by") for entry in entries}
        except TimeoutError:
            raise GeneratorError(
                f"{self._label} didn't list its models in {MODEL_LIST_TIMEOUT_SECONDS} s."
            ) from None
        finally:
            await self.close()

    @override
    async def is_up(self) -> bool:
        return await self._probe(READINESS_TIMEOUT_SECONDS)

    async def _probe(self, timeout: float) -> bool:
        try:
            async with asyncio.timeout(timeout), self._request("GET", "models"):
                return True
        except TimeoutError, ExpostError:
            return False

    @override
    def check(self, sampling: Sampling) -> None:
        """Accept any settings: the server validates them."""

    @override
    def supports_batch(self, sampling: Sampling) -> bool:
        # Only vLLM is known to honour n > 1 and to count tokens by candidate.
        return self.is_vllm and not sampling.is_greedy

    @override
    async def sample(self, prompt: Text, n: int, sampling: Sampling) -> list[Candidate]:
        async def draw_candidate(index: int) -> Candidate:
            return (await self._request_candidates(prompt, 1, sampling.offset_seed(index)))[0]

        candidates = []
        if self.supports_batch(sampling):
            candidates = await self._request_candidates(prompt, n, sampling)
        candidates += await gather_or_cancel(
            draw_candidate(index) for index in range(len(candidates), n)
        )
        return await redraw_aborted(candidates, draw_candidate)

    @override
    async def sample_with_top_logprobs(self, prompt: Text, sampling: Sampling) -> Candidate:
        counts = self._top_logprob_counts
        for index, count in enumerate(counts):
            with suppress(RejectedError) if count else nullcontext():
                (candidate,) = await self._request_candidates(prompt, 1, sampling, count)
                # Only the count can have caused the earlier rejections.
                if index:
                    self._top_logprob_counts = counts[index:]
                break
        return candidate

    async def _request_candidates(
        self, prompt: Text, n: int, sampling: Sampling, top_logprob_count: int = 0
    ) -> list[Candidate]:
        body = self._dialect.build_body(self.model, prompt, sampling)
        if top_logprob_count:
            body |= {"logprobs": True, "top_logprobs": top_logprob_count}
        if n > 1:
            body |= {"n": n, "return_token_ids": True}
        backoff = Backoff()
        while True:
            try:
                request = self._post_completion(body)
                if request_deadline.get() is None:
                    request = self._liveness.wait_for_reply(request)
                return (await request)[:n]
            except (TransientError, RejectedError) as error:
                body = await self._prepare_retry(body, error, backoff)

    async def _post_completion(self, body: dict[str, Any]) -> list[Candidate]:
        async with self._request("POST", "chat/completions", body) as response:
            return parse_candidates(await read_json(response), bool(body.get("top_logprobs")))

    @override
    async def stream(self, prompt: Text, sampling: Sampling) -> AsyncGenerator[Candidate]:
        usage = {"include_usage": True} | ({"continuous_usage_stats": True} if self.is_vllm else {})
        body = self._dialect.build_body(self.model, prompt, sampling)
        body |= {"stream": True, "stream_options": usage}
        backoff = Backoff()
        while True:
            accumulator = StreamAccumulator()
            try:
                async with self._request("POST", "chat/completions", body) as response:
                    async for event in read_events(response):
                        accumulator.add_event(event)
                        if accumulator.finish_reason is None:
                            yield accumulator.build_candidate()
                    if accumulator.finish_reason is None:
                        raise ValueError("the stream ended without a `finish_reason`")
                    candidate = accumulator.build_candidate(accumulator.finish_reason)
                break
            except (TransientError, RejectedError) as error:
                # A retry would replace text that the caller has already received.
                if not accumulator.is_empty:
                    candidate = accumulator.build_candidate(accumulator.finish_reason or ABORT)
                    break
                body = await self._prepare_retry(body, error, backoff)
        yield candidate

    async def _prepare_retry(
        self, body: dict[str, Any], error: TransientError | RejectedError, backoff: Backoff
    ) -> dict[str, Any]:
        """Return the body to send next, after any delay. Raise `error` if no retry can help."""
        if isinstance(error, TransientError):
            await backoff.wait_or_raise(error)
            return body
        if repaired := self._dialect.repair_body(body, str(error)):
            return repaired
        raise error

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, body: dict[str, Any] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        data = body and orjson.dumps(body)
        timeout = STREAM_TIMEOUT if body and body.get("stream") else TIMEOUT
        try:
            async with self._get_session().request(
                method, f"{self.url}/{path}", data=data, allow_redirects=False, timeout=timeout
            ) as response:
                if response.status != 200:
                    raise await self._build_status_error(response)
                self._liveness.record_response()
                try:
                    yield response
                except PARSE_ERRORS as error:
                    # The error's message could quote unscored text, so only its origin is given.
                    origin = traceback.extract_tb(error.__traceback__)[-1].name
                    raise GeneratorError(
                        f"{self._label} sent a malformed answer "
                        f"({type(error).__name__} in {origin})."
                    ) from error
        except aiohttp.ClientError as error:
            cause = get_first_line(error) if isinstance(error, OSError) else type(error).__name__
            error_type = TransientError if _is_transient(error) else GeneratorError
            raise error_type(f"can't reach {self._label} ({cause}). Is it running?") from error

    async def _build_status_error(self, response: aiohttp.ClientResponse) -> Exception:
        if response.status in (*REJECTION_STATUSES, 403):
            detail = (await response.content.read(500)).decode(errors="replace")
            detail = detail.replace(self._key, "***") if self._key else detail
            # OpenAI's reasoning models refuse `logprobs` with status 403.
            if response.status != 403 or "logprobs" in detail:
                return RejectedError(f"the generator rejected the request: {detail}")
        hint = f" Set {self._key_variable}." if response.status in (401, 403) else ""
        message = f"{self._label} answered with status {response.status}.{hint}"
        if response.status in TRANSIENT_STATUSES:
            return TransientError(message, parse_retry_after(response.headers))
        return GeneratorError(message)

    def _get_session(self) -> aiohttp.ClientSession:
        loop = asyncio.get_running_loop()
        if loop not in self._sessions:
            headers = {"Content-Type": "application/json"}
            if self._key:
                headers["Authorization"] = f"Bearer {self._key}"
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEPALIVE_SECONDS)
            self._sessions[loop] = aiohttp.ClientSession(
                connector=connector,
                headers=headers,
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        return self._sessions[loop]

    @override
    async def close(self) -> None:
        if session := self._sessions.pop(asyncio.get_running_loop(), None):
            await session.close()


def _is_transient(error: aiohttp.ClientError) -> bool:
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return request_deadline.get() is None
    if isinstance(error, aiohttp.ClientSSLError | aiohttp.ServerTimeoutError):
        return False
    return isinstance(error, aiohttp.ClientConnectionError | aiohttp.ClientPayloadError)
