"""The routes that score a caller's own candidates."""

import secrets
from typing import cast

from fastapi import APIRouter, Response

from expost.data.messages import Text
from expost.serving import transport
from expost.serving.assessment import assess_completions
from expost.serving.routes.context import (
    POLICY_PARAMETER,
    GuardedRoute,
    PolicyContext,
    RequestContext,
)
from expost.serving.schemas.scoring import (
    RerankRequest,
    RerankResponse,
    RerankResult,
    ScoreEntry,
    ScoreRequest,
    ScoreResponse,
)

router = APIRouter(route_class=GuardedRoute, tags=["scoring"])


@router.post("/v1/score", openapi_extra=POLICY_PARAMETER)
async def score_completions(context: PolicyContext, body: ScoreRequest) -> ScoreResponse:
    """Score the caller's own candidates."""
    return {"data": await _score(context, body.model, body.prompt, body.completions)}


@router.post("/rerank", response_model=RerankResponse, openapi_extra=POLICY_PARAMETER)
@router.post("/v2/rerank", response_model=RerankResponse, openapi_extra=POLICY_PARAMETER)
@router.post("/v1/rerank", response_model=RerankResponse, openapi_extra=POLICY_PARAMETER)
async def rerank_documents(context: PolicyContext, body: RerankRequest) -> Response:
    """Order the caller's own candidates by q, with the ineligible ones last."""
    texts = body.get_texts()
    entries = await _score(context, body.model, body.query, texts)
    entries.sort(key=lambda entry: (entry["eligible"], entry["q"]), reverse=True)
    results = []
    for entry in entries[: body.top_n]:
        fields = dict(entry)
        fields["relevance_score"] = fields.pop("q")
        if body.return_documents:
            fields["document"] = {"text": texts[entry["index"]]}
        results.append(cast(RerankResult, fields))
    content = RerankResponse(id=f"rerank-{secrets.token_hex(16)}", results=results)
    headers = transport.build_ignored_fields_header(body.list_ignored_fields())
    return transport.build_json_response(content, headers=headers)


async def _score(
    context: RequestContext, model: str | None, prompt: Text, completions: list[Text]
) -> list[ScoreEntry]:
    work = assess_completions(context.service, prompt, completions, context.select_policy(model))
    return await transport.wait_for_result(context.start_task(work))
