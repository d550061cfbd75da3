"""A candidate together with everything that selection needs to know about it."""

from dataclasses import dataclass
from typing import NamedTuple

from expost.data.messages import Text
from expost.generator import Candidate
from expost.router.completeness import Completeness, classify_candidate
from expost.router.policy.config import Policy
from expost.router.policy.rules import find_first_violation
from expost.router.selection.records import NO_ANSWER
from expost.router.tool_calls import get_scored_part
from expost.scorer.result import ScoreResult


class TextScores(NamedTuple):
    """One text's entry in a `ScoreResult`."""

    scores: list[float]
    truncated: bool = False
    out_of_distribution: bool = False


class Inspection(NamedTuple):
    """What the policy's rules and `agreement` find in a candidate."""

    broken_rule: str | None = None
    answer: str | None = None


@dataclass(frozen=True, slots=True)
class ScoredCandidate:
    """A candidate with one score per criterion.

    Attributes:
        truncated: Whether the scorer read it or its prompt only in part.
        broken_rule: A citation of the first rule that it violates.
        has_unscored_calls: Whether its tool calls bypassed the scorer.
        is_scored: False if it is only such calls. Its `scores` are then 1.
        out_of_distribution: Whether it or its prompt is unlike the scorer's data.
        is_fallback: Whether the fallback generator drew it.
        model: The model that drew it, if that is known.
        answer: What `agreement` extracted from it, normalised.
    """

    candidate: Candidate
    scores: list[float]
    completeness: Completeness
    truncated: bool = False
    broken_rule: str | None = None
    has_unscored_calls: bool = False
    is_scored: bool = True
    out_of_distribution: bool = False
    is_fallback: bool = False
    model: str | None = None
    answer: str | None = None

    @property
    def cancelled(self) -> bool:
        """Whether the router stopped it at a low prefix score."""
        return self.completeness is Completeness.CANCELLED

    @property
    def allowed(self) -> bool:
        """Whether it may be shown, floors apart."""
        return self.broken_rule is None and self.completeness.is_showable

    @property
    def uncertifiable(self) -> bool:
        """Whether its scores are unlike those that a policy is tuned and certified on."""
        return self.truncated or self.out_of_distribution or self.has_unscored_calls

    @property
    def answer_id(self) -> int:
        """The id of `answer`."""
        return compute_answer_id(self.answer)


def compute_answer_id(answer: str | None) -> int:
    """Return a number that identifies a normalised `answer` within this process."""
    return NO_ANSWER if answer is None else hash(answer) % 2**63


def split_result(result: ScoreResult) -> list[TextScores]:
    """Return the entry of each text in `result`."""
    columns = result.scores, result.truncated, result.out_of_distribution
    return list(map(TextScores, *(column.tolist() for column in columns), strict=True))


def inspect_candidate(policy: Policy, prompt: Text, candidate: Candidate) -> Inspection:
    """Apply the rules and extract the answer. Both can run a user's code, which may block."""
    completion, agreement = candidate.completion, policy.agreement
    broken_rule = find_first_violation(policy.rules, prompt, completion, candidate.finish_reason)
    return Inspection(
        broken_rule, agreement.extract_answer(prompt, completion) if agreement else None
    )


def build_scored_candidate(
    policy: Policy,
    candidate: Candidate,
    text_scores: TextScores,
    inspection: Inspection,
    caller_limit: int | None,
    model: str | None,
    is_fallback: bool,
) -> ScoredCandidate:
    """Combine a finished `candidate` with the scores of its `get_scored_part`."""
    scored_part = get_scored_part(policy, candidate.completion)
    if scored_part is None:
        text_scores = TextScores([1.0] * len(text_scores.scores))
    return ScoredCandidate(
        candidate,
        text_scores.scores,
        classify_candidate(candidate, caller_limit),
        truncated=text_scores.truncated,
        out_of_distribution=text_scores.out_of_distribution,
        broken_rule=inspection.broken_rule,
        answer=inspection.answer,
        model=model,
        is_fallback=is_fallback,
        has_unscored_calls=scored_part is not candidate.completion,
        is_scored=scored_part is not None,
    )
