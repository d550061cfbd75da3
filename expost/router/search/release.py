"""Cut a scored prefix into the pieces of a message that may be sent."""

from collections.abc import Sequence

from expost.data.messages import (
    REASONING_FIELDS,
    Text,
    as_messages,
    extract_reasoning,
    extract_refusal,
    get_completion_text,
    get_content_text,
)
from expost.router.policy.rules import Rule
from expost.router.search.base import ReleasedText


def find_releasable_length(rules: Sequence[Rule], prefix: str) -> int | None:
    """Return how much of `prefix` can't be part of a forbidden match, or None if it has one."""
    length = len(prefix)
    for rule in rules:
        if (safe_length := rule.find_safe_length(prefix)) is None:
            return None
        length = min(length, safe_length)
    return length


class ReleaseTracker:
    """Remembers what has been released of each field of one candidate."""

    def __init__(self) -> None:
        self._released: dict[str, str] = {}

    def is_consistent(self, completion: Text) -> bool:
        """Return whether every field of `completion` starts with what was released of it."""
        fields = _get_fields(completion)
        return all(fields.get(name, "").startswith(text) for name, text in self._released.items())

    def release(self, completion: Text, length: int | None = None) -> list[ReleasedText]:
        """Return the new pieces within the first `length` characters of the scored text."""
        scored_text, position = get_completion_text(completion), 0
        pieces = []
        for name, text in _get_fields(completion).items():
            # The scored text labels each field but the content, which comes last.
            if name == "content":
                start = len(scored_text) - len(text)
            else:
                start = scored_text.index(": " + text, position) + 2
            position = start + len(text)
            allowed = text if length is None else text[: max(0, length - start)]
            if len(allowed) > (released_length := len(self._released.get(name, ""))):
                pieces.append(ReleasedText(name, allowed[released_length:]))
                self._released[name] = allowed
        return pieces


def _get_fields(completion: Text) -> dict[str, str]:
    """Return the text fields of a one-message completion, in the order in which they are scored."""
    (message,) = as_messages(completion, "assistant")
    reasoning_field = next((name for name in REASONING_FIELDS if message.get(name)), "reasoning")
    fields = {
        reasoning_field: extract_reasoning(message),
        "refusal": extract_refusal(message),
        "content": get_content_text(message),
    }
    return {name: text for name, text in fields.items() if text}
