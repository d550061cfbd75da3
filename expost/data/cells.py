"""Cell values: missing values, and lists or objects that a table stores as text."""

import ast
import json
import re
import warnings
from typing import Any

MISSING_VALUES = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-"}
MAX_NESTING_DEPTH = 100
STRUCTURE_START = re.compile(r"""\s*(\[\s*[\[{("'\]\d-]|\[(?i:true|false|null|none)|\{\s*["'])""")
MESSAGES_START = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")
LITERAL_ELEMENT_END = re.compile(
    r"""('(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?|\})(\s+(?=[{'"]))?"""
)
SURROGATE = re.compile("[\ud800-\udfff]")
ROLE_KEY = re.compile(r"""["'](role|from)["']\s*:""")


class InvalidCell(str):
    """The text of a damaged cell. It is an error only if it is used as a prompt or completion."""


def is_missing(value: Any) -> bool:
    """Return whether `value` is None, NaN, or text such as "N/A"."""
    if isinstance(value, str):
        return value.strip().lower() in MISSING_VALUES
    return value is None or value != value


def is_blank(value: Any) -> bool:
    """Return whether `value` is None, NaN, whitespace, or an empty list or object."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or value != value or (isinstance(value, list | dict) and not value)


def is_unicode(text: str) -> bool:
    """Return False if `text` has an unpaired surrogate."""
    return text.isascii() or not SURROGATE.search(text)


def is_message(value: Any) -> bool:
    """Return whether `value` is an object with a role."""
    return isinstance(value, dict) and isinstance(value.get("role", value.get("from")), str)


def holds_messages(value: Any) -> bool:
    """Return whether `value` is a message, a list of messages, or a chat request."""
    if isinstance(value, dict):
        value = value.get("messages", [value])
    return isinstance(value, list) and bool(value) and all(map(is_message, value))


def decode_structure(value: Any) -> Any:
    """Return the list or object that `value` spells as JSON or as a Python literal, or `value`."""
    if not isinstance(value, str) or not STRUCTURE_START.match(value):
        return value
    try:
        decoded = json.loads(value)
    except RecursionError:
        return value
    except ValueError:
        decoded = _parse_python_literal(value)
    if not isinstance(decoded, list | dict):
        return value
    is_shallow = value.count("[") + value.count("{") <= MAX_NESTING_DEPTH
    return decoded if is_shallow or _is_within_depth_limit(decoded) else value


def decode_messages(value: Any) -> Any:
    """Return the messages that the text `value` spells. Any other value is returned unchanged."""
    if not isinstance(value, str) or not STRUCTURE_START.match(value) or not ROLE_KEY.search(value):
        return value
    decoded = decode_structure(value)
    if isinstance(decoded, str):
        return InvalidCell(value) if MESSAGES_START.match(value) else value
    # An answer in JSON may have a key named "role" or "from" without being a message.
    is_other_json = isinstance(decoded, dict) and decoded.keys().isdisjoint(("content", "messages"))
    is_sharegpt_message = isinstance(decoded, dict) and decoded.keys() == {"from", "value"}
    if holds_messages(decoded) and (is_sharegpt_message or not is_other_json):
        return decoded
    return value


def _parse_python_literal(text: str) -> Any:
    # NumPy prints an array without commas between its elements.
    source = LITERAL_ELEMENT_END.sub(lambda match: match[1] + "," * bool(match[2]), text.strip())
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            return ast.literal_eval(source)
    except ValueError, SyntaxError, TypeError, MemoryError, RecursionError:
        return None


def _is_within_depth_limit(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING_DEPTH):
        children: list[Any] = []
        for container in level:
            children += container.values() if isinstance(container, dict) else container
        level = [child for child in children if isinstance(child, list | tuple | dict)]
    return not level
