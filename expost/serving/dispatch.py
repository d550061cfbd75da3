"""A direct path to the routes that take most of the traffic."""

from collections.abc import Awaitable, Sequence
from typing import cast

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.types import Receive, Scope, Send

from expost.serving.routes.context import GuardedRoute


class DirectDispatcher:
    """An ASGI application that calls the POST handlers of `routers` itself, and `app` otherwise.

    Those handlers do their own authentication and parsing, so FastAPI's middleware and route
    matching would only add to the cost of each request. Errors go to the handlers of `app`.
    """

    def __init__(self, app: FastAPI, routers: Sequence[APIRouter]):
        self._app = app
        self._handlers = {}
        for router in routers:
            for route in router.routes:
                if isinstance(route, GuardedRoute) and route.body_field and "{" not in route.path:
                    self._handlers[route.path] = route.get_route_handler()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Handle one connection event."""
        handler = self._handlers.get(scope["path"]) if scope.get("method") == "POST" else None
        if handler is None:
            await self._app(scope, receive, send)
            return
        scope["app"] = self._app
        request = Request(scope, receive)
        try:
            response = await handler(request)
        except Exception as error:
            error_handlers = self._app.exception_handlers
            error_type = next(base for base in type(error).__mro__ if base in error_handlers)
            response = await cast(Awaitable[Response], error_handlers[error_type](request, error))
        await response(scope, receive, send)
