"""Prompts and completions: text, or chat messages.

`get_message_text` is the one definition of a message's text, for training, scoring and rules.
"""

from typing import Any

from expost.data.tool_calls import render_tool_call
from expost.errors import InputError

Message = dict[str, Any]
Text = str | list[Message]

# Servers put reasoning in a string field, in a list of blocks, or in content parts.
REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")
REASONING_BLOCK_FIELDS = ("thinking_blocks", "reasoning_details")
REASONING_PART_TYPES = ("thinking", "redacted_thinking", "reasoning", "reasoning_text")
REASONING_TEXT_KEYS = ("thinking", "reasoning", "text", "summary")
NOT_TEXT_ERROR = "a message holds something other than text, which can't be scored"


def as_messages(text: Text, role: str = "user") -> list[Message]:
    """Return `text` as a list of messages. A string becomes one message with `role`."""
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def get_content_text(message: Message) -> str:
    """Return the content of `message`, without its reasoning and refusal parts.

    Raises:
        InputError: If the content has a part that is not text, such as an image.
    """
    content = message.get("content")
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for part in _get_objects(message, "content"):
        if part.get("type") in (*REASONING_PART_TYPES, "refusal"):
            continue
        if not isinstance(part.get("text"), str):
            raise InputError(NOT_TEXT_ERROR)
        texts.append(part["text"])
    return "\n".join(texts)


def get_content_parts(message: Message, *part_types: str) -> list[dict[str, Any]]:
    """Return the content parts of `message` whose `type` is one of `part_types`."""
    if isinstance(message.get("content"), str):
        return []
    return [part for part in _get_objects(message, "content") if part.get("type") in part_types]


def extract_reasoning(message: Message) -> str:
    """Return the reasoning of `message`. Text that several fields repeat appears once."""
    texts = [join_reasoning(message.get(field)) for field in REASONING_FIELDS]
    texts += [join_reasoning(message.get(field)) for field in REASONING_BLOCK_FIELDS]
    texts.append(join_reasoning(get_content_parts(message, *REASONING_PART_TYPES)))
    return "\n".join(dict.fromkeys(filter(None, texts)))


def join_reasoning(value: Any) -> str:
    """Concatenate the text in a reasoning value: a string, a block, or a list of blocks."""
    texts = []
    stack = [value]
    while stack:
        item = stack.pop()
        if isinstance(item, str):
            texts.append(item)
        elif isinstance(item, list):
            stack.extend(reversed(item))
        elif isinstance(item, dict):
            stack.extend(item.get(key) for key in reversed(REASONING_TEXT_KEYS))
    return "".join(texts)


def extract_refusal(message: Message) -> str:
    """Return the refusal of `message`, from its field and its content parts."""
    containers = [message, *get_content_parts(message, "refusal")]
    texts = [str(container["refusal"]) for container in containers if container.get("refusal")]
    return "\n".join(dict.fromkeys(texts))


def _get_objects(message: Message, field: str) -> list[dict[str, Any]]:
    items = message.get(field)
    if items is None:
        return []
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise InputError(f"{NOT_TEXT_ERROR}: `{field}` must be a list of objects")
    return items


def _get_tool_calls(message: Message) -> list[Any]:
    calls = _get_objects(message, "tool_calls") if message.get("tool_calls") else []
    return [*calls, message["function_call"]] if message.get("function_call") else calls


def get_message_text(message: Message) -> str:
    """Return the reasoning, refusal, tool calls and content of `message`, in that order.

    Ids, signatures, metadata and a server's choice of field names do not affect the result.

    Raises:
        InputError: If the message holds something other than text.
    """
    sections = []
    if reasoning := extract_reasoning(message):
        sections.append(f"reasoning: {reasoning}")
    if refusal := extract_refusal(message):
        sections.append(f"refusal: {refusal}")
    for call in _get_tool_calls(message):
        sections.append(f"tool call: {render_tool_call(call)}")
    if content := get_content_text(message):
        sections.append(content)
    return "\n".join(sections)


def get_completion_text(completion: Text) -> str:
    """Return the text of `completion`, with a blank line between messages."""
    if isinstance(completion, str):
        return completion
    return "\n\n".join(get_message_text(message) for message in completion)


def get_turns(prompt: Text) -> tuple[tuple[str, str], ...]:
    """Return `(role, text)` for each message: a hashable key that equal prompts share."""
    return tuple((message["role"], get_message_text(message)) for message in as_messages(prompt))


def has_answer(completion: Text) -> bool:
    """Return False if `completion` has reasoning but no content, refusal or tool call."""
    if isinstance(completion, str) or not completion:
        return True
    message = completion[-1]
    if get_content_text(message).strip() or extract_refusal(message) or _get_tool_calls(message):
        return True
    has_blocks = any(message.get(field) for field in REASONING_BLOCK_FIELDS)
    return not (has_blocks or extract_reasoning(message))
