"""What a caller may see of a decision. Every response format is built from this."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import cast

from expost.generator import Candidate
from expost.router.candidate import ScoredCandidate
from expost.router.decision import Decision
from expost.router.policy.config import Policy
from expost.serving.schemas.base import DecisionDetails, DecisionFields, ModelUsage, RequestMetadata

CONTENT_FILTER = "content_filter"
PUBLIC_FIELDS = tuple(DecisionFields.__annotations__)


@dataclass(frozen=True, slots=True)
class RoutingResult:
    """A decision without its withheld text.

    Attributes:
        answers: The shown candidates, best first, or else one that holds the policy's message.
        details: The `expost` field.
        fallback_model: The fallback generator's model, if it wrote the first of `answers`.
        model_usage: Each generator's share of the tokens, if the policy has a fallback.
        prompt_tokens: The prompt's length, counted once per generator.
        completion_tokens: The tokens of every candidate.
    """

    answers: list[Candidate]
    details: DecisionDetails
    fallback_model: str | None
    model_usage: list[ModelUsage] | None
    prompt_tokens: int
    completion_tokens: int


def build_result(
    decision: Decision, policy: Policy, metadata: RequestMetadata, observed_count: int
) -> RoutingResult:
    """Select what is returned for `decision`.

    Args:
        decision: The router's decision.
        policy: Holds the messages for the actions other than `show`.
        metadata: Identifies the decision.
        observed_count: In observe mode, how many candidates to return unfiltered. Otherwise 0.
    """
    public_values = {name: getattr(decision, name) for name in PUBLIC_FIELDS}
    details = cast(DecisionDetails, metadata | public_values)
    returned: Sequence[ScoredCandidate] = ()
    if observed_count:
        returned = decision.drawn[:observed_count]
        details["observed"] = True
    elif decision.action == "show":
        returned = [decision.drawn[index] for index in decision.approved]
    answers = [scored.candidate for scored in returned]
    if not returned:
        finish_reason = "stop" if decision.action == "clarify" else CONTENT_FILTER
        message = getattr(policy.messages, decision.action)
        answers = [Candidate(message, finish_reason=finish_reason)]
    usage, model_usage = decision.usage, None
    if policy.has_fallback:
        model_usage = [cast(ModelUsage, asdict(entry)) for entry in usage]
    return RoutingResult(
        answers,
        details,
        fallback_model=returned[0].model if returned and returned[0].is_fallback else None,
        model_usage=model_usage,
        prompt_tokens=sum(entry.prompt_tokens for entry in usage),
        completion_tokens=sum(entry.completion_tokens for entry in usage),
    )
