"""The review queue's pages and forms."""

import math
from typing import Annotated

from fastapi import APIRouter, Query, Response

from expost.decision_log import reviews, sessions, verdicts
from expost.decision_log.records import Record
from expost.decision_log.reviews import ReviewKind, ReviewState
from expost.decision_log.store import DecisionLog
from expost.errors import InputError, NotFoundError
from expost.serving.console import presentation
from expost.serving.console.context import ConsoleContext, ConsoleRoute, SessionContext
from expost.serving.console.rendering import build_redirect, build_url
from expost.serving.transport import build_json_response

PAGE_SIZE = 20
MAX_LENGTHS = {
    "note": verdicts.MAX_NOTE_LENGTH,
    "message": verdicts.MAX_MESSAGE_LENGTH,
    "correction": verdicts.MAX_CORRECTION_LENGTH,
}

router = APIRouter(route_class=ConsoleRoute)


@router.get("")
async def show_queue(
    context: SessionContext,
    state: ReviewState = "pending",
    kind: ReviewKind | None = None,
    page: Annotated[int, Query(ge=1)] = 1,
) -> Response:
    """One page of the waiting or the settled reviews."""
    service = context.service
    listing = await service.reader.call(
        _read_listing, service.store, state, kind, page, context.session.claim
    )
    previous = await _read_previous_verdict(context)
    return await context.render("queue.html", state=state, kind=kind, previous=previous, **listing)


def _read_listing(
    store: DecisionLog, state: ReviewState, kind: ReviewKind | None, page: int, claim: Record
) -> Record:
    total = reviews.count_reviews(store, state, kind)
    page_count = max(1, math.ceil(total / PAGE_SIZE))
    # Verdicts shorten the list, so a link can point past its end.
    page = min(page, page_count)
    offset = (page - 1) * PAGE_SIZE
    items = []
    for record in reviews.list_records(store, state, kind, PAGE_SIZE, offset):
        claimant = sessions.get_other_claimant(record, claim)
        items.append(presentation.build_summary(record) | {"claimant": claimant})
    return {
        "items": items,
        "total": total,
        "offset": offset,
        "page": page,
        "page_count": page_count,
        "pending_count": reviews.count_reviews(store),
    }


@router.post("/next")
async def open_next_review(context: SessionContext) -> Response:
    """Go to the first review that nobody else has open."""
    return await _redirect_to_next(context, context.form.get("skip", ""))


@router.get("/reviews/{decision_id}")
async def show_review(context: SessionContext, decision_id: str) -> Response:
    """One review."""
    return await _render_review(context, decision_id)


@router.post("/reviews/{decision_id}")
async def submit_review(context: SessionContext, decision_id: str) -> Response:
    """Apply the form's `action`: a verdict, a note or an undo."""
    action = context.form.get("action")
    try:
        if action == "undo":
            await _undo_verdict(context, decision_id)
        elif action == "note":
            await _add_note(context, decision_id)
        else:
            await _resolve_review(context, decision_id)
            return await _redirect_to_next(context, decision_id, settled=decision_id)
    except verdicts.ConflictError:
        problem = "This review has changed since you opened it, so nothing of yours was saved."
        return await _render_review(context, decision_id, 409, problem)
    except NotFoundError:
        raise
    except InputError as error:
        message = str(error)
        return await _render_review(context, decision_id, 400, message[0].upper() + message[1:])
    return build_redirect(build_url("reviews", decision_id))


@router.post("/reviews/{decision_id}/claim")
async def renew_claim(context: SessionContext, decision_id: str) -> Response:
    """Keep other reviewers off a review while its page is open. Returns any warning to show."""
    service, claim = context.service, context.session.claim
    record = await service.writer.call(sessions.claim_review, service.store, decision_id, claim)
    return build_json_response({"warning": _get_warning(record, claim)})


def _get_warning(record: Record, claim: Record) -> str | None:
    if record["review"] != "pending":
        return f"{record['reviewer'] or 'Somebody'} has just {record['review']} this answer."
    if claimant := sessions.get_other_claimant(record, claim):
        return f"{claimant} has this one open. You may want to skip it."
    return None


async def _resolve_review(context: ConsoleContext, decision_id: str) -> None:
    service, action = context.service, context.form.get("action")
    if action not in ("approve", "reject", "correct"):
        raise InputError("Choose whether to approve, reject or correct the answer.")
    fields: Record = {"approve": action == "approve", "note": context.get_text("note")}
    if action != "approve":
        fields["failed"] = context.form.getlist("failed")
        if not fields["failed"]:
            raise InputError("Tick at least one thing that is wrong with the answer.")
    if action == "reject":
        fields["message"] = context.get_text("message")
    if action == "correct":
        fields["correction"] = context.get_text("correction")
        if not fields["correction"]:
            raise InputError("Write the corrected answer first.")
    verdict, reviewer = verdicts.Verdict.parse(fields, "the form"), context.session.reviewer
    await service.writer.call(
        verdicts.resolve_review, service.store, decision_id, verdict, reviewer
    )


async def _undo_verdict(context: ConsoleContext, decision_id: str) -> None:
    service, reviewer = context.service, context.session.reviewer
    request = verdicts.UndoRequest.parse({"reviewed": context.get_text("reviewed")}, "the form")
    await service.writer.call(
        verdicts.undo_verdict, service.store, decision_id, reviewer, request.reviewed
    )


async def _add_note(context: ConsoleContext, decision_id: str) -> None:
    service, reviewer = context.service, context.session.reviewer
    if not (note := context.get_text("note")):
        raise InputError("Write the note first.")
    request = verdicts.NoteRequest.parse({"note": note}, "the form")
    await service.writer.call(verdicts.add_note, service.store, decision_id, request.note, reviewer)


async def _redirect_to_next(
    context: ConsoleContext, skipped_id: str, settled: str | None = None
) -> Response:
    service, claim = context.service, context.session.claim
    next_id = await service.writer.call(
        sessions.claim_next_review, service.store, claim, skipped_id
    )
    segments = ("reviews", next_id) if next_id else ()
    return build_redirect(build_url(*segments, settled=settled))


async def _read_previous_verdict(context: ConsoleContext) -> Record | None:
    """Return the record that the URL names as just settled, if this reviewer's verdict stands."""
    if not (decision_id := context.request.query_params.get("settled")):
        return None
    try:
        record = await context.service.reader.get_record(decision_id)
    except NotFoundError:
        return None
    return record if record["reviewer"] == context.session.reviewer.name else None


async def _render_review(
    context: ConsoleContext, decision_id: str, status: int = 200, problem: str | None = None
) -> Response:
    service = context.service
    record = reviews.require_review(await service.reader.get_record(decision_id))
    is_pending = record["review"] == "pending"
    return await context.render(
        "review.html",
        status,
        review=await service.reader.call(presentation.build_details, record),
        reviewed=record["reviewed"],
        warning=_get_warning(record, context.session.claim) if is_pending else None,
        problem=problem,
        draft=context.form,
        default_message=service.describe_outcome(record | {"review": "rejected"})["message"],
        max_lengths=MAX_LENGTHS,
        previous=await _read_previous_verdict(context),
        pending_count=await service.reader.call(reviews.count_reviews, service.store),
    )
