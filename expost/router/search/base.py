"""The interface between the router and a search strategy."""

from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from typing import Protocol

from expost.data.messages import Text
from expost.generator import Generator, Sampling
from expost.generator.temperatures import Temperatures
from expost.router.decision import Decision
from expost.router.policy.compiled import CompiledPolicy, GeneratorIdentities
from expost.router.search.fallback import FallbackGenerator
from expost.scorer.inference.batcher import ScoreBatcher

# Called with a stage's name and its duration in seconds.
StageTimer = Callable[[str, float], None]


@dataclass(frozen=True, slots=True)
class SearchRequest:
    """One live request, and the resources that serve it.

    Attributes:
        sampling: The settings of every candidate, but for `temperatures.first`.
        identities: Name the distributions of the candidates.
        answer_count: How many approved answers the caller asked for.
        is_observed: Whether the first `answer_count` candidates are returned whatever the decision.
        caller_limit: The `max_tokens` that the caller chose, if any.
        wave_size: How many candidates to draw at once.
        timeout: The seconds that are left of the policy's deadline.
        fallback: The fallback generator, if there is one and the policy prices it.
    """

    prompt: Text
    compiled_policy: CompiledPolicy
    sampling: Sampling
    temperatures: Temperatures
    identities: GeneratorIdentities
    answer_count: int
    is_observed: bool
    caller_limit: int | None
    wave_size: int
    timeout: float
    generator: Generator
    fallback: FallbackGenerator | None
    fallback_sampling: Sampling
    batcher: ScoreBatcher
    record_duration: StageTimer


@dataclass(frozen=True, slots=True)
class ReleasedText:
    """Scored text that may be sent to the end user before the decision is made.

    `field` is `content`, `refusal`, or the name under which the generator sent its reasoning.
    """

    field: str
    text: str


SearchEvent = ReleasedText | Decision


class SearchStrategy(Protocol):
    """Draws and scores the candidates of one request."""

    def __init__(self, request: SearchRequest): ...

    def run(self) -> AsyncGenerator[SearchEvent]:
        """Yield any released text, then exactly one `Decision`. Closing it stops the work.

        Raises:
            GeneratorError, ScorerError: A fault left no candidate that could be shown.
        """
