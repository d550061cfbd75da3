"""Explicit checks on a candidate, which no score overrides. A check that raises has failed."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import regex
from pydantic import Field, model_validator

from expost.data.messages import Text, as_messages, get_completion_text, get_content_text
from expost.errors import get_first_line
from expost.utils.functions import LoadedFunction, is_user_interrupt, load_function_with_source
from expost.utils.settings import StrictModel

log = logging.getLogger(__name__)

PATTERN_TIMEOUT_SECONDS = 0.1
NGRAM_SIZE = 3
# Compiling expands counted repeats, so `(a{9999}){9999}` would take all memory.
MAX_REPEAT_PRODUCT = 10_000_000

Check = Callable[[Text, Text, str | None], bool]


class Rule(StrictModel):
    """Exactly one check, with an optional name for decisions to cite."""

    name: str | None = None
    min_length: int | None = Field(default=None, ge=0)
    max_length: int | None = Field(default=None, ge=0)
    require: str | None = None
    forbid: str | None = None
    json_schema: dict[str, Any] | None = None
    max_repetition: float | None = Field(default=None, ge=0, le=1)
    finished: bool | None = None
    python: str | None = None

    @model_validator(mode="after")
    def _check_and_compile(self) -> Self:
        if len(self._setting) != 1 or self.finished is False:
            rule_types = ", ".join(name for name in type(self).model_fields if name != "name")
            raise ValueError(
                f"a rule has exactly one of: {rule_types}. Give each its own `- ` line"
            )
        _check_string_keys(self.json_schema)
        try:
            self.passes, self.definition  # noqa: B018  Compiles now, so a bad rule fails at load.
        except ValueError:
            raise
        except Exception as error:
            raise ValueError(f"the rule can't be compiled: {get_first_line(error)}") from None
        return self

    @property
    def _setting(self) -> dict[str, Any]:
        return self.model_dump(exclude={"name"}, exclude_none=True)

    @cached_property
    def label(self) -> str:
        """The name that decisions cite. It quotes no pattern, which may be a secret."""
        ((rule_type, value),) = self._setting.items()
        if self.python:
            value = self.python.rpartition(":")[2]
        elif isinstance(value, bool | dict | str):
            return self.name or rule_type
        return self.name or f"{rule_type} {value}"

    @cached_property
    def definition(self) -> str:
        """Changes whenever the check does, as when a Python rule's file is edited."""
        if self.python is None:
            return json.dumps(self._setting, sort_keys=True, default=str)
        return self.python.rpartition(":")[2] + self.loaded_function.digest

    @cached_property
    def loaded_function(self) -> LoadedFunction:
        """A Python rule's function, and the source that defined it."""
        return load_function_with_source(str(self.python))

    @cached_property
    def passes(self) -> Check:
        """The compiled check, which takes the prompt, the completion and the finish reason."""
        if self.python is not None:
            function = self.loaded_function.function
            return lambda prompt, completion, _: bool(function(prompt, completion))
        if self.finished:
            return lambda _, __, reason: reason not in ("length", "content_filter")
        check_text = self._build_text_check()
        # Only `forbid` reads reasoning and tool calls; the other rules read the content.
        get_text = get_completion_text if self.forbid is not None else get_visible_text
        return lambda _, completion, __: check_text(get_text(completion))

    @cached_property
    def _forbidden_pattern(self) -> Any:
        return None if self.forbid is None else compile_pattern(self.forbid)

    @property
    def checks_prefixes(self) -> bool:
        """Whether `find_safe_length` can apply the rule to a growing text."""
        # Partial matching misses a match that depends on later text in these ways.
        is_local = not regex.search(
            r"\(\?(?:[=!(>|]|[a-zA-Z]*r)|\\[BGKmMX]|\(\*", self.forbid or ""
        )
        return self.forbid is not None and is_local

    def find_safe_length(self, prefix: str) -> int | None:
        """Return the length of `prefix` before any possible `forbid` match; None if it has one."""
        try:
            match = self._forbidden_pattern.search(
                prefix, partial=True, timeout=PATTERN_TIMEOUT_SECONDS
            )
        except TimeoutError:
            return None
        if match is None:
            return len(prefix)
        return match.start() if match.partial else None

    def _build_text_check(self) -> Callable[[str], bool]:
        if (expression := self.require if self.forbid is None else self.forbid) is not None:
            pattern, must_match = compile_pattern(expression), self.forbid is None
            return lambda text: (
                bool(pattern.search(text, timeout=PATTERN_TIMEOUT_SECONDS)) == must_match
            )
        if self.json_schema is not None:
            return _build_schema_check(self.json_schema)
        if (limit := self.max_repetition) is not None:
            return lambda text: compute_repetition(text) <= limit
        max_length = self.max_length
        return lambda text: (
            len(text.strip()) >= (self.min_length or 0)
            if max_length is None
            else len(text) <= max_length
        )


