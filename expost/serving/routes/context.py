"""Authentication and admission, which come before a route's body is parsed."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Annotated, Any, get_type_hints

from fastapi import Depends, Request, Response
from fastapi.routing import APIRoute

from expost.serving.auth import POLICY_HEADER, Caller
from expost.serving.bodies import parse_body
from expost.serving.service import Service
from expost.serving.transport import build_json_response, cancel_on_disconnect

# For `openapi_extra`, on the routes that apply a policy.
POLICY_PARAMETER = {
    "parameters": [
        {
            "name": POLICY_HEADER,
            "in": "header",
            "description": "One of the key's policies. By default, its first.",
            "schema": {"type": "string"},
        }
    ]
}


@dataclass(frozen=True, slots=True)
class RequestContext:
    """An authenticated request.

    Attributes:
        needs_admission: Whether the request is refused when the service is at capacity.
    """

    request: Request
    service: Service
    caller: Caller
    needs_admission: bool = True

    def select_policy(self, model: str | None) -> str:
        """Return the name of the policy for this request, whose body names `model`."""
        requested = self.request.headers.get(POLICY_HEADER)
        return self.service.models.select_policy(model, self.caller, requested)

    def start_task[T](self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run `work` as an admitted request, which is cancelled if the client disconnects."""
        task = self.service.admission.start_task(work)
        cancel_on_disconnect(self.request, task)
        return task


async def get_service(request: Request) -> Service:
    """Return the service, without authentication."""
    return request.app.state.service


async def authenticate_caller(request: Request) -> RequestContext:
    """Accept any valid key."""
    service = await get_service(request)
    return RequestContext(request, service, service.authenticator.identify_caller(request))


async def authenticate_policy_user(request: Request) -> RequestContext:
    """Accept a key that has a policy, and the one in the policy header if that is sent."""
    context = await authenticate_caller(request)
    context.caller.select_policy(request.headers.get(POLICY_HEADER))
    return context


async def authenticate_reviewer(request: Request) -> RequestContext:
    """Accept a reviewer's key. Reviews go on while the service is at capacity."""
    service = await get_service(request)
    reviewer = service.authenticator.identify_reviewer(request)
    return RequestContext(request, service, reviewer, needs_admission=False)


CallerContext = Annotated[RequestContext, Depends(authenticate_caller)]
PolicyContext = Annotated[RequestContext, Depends(authenticate_policy_user)]
ReviewerContext = Annotated[RequestContext, Depends(authenticate_reviewer)]


class GuardedRoute(APIRoute):
    """A route that authenticates, receives the body within limits, admits, and only then parses.

    FastAPI's own handler parses a body of any size before it runs dependencies. So this replaces
    it for each endpoint with a `body` parameter, which must otherwise take only a `context` and
    its path parameters. FastAPI still derives the OpenAPI schema from the signature.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        """Return the handler that authenticates and admits a request, then reads its body."""
        hints = get_type_hints(self.endpoint, include_extras=True)
        if "body" not in hints:
            return super().get_route_handler()
        (dependency,) = hints["context"].__metadata__
        authenticate: Callable[[Request], Awaitable[RequestContext]] = dependency.dependency

        async def handle_request(request: Request) -> Response:
            context = await authenticate(request)
            content = await context.service.body_reader.read(request)
            if context.needs_admission:
                context.service.admission.check_capacity()
            body = parse_body(content, hints["body"])
            result = await self.endpoint(context=context, body=body, **request.path_params)
            return result if isinstance(result, Response) else build_json_response(result)

        return handle_request
