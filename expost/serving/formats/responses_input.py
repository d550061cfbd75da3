"""Translate a request to `/v1/responses` into a chat request."""

from expost.data.messages import Message
from expost.serving.bodies import validate_body
from expost.serving.schemas.base import Json
from expost.serving.schemas.chat import ChatRequest
from expost.serving.schemas.responses import (
    LOGPROBS_INCLUDE,
    ContentParts,
    FunctionCallItem,
    FunctionChoice,
    FunctionOutputItem,
    FunctionTool,
    MessageItem,
    ReasoningItem,
    ResponsesRequest,
    TextFormat,
    TextPart,
)


def convert_to_chat(request: ResponsesRequest) -> ChatRequest:
    """Return the equivalent chat request.

    The fields that `request` doesn't declare, such as `temperature`, have the same meaning in
    both formats, so `ChatRequest` validates, refuses or ignores them.

    Raises:
        InputError: One of those fields is invalid or refused.
    """
    text, tool_choice = request.text, request.tool_choice
    converted = {
        "messages": _convert_input(request),
        "model": request.model,
        "stream": request.stream,
        "max_tokens": request.max_output_tokens,
        "tools": list(map(_convert_tool, request.tools)) if request.tools else None,
        "tool_choice": (
            {"type": "function", "function": {"name": tool_choice.name}}
            if isinstance(tool_choice, FunctionChoice)
            else tool_choice
        ),
        "response_format": text and text.format and _convert_format(text.format),
        "verbosity": text and text.verbosity,
        "reasoning_effort": request.reasoning and request.reasoning.effort,
        "logprobs": LOGPROBS_INCLUDE in (request.include or ()) or None,
    }
    fields = {}
    for name, value in (request.model_extra or {}).items():
        if name not in request.refused_fields:
            fields[name] = value
    fields |= {name: value for name, value in converted.items() if value is not None}
    return validate_body(fields, ChatRequest)


def list_ignored_fields(request: ResponsesRequest, chat_request: ChatRequest) -> list[str]:
    """Return the fields of `request` that have no effect on its conversion, `chat_request`."""
    names = set(request.list_ignored_fields()) - set(request.model_extra or ())
    names.update(chat_request.list_ignored_fields())
    for tool in request.tools or ():
        names.update(f"tools.{name}" for name in tool.list_ignored_fields())
    if request.store:
        names.add("store")
    if request.truncation == "auto":
        names.add("truncation")
    if set(request.include or ()) - {LOGPROBS_INCLUDE}:
        names.add("include")
    return sorted(names)


def _convert_input(request: ResponsesRequest) -> list[Message]:
    messages: list[Message] = []
    if request.instructions:
        messages.append({"role": "system", "content": request.instructions})
    for item in request.input:
        match item:
            case MessageItem(role="assistant"):
                _add_assistant_fields(messages, _convert_content(item.content))
            case MessageItem():
                # Most chat templates of open models have no `developer` role.
                role = "system" if item.role == "developer" else item.role
                messages.append({"role": role, **_convert_content(item.content)})
            case ReasoningItem():
                parts = item.content or item.summary or ()
                if reasoning := "\n".join(part.text for part in parts):
                    _add_assistant_fields(messages, {"reasoning": reasoning})
            case FunctionCallItem():
                function = {"name": item.name, "arguments": item.arguments}
                call = {"id": item.call_id, "type": "function", "function": function}
                _add_assistant_fields(messages, {})
                messages[-1].setdefault("tool_calls", []).append(call)
            case FunctionOutputItem():
                fields = _convert_content(item.output)
                messages.append({"role": "tool", "tool_call_id": item.call_id, **fields})
    return messages


def _add_assistant_fields(messages: list[Message], fields: Json) -> None:
    """Merge the items of one assistant turn into one message, unless that would overwrite text."""
    previous = messages[-1] if messages else {}
    if previous.get("role") != "assistant" or any(map(previous.get, fields)):
        messages.append({"role": "assistant", "content": None})
    messages[-1] |= fields


def _convert_content(parts: ContentParts) -> Json:
    texts, refusals = [], []
    for part in parts:
        if isinstance(part, TextPart):
            texts.append(part.text)
        else:
            refusals.append(part.refusal)
    fields = {"content": "\n".join(texts)}
    return fields | {"refusal": "\n".join(refusals)} if refusals else fields


def _convert_tool(tool: FunctionTool) -> Json:
    keys = {"name", "description", "parameters", "strict"}
    return {"type": "function", "function": tool.model_dump(include=keys, exclude_none=True)}


def _convert_format(text_format: TextFormat) -> Json:
    if text_format.type != "json_schema":
        return {"type": text_format.type}
    keys = {"name", "description", "json_schema", "strict"}
    schema = text_format.model_dump(include=keys, exclude_none=True, by_alias=True)
    return {"type": "json_schema", "json_schema": schema}
