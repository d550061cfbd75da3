"""Extract a candidate's answer, in a form in which equal answers compare equal."""

import hashlib
import json
import logging
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from typing import Any, Self

import regex
from pydantic import model_serializer, model_validator

from expost.data.messages import Text, as_messages, get_completion_text
from expost.errors import get_first_line
from expost.router.policy.rules import PATTERN_TIMEOUT_SECONDS, compile_pattern, get_visible_text
from expost.utils.functions import LoadedFunction, is_user_interrupt, load_function_with_source
from expost.utils.settings import StrictModel

log = logging.getLogger(__name__)

# A longer answer is compared as text, since converting digits takes quadratic time.
MAX_NUMBER_LENGTH = 100
NUMBER = regex.compile(
    r"(?P<sign>[-+]?) ?(?:\\?\p{Sc} ?)?(?P<inner_sign>-?)"
    r"(?P<value>(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)(?P<exponent>e[-+]?\d{1,2})?"
    r"(?: ?/ ?(?P<denominator>[1-9]\d*))?(?: ?\p{Sc})?"
)
# Quotes, Markdown emphasis and brackets around an answer, with any full stop after it.
ENCLOSED = regex.compile(
    r"""(?|(?:"|“)(.+)(?:"|”)|'(.+)'|\*(.+)\*|`(.+)`|\$(.+)\$|\(([^(),]+)\)|\\boxed\{(.+)\})"""
)
MAX_ENCLOSURES = 6
CODE_FENCE = regex.compile(r"```(?:json)?(.*?)```", regex.DOTALL | regex.IGNORECASE)
REASONING_END = "</think>"


class Agreement(StrictModel):
    """Where a candidate's answer is. With no key set (`agreement: exact`), it is the whole text."""

    pattern: str | None = None
    json_field: str | None = None
    python: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_exact(cls, data: Any) -> Any:
        if data == "exact":
            return {}
        is_one_key = isinstance(data, dict) and len(data) == 1 and all(data.values())
        if not (is_one_key or isinstance(data, cls)):
            raise ValueError(
                "write one of: exact, {pattern: REGEX}, {json_field: NAME}, {python: FILE:FUNCTION}"
            )
        return data

    @model_validator(mode="after")
    def _compile(self) -> Self:
        try:
            self._find_answer, self.digest  # noqa: B018  A bad pattern or file fails at load.
        except ValueError:
            raise
        except Exception as error:
            raise ValueError(f"it can't be compiled: {get_first_line(error)}") from None
        return self

    @model_serializer
    def _serialise(self) -> str | dict[str, str]:
        keys = [key for key in type(self).model_fields if getattr(self, key)]
        return {key: getattr(self, key) for key in keys} or "exact"

    @cached_property
    def loaded_function(self) -> LoadedFunction:
        """The function of `python`, and the source that defined it."""
        return load_function_with_source(str(self.python))

    @cached_property
    def digest(self) -> str:
        """Changes whenever the extraction does, as when a Python file is edited."""
        definition = json.dumps(self.model_dump())
        if self.python is not None:
            definition = self.python.rpartition(":")[2] + self.loaded_function.digest
        return hashlib.sha256(definition.encode()).hexdigest()[:16]

    def extract_answer(self, prompt: Text, completion: Text) -> str | None:
        """Return the normalised answer, or None if there is none or the extraction raises."""
        try:
            return normalize_answer(self._find_answer(prompt, completion))
        except BaseException as error:
            if is_user_interrupt(error):
                raise
            log.warning("Extracting an answer for `agreement` raised %s.", type(error).__name__)
            return None

    @cached_property
    def _find_answer(self) -> Callable[[Text, Text], Any]:
        if self.python is not None:
            return self.loaded_function.function
        if self.json_field is not None:
            field = self.json_field
            return lambda _, completion: _find_json_field(_get_answer_text(completion), field)
        if self.pattern is not None:
            pattern = compile_pattern(self.pattern)
            return lambda _, completion: _find_last_match(pattern, _get_answer_text(completion))
        return lambda _, completion: _get_answer_text(completion)


def normalize_answer(value: Any) -> str | None:
    """Return a key that ignores case, spacing, enclosing marks and the notation of a number."""
    if value is None:
        return None
    if isinstance(value, dict):
        members = sorted((str(key), normalize_answer(member)) for key, member in value.items())
        return json.dumps(dict(members))
    if isinstance(value, set | frozenset):
        return json.dumps(sorted(map(normalize_answer, value), key=str))
    if isinstance(value, list | tuple):
        return json.dumps([normalize_answer(member) for member in value])
    # NFC, since NFKC would turn 10² into 102.
    text = " ".join(unicodedata.normalize("NFC", str(value)).casefold().split())
    for _ in range(MAX_ENCLOSURES):
        text = text.rstrip(".。, ").lstrip()
        if not (enclosed := ENCLOSED.fullmatch(text)):
            break
        text = enclosed[1]
    if len(text) <= MAX_NUMBER_LENGTH and (number := NUMBER.fullmatch(text.replace("\u2212", "-"))):
        magnitude = Fraction(Decimal(number["value"].replace(",", "") + (number["exponent"] or "")))
        sign = -1 if "-" in (number["sign"], number["inner_sign"]) else 1
        return str(sign * magnitude / int(number["denominator"] or 1))
    return text or None


def _get_answer_text(completion: Text) -> str:
    """Return the content after any inline reasoning, or else the tool calls."""
    text = get_visible_text(completion).rpartition(REASONING_END)[2]
    if text.strip():
        return text
    messages = as_messages(completion, "assistant")
    calls = [{"role": "assistant", "tool_calls": message.get("tool_calls")} for message in messages]
    return get_completion_text(calls)


def _find_last_match(pattern: Any, text: str) -> str | list[str] | None:
    """Return the groups that took part in the last match, or the whole match if none did."""
    matches = list(pattern.finditer(text, timeout=PATTERN_TIMEOUT_SECONDS))
    if not matches:
        return None
    groups = [group for group in matches[-1].groups() if group is not None] or [matches[-1][0]]
    return groups[0] if len(groups) == 1 else groups


def _find_json_field(text: str, field: str) -> Any:
    """Return `field`, which may be a dotted path, of the JSON object in `text`."""
    if fenced := CODE_FENCE.findall(text, timeout=PATTERN_TIMEOUT_SECONDS):
        text = fenced[-1] if not text.lstrip().startswith("{") else text
    try:
        value, _ = json.JSONDecoder(parse_float=Decimal).raw_decode(text, text.index("{"))
    except ValueError:
        return None
    for key in [field] if field in value else field.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value
