"""Bodies of the decision, feedback and review routes."""

from typing import Any, Literal, TypedDict

from pydantic import ConfigDict, Field, with_config

from expost.data.messages import Text
from expost.decision_log.reviews import ReviewKind
from expost.decision_log.verdicts import Labels, ReviewerRequest, Verdict
from expost.utils.settings import StrictModel


class Feedback(StrictModel):
    """Labels for a shown answer, by its decision's id."""

    id: str
    labels: Labels = Field(min_length=1)


class VerdictRequest(Verdict, ReviewerRequest):
    """An approval, a rejection with the `failed` criteria and a `message`, or a `correction`."""


class VerdictFields(TypedDict):
    """The state of a review, who settled it and when, and their message for the end user."""

    id: str
    review: Literal["pending", "approved", "rejected", "corrected"] | None
    reviewer: str | None
    reviewed: float | None
    message: str | None
    user: str | None
    metadata: dict[str, Any] | None


class DecisionOutcome(VerdictFields):
    """`completion` is null unless a reviewer has approved or written it."""

    action: str
    spot_check: bool
    completion: Text | None


class FeedbackReceipt(TypedDict):
    """Whether the labelled answer's text was kept, so that it can be exported."""

    id: str
    exportable: bool


class ReviewEvent(TypedDict):
    """A verdict, an undo or a note. `key` names the API key, and is null for the command line."""

    event: Literal["approved", "rejected", "corrected", "undone", "note"]
    time: float
    reviewer: str
    key: str | None
    note: str | None


@with_config(ConfigDict(extra="allow"))
class Review(VerdictFields):
    """An escalation or a spot check."""

    kind: ReviewKind
    created: float
    policy: str
    probability: float | None
    reason: str
    out_of_distribution: bool | None
    prompt: Text
    completion: Text
    scores: dict[str, float | None]
    criteria: list[str]
    labels: dict[str, float] | None
    correction: str | None
    history: list[ReviewEvent]


class ReviewList(TypedDict):
    """One page of reviews, and the number on all pages."""

    data: list[Review]
    total: int
    has_more: bool


class VerdictReceipt(TypedDict):
    """The review state of a decision after a verdict or an undo."""

    id: str
    review: Literal["pending", "approved", "rejected", "corrected"]
