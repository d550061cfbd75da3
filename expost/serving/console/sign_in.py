"""Signing in with a reviewer key, and signing out."""

import re
import secrets

from fastapi import APIRouter, Request, Response
from pydantic import ValidationError

from expost.decision_log import sessions
from expost.decision_log.verdicts import MAX_NAME_LENGTH, ReviewerRequest
from expost.serving.auth import hash_key
from expost.serving.console import security
from expost.serving.console.context import ConsoleRoute, SessionContext, find_session, read_form
from expost.serving.console.rendering import ROOT_PATH, build_redirect, build_url, render_page

CONSOLE_URL = re.compile(rf"{ROOT_PATH}(/[\w-]+)*(\?[\w=&%.+-]*)?", re.ASCII)

router = APIRouter(route_class=ConsoleRoute)


@router.get("/sign-in")
async def show_sign_in(request: Request) -> Response:
    """The sign-in form."""
    if await find_session(request):
        return build_redirect(_get_next_url(request))
    return _render_form(request)


@router.post("/sign-in")
async def sign_in(request: Request) -> Response:
    """Exchange a reviewer key for a session cookie."""
    service, state = request.app.state.service, request.app.state.console
    form = await read_form(request, state.sign_in_reader)
    name, address = form.get("name", "").strip(), request.client.host if request.client else ""
    # No await separates this check from `record_failure`, so concurrent attempts all count.
    if wait_seconds := state.sign_in_limiter.get_wait_seconds(address):
        problem = f"Too many wrong keys. Try again in {wait_seconds} seconds."
        response = _render_form(request, 429, name, problem)
        response.headers["Retry-After"] = str(wait_seconds)
        return response
    key_digest = hash_key(form.get("key", "").strip())
    if (caller := service.authenticator.get_reviewers().get(key_digest)) is None:
        state.sign_in_limiter.record_failure(address)
        return _render_form(request, 401, name, "That isn't a reviewer key. Check it and retry.")
    try:
        reviewer = ReviewerRequest(reviewer=name or caller.name).reviewer
    except ValidationError:
        problem = f"Use a name of at most {MAX_NAME_LENGTH} ordinary characters."
        return _render_form(request, 400, "", problem)
    token, seconds = secrets.token_urlsafe(32), security.SESSION_SECONDS
    session_id = security.derive_session_id(key_digest, token)
    await service.writer.call(sessions.create_session, service.store, session_id, reviewer, seconds)
    response = build_redirect(_get_next_url(request))
    response.set_cookie(
        security.COOKIE_NAME,
        token,
        max_age=seconds,
        path=ROOT_PATH,
        secure=security.uses_tls(request),
        httponly=True,
        samesite="lax",
    )
    return response


@router.post("/sign-out")
async def sign_out(context: SessionContext) -> Response:
    """End the session."""
    service = context.service
    await service.writer.call(sessions.delete_session, service.store, context.session.id)
    response = build_redirect(build_url("sign-in"))
    response.delete_cookie(security.COOKIE_NAME, ROOT_PATH)
    return response


def _get_next_url(request: Request) -> str:
    url = request.query_params.get("next", "")
    return url if CONSOLE_URL.fullmatch(url) else ROOT_PATH


def _render_form(
    request: Request, status: int = 200, name: str = "", problem: str | None = None
) -> Response:
    return render_page(
        "sign_in.html",
        status,
        has_keys=bool(request.app.state.service.authenticator.get_reviewers()),
        next_url=_get_next_url(request),
        name=name,
        max_name_length=MAX_NAME_LENGTH,
        problem=problem,
    )
