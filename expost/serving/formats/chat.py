"""OpenAI's chat completion format."""

import secrets
import time
from typing import Any

import orjson

from expost.data.messages import as_messages
from expost.generator import Candidate
from expost.router.search.base import ReleasedText
from expost.serving.result import RoutingResult
from expost.serving.schemas.base import ErrorResponse, Json
from expost.serving.schemas.chat import ChatChoice, ChatCompletion, ChatUsage

END_OF_STREAM = b"data: [DONE]\n\n"


class ChatEncoder:
    """An `Encoder` for chat completions and their chunks.

    Args:
        model: The model name to report.
        include_usage: Whether a stream ends with a usage chunk.
    """

    def __init__(self, model: str, include_usage: bool):
        self.id = f"chatcmpl-{secrets.token_hex(16)}"
        self._model, self._include_usage = model, include_usage
        self._created = int(time.time())
        self._released_fields: set[str] = set()

    def build_body(self, result: RoutingResult) -> ChatCompletion:
        """Return the body of a reply that is not streamed."""
        return {
            "id": self.id,
            "object": "chat.completion",
            "created": self._created,
            "model": result.fallback_model or self._model,
            "choices": [_build_choice(*indexed) for indexed in enumerate(result.answers)],
            "usage": _build_usage(result),
            "expost": result.details,
        }

    def encode_start(self) -> bytes:
        """Return the events that open a stream."""
        return b""

    def encode_text(self, released: ReleasedText) -> bytes:
        """Return the events that send text released before the decision."""
        delta = {released.field: released.text}
        if not self._released_fields:
            delta["role"] = "assistant"
        self._released_fields.add(released.field)
        return self._encode_chunk([{"index": 0, "delta": delta, "finish_reason": None}])

    def encode_result(self, result: RoutingResult) -> bytes:
        """Return the events that send the rest of the answer and end the stream."""
        is_retracted = result.details["retracted"]
        self._model = result.fallback_model or self._model
        chunks = []
        for index, answer in enumerate(result.answers):
            choice = _build_choice(index, answer)
            if not is_retracted and (delta := self._build_unreleased_delta(choice["message"])):
                opening = {"index": index, "delta": delta, "logprobs": choice["logprobs"]}
                chunks.append(self._encode_chunk([opening | {"finish_reason": None}]))
            closing = {"index": index, "delta": {}, "finish_reason": choice["finish_reason"]}
            chunks.append(self._encode_chunk([closing], expost=result.details))
        if self._include_usage:
            chunks.append(self._encode_chunk([], usage=_build_usage(result)))
        return b"".join(chunks) + END_OF_STREAM

    def encode_error(self, error: ErrorResponse) -> bytes:
        """Return the events that end a stream with `error`."""
        return b"data: %b\n\n" % orjson.dumps(error) + END_OF_STREAM

    def _build_unreleased_delta(self, message: Json) -> Json:
        delta = dict(message)
        if self._released_fields:
            sent_fields = {"role", *self._released_fields}
            delta = {name: delta[name] for name in delta.keys() - sent_fields if delta[name]}
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
        return delta

    def _encode_chunk(self, choices: list[Json], **fields: Any) -> bytes:
        chunk = {
            "id": self.id,
            "created": self._created,
            "model": self._model,
            "object": "chat.completion.chunk",
            "choices": choices,
        }
        return b"data: %b\n\n" % orjson.dumps(chunk | fields)


def _build_choice(index: int, answer: Candidate) -> ChatChoice:
    return {
        "index": index,
        "message": {"refusal": None} | as_messages(answer.completion, "assistant")[0],
        "logprobs": answer.logprobs,
        "finish_reason": answer.finish_reason or "stop",
    }


def _build_usage(result: RoutingResult) -> ChatUsage:
    usage: ChatUsage = {
        "prompt_tokens": result.prompt_tokens,
        "completion_tokens": result.completion_tokens,
        "total_tokens": result.prompt_tokens + result.completion_tokens,
    }
    if result.model_usage:
        usage["models"] = result.model_usage
    return usage
