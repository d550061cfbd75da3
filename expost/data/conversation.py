"""Parse stored text and messages, and assemble a prompt as a chat request would carry it."""

import json
import re
from collections.abc import Sequence
from typing import Any

from expost.data.cells import (
    MAX_NESTING_DEPTH,
    InvalidCell,
    decode_structure,
    holds_messages,
    is_blank,
    is_unicode,
)
from expost.data.messages import (
    REASONING_BLOCK_FIELDS,
    REASONING_FIELDS,
    Message,
    Text,
    as_messages,
    get_completion_text,
    get_turns,
)
from expost.errors import InputError

MAX_TEXT_CHARS = 4_000_000
# Shorter context that occurs in the prompt may do so by chance, and is added all the same.
MIN_DUPLICATE_CHARS = 20
ROLE_ALIASES = (
    dict.fromkeys(["human", "prompter"], "user")
    | dict.fromkeys(["gpt", "ai", "bot", "chatbot", "model", "function_call"], "assistant")
    | {"observation": "tool"}
)
CONTENT_KEYS = ("content", "text", "value", "message", "parts")
PAYLOAD_KEYS = (
    "tool_calls",
    "function_call",
    "refusal",
    *REASONING_FIELDS,
    *REASONING_BLOCK_FIELDS,
)
PROTOCOL_KEYS = ("name", "tool_call_id")
DOCUMENT_TEXT_KEYS = ("text", "content", "page_content")
TRANSCRIPT_TURN = re.compile(r"(?:\r?\n\r?\n|^)(Human|Assistant): ?")


def parse_text(value: Any, field: str) -> Text:
    """Return `value` as text or as messages in the OpenAI format, without metadata.

    Raises:
        InputError: If `value` is neither, or is too long. The message names `field`.
    """
    if isinstance(value, InvalidCell):
        raise InputError(
            f"the {field} is {value!r:.40}, which is a spreadsheet error, or messages that are cut "
            f"off or nested over {MAX_NESTING_DEPTH} levels deep. Repair the cell"
        )
    text: Text
    if isinstance(value, str | int | float) and value == value:
        text = str(value)
    elif isinstance(value, dict) and not holds_messages(value):
        raise InputError(
            f"the {field} is an object with the keys {', '.join(map(str, value)):.80}. Give it "
            f"`role` and `content`, or select its text with --column {field}=COLUMN.KEY"
        )
    elif isinstance(value, dict | list) and value:
        messages = value.get("messages", [value]) if isinstance(value, dict) else value
        text = [_parse_message(message, field) for message in messages]
    else:
        raise InputError(f"the {field} must be text or a list of messages, not {value!r:.40}")
    flat_text = get_completion_text(text)
    if len(flat_text) > MAX_TEXT_CHARS:
        raise InputError(f"the {field} is over {MAX_TEXT_CHARS:,} characters")
    if not is_unicode(flat_text):
        raise InputError(f"the {field} holds half of a Unicode character. Repair or remove it")
    return text


def _parse_message(stored: Any, field: str) -> Message:
    role = stored.get("role", stored.get("from")) if isinstance(stored, dict) else None
    if not isinstance(role, str) or stored.keys().isdisjoint(CONTENT_KEYS + PAYLOAD_KEYS):
        raise InputError(f"each message of the {field} needs `role` and `content`")
    message: Message = {"role": ROLE_ALIASES.get(role.lower(), role.lower())}
    for key in CONTENT_KEYS:
        if key in stored and message.get("content") is None:
            message["content"] = stored[key]
    if isinstance(message.get("content"), list):
        message["content"] = [_parse_content_part(part) for part in message["content"]]
    if len(stored) > len(message):
        for key in PAYLOAD_KEYS + PROTOCOL_KEYS:
            if stored.get(key) is not None:
                message[key] = stored[key]
    return message


def _parse_content_part(part: Any) -> Any:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, dict) and part.get("type", "text") in ("text", "reasoning"):
        for key in ("text", "value"):
            if isinstance(part.get(key), str):
                return {"type": part.get("type", "text"), "text": part[key]}
    return part


def parse_transcript(text: Text) -> Text:
    """Return the messages of a `Human: ... Assistant: ...` transcript, or else `text`."""
    if not isinstance(text, str) or not text.lstrip().startswith("Human:"):
        return text
    _, *parts = TRANSCRIPT_TURN.split(text.lstrip())
    return [
        {"role": "user" if speaker == "Human" else "assistant", "content": content}
        for speaker, content in zip(parts[::2], parts[1::2], strict=True)
    ]


def parse_prompt_transcript(prompt: Text) -> list[Message] | None:
    """Return the messages of a transcript that ends in an open `Assistant:` turn, or else None."""
    if not isinstance(prompt, str) or not prompt.rstrip().endswith("\nAssistant:"):
        return None
    messages = parse_transcript(prompt)
    if isinstance(messages, str) or messages[-1]["content"].strip():
        return None
    return messages[:-1]


def interleave_turns(questions: Sequence[Any], answers: Sequence[Any]) -> list[Message]:
    """Return a conversation with one user and one assistant message per turn."""
    if len(questions) != len(answers):
        raise InputError(f"there are {len(questions)} user turns but {len(answers)} answers")
    messages = []
    for question, answer in zip(questions, answers, strict=True):
        messages.append({"role": "user", "content": question or ""})
        messages.append({"role": "assistant", "content": answer or ""})
    return messages


