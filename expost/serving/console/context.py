"""What every console route shares: the session, the form, and errors as pages."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException

from expost.decision_log import sessions
from expost.decision_log.reader import LogReader
from expost.decision_log.verdicts import Reviewer
from expost.errors import LogError, NotFoundError
from expost.serving.bodies import BodyReader
from expost.serving.console import security
from expost.serving.console.rendering import (
    SECURITY_HEADERS,
    build_redirect,
    build_url,
    render_page,
)
from expost.serving.console.security import Session
from expost.serving.service import Service
from expost.utils.concurrency import run_in_daemon_thread

FORM_TYPE = "application/x-www-form-urlencoded"
# Fits the longest correction, at 12 bytes for each percent-encoded character.
MAX_FORM_BYTES = 2**20
MAX_SIGN_IN_BYTES = 8192
MAX_CONCURRENT_FORMS = 64
MAX_FORM_FIELDS = 1000
REPORT_THREAD_COUNT = 2
ERROR_MESSAGES: dict[type, str] = {
    NotFoundError: "It may have been deleted, or the link may be incomplete.",
    LogError: "The database isn't answering. Wait a moment, then reload to see what was saved.",
}


class ConsoleState:
    """The console's part of a running service.

    Attributes:
        report_reader: Runs the long reads, so that they delay neither the API nor the queue.
    """

    def __init__(self, service: Service):
        self.report_reader = LogReader(service.writer, REPORT_THREAD_COUNT)
        self.sign_in_limiter = security.SignInLimiter()
        # Anybody can post a sign-in form, so it shares no memory budget with other bodies.
        self.sign_in_reader = _create_form_reader(MAX_SIGN_IN_BYTES)
        self.form_reader = _create_form_reader(MAX_FORM_BYTES)


def _create_form_reader(max_bytes: int) -> BodyReader:
    return BodyReader(max_bytes, MAX_CONCURRENT_FORMS * max_bytes, FORM_TYPE)


class SignInRequiredError(Exception):
    """The request has no valid session."""


@dataclass(frozen=True, slots=True)
class ConsoleContext:
    """A request of a signed-in reviewer. `form` is empty unless it is a POST."""

    request: Request
    service: Service
    state: ConsoleState
    session: Session
    form: QueryParams

    async def render(self, template_name: str, status: int = 200, **values: Any) -> Response:
        """Render a page on another thread, since a conversation can be megabytes long."""
        values |= {"session": self.session, "monitor": self.service.monitor.get_status()}
        return await run_in_daemon_thread(lambda: render_page(template_name, status, **values))

    def get_text(self, name: str) -> str | None:
        """Return a form field with normalized line breaks, or None if it is blank."""
        return self.form.get(name, "").replace("\r\n", "\n").strip() or None


async def read_form(request: Request, reader: BodyReader) -> QueryParams:
    """Return the fields of a form that the console's own page posted, or raise a 4xx."""
    security.check_same_origin(request)
    content = await reader.read(request)
    if content.count(b"&") >= MAX_FORM_FIELDS:
        raise HTTPException(413, f"The form has over {MAX_FORM_FIELDS:,} fields.")
    return QueryParams(bytes(content))


async def find_session(request: Request) -> Session | None:
    """Return the session of the request's cookie, or None."""
    service: Service = request.app.state.service
    if not (token := request.cookies.get(security.COOKIE_NAME)):
        return None
    key_names = {}
    for key_digest, caller in service.authenticator.get_reviewers().items():
        key_names[security.derive_session_id(key_digest, token)] = caller.name
    stored = await service.reader.call(sessions.find_session, service.store, list(key_names))
    if stored is None:
        return None
    reviewer = Reviewer(stored["reviewer"], key_names[stored["id"]])
    return Session(stored["id"], reviewer, security.derive_csrf_token(token))


async def authenticate_session(request: Request) -> ConsoleContext:
    """Accept a signed-in reviewer, and for a POST only with the session's CSRF token."""
    if (session := await find_session(request)) is None:
        raise SignInRequiredError
    state, form = request.app.state.console, QueryParams()
    if request.method == "POST":
        form = await read_form(request, state.form_reader)
        session.check_csrf_token(form.get("csrf_token", ""))
    return ConsoleContext(request, request.app.state.service, state, session, form)


SessionContext = Annotated[ConsoleContext, Depends(authenticate_session)]


class ConsoleRoute(APIRoute):
    """A route whose errors are pages, and whose responses have the security headers."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        """Return FastAPI's handler, wrapped."""
        call_endpoint = super().get_route_handler()

        async def handle_request(request: Request) -> Response:
            try:
                response = await call_endpoint(request)
            except Exception as error:
                response = _render_error(request, error)
            for name, value in SECURITY_HEADERS.items():
                response.headers.setdefault(name, value)
            return response

        return handle_request


def _render_error(request: Request, error: Exception) -> Response:
    if isinstance(error, SignInRequiredError):
        if request.method == "GET":
            url = request.url
            return build_redirect(build_url("sign-in", next=f"{url.path}?{url.query}".rstrip("?")))
        error = HTTPException(401, "You are signed out, so nothing was saved. Sign in again.")
    elif isinstance(error, RequestValidationError):
        error = NotFoundError()
    status, body = request.app.state.service.report_error(error)
    message = ERROR_MESSAGES.get(type(error), body["error"]["message"])
    return render_page("error.html", status, status_code=status, message=message)
