"""Reviews and actions in plain words, for the templates."""

import json
from dataclasses import dataclass
from typing import Any

from expost.data.messages import (
    Text,
    as_messages,
    extract_reasoning,
    get_content_text,
    get_message_text,
)
from expost.decision_log import reviews
from expost.decision_log.records import Record, get_returned_index
from expost.serving.console.rendering import format_percent

PREVIEW_LENGTH = 200
ACTION_LABELS = {
    "show": "Answered",
    "clarify": "Asked to clarify",
    "escalate": "Passed to a person",
    "refuse": "Not answered",
}
SPEAKERS = {
    "user": "Customer",
    "assistant": "Assistant",
    "system": "Instructions to the assistant",
    "developer": "Instructions to the assistant",
    "tool": "Result of a tool",
    "function": "Result of a tool",
}


@dataclass(frozen=True, slots=True)
class Turn:
    """One message. `text` includes its tool calls, and `role` is a key of `SPEAKERS`."""

    role: str
    speaker: str
    text: str
    reasoning: str


def build_turns(text: Text, default_role: str) -> list[Turn]:
    """Return all that the scorer read of `text`, message by message."""
    turns = []
    for message in as_messages(text, default_role):
        role, reasoning = str(message.get("role", default_role)), extract_reasoning(message)
        body = get_message_text(message)
        if reasoning:
            body = body.removeprefix(f"reasoning: {reasoning}").removeprefix("\n")
        speaker = SPEAKERS.get(role, role)
        turns.append(Turn(role if role in SPEAKERS else "tool", speaker, body, reasoning))
    return turns


def build_summary(record: Record) -> Record:
    """Return one row of the queue's list."""
    review, messages = reviews.describe_review(record), as_messages(record["prompt"])
    question = next((m for m in reversed(messages) if m.get("role") == "user"), messages[-1])
    answer = build_turns(review["completion"], "assistant")[-1]
    return review | {
        "question": get_message_text(question)[:PREVIEW_LENGTH],
        "answer": (review["correction"] or answer.text)[:PREVIEW_LENGTH],
        "note_count": sum(bool(event["note"]) for event in review["history"]),
    }


def build_details(record: Record) -> Record:
    """Return everything on the page of one review."""
    review = reviews.describe_review(record)
    ticket = [("Customer", review["user"])] if review["user"] else []
    ticket += [(name, _format_value(value)) for name, value in (review["metadata"] or {}).items()]
    return review | {
        "conversation": build_turns(review["prompt"], "user"),
        "answer": build_turns(review["completion"], "assistant"),
        "editable_answer": get_content_text(as_messages(review["completion"])[-1]),
        "explanations": _explain_review(record),
        "ticket": ticket,
        "model": record["model"],
    }


def _format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _explain_review(record: Record) -> list[str]:
    if record["spot_check"]:
        return [
            "It was picked at random from the answers that were already sent. "
            "Checks like this one measure how often a bad answer gets through."
        ]
    sentences = ["The answer was held back for a person to check."]
    if record["probability"] is not None:
        chance = format_percent(record["probability"])
        sentences = [
            f"The automatic check gives this answer a {chance} chance of being good. "
            "That is too low to send it without a person."
        ]
    if record["out_of_distribution"]:
        sentences.append("It is unlike anything the check has learned from, so trust it less.")
    search = record["search"]
    if search.get("truncated") and search["truncated"][get_returned_index(record)]:
        sentences.append("The text is so long that the check read only part of it.")
    if search.get("retracted"):
        sentences.append("The customer saw the start of the answer before it was withdrawn.")
    return sentences
