"""OpenAI's response objects and their streaming events."""

import itertools
import secrets
import time
from dataclasses import dataclass
from typing import Any

import orjson

from expost.data.messages import as_messages, extract_reasoning
from expost.generator import Candidate
from expost.router.search.base import ReleasedText
from expost.serving.result import CONTENT_FILTER, RoutingResult
from expost.serving.schemas.base import ErrorResponse, Json
from expost.serving.schemas.chat import ChatRequest
from expost.serving.schemas.responses import ResponseObject, ResponsesRequest, ResponseUsage

INCOMPLETE_REASONS = {CONTENT_FILTER: CONTENT_FILTER, "length": "max_output_tokens"}


@dataclass(frozen=True)
class TextKind:
    """How one field of a chat message becomes an output item with one content part."""

    item_type: str
    id_prefix: str
    part_type: str
    text_key: str


REASONING = TextKind("reasoning", "rs", "reasoning_text", "text")
CONTENT = TextKind("message", "msg", "output_text", "text")
REFUSAL = TextKind("message", "msg", "refusal", "refusal")


class ResponsesEncoder:
    """An `Encoder` for `/v1/responses`. The output is built by the steps that a stream reports.

    Args:
        model: The model name to report.
        request: The request, whose settings the response repeats.
        chat_request: Its conversion.
    """

    def __init__(self, model: str, request: ResponsesRequest, chat_request: ChatRequest):
        self.id = f"resp_{secrets.token_hex(16)}"
        settings = request.model_dump(
            include={"text", "tools", "tool_choice"}, by_alias=True, exclude_none=True
        )
        self._response: ResponseObject = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "expost": None,
            "instructions": request.instructions,
            "max_output_tokens": request.max_output_tokens,
            "metadata": chat_request.metadata or {},
            "parallel_tool_calls": chat_request.parallel_tool_calls is not False,
            "store": False,
            "temperature": chat_request.temperature,
            "top_p": chat_request.top_p,
            "text": {"format": {"type": "text"}} | settings.get("text", {}),
            "tool_choice": settings.get("tool_choice", "auto"),
            "tools": settings.get("tools", []),
        }
        self._is_streamed = bool(request.stream)
        self._output = self._response["output"]
        self._events = bytearray()
        self._sequence_numbers = itertools.count()
        self._open_kind: TextKind | None = None
        # The first field that was released for each kind. Some servers repeat the reasoning.
        self._released_fields: dict[TextKind, str] = {}

    def build_body(self, result: RoutingResult) -> ResponseObject:
        """Return the body of a reply that is not streamed."""
        (answer,) = result.answers
        incomplete_reason = INCOMPLETE_REASONS.get(answer.finish_reason or "")
        response = self._response
        response["status"] = "incomplete" if incomplete_reason else "completed"
        if result.details["retracted"]:
            self._output.clear()
        else:
            self._add_unreleased_items(answer)
        if incomplete_reason:
            response["incomplete_details"] = {"reason": incomplete_reason}
        response["expost"] = result.details
        response["model"] = result.fallback_model or response["model"]
        usage: ResponseUsage = {
            "input_tokens": result.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": result.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": result.prompt_tokens + result.completion_tokens,
        }
        if result.model_usage:
            usage["models"] = result.model_usage
        response["usage"] = usage
        return response

    def encode_start(self) -> bytes:
        """Return the events that open a stream."""
        self._emit_event("response.created", response=self._response)
        self._emit_event("response.in_progress", response=self._response)
        return self._drain_events()

    def encode_text(self, released: ReleasedText) -> bytes:
        """Return the events that send text released before the decision."""
        kind = {"content": CONTENT, "refusal": REFUSAL}.get(released.field, REASONING)
        if self._released_fields.setdefault(kind, released.field) == released.field:
            self._append_text(kind, released.text)
        return self._drain_events()

    def encode_result(self, result: RoutingResult) -> bytes:
        """Return the events that send the rest of the answer and end the stream."""
        response = self.build_body(result)
        self._emit_event(f"response.{response['status']}", response=response)
        return self._drain_events()

    def encode_error(self, error: ErrorResponse) -> bytes:
        """Return the events that end a stream with `error`."""
        details = error["error"]
        code, message = details["code"] or details["type"], details["message"]
        # OpenAI's client raises for an event with an `error` key.
        self._emit_event("error", code=code, message=message, param=None, error=details)
        self._output.clear()
        self._response["status"] = "failed"
        self._response["error"] = {"code": "server_error", "message": message}
        self._emit_event("response.failed", response=self._response)
        return self._drain_events()

    def _add_unreleased_items(self, answer: Candidate) -> None:
        message = as_messages(answer.completion, "assistant")[0]
        texts = {
            REASONING: extract_reasoning(message),
            CONTENT: message.get("content"),
            REFUSAL: message.get("refusal"),
        }
        calls = message.get("tool_calls") or ()
        for kind, text in texts.items():
            is_empty_answer = kind is CONTENT and not (calls or texts[REFUSAL])
            if kind not in self._released_fields and (text or is_empty_answer):
                logprobs = (answer.logprobs or {}).get("content")
                self._append_text(kind, text or "", logprobs or [])
        self._close_text_item()
        for call in calls:
            self._add_function_call(call)

    def _append_text(self, kind: TextKind, text: str, logprobs: list[Json] | None = None) -> None:
        if kind is not self._open_kind:
            self._close_text_item()
            self._open_text_item(kind)
        (part,) = self._output[-1]["content"]
        part[kind.text_key] += text
        fields: Json = {"delta": text}
        if kind is CONTENT:
            fields["logprobs"] = logprobs or []
            part["logprobs"] += fields["logprobs"]
        self._emit_item_event(f"{kind.part_type}.delta", content_index=0, **fields)

    def _open_text_item(self, kind: TextKind) -> None:
        fields: Json = {"summary": []} if kind is REASONING else {"role": "assistant"}
        self._open_item(kind.item_type, kind.id_prefix, content=[], **fields)
        part: Json = {"type": kind.part_type, kind.text_key: ""}
        if kind is CONTENT:
            part |= {"annotations": [], "logprobs": []}
        self._output[-1]["content"].append(part)
        self._emit_item_event("content_part.added", content_index=0, part=part)
        self._open_kind = kind

    def _close_text_item(self) -> None:
        kind, self._open_kind = self._open_kind, None
        if kind is None:
            return
        (part,) = self._output[-1]["content"]
        fields = {key: part[key] for key in (kind.text_key, "logprobs") if key in part}
        self._emit_item_event(f"{kind.part_type}.done", content_index=0, **fields)
        self._emit_item_event("content_part.done", content_index=0, part=part)
        self._close_item()

    def _add_function_call(self, call: Json) -> None:
        function = call.get("function") or call["custom"]
        name, arguments = function["name"], function.get("arguments", function.get("input"))
        self._open_item("function_call", "fc", call_id=call["id"], name=name, arguments="")
        self._output[-1]["arguments"] = arguments
        self._emit_item_event("function_call_arguments.delta", delta=arguments)
        self._emit_item_event("function_call_arguments.done", name=name, arguments=arguments)
        self._close_item()

    def _open_item(self, item_type: str, id_prefix: str, **fields: Any) -> None:
        item_id = f"{id_prefix}_{secrets.token_hex(16)}"
        item = {"id": item_id, "type": item_type, "status": "in_progress", **fields}
        self._emit_event("response.output_item.added", output_index=len(self._output), item=item)
        self._output.append(item)

    def _close_item(self) -> None:
        item, index = self._output[-1], len(self._output) - 1
        item["status"] = "incomplete" if self._response["status"] == "incomplete" else "completed"
        self._emit_event("response.output_item.done", output_index=index, item=item)

    def _emit_item_event(self, name: str, /, **fields: Any) -> None:
        location = {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}
        self._emit_event(f"response.{name}", **location, **fields)

    def _emit_event(self, event_type: str, **fields: Any) -> None:
        if self._is_streamed:
            event = {"type": event_type, "sequence_number": next(self._sequence_numbers), **fields}
            self._events += b"event: %b\ndata: %b\n\n" % (event_type.encode(), orjson.dumps(event))

    def _drain_events(self) -> bytes:
        events = bytes(self._events)
        self._events.clear()
        return events
