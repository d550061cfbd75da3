"""Settings files: YAML that is checked strictly, with errors that name the key."""

import difflib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from expost.errors import InputError, get_first_line

MAX_FILE_BYTES = 1_000_000
MAX_VALUES = 100_000
MAX_DEPTH = 32


class StrictModel(BaseModel):
    """An immutable model that rejects unknown keys, NaN, and booleans given for numbers."""

    # Defaults are validated too, so that 1 and 1.0 give one digest.
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True
    )

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        fields = cls.model_fields
        for key, value in data.items():
            if key not in fields:
                raise ValueError(f"unknown key {key!r}. {suggest_name(str(key), list(fields))}")
            # YAML reads `no` as false, which would pass for the number 0.
            if isinstance(value, bool) and "bool" not in str(fields[key].annotation):
                raise ValueError(f"{key} can't be true or false")
        return data

    @classmethod
    def parse(cls, data: Any, source: str, base_directory: Path = Path()) -> Self:
        """Validate `data`.

        Args:
            data: The keys and values.
            source: Names the origin of `data` in error messages.
            base_directory: A relative `PathOrHubId` is resolved against it, if that path exists.

        Raises:
            InputError: `data` is invalid. The message names the key.
        """
        try:
            return cls.model_validate(data, context=base_directory)
        except ValidationError as error:
            raise InputError(f"{source}: {format_validation_error(error)}") from None

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read and validate the YAML file at `path`. Raises `InputError` if it is invalid."""
        return cls.parse(read_yaml(Path(path)), str(path), Path(path).parent)


def _resolve_path(name: str, info: ValidationInfo) -> str:
    name = os.path.expanduser(os.path.expandvars(name))
    if unset := re.match(r"\$\{?(\w+)", name):
        raise ValueError(f"set the environment variable {unset[1]}")
    relative_path = (info.context or Path()) / name
    return str(relative_path) if name and os.path.exists(relative_path) else name


def _resolve_function_spec(spec: str, info: ValidationInfo) -> str:
    file, colon, name = spec.rpartition(":")
    return _resolve_path(file, info) + colon + name if file.endswith(".py") else spec


# A path, or else the name of a model or data set.
PathOrHubId = Annotated[str, AfterValidator(_resolve_path)]
FunctionName = Annotated[str, AfterValidator(_resolve_function_spec)]


def accept_text_or(settings: type[StrictModel]) -> BeforeValidator:
    """Return a validator for a `str | settings` field that reports only the relevant error."""

    def validate_value(value: Any, info: ValidationInfo) -> Any:
        is_settings = isinstance(value, Mapping)
        return settings.model_validate(value, context=info.context) if is_settings else value

    return BeforeValidator(validate_value)


def suggest_name(word: str, known: list[str]) -> str:
    """Return a sentence that suggests the name in `known` closest to `word`, or lists them all."""
    close_matches = difflib.get_close_matches(word.lower(), known, n=1)
    return (
        f"Did you mean {close_matches[0]!r}?"
        if close_matches
        else f"Use one of: {', '.join(known)}."
    )


def format_validation_error(error: ValidationError) -> str:
    """Return the first problem in `error` as "key: message (got value)"."""
    problem = error.errors()[0]
    key = ".".join(str(part) for part in problem["loc"])
    message = problem["msg"].removeprefix("Value error, ")
    if isinstance(problem["input"], int | float | str):
        message += f" (got {problem['input']!r:.60})"
    return f"{key}: {message}" if key else message


class _Loader(yaml.SafeLoader):
    """Reports a value that can't be constructed, such as the date 2027-02-30, with its line."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError, OverflowError) as error:
            kind = node.tag.rpartition(":")[2]
            problem = f"{node.value!r:.60} is not a valid {kind}. If it is text, quote it"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from error


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the mapping in the YAML file at `path`.

    Raises:
        InputError: The file is unreadable, invalid or too large, or has a duplicate or blank key.
    """
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(
                f"{path} is over {MAX_FILE_BYTES:,} bytes, too large for a settings file."
            )
        content = path.read_bytes()
        _check_nodes(yaml.compose(content, yaml.SafeLoader), path)
        data = yaml.load(content, _Loader)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except RecursionError:
        raise InputError(f"{path} has over {MAX_DEPTH} levels of nesting.") from None
    except yaml.YAMLError as error:
        raise InputError(
            f"{path} is not valid YAML: {_format_yaml_error(error, content)}"
        ) from None
    if not isinstance(data, dict):
        raise InputError(f"{path} is empty or not a list of `key: value` lines.")
    return data


def _format_yaml_error(error: Exception, content: bytes) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or not error.problem_mark:
        return get_first_line(error)
    # Tabs and no-break spaces are invisible, and the parser reports the latter one line late.
    lines = content.splitlines()[: error.problem_mark.line + 1]
    for number, line in enumerate(lines, 1):
        if match := re.match(rb" *(\t)|[^#]*:\xc2\xa0", line):
            return f"line {number} has a {'tab' if match[1] else 'no-break space'}. Use spaces."
    return f"line {error.problem_mark.line + 1}: {error.problem}."


def _check_nodes(root: yaml.Node | None, path: Path) -> None:
    """Reject what PyYAML accepts silently: duplicate keys, blank values and huge alias trees."""
    pending = [(root, 0)]
    for _ in range(MAX_VALUES):
        if not pending:
            return
        node, depth = pending.pop()
        if depth > MAX_DEPTH:
            break
        if isinstance(node, yaml.SequenceNode):
            pending += [(child, depth + 1) for child in node.value]
        elif isinstance(node, yaml.MappingNode):
            seen_keys = set()
            for key, child in node.value:
                location = f"{path}, line {key.start_mark.line + 1}: {key.value!r}"
                if str(key.value) in seen_keys:
                    raise InputError(f"{location} is set twice. Keep one.")
                if child.value == "" and child.tag.endswith(":null"):
                    raise InputError(f"{location} has no value. Give it one, or remove it.")
                seen_keys.add(str(key.value))
                pending.append((child, depth + 1))
    raise InputError(f"{path} has over {MAX_VALUES:,} values or {MAX_DEPTH} levels of nesting.")
