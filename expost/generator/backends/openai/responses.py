"""Parse chat completions, whole or streamed, into candidates."""

from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import orjson

from expost.data.messages import REASONING_BLOCK_FIELDS, REASONING_TEXT_KEYS
from expost.errors import GeneratorError
from expost.generator.backends.aborts import normalize_finish_reason
from expost.generator.backends.openai.allowlist import (
    Json,
    filter_completion,
    filter_logprobs,
    filter_message,
)
from expost.generator.backends.openai.retries import TRANSIENT_STATUSES, TransientError
from expost.generator.base import Candidate, TokenLogprobs

MAX_RESPONSE_BYTES = 64 * 2**20
# In a stream, these fields arrive whole. Other strings arrive in fragments.
UNFRAGMENTED_FIELDS = ("role", "type", "id", "name", "format")


async def _read_chunks(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    async for chunk in response.content.iter_any():
        if response.content.total_bytes > MAX_RESPONSE_BYTES:
            raise ValueError(f"the response exceeds {MAX_RESPONSE_BYTES} bytes")
        yield chunk


async def read_json(response: aiohttp.ClientResponse) -> Any:
    """Parse a JSON body of at most `MAX_RESPONSE_BYTES`."""
    return orjson.loads(b"".join([chunk async for chunk in _read_chunks(response)]))


async def _read_lines(response: aiohttp.ClientResponse) -> AsyncIterator[bytearray]:
    # aiohttp's own line reader fails on long lines.
    line = bytearray()
    async for chunk in _read_chunks(response):
        first, *others = chunk.split(b"\n")
        line += first
        for fragment in others:
            yield line
            line = bytearray(fragment)
    yield line


async def read_events(response: aiohttp.ClientResponse) -> AsyncIterator[Json]:
    """Yield the JSON payload of each server-sent event."""
    async for line in _read_lines(response):
        field, _, value = line.partition(b":")
        payload = value.strip()
        if field == b"error":
            yield {"error": orjson.loads(payload)}
        elif field == b"data" and payload not in (b"", b"[DONE]"):
            yield orjson.loads(payload)


def _raise_for_error(payload: Json) -> None:
    """Raise for an error inside a 200. Its message is omitted, as it may quote unscored text."""
    error = payload if payload.get("object") == "error" else payload.get("error")
    if not error:
        return
    code = error.get("code") if isinstance(error, dict) else None
    if str(code) in map(str, TRANSIENT_STATUSES):
        raise TransientError(f"the generator reported error {code} in its response.")
    raise GeneratorError("the generator reported an error in its response. See its log.")


def parse_candidates(reply: Json, keeps_top_logprobs: bool = False) -> list[Candidate]:
    """Return one candidate for each choice of a chat completion."""
    _raise_for_error(reply)
    choices, usage = reply["choices"], reply.get("usage") or {}
    if not choices:
        raise ValueError("`choices` is empty")
    mean_token_count = int(usage.get("completion_tokens") or 0) // len(choices)
    candidates = []
    for choice in choices:
        finish_reason = normalize_finish_reason(choice.get("finish_reason"))
        message = choice.get("message") or {}
        if not message and finish_reason == "stop":
            raise ValueError("a choice has no `message`")
        completion = filter_completion(message)
        token_count = len(choice.get("token_ids") or ()) or mean_token_count or None
        prompt_tokens = int(usage.get("prompt_tokens") or 0)
        logprobs = filter_logprobs(choice.get("logprobs"), completion)
        top_logprobs = _parse_top_logprobs(choice.get("logprobs")) if keeps_top_logprobs else ()
        candidates.append(
            Candidate(completion, token_count, finish_reason, prompt_tokens, logprobs, top_logprobs)
        )
    return candidates


def _parse_top_logprobs(logprobs: Json | None) -> tuple[TokenLogprobs, ...]:
    tokens = []
    for entry in (logprobs or {}).get("content") or ():
        alternatives: dict[str, float] = {}
        for alternative in entry.get("top_logprobs") or ():
            if alternative["logprob"] is not None:
                alternatives.setdefault(alternative["token"], float(alternative["logprob"]))
        tokens.append(TokenLogprobs(entry["token"], alternatives))
    return tuple(tokens)


class StreamAccumulator:
    """Assembles one candidate from the events of a stream."""

    def __init__(self) -> None:
        self.finish_reason: str | None = None
        self._message: Json = {}
        self._tool_calls: dict[int, Json] = {}
        self._logprobs: dict[str, list[Json]] = {}
        self._token_count = self._prompt_tokens = 0

    @property
    def is_empty(self) -> bool:
        """Whether no text has arrived."""
        return not (self._message or self._tool_calls)

    def add_event(self, event: Json) -> None:
        """Merge one event. Raises `GeneratorError` for an error event."""
        _raise_for_error(event)
        for choice in event.get("choices") or ():
            self._add_delta(choice.get("delta") or {})
            self._token_count += 1
            for field in ("content", "refusal"):
                if entries := (choice.get("logprobs") or {}).get(field):
                    self._logprobs.setdefault(field, []).extend(entries)
            if reason := choice.get("finish_reason"):
                self.finish_reason = normalize_finish_reason(reason)
        usage = event.get("usage") or {}
        self._token_count = int(usage.get("completion_tokens") or self._token_count)
        self._prompt_tokens = int(usage.get("prompt_tokens") or self._prompt_tokens)

    def _add_delta(self, delta: Json) -> None:
        filtered = filter_message(delta)
        del filtered["role"]
        calls = zip(delta.get("tool_calls") or (), filtered.pop("tool_calls", ()), strict=True)
        for original, call in calls:
            # Without an index, an id starts a new call.
            default_index = len(self._tool_calls) - ("id" not in call)
            index = original.get("index", default_index)
            _merge_fragment(self._tool_calls.setdefault(index, {}), call)
        for field in REASONING_BLOCK_FIELDS:
            for block in filtered.pop(field, ()):
                blocks = self._message.setdefault(field, [])
                if blocks and _is_continuation(blocks[-1], block):
                    _merge_fragment(blocks[-1], block)
                else:
                    blocks.append(block)
        _merge_fragment(self._message, filtered)

    def build_candidate(self, finish_reason: str | None = None) -> Candidate:
        """Return the candidate so far. Only a final one, with `finish_reason`, has logprobs."""
        calls = [call | {"index": index} for index, call in self._tool_calls.items()]
        completion = filter_completion(self._message | {"tool_calls": calls})
        logprobs = filter_logprobs(self._logprobs, completion) if finish_reason else None
        return Candidate(
            completion, self._token_count, finish_reason, self._prompt_tokens, logprobs
        )


def _is_continuation(previous: Json, block: Json) -> bool:
    is_open = "signature" not in previous and not previous.keys().isdisjoint(REASONING_TEXT_KEYS)
    return is_open and previous.get("type") == block.get("type")


def _merge_fragment(target: Json, fragment: Json) -> None:
    for key, value in fragment.items():
        if isinstance(value, dict):
            _merge_fragment(target.setdefault(key, {}), value)
        elif value and key in UNFRAGMENTED_FIELDS:
            target.setdefault(key, value)
        elif value:
            target[key] = target.get(key, "") + value