def find_first_violation(
    rules: Sequence[Rule], prompt: Text, completion: Text, finish_reason: str | None
) -> str | None:
    """Return a citation of the first rule that the candidate fails, or None."""
    for number, rule in enumerate(rules, 1):
        citation = f"rule {number} ({rule.label})"
        try:
            if not rule.passes(prompt, completion, finish_reason):
                return citation
        except BaseException as error:
            if is_user_interrupt(error):
                raise
            log.warning("The rule %r raised %s.", rule.label, type(error).__name__)
            return f"{citation}, which raised {type(error).__name__}"
    return None


def compute_repetition(text: str) -> float:
    """Return the share of repeated word trigrams. A Chinese or Japanese character is a word."""
    words = regex.findall(
        r"[\p{Han}\p{Hiragana}\p{Katakana}]|[\w--\p{Han}]+", text.lower(), regex.V1
    )
    trigrams = list(zip(*(words[start:] for start in range(NGRAM_SIZE)), strict=False))
    return 1 - len(set(trigrams)) / len(trigrams) if trigrams else 0.0


def get_visible_text(completion: Text) -> str:
    """Return the content of `completion`, without reasoning fields and tool calls."""
    return "\n\n".join(get_content_text(message) for message in as_messages(completion))


def _check_string_keys(value: Any) -> None:
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise ValueError(
                    f"json_schema has the key {key}, which is not a string. "
                    "Quote keys that YAML reads as another type, such as no, on and 1"
                )
        value = list(value.values())
    if isinstance(value, list):
        for child in value:
            _check_string_keys(child)


def compile_pattern(expression: str) -> Any:
    """Compile a user's pattern. Raises `ValueError` if it is invalid or would exhaust memory."""
    product = 1
    for count in regex.findall(r"\{(\d+)", expression):
        product *= max(1, int(count)) if int(count) > 99 else 1
    if product > MAX_REPEAT_PRODUCT:
        raise ValueError(f"the pattern {expression!r:.60} has too many counted repeats")
    try:
        return regex.compile(expression)
    except regex.error as error:
        raise ValueError(f"{expression!r:.60} is not a regular expression: {error}") from None


def _build_schema_check(schema: dict[str, Any]) -> Callable[[str], bool]:
    import jsonschema
    from referencing import Registry

    def check_pattern(_: Any, pattern: str, value: Any, __: Any) -> Iterator[Exception]:
        if isinstance(value, str) and not compile_pattern(pattern).search(
            value, timeout=PATTERN_TIMEOUT_SECONDS
        ):
            yield jsonschema.ValidationError("no match")

    def reject_constant(name: str) -> None:
        raise ValueError(f"{name} is not JSON")

    def check_text(text: str) -> bool:
        try:
            value = json.loads(text, parse_constant=reject_constant)
        except ValueError:
            return False
        return bool(validator.is_valid(value))

    validator_class = jsonschema.validators.validator_for(schema)
    try:
        validator_class.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ValueError(f"not a JSON schema: {error.message}") from None
    if '"patternProperties"' in json.dumps(schema, default=str):
        raise ValueError("patternProperties can't be checked in bounded time. Use propertyNames")
    # An empty registry fetches no `$ref` from the network. A `$schema` would restore `pattern`.
    schema_without_dialect = {key: value for key, value in schema.items() if key != "$schema"}
    validator = jsonschema.validators.extend(validator_class, {"pattern": check_pattern})(
        schema_without_dialect, registry=Registry()
    )
    return check_text
