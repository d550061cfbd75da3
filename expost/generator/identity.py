"""The string that names a distribution of candidates: a model and its sampling settings.

Pools record it in their `generator` column, and certificates depend on it.
"""

import hashlib
import re
from collections.abc import Mapping
from typing import Any


def format_identity(model: str, settings: Mapping[str, Any]) -> str:
    """Return `MODEL key=value ...`."""
    return " ".join([model, *(f"{key}={value}" for key, value in settings.items())])


def parse_identity(identity: str) -> dict[str, str]:
    """Return the settings of an identity as text, with the model's name under `model`."""
    model, *parts = re.split(r" ([a-z_]+)=", identity)
    return {"model": model} | dict(zip(parts[::2], parts[1::2], strict=True))


def get_token_limit(identity: str | None) -> int | None:
    """Return the `max_tokens` of an identity, if it has one."""
    limit = parse_identity(identity or "").get("max_tokens", "")
    return int(limit) if limit.isdecimal() else None


def remove_first_temperature(identity: str | None) -> str | None:
    """Return the identity of a greedy-first pool's sampled candidates alone."""
    return identity and re.sub(r" first_temperature=[\d.]+", "", identity)


def compute_identity_digest(identity: str | None) -> str | None:
    """Return a digest that can be logged: an identity can hold a caller's text, such as `stop`."""
    return identity and hashlib.sha256(identity.encode()).hexdigest()[:16]


def describe_difference(actual: str | None, expected: str | None) -> str:
    """Name the settings in which `actual` differs from the tuning pool's identity, `expected`."""
    if expected is None:
        return "the tuning pool has no `generator` column, which `expost sample` writes"
    if actual is None:
        return "the rows lack the tuning pool's `generator` column"
    if expected.count(" temperature=") > 1:
        return "the tuning pool mixes several generators or sampling settings"
    actual_settings, expected_settings = parse_identity(actual), parse_identity(expected)
    differences = []
    for key in expected_settings | actual_settings:
        values = actual_settings.get(key, "None"), expected_settings.get(key, "None")
        if values[0] == values[1]:
            continue
        # Other values can hold a caller's text, and a decision's reason is logged.
        if all(re.fullmatch(r"None|-?[\d.]+", value) for value in values):
            actual_value, expected_value = (value.replace("None", "unset") for value in values)
            differences.append(f"{key} is {actual_value}, but {expected_value} in the tuning pool")
        else:
            differences.append(f"{key} differs from the tuning pool's")
    return "; ".join(differences) or "the generator differs from the tuning pool's"
