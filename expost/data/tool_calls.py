"""The text of a tool call: its name and decoded arguments."""

import json
import re
from typing import Any

from expost.errors import InputError

PROTOCOL_FIELDS = {"id", "type", "index", "extra_content", "provider_specific_fields"}
ESCAPE_RUN = re.compile(r'(?:\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})++')
STRING_OR_WHITESPACE = re.compile(r'("(?:[^"\\]++|\\.)*+")|\s+')


def render_tool_call(call: Any) -> str:
    """Return the name and arguments of a function call or a custom tool call.

    Raises:
        InputError: If `call` is not an object.
    """
    if not isinstance(call, dict):
        raise InputError(f"a tool call must be an object, not {type(call).__name__}")
    if isinstance(custom := call.get("custom"), dict):
        # A custom tool takes plain text, so a backslash is not an escape.
        return f"{custom.get('name') or ''} {custom.get('input') or ''}"
    function = call["function"] if isinstance(call.get("function"), dict) else call
    if "name" in function or "arguments" in function:
        return f"{function.get('name') or ''} {decode_arguments(function.get('arguments'))}"
    fields = {key: value for key, value in function.items() if key not in PROTOCOL_FIELDS}
    return decode_arguments(fields)


def serialize_arguments(arguments: Any) -> str:
    """Return `arguments` as JSON text. A string is JSON text already."""
    if arguments is None or isinstance(arguments, str):
        return arguments or ""
    try:
        return json.dumps(arguments, ensure_ascii=False, default=str)
    except RecursionError:
        raise InputError("a tool call's `arguments` are nested too deeply") from None


def decode_arguments(arguments: Any) -> str:
    """Return `arguments` as compact JSON with its escape sequences decoded.

    Decoding is lexical, so it keeps duplicate keys and has no depth limit. Invalid JSON has no
    single reading, so the result holds both its literal and its decoded text.
    """
    source = serialize_arguments(arguments)
    try:
        json.loads(source, parse_int=str, strict=False)
    except ValueError, RecursionError:
        decoded = ESCAPE_RUN.sub(_decode_escapes, source)
        return source if decoded == source else f"{source}\n{decoded}"
    return ESCAPE_RUN.sub(_decode_escapes, STRING_OR_WHITESPACE.sub(r"\1", source))


def _decode_escapes(match: re.Match[str]) -> str:
    decoded: str = json.loads(f'"{match[0]}"')
    # Tokenizers reject unpaired surrogates.
    return decoded.encode(errors="replace").decode()
