"""The routes that sample, score and decide."""

from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Response

from expost.errors import InputError
from expost.serving import streaming, transport
from expost.serving.formats.base import Encoder
from expost.serving.formats.chat import ChatEncoder
from expost.serving.formats.responses_input import convert_to_chat, list_ignored_fields
from expost.serving.formats.responses_output import ResponsesEncoder
from expost.serving.routes.context import (
    POLICY_PARAMETER,
    CallerContext,
    GuardedRoute,
    PolicyContext,
    RequestContext,
)
from expost.serving.routing import RoutingJob, route_job
from expost.serving.schemas.chat import ChatCompletion, ChatRequest
from expost.serving.schemas.responses import NO_STORED_STATE, ResponseObject, ResponsesRequest

HEADER_DESCRIPTIONS = {
    transport.DECISION_ID_HEADER: "The id for feedback and for `/v1/decisions`.",
    transport.ACTION_HEADER: "The action. Absent if a stream starts before the decision.",
    transport.PROBABILITY_HEADER: "The chance that the chosen candidate is acceptable.",
    transport.MODEL_HEADER: "The model that wrote the chosen candidate, percent-encoded.",
    transport.IGNORED_FIELDS_HEADER: "The request's fields that had no effect.",
}
EVENT_SCHEMA = {
    "type": "object",
    "properties": {"event": {"type": "string"}, "data": {"type": "string"}},
}
ANSWER_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "The answer. With `stream`, OpenAI's server-sent events.",
        "content": {streaming.MEDIA_TYPE: {"schema": EVENT_SCHEMA}},
        "headers": {
            name: {"description": description, "schema": {"type": "string"}}
            for name, description in HEADER_DESCRIPTIONS.items()
        },
    }
}

router = APIRouter(route_class=GuardedRoute, tags=["answers"])


@router.post(
    "/v1/chat/completions",
    response_model=ChatCompletion,
    responses=ANSWER_RESPONSES,
    openapi_extra=POLICY_PARAMETER,
)
async def create_chat_completion(context: PolicyContext, body: ChatRequest) -> Response:
    """Sample, score and route. The `expost` field of the answer holds the decision."""
    include_usage = bool(body.stream_options and body.stream_options.include_usage)
    encoder = ChatEncoder(_resolve_model(context, body.model), include_usage)
    return await _route_request(context, body, encoder, body.list_ignored_fields())


@router.post(
    "/v1/responses",
    response_model=ResponseObject,
    responses=ANSWER_RESPONSES,
    openapi_extra=POLICY_PARAMETER,
)
async def create_response(context: PolicyContext, body: ResponsesRequest) -> Response:
    """The same as a chat completion, in the stateless form of OpenAI's Responses API."""
    request = convert_to_chat(body)
    encoder = ResponsesEncoder(_resolve_model(context, body.model), body, request)
    return await _route_request(context, request, encoder, list_ignored_fields(body, request))


@router.api_route(
    "/v1/responses/{path:path}", methods=["GET", "POST", "DELETE"], include_in_schema=False
)
async def reject_stored_response(context: CallerContext, path: str) -> Response:
    """Retrieving, cancelling, compacting or deleting a response needs stored state."""
    raise InputError(f"This route is not supported: {NO_STORED_STATE}.")


def _resolve_model(context: RequestContext, name: str | None) -> str:
    generator = context.service.require_generator()
    if name is None:
        return generator.model
    context.service.models.check_name(name, context.caller)
    return name


async def _route_request(
    context: RequestContext, request: ChatRequest, encoder: Encoder, ignored_fields: list[str]
) -> Response:
    service = context.service
    policy_name = context.select_policy(_resolve_model(context, request.model))
    headers = transport.build_ignored_fields_header(ignored_fields)
    headers[transport.DECISION_ID_HEADER] = encoder.id
    job = RoutingJob(encoder.id, request, context.caller, policy_name, context.request.headers)
    if request.stream:
        stream = streaming.EventStream(
            encoder, service.settings.keep_alive_seconds, service.report_error
        )
        job = replace(job, release_text=stream.release_text)
        return await stream.build_response(context.start_task(route_job(service, job)), headers)
    result = await transport.wait_for_result(context.start_task(route_job(service, job)))
    headers |= transport.build_decision_headers(result)
    return transport.build_json_response(encoder.build_body(result), headers=headers)
