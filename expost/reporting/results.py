"""JSON serialization of metrics, and digests for cache keys."""

import dataclasses
import hashlib
from collections.abc import Set
from pathlib import Path
from typing import Any

import orjson
from pydantic import BaseModel

from expost.stats.intervals import Estimate


def to_json(metrics: Any) -> str:
    """Serialize `metrics` as indented JSON, with null for NaN.

    An `Estimate` under `key` is written as a number under `key`, and its bounds under
    `{key}_interval`.
    """
    options = orjson.OPT_INDENT_2 | orjson.OPT_SERIALIZE_NUMPY
    return orjson.dumps(_to_serializable(metrics), option=options).decode()


def _to_serializable(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if isinstance(value, list | tuple):
        return [_to_serializable(item) for item in value]
    if not isinstance(value, dict):
        return value
    serializable: dict[str, Any] = {}
    for key, item in value.items():
        if isinstance(item, Estimate):
            serializable |= {key: item.value, f"{key}_interval": [item.low, item.high]}
        else:
            serializable[key] = _to_serializable(item)
    return serializable


def compute_digest(*inputs: Any) -> str:
    """Return a 12-character hash of `inputs` that does not depend on dictionary order."""
    return hashlib.sha256(_encode_for_digest(_to_serializable(inputs))).hexdigest()[:12]


def _encode_for_digest(value: Any) -> bytes:
    options = orjson.OPT_SORT_KEYS | orjson.OPT_PASSTHROUGH_DATACLASS
    return orjson.dumps(value, _encode_object, options)


def _encode_object(value: Any) -> Any:
    """Encode a set or a dataclass.

    A field with `repr=False` is left out at its default, so adding one changes no stored digest.
    """
    if isinstance(value, Set):
        return sorted(value)
    members = []
    for field in dataclasses.fields(value):
        member = getattr(value, field.name)
        if field.repr or member != field.default:
            members.append(orjson.dumps(field.name) + b":" + _encode_for_digest(member))
    return orjson.Fragment(b"{" + b",".join(members) + b"}")


def get_model_stamp(name: str) -> Any:
    """Return the name, size and mtime of a local model's weight files, or else `name`."""
    files = sorted(Path(name.removeprefix("vllm:")).glob("*.safetensors"))
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files] or name
