"""HTML responses, their security headers, and the formatting of values in templates."""

import hashlib
import time
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import jinja2
from starlette.responses import HTMLResponse, RedirectResponse

ROOT_PATH = "/console"
STATIC_DIRECTORY = Path(__file__).with_name("static")
STATIC_TYPES = {
    "console.css": "text/css",
    "console.js": "text/javascript",
    "icon.svg": "image/svg+xml",
}
SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    # Under `no-referrer`, a form would send `Origin: null`.
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}
AGE_UNITS = {"day": 86_400, "hour": 3600, "minute": 60}
MISSING_VALUE = "–"


def build_url(*segments: str, **parameters: Any) -> str:
    """Return the console's path with `segments`, and the `parameters` that are not None."""
    path = "/".join([ROOT_PATH, *(quote(segment, safe="") for segment in segments)])
    query = urlencode({name: value for name, value in parameters.items() if value is not None})
    return f"{path}?{query}" if query else path


def build_redirect(url: str) -> RedirectResponse:
    """Return a redirect that the browser follows with a GET."""
    return RedirectResponse(url, 303)


def render_page(template_name: str, status: int = 200, **values: Any) -> HTMLResponse:
    """Render a template. Every value is escaped."""
    return HTMLResponse(_get_environment().get_template(template_name).render(values), status)


@cache
def read_static_file(name: str) -> bytes:
    """Return the content of one of `STATIC_TYPES`."""
    return (STATIC_DIRECTORY / name).read_bytes()


def _build_static_url(name: str) -> str:
    return build_url("static", name, v=hashlib.sha256(read_static_file(name)).hexdigest()[:10])


def format_number(value: float | None) -> str:
    """Format a count or a mean with thousands separators, and at most one decimal."""
    if value is None:
        return MISSING_VALUE
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}".removesuffix(".0")


def format_percent(share: float | None) -> str:
    """Format `share`, and never round it to 0% or 100%."""
    if share is None:
        return MISSING_VALUE
    if 0 < share < 0.001:
        return "<0.1%"
    if 0.999 < share < 1:
        return ">99.9%"
    return f"{100 * share:.1f}".removesuffix(".0") + "%"


def format_seconds(seconds: float | None) -> str:
    """Format a latency."""
    if seconds is None:
        return MISSING_VALUE
    return f"{format_number(seconds)}\xa0s" if seconds >= 1 else f"{1000 * seconds:.0f}\xa0ms"


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or the regular plural of `noun`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _format_age(timestamp: float) -> str:
    seconds = time.time() - timestamp
    for unit, unit_seconds in AGE_UNITS.items():
        if seconds >= unit_seconds:
            return f"{format_count(int(seconds // unit_seconds), unit)} ago"
    return "just now"


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals.update(build_url=build_url, build_static_url=_build_static_url)
    environment.filters.update(
        number=format_number,
        percent=format_percent,
        seconds=format_seconds,
        count_of=format_count,
        age=_format_age,
        datetime=lambda timestamp: datetime.fromtimestamp(timestamp, UTC),
        criterion=lambda name: "Acceptable" if name == "label" else _format_name(name),
    )
    return environment


def _format_name(name: str) -> str:
    return name.replace("_", " ").capitalize()
