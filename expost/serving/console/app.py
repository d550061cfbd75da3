"""Adds the console to the service's application."""

from fastapi import APIRouter, FastAPI, Response

from expost.errors import NotFoundError
from expost.serving.console import overview, queue, sign_in, what_if
from expost.serving.console.context import ConsoleRoute, ConsoleState
from expost.serving.console.rendering import (
    ROOT_PATH,
    STATIC_TYPES,
    build_redirect,
    read_static_file,
)
from expost.serving.service import Service

# A static file's URL holds a digest of its content.
STATIC_HEADERS = {"Cache-Control": "public, max-age=86400"}

router = APIRouter(route_class=ConsoleRoute)


@router.get("/static/{name}")
async def get_static_file(name: str) -> Response:
    """The style sheet, the script or the icon. These need no session."""
    if name not in STATIC_TYPES:
        raise NotFoundError
    return Response(read_static_file(name), 200, STATIC_HEADERS, STATIC_TYPES[name])


@router.get("/{path:path}")
async def handle_other_path(path: str) -> Response:
    """Accept a trailing slash after the console's root. Any other path doesn't exist."""
    if path:
        raise NotFoundError
    return build_redirect(ROOT_PATH)


def install_console(app: FastAPI, service: Service) -> None:
    """Serve the console at `/console`, outside the OpenAPI schema."""
    app.state.console = ConsoleState(service)
    for page_router in (sign_in.router, queue.router, overview.router, what_if.router, router):
        app.include_router(page_router, prefix=ROOT_PATH, include_in_schema=False)
