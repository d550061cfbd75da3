"""Background tasks that are restarted when they fail."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

log = logging.getLogger(__name__)

RESTART_SECONDS = 1.0
# A restarted task counts as failing until it has run for this long.
RECOVERY_SECONDS = 2.0


class Supervisor:
    """Runs endless background tasks, and logs and restarts any that raises or returns."""

    def __init__(self) -> None:
        self._tasks: list[asyncio.Task[None]] = []
        self._failing_until = 0.0

    @property
    def is_healthy(self) -> bool:
        """Whether no task has failed recently."""
        return time.monotonic() >= self._failing_until

    def start(self, name: str, run: Callable[[], Awaitable[None]]) -> None:
        """Run `run()` until `stop` is called. `name` identifies it in the log."""
        self._tasks.append(asyncio.create_task(self._supervise(name, run), name=name))

    async def stop(self) -> None:
        """Cancel all tasks and wait for them."""
        tasks, self._tasks = self._tasks, []
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _supervise(self, name: str, run: Callable[[], Awaitable[None]]) -> None:
        task = asyncio.current_task()
        while True:
            try:
                await run()
                log.error("The background task %r returned, and will restart.", name)
            except Exception, SystemExit, asyncio.CancelledError:
                if task and task.cancelling():
                    raise
                log.exception("The background task %r failed, and will restart.", name)
            self._failing_until = time.monotonic() + RESTART_SECONDS + RECOVERY_SECONDS
            await asyncio.sleep(RESTART_SECONDS)
