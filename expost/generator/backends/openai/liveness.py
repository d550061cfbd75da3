"""How long a batch job waits for a reply. A non-streamed reply sends nothing until it ends."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from expost.errors import GeneratorError

log = logging.getLogger(__name__)

SILENCE_TIMEOUT_SECONDS = 900
# Ends a request that a responsive server has lost.
REPLY_TIMEOUT_SECONDS = 6 * 3600


class LivenessMonitor:
    """Distinguishes a slow server from an unresponsive one.

    Args:
        label: Names the server in messages.
        probe: Sends a cheap request, and returns whether the server answered it.
    """

    def __init__(self, label: str, probe: Callable[[], Awaitable[bool]]):
        self._label, self._probe = label, probe
        self._last_response_time = self._last_warning_time = -float("inf")

    def record_response(self) -> None:
        """Note that the server has answered a request."""
        self._last_response_time = time.monotonic()

    async def wait_for_reply[T](self, request: Awaitable[T]) -> T:
        """Await `request` for as long as the server answers other requests or the probe.

        Raises:
            GeneratorError: The server is unresponsive, or `REPLY_TIMEOUT_SECONDS` has passed.
        """
        task, start_time = asyncio.ensure_future(request), time.monotonic()
        try:
            while True:
                await asyncio.wait([task], timeout=SILENCE_TIMEOUT_SECONDS)
                is_responsive = task.done() or await self._is_responsive()
                # The reply may have arrived during the probe.
                if task.done():
                    return task.result()
                elapsed_seconds = time.monotonic() - start_time
                message = f"{self._label} has not answered a request in {elapsed_seconds:.0f} s"
                if not is_responsive:
                    raise GeneratorError(f"{message}, and does not list its models.")
                if elapsed_seconds > REPLY_TIMEOUT_SECONDS:
                    raise GeneratorError(f"{message}, although it is responsive. See its log.")
                if time.monotonic() - self._last_warning_time > SILENCE_TIMEOUT_SECONDS:
                    self._last_warning_time = time.monotonic()
                    log.warning("Still waiting: %s, but it is responsive.", message)
        finally:
            task.cancel()

    async def _is_responsive(self) -> bool:
        silence_seconds = time.monotonic() - self._last_response_time
        return silence_seconds < SILENCE_TIMEOUT_SECONDS or await self._probe()
