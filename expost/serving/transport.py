"""JSON responses, their headers, and cancellation when a client disconnects."""

import asyncio
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import orjson
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from expost.serving.result import RoutingResult

ACTION_HEADER = "X-Expost-Action"
PROBABILITY_HEADER = "X-Expost-Probability"
MODEL_HEADER = "X-Expost-Model"
DECISION_ID_HEADER = "X-Expost-Decision-Id"
IGNORED_FIELDS_HEADER = "X-Expost-Ignored-Fields"
MAX_HEADER_LENGTH = 1024
CLIENT_CLOSED_REQUEST = 499


def build_json_response(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """Serialize `content` without validating it."""
    return Response(orjson.dumps(content), status, headers, "application/json")


def build_decision_headers(result: RoutingResult) -> dict[str, str]:
    """Return the action, probability and model, for clients that drop the `expost` field."""
    headers = {ACTION_HEADER: result.details["action"]}
    if result.details["probability"] is not None:
        headers[PROBABILITY_HEADER] = repr(result.details["probability"])
    if model := result.details["model"]:
        headers[MODEL_HEADER] = quote(model)
    return headers


def build_ignored_fields_header(field_names: list[str]) -> dict[str, str]:
    """Return a header with the percent-encoded `field_names`, if there are any."""
    names = ", ".join(map(quote, field_names))
    if len(names) > MAX_HEADER_LENGTH:
        names = f"{names[:MAX_HEADER_LENGTH]}..."
    return {IGNORED_FIELDS_HEADER: names.strip()} if names else {}


def cancel_on_disconnect(request: Request, task: asyncio.Task[Any]) -> None:
    """Cancel `task` if the client disconnects. The body of `request` must have been read."""

    async def watch_connection() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        task.cancel()

    watcher = asyncio.create_task(watch_connection())
    task.add_done_callback(lambda _: watcher.cancel())


async def wait_for_result[T](task: asyncio.Task[T]) -> T:
    """Return the result of `task`. Raises `ClientDisconnect` if it was cancelled."""
    try:
        return await task
    except asyncio.CancelledError:
        waiter = asyncio.current_task()
        if waiter and waiter.cancelling():
            raise
        raise ClientDisconnect from None
