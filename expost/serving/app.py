"""The ASGI application: the routers, the error handlers and the OpenAPI schema."""

from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from expost.errors import ExpostError, InputError
from expost.serving.console.app import install_console
from expost.serving.routes import answers, reviews, scoring, status
from expost.serving.schemas.base import ErrorResponse
from expost.serving.service import Service
from expost.serving.transport import CLIENT_CLOSED_REQUEST, build_json_response

ERROR_SCHEMA = {"$ref": f"#/components/schemas/{ErrorResponse.__name__}"}


def create_app(service: Service) -> FastAPI:
    """Return an application that serves `service`, and runs its background tasks."""
    app = FastAPI(
        title="expost",
        version=version("expost"),
        lifespan=lambda _: service.run_background_tasks(),
        responses={
            "default": {
                "description": "An error.",
                "model": ErrorResponse,
                # `model` alone takes the media type of each route's successful response.
                "content": {"application/json": {"schema": ERROR_SCHEMA}},
            }
        },
    )
    app.state.service = service
    for error_type in (ExpostError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(error_type, _handle_error)
    app.add_exception_handler(ClientDisconnect, _handle_disconnect)
    for module in (answers, scoring, reviews, status):
        app.include_router(module.router)
    install_console(app, service)

    schema = app.openapi()
    schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    # The empty requirement stands for a loopback service without keys.
    schema["security"] = [{"key": []}, {}]
    return app


async def _handle_error(request: Request, error: Exception) -> Response:
    headers = getattr(error, "headers", None)
    if isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        error = InputError(f"{problem['loc'][-1]}: {problem['msg']}")
    status_code, body = request.app.state.service.report_error(error)
    if status_code == 429:
        headers = {"Retry-After": "1"}
    return build_json_response(body, status_code, headers)


async def _handle_disconnect(request: Request, error: Exception) -> Response:
    return Response(status_code=CLIENT_CLOSED_REQUEST)
