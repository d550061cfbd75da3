"""The request fields that each kind of server needs, to sample from the stated distribution."""

import re
import secrets
from collections.abc import Iterable
from typing import Any

from expost.data.messages import Text, as_messages
from expost.generator.base import Sampling

NO_PENALTIES = {"presence_penalty": 0.0, "frequency_penalty": 0.0}
# By the `owned_by` that a server lists. Hosted APIs reject fields that they don't know.
NEUTRAL_FIELDS: dict[str, dict[str, float]] = {
    "vllm": {"top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0, **NO_PENALTIES},
    "sglang": {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0, **NO_PENALTIES},
    "llamacpp": {"top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0, **NO_PENALTIES},
    "library": NO_PENALTIES,  # Ollama
}
LIMIT_FIELD_UNSUPPORTED = re.compile(r"use \W*max_completion_tokens", re.IGNORECASE)
LIMIT_TOO_LARGE = re.compile(
    r"context (length|limit|window)|max_(completion_|new_|output_)?tokens.{0,80}"
    r"(too large|cannot be greater|less than or equal|must be <=|exceed|valid range|> \d)",
    re.IGNORECASE,
)


class Dialect:
    """Builds chat requests for one server.

    Args:
        owners: The `owned_by` values in the server's model list, which identify its kind.
    """

    def __init__(self, owners: Iterable[str | None] = ()):
        self.kind = next((owner for owner in owners if owner in NEUTRAL_FIELDS), "other")
        self._limit_field = "max_tokens"

    def build_body(self, model: str, prompt: Text, sampling: Sampling) -> dict[str, Any]:
        """Return the request body for one candidate."""
        body: dict[str, Any] = {"model": model, "messages": as_messages(prompt)}
        body |= NEUTRAL_FIELDS.get(self.kind, {})
        body |= sampling.model_dump(include={"temperature", "top_p", "seed"}, exclude_none=True)
        if sampling.max_tokens:
            body[self._limit_field] = sampling.max_tokens
        body |= sampling.extra
        if sampling.top_k:
            body["top_k"] = sampling.top_k
        if body.get("logprobs"):
            # llama.cpp defaults to 20 alternatives.
            body["top_logprobs"] = 0
        if self.kind == "llamacpp":
            body["repeat_penalty"] = body.pop("repetition_penalty")
        if self.kind == "sglang":
            body["top_k"] = body["top_k"] or -1
            # In deterministic mode, all unseeded requests share one seed.
            body.setdefault("seed", secrets.randbits(31))
        return body

    def repair_body(self, body: dict[str, Any], rejection: str) -> dict[str, Any] | None:
        """Return a body without the token limit that `rejection` objects to, or else None."""
        repaired = dict(body)
        if "max_tokens" in body and LIMIT_FIELD_UNSUPPORTED.search(rejection):
            self._limit_field = "max_completion_tokens"
            repaired[self._limit_field] = repaired.pop("max_tokens")
        elif LIMIT_TOO_LARGE.search(rejection):
            # The server's own limit is the tighter one.
            repaired.pop("max_tokens", None)
            repaired.pop("max_completion_tokens", None)
        return None if repaired.keys() == body.keys() else repaired
