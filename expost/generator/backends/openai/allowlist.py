"""Reduce a server's reply to the text that is scored, plus protocol ids and signatures."""

import re
import uuid
from typing import Any

from expost.data import messages
from expost.data.messages import Message, Text
from expost.data.tool_calls import serialize_arguments

Json = dict[str, Any]

# Ids and signatures are not scored, so they may not hold prose.
OPAQUE_VALUE = re.compile(r"[\w+/=.:|-]+", re.ASCII)
OPAQUE_BLOCK_KEYS = ("type", "id", "format", "signature", "data")
# What reading a malformed reply can raise.
PARSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError)


def filter_completion(message: Message) -> Text:
    """Return a plain string if `message` has only content, and else the filtered message."""
    filtered = filter_message(message)
    if filtered.keys() == {"role", "content"}:
        return filtered["content"] or ""
    for call in filtered.get("tool_calls", ()):
        call.setdefault("id", f"call_{uuid.uuid4().hex}")
    return [filtered]


def filter_message(message: Message) -> Message:
    """Return the allowed fields of a message or a stream delta, with content as a string.

    Raises:
        ValueError: If a content part or tool call can't be scored.
    """
    fields: Json = {"refusal": messages.extract_refusal(message)}
    for field in messages.REASONING_FIELDS:
        fields[field] = messages.join_reasoning(message.get(field))
    for field in messages.REASONING_BLOCK_FIELDS:
        fields[field] = [_filter_block(block) for block in message.get(field) or ()]

    parts = messages.get_content_parts(message, *messages.REASONING_PART_TYPES)
    fields["reasoning"] = fields["reasoning"] or messages.join_reasoning(parts)
    if any(part.get("signature") or part.get("data") for part in parts):
        fields["thinking_blocks"] = [_filter_block(part) for part in parts]

    fields["tool_calls"] = [_filter_tool_call(call) for call in message.get("tool_calls") or ()]
    if function := message.get("function_call"):
        fields["function_call"] = _filter_function(function, "arguments")
    present = {field: value for field, value in fields.items() if value}
    return {"role": "assistant", "content": messages.get_content_text(message) or None, **present}


def _select_opaque(source: Any, *keys: str) -> Json:
    selected = {}
    for key in keys:
        value = source.get(key) if isinstance(source, dict) else None
        if isinstance(value, str) and OPAQUE_VALUE.fullmatch(value):
            selected[key] = value
    return selected


def _filter_block(block: Json) -> Json:
    filtered = _select_opaque(block, *OPAQUE_BLOCK_KEYS)
    for key in messages.REASONING_TEXT_KEYS:
        if block.get(key) is not None:
            filtered[key] = messages.join_reasoning(block[key])
    return filtered


def _filter_function(function: Json, input_key: str) -> Json:
    name = str(function.get("name") or "")
    return {"name": name, input_key: serialize_arguments(function.get(input_key))}


def _filter_tool_call(call: Json) -> Json:
    filtered = _select_opaque(call, "id")
    if call.get("custom"):
        filtered |= {"type": "custom", "custom": _filter_function(call["custom"], "input")}
    elif call.get("function") or "index" in call:
        function = _filter_function(call.get("function") or {}, "arguments")
        filtered |= {"type": "function", "function": function}
    else:
        raise ValueError("a tool call has neither `function` nor `custom`")
    # Gemini requires its signature back in the next turn, directly and behind LiteLLM.
    google_fields = (call.get("extra_content") or {}).get("google")
    if signature := _select_opaque(google_fields, "thought_signature"):
        filtered["extra_content"] = {"google": signature}
    if signature := _select_opaque(call.get("provider_specific_fields"), "thought_signature"):
        filtered["provider_specific_fields"] = signature
    return filtered


def filter_logprobs(logprobs: Json | None, completion: Text) -> Json | None:
    """Keep only the tokens that spell the content or refusal of `completion`.

    This removes `top_logprobs`, and the tokens of stop strings and hidden reasoning.
    """
    if not logprobs:
        return None
    (message,) = messages.as_messages(completion)
    filtered = {}
    for field in ("content", "refusal"):
        entries = logprobs.get(field)
        filtered[field] = _align_tokens(entries, message.get(field) or "") if entries else None
    return filtered


def _align_tokens(entries: list[Json], text: str) -> list[Json]:
    expected = text.encode()
    tokens = [bytes(list(entry.get("bytes") or entry["token"].encode())) for entry in entries]
    # Reasoning tokens precede the text, so the offset is negative until the text starts.
    offset = -max(b"".join(tokens).rfind(expected), 0)
    aligned = []
    for token, entry in zip(tokens, entries, strict=True):
        if token and offset >= 0:
            if not expected.startswith(token, offset):
                break
            aligned.append(
                {
                    "token": token.decode(errors="replace"),
                    "logprob": float(entry["logprob"]),
                    "bytes": list(token),
                    "top_logprobs": [],
                }
            )
        offset += len(token)
    return aligned
