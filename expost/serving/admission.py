"""Limits on the requests that run and wait."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from starlette.exceptions import HTTPException


class AdmissionController:
    """Admits up to `max_running + max_waiting` requests, of which `max_running` hold a slot."""

    def __init__(self, max_running: int, max_waiting: int):
        self.capacity = max_running + max_waiting
        self.admitted_count = 0
        self.slots = asyncio.Semaphore(max_running)

    def check_capacity(self) -> None:
        """Raise a 429 if no more requests can be admitted."""
        if self.admitted_count >= self.capacity:
            raise HTTPException(429, "The service is overloaded. Try again shortly.")

    def start_task[T](self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run `work` as an admitted request. Call `check_capacity` first, with no await between."""
        self.admitted_count += 1
        task = asyncio.create_task(work)
        task.add_done_callback(self._release)
        return task

    async def acquire_slot(self, timeout_seconds: float) -> None:
        """Wait for one of `slots`, which the caller must release. Raises a 503 on timeout."""
        if not self.slots.locked():
            await self.slots.acquire()
            return
        try:
            async with asyncio.timeout(timeout_seconds):
                await self.slots.acquire()
        except TimeoutError:
            raise HTTPException(503, "The deadline passed while the request was queued.") from None

    def _release(self, _task: object) -> None:
        self.admitted_count -= 1
