"""The limits on what one live request may generate."""

from dataclasses import dataclass

from expost.data.messages import get_completion_text
from expost.generator import Candidate, Sampling
from expost.router.policy.config import Policy


@dataclass(frozen=True, slots=True)
class WavePlan:
    """One wave that fits the budget.

    Attributes:
        is_final: Whether the budget allows no wave after this one.
        is_budget_limited: Whether `policy.max_tokens` reduced `size` or `sampling.max_tokens`.
    """

    size: int
    sampling: Sampling
    is_final: bool
    is_budget_limited: bool = False


class Budget:
    """Counts a request's candidates and tokens against `max_samples` and `max_tokens`."""

    def __init__(self, policy: Policy):
        self.remaining_samples = policy.max_samples
        self.remaining_tokens = policy.max_tokens

    @property
    def is_exhausted(self) -> bool:
        """Whether no further candidate can be drawn."""
        has_tokens = self.remaining_tokens is None or self.remaining_tokens > 0
        return self.remaining_samples <= 0 or not has_tokens

    def charge(self, candidate: Candidate) -> int | None:
        """Count `candidate`, and return its tokens, or None if they are unknown and unlimited."""
        self.remaining_samples -= 1
        if self.remaining_tokens is None:
            return candidate.tokens
        token_count = candidate.tokens
        if token_count is None:
            # An upper bound, since no token is shorter than a byte.
            token_count = len(get_completion_text(candidate.completion).encode()) + 1
        self.remaining_tokens -= token_count
        return token_count

    def plan_wave(self, size: int, sampling: Sampling) -> WavePlan:
        """Reduce `size`, then `sampling.max_tokens`, to fit the remaining tokens."""
        is_final = sampling.is_greedy or size >= self.remaining_samples
        if self.remaining_tokens is None:
            return WavePlan(size, sampling, is_final)
        max_tokens = min(sampling.max_tokens or self.remaining_tokens, self.remaining_tokens)
        affordable_size = min(size, self.remaining_tokens // max_tokens)
        return WavePlan(
            affordable_size,
            sampling.model_copy(update={"max_tokens": max_tokens}),
            is_final=is_final or affordable_size * max_tokens >= self.remaining_tokens,
            is_budget_limited=affordable_size < size or max_tokens != sampling.max_tokens,
        )