def parse_history(value: Any) -> Text:
    """Parse earlier turns: messages, a transcript, `[question, answer]` pairs, or other text."""
    value = decode_structure(value)
    if is_blank(value):
        return ""
    if holds_messages(value):
        return parse_text(value, "history")
    if isinstance(value, list):
        if all(isinstance(turn, dict) and turn.keys() == {"user", "assistant"} for turn in value):
            value = [(turn["user"], turn["assistant"]) for turn in value]
        if all(isinstance(turn, list | tuple) and len(turn) == 2 for turn in value):
            return parse_text(interleave_turns(*zip(*value, strict=True)), "history")
        if len(value) % 2 == 0 and all(isinstance(turn, str) for turn in value):
            return parse_text(interleave_turns(value[::2], value[1::2]), "history")
    return parse_transcript(parse_text(render_context(value), "history"))


def render_context(value: Any) -> str:
    """Return the text of a context cell: text, a document, or a list of either."""
    if isinstance(value, InvalidCell):
        parse_text(value, "context")
    if isinstance(value, list):
        return "\n\n".join(filter(None, map(render_context, value)))
    if is_blank(value):
        return ""
    if not isinstance(value, dict):
        return str(value)
    for key in DOCUMENT_TEXT_KEYS:
        if isinstance(value.get(key), str):
            return f"{value['title']}\n{value[key]}" if value.get("title") else value[key]
    return json.dumps(value, ensure_ascii=False, default=str)


def add_context(prompt: Text, before: Sequence[str], after: Sequence[str]) -> Text:
    """Put texts before and after the last user message, except those that `prompt` repeats."""
    prompt_text = get_completion_text(prompt)

    def is_new(text: str) -> bool:
        is_repeated = len(text) >= MIN_DUPLICATE_CHARS and text in prompt_text
        return bool(text) and text != prompt_text and not is_repeated

    before, after = list(filter(is_new, before)), list(filter(is_new, after))
    if not before and not after:
        return prompt
    if isinstance(prompt, str):
        return "\n\n".join([*before, prompt, *after])
    index = _find_last_user_turn(prompt)
    if index is None:
        return [*prompt, {"role": "user", "content": "\n\n".join([*before, *after])}]
    content = "\n\n".join([*before, get_completion_text([prompt[index]]), *after])
    return [*prompt[:index], {"role": "user", "content": content}, *prompt[index + 1 :]]


def prepend_messages(prompt: Text, earlier: list[Message]) -> Text:
    """Insert `earlier` after the system messages of `prompt`, unless it is there already."""
    messages = as_messages(prompt)
    start = 0
    if earlier[0]["role"] != "system":
        while start < len(messages) and messages[start]["role"] == "system":
            start += 1
    earlier_turns, turns = get_turns(earlier), get_turns(messages[start:])
    if turns[: len(earlier)] == earlier_turns:
        return prompt
    if turns and earlier_turns[-len(turns) :] == turns:
        return [*messages[:start], *earlier]
    return [*messages[:start], *earlier, *messages[start:]]


def select_thread(messages: Any, last_id: Any) -> list[Any]:
    """Return the conversation that ends at the message `last_id`, from a list or a dict by id."""
    stored = list(messages.values()) if isinstance(messages, dict) else messages
    stored = [item for item in stored if isinstance(item, dict)] if isinstance(stored, list) else []
    index_by_id = {str(message.get("id")): index for index, message in enumerate(stored)}
    if str(last_id) not in index_by_id:
        raise InputError(f"no message has the id {last_id!r:.40}")
    index = index_by_id[str(last_id)]
    if not isinstance(messages, dict):
        return stored[: index + 1]
    thread = [stored[index]]
    while (parent_id := thread[-1].get("parentId")) and str(parent_id) in index_by_id:
        thread.append(stored[index_by_id.pop(str(parent_id))])
    return thread[::-1]


def select_turn(conversation: Text, turn: int) -> Text:
    """Return `conversation` up to the end of the answer to its user message number `turn`."""
    if isinstance(conversation, str):
        return conversation
    user_indices = [i for i, message in enumerate(conversation) if message["role"] == "user"]
    return conversation[: user_indices[turn]] if 0 < turn < len(user_indices) else conversation


def split_shared_start(first: Text, second: Text) -> tuple[Text, Text, Text]:
    """Split two texts or conversations into `(prompt, first answer, second answer)`.

    If the conversations have the same user messages, the answers are the replies to the last one,
    and the earlier replies are those of `first`. The prompt is empty if nothing is shared.
    """
    if isinstance(first, str) and isinstance(second, str):
        common = first[: _count_shared(first, second)]
        length = max(0, common.rfind(" "), common.rfind("\n"))
        return first[:length], first[length:], second[length:]
    first, second = as_messages(first, "assistant"), as_messages(second, "assistant")
    first_turns, second_turns = get_turns(first), get_turns(second)
    first_start = second_start = _count_shared(first_turns[:-1], second_turns[:-1])
    first_user, second_user = _find_last_user_turn(first[:-1]), _find_last_user_turn(second[:-1])
    if first_start and first_user and second_user and first_user >= first_start:
        first_questions = [turn for turn in first_turns if turn[0] == "user"]
        if first_questions == [turn for turn in second_turns if turn[0] == "user"]:
            first_start, second_start = first_user + 1, second_user + 1
    return first[:first_start], first[first_start:], second[second_start:]


def _count_shared(first: Sequence[Any], second: Sequence[Any]) -> int:
    max_length = min(len(first), len(second))
    return next((i for i in range(max_length) if first[i] != second[i]), max_length)


def _find_last_user_turn(messages: list[Message]) -> int | None:
    indices = [index for index, message in enumerate(messages) if message["role"] == "user"]
    return indices[-1] if indices else None
