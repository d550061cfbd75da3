"""The routes that read and label logged decisions."""

from typing import Annotated, cast

from fastapi import APIRouter, Query

from expost.decision_log import reviews, verdicts
from expost.decision_log.reviews import ReviewKind, ReviewState
from expost.decision_log.verdicts import NoteRequest, ReviewerRequest, UndoRequest
from expost.serving.routes.context import (
    CallerContext,
    GuardedRoute,
    RequestContext,
    ReviewerContext,
)
from expost.serving.schemas.reviews import (
    DecisionOutcome,
    Feedback,
    FeedbackReceipt,
    Review,
    ReviewList,
    VerdictReceipt,
    VerdictRequest,
)

MAX_OFFSET = 10**9

router = APIRouter(route_class=GuardedRoute, tags=["reviews"])


@router.get("/v1/decisions/{decision_id}")
async def get_decision(context: CallerContext, decision_id: str) -> DecisionOutcome:
    """The outcome of a request. An escalated answer is included once it is approved."""
    record = await context.service.reader.get_record(decision_id, context.caller.name)
    return cast(DecisionOutcome, context.service.describe_outcome(record))


@router.post("/v1/feedback")
async def add_feedback(context: CallerContext, body: Feedback) -> FeedbackReceipt:
    """Label a shown answer. It can be exported as a training row if its text was kept."""
    service = context.service
    has_text = await service.admission.start_task(
        service.writer.call(
            verdicts.add_feedback, service.store, body.id, context.caller.name, body.labels
        )
    )
    return {"id": body.id, "exportable": has_text}


@router.get("/v1/reviews")
async def list_reviews(
    context: ReviewerContext,
    state: ReviewState = "pending",
    kind: ReviewKind | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    offset: Annotated[int, Query(ge=0, le=MAX_OFFSET)] = 0,
) -> ReviewList:
    """Pending escalations and then spot checks, oldest first; or settled ones, newest first."""
    reader, store = context.service.reader, context.service.store
    records = await reader.call(reviews.list_records, store, state, kind, limit, offset)
    total = await reader.call(reviews.count_reviews, store, state, kind)
    page = cast(list[Review], list(map(reviews.describe_review, records)))
    return {"data": page, "total": total, "has_more": offset + len(page) < total}


@router.get("/v1/reviews/{decision_id}")
async def get_review(context: ReviewerContext, decision_id: str) -> Review:
    """One escalation or spot check, with its notes and verdicts."""
    record = await context.service.reader.get_record(decision_id)
    return cast(Review, reviews.describe_review(reviews.require_review(record)))


@router.post("/v1/reviews/{decision_id}")
async def resolve_review(
    context: ReviewerContext, decision_id: str, body: VerdictRequest
) -> VerdictReceipt:
    """Approve, reject or correct a pending escalation or spot check."""
    service, reviewer = context.service, _get_reviewer(context, body)
    await service.writer.call(verdicts.resolve_review, service.store, decision_id, body, reviewer)
    return {"id": decision_id, "review": body.state}


@router.post("/v1/reviews/{decision_id}/undo")
async def undo_verdict(
    context: ReviewerContext, decision_id: str, body: UndoRequest
) -> VerdictReceipt:
    """Put a settled review back in the queue."""
    service, reviewer = context.service, _get_reviewer(context, body)
    await service.writer.call(
        verdicts.undo_verdict, service.store, decision_id, reviewer, body.reviewed
    )
    return {"id": decision_id, "review": "pending"}


@router.post("/v1/reviews/{decision_id}/notes")
async def add_note(context: ReviewerContext, decision_id: str, body: NoteRequest) -> Review:
    """Add a note for other reviewers."""
    service, reviewer = context.service, _get_reviewer(context, body)
    record = await service.writer.call(
        verdicts.add_note, service.store, decision_id, body.note, reviewer
    )
    return cast(Review, reviews.describe_review(record))


def _get_reviewer(context: RequestContext, body: ReviewerRequest) -> verdicts.Reviewer:
    return verdicts.Reviewer(body.reviewer or context.caller.name, context.caller.name)
