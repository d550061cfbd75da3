"""Whether a candidate is a whole answer, which no score can make up for."""

from enum import StrEnum

from expost.data.messages import has_answer
from expost.generator import Candidate

CANCELLED = "cancelled"


class Completeness(StrEnum):
    """How a candidate ended. The decision log stores these values."""

    FINISHED = "finished"
    CALLER_LIMIT = "caller_limit"
    CUT_OFF = "cut_off"
    ABORTED = "aborted"
    NO_ANSWER = "no_answer"
    CANCELLED = "cancelled"

    @property
    def is_showable(self) -> bool:
        """A `CALLER_LIMIT` candidate is showable, but ranks below every `FINISHED` one."""
        return self in (Completeness.FINISHED, Completeness.CALLER_LIMIT)


BY_FINISH_REASON: dict[str | None, Completeness] = {
    **dict.fromkeys(["length", "max_tokens", "model_length"], Completeness.CUT_OFF),
    **dict.fromkeys(["content_filter", "repetition"], Completeness.CUT_OFF),
    **dict.fromkeys(["abort", "error"], Completeness.ABORTED),
    CANCELLED: Completeness.CANCELLED,
}


def classify_candidate(candidate: Candidate, caller_limit: int | None = None) -> Completeness:
    """Classify how `candidate` ended.

    Args:
        candidate: A candidate that is no longer growing.
        caller_limit: The `max_tokens` that the caller asked for, if any.
    """
    completeness = BY_FINISH_REASON.get(candidate.finish_reason, Completeness.FINISHED)
    if completeness in (Completeness.CANCELLED, Completeness.ABORTED):
        return completeness
    if not has_answer(candidate.completion):
        return Completeness.NO_ANSWER
    if candidate.finish_reason == "length" and caller_limit and candidate.completion:
        reached_limit = (candidate.tokens or caller_limit) >= caller_limit
        return Completeness.CALLER_LIMIT if reached_limit else Completeness.CUT_OFF
    return completeness
