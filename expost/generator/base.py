"""The one sampling interface."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from pydantic import Field

from expost.data.messages import Text
from expost.errors import GeneratorError, InputError
from expost.generator.identity import format_identity
from expost.utils.concurrency import gather_or_cancel
from expost.utils.settings import StrictModel

# Fields of a chat request that have no effect on the answer.
BOOKKEEPING = {
    "cache_salt",
    "logprobs",
    "metadata",
    "prediction",
    "priority",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "session_id",
    "store",
    "top_logprobs",
    "user",
}
# Fields that have an effect only beside `tools`.
TOOL_OPTIONS = {"tool_choice", "parallel_tool_calls"}
# The value at which a field has no effect. So has an empty or zero value of any field but these.
NEUTRAL_VALUES = {
    "include_reasoning": True,
    "parallel_tool_calls": True,
    "repetition_penalty": 1,
    "response_format": {"type": "text"},
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
    "thinking_token_budget": -1,
    "watermarking": None,
}
KEY_VARIABLE = "EXPOST_GENERATOR_KEY"
# A temperature below this is greedy decoding.
GREEDY_TEMPERATURE = 1e-5
# The event loop time at which the current request times out; None in a batch job.
request_deadline: ContextVar[float | None] = ContextVar("request_deadline", default=None)


class RetriesExhaustedError(GeneratorError):
    """A back end has already retried the request as often as it may."""


class Sampling(StrictModel):
    """Every field is sent, so that a model's own generation config never changes the result."""

    temperature: float = Field(default=1.0, ge=0)
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: int = Field(default=0, ge=0)
    max_tokens: int | None = Field(default=512, ge=1)
    seed: int | None = None
    # Further fields of a chat request, such as `tools`.
    extra: dict[str, Any] = Field(default_factory=dict)

    @property
    def is_greedy(self) -> bool:
        """Whether these settings always choose the most likely token."""
        return self.temperature < GREEDY_TEMPERATURE or self.top_k == 1

    @property
    def effective_extra(self) -> dict[str, Any]:
        """The entries of `extra` that change the distribution of candidates, sorted by key."""
        ignored = BOOKKEEPING if self.extra.get("tools") else BOOKKEEPING | TOOL_OPTIONS
        effective = {}
        for key, value in sorted(self.extra.items()):
            is_neutral = value == NEUTRAL_VALUES[key] if key in NEUTRAL_VALUES else not value
            if key not in ignored and value is not None and not is_neutral:
                effective[key] = value
        return effective

    def with_temperature(self, temperature: float) -> Self:
        """Return a copy with this `temperature`."""
        return self.model_copy(update={"temperature": temperature})

    def with_default_seed(self, default: int) -> Self:
        """Return a copy with the seed `default`, unless a seed is set."""
        return self if self.seed is not None else self.model_copy(update={"seed": default})

    def offset_seed(self, drawn: int) -> Self:
        """Candidate i takes `seed + i`, so later draws must start past the earlier ones."""
        return self if self.seed is None else self.model_copy(update={"seed": self.seed + drawn})


class TokenLogprobs(NamedTuple):
    """A generated token, and the log-probabilities of the most likely tokens at its position."""

    token: str
    alternatives: dict[str, float]


@dataclass(frozen=True, slots=True)
class Candidate:
    """One answer of a generator. `finish_reason` is None while it is growing."""

    completion: Text
    tokens: int | None = None
    finish_reason: str | None = None
    prompt_tokens: int = 0
    logprobs: Any = None
    # Set only by `sample_with_top_logprobs`. It is unscored text, which no caller may be shown.
    top_logprobs: tuple[TokenLogprobs, ...] = ()


class Generator(ABC):
    """A back end that samples candidates. A subclass sets `model` and implements `stream`."""

    model: str
    # How many candidates to draw at once where the policy doesn't say.
    wave = 4
    # How many candidates a job with many prompts asks for at once.
    in_flight = 256

    @abstractmethod
    def stream(self, prompt: Text, sampling: Sampling) -> AsyncGenerator[Candidate]:
        """One candidate as it grows; the last has a `finish_reason`. Closing it stops the work."""

    async def sample(self, prompt: Text, n: int, sampling: Sampling) -> list[Candidate]:
        """Draw `n` finished candidates, of which number i has the seed `sampling.seed + i`."""
        return await gather_or_cancel(
            self._sample_one(prompt, sampling.offset_seed(i)) for i in range(n)
        )

    async def sample_with_top_logprobs(self, prompt: Text, sampling: Sampling) -> Candidate:
        """Draw one candidate, with `top_logprobs` if the back end provides them."""
        return (await self.sample(prompt, 1, sampling))[0]

    def supports_batch(self, sampling: Sampling) -> bool:
        """Whether `sample` draws `n` candidates in one call, which succeeds or fails as a whole."""
        return False

    async def _sample_one(self, prompt: Text, sampling: Sampling) -> Candidate:
        async for candidate in self.stream(prompt, sampling):
            last = candidate
        return last

    def check(self, sampling: Sampling) -> None:
        """Raise for settings that this back end would otherwise ignore."""
        unsupported = list(sampling.effective_extra)
        if sampling.extra.get("logprobs"):
            unsupported.append("logprobs")
        if unsupported:
            raise InputError(
                f"the embedded generator can't honour {', '.join(unsupported)}. "
                "Leave that out, or use a vLLM server."
            )

    async def is_up(self) -> bool:
        """Return whether the back end can take requests."""
        return True

    async def close(self) -> None:  # noqa: B027  Not every back end holds something.
        """Release connections and engines."""

    def get_identity(self, sampling: Sampling, first_temperature: float | None = None) -> str:
        """Name the distribution of candidates. Pools record it, and certificates depend on it.

        `first_temperature` is that of a prompt's first candidate, where it differs.
        """
        settings = sampling.model_dump(exclude={"seed", "extra"}) | sampling.effective_extra
        if first_temperature not in (None, sampling.temperature):
            settings["first_temperature"] = first_temperature
        return format_identity(self.model, settings)
