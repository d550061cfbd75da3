"""Send a routed answer as server-sent events."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

from starlette.responses import Response, StreamingResponse

from expost.router.search.base import ReleasedText
from expost.serving.formats.base import Encoder
from expost.serving.result import RoutingResult
from expost.serving.schemas.base import ErrorResponse
from expost.serving.transport import build_decision_headers, wait_for_result

MEDIA_TYPE = "text/event-stream"
KEEP_ALIVE_COMMENT = b": keep-alive\n\n"
NO_BUFFERING_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class EventStream:
    """The stream of one request. A slow reader never blocks the search, or holds its slot.

    Args:
        encoder: The wire format.
        keep_alive_seconds: The longest silence before a keep-alive comment.
        report_error: Returns the status and the body for an error.
    """

    def __init__(
        self,
        encoder: Encoder,
        keep_alive_seconds: float,
        report_error: Callable[[Exception], tuple[int, ErrorResponse]],
    ):
        self._encoder, self._report_error = encoder, report_error
        self._keep_alive_seconds = keep_alive_seconds
        self._pending: list[ReleasedText] = []
        self._has_update = asyncio.Event()

    def release_text(self, released: ReleasedText) -> None:
        """Queue `released`, to be sent at once."""
        self._pending.append(released)
        self._has_update.set()

    async def build_response(
        self, task: asyncio.Task[RoutingResult], headers: dict[str, str]
    ) -> Response:
        """Return the response once text is released, `task` ends, or a keep-alive is due.

        Until then, an error is raised with its own status, and a decision gets its headers.
        """
        task.add_done_callback(lambda _: self._has_update.set())
        await self._wait_for_update()
        headers = headers | NO_BUFFERING_HEADERS
        if task.done():
            headers |= build_decision_headers(await wait_for_result(task))
        return StreamingResponse(self._iterate_events(task), 200, headers, MEDIA_TYPE)

    async def _iterate_events(self, task: asyncio.Task[RoutingResult]) -> AsyncIterator[bytes]:
        if opening := self._encoder.encode_start():
            yield opening
        while not task.done():
            self._has_update.clear()
            yield self._encode_pending() or KEEP_ALIVE_COMMENT
            await self._wait_for_update()
        if task.cancelled():
            return
        try:
            yield self._encode_pending() + self._encoder.encode_result(task.result())
        except Exception as error:
            # The status is already sent. `report_error` logs an unexpected error's traceback.
            yield self._encoder.encode_error(self._report_error(error)[1])

    def _encode_pending(self) -> bytes:
        pending, self._pending = self._pending, []
        return b"".join(map(self._encoder.encode_text, pending))

    async def _wait_for_update(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._keep_alive_seconds):
                await self._has_update.wait()
