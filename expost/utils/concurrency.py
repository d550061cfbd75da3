"""Worker threads, a background event loop, and concurrent iteration."""

import asyncio
import ctypes
import os
import sys
import threading
import time
from collections import deque
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
)
from concurrent.futures import Future
from functools import cache
from queue import SimpleQueue
from typing import Any
from weakref import finalize

# Bounds the results that `map_ordered` holds while an earlier awaitable is still running.
MAX_BUFFERED_PER_SLOT = 16


class DaemonWorker:
    """Runs calls in order on one thread. Unlike an executor's, a hung call can't block exit."""

    def __init__(self, name: str):
        self._queue: SimpleQueue[Any] = SimpleQueue()
        # Holds the start time of the running call. The thread has no reference to `self`.
        self._start_times: list[float] = []
        arguments = self._queue, self._start_times
        threading.Thread(target=_run_queue, args=arguments, name=name, daemon=True).start()
        finalize(self, self._queue.put, None).atexit = False

    @property
    def busy_seconds(self) -> float:
        """How long the current call has run, or 0 if idle."""
        now = time.monotonic()
        return now - min(self._start_times.copy(), default=now)

    def submit[T](self, work: Callable[..., T], *arguments: Any) -> Future[T]:
        """Queue `work(*arguments)`. Cancelling the future before it starts drops the call."""
        future: Future[T] = Future()
        self._queue.put((future, work, arguments))
        return future


def _run_queue(queue: SimpleQueue[Any], start_times: list[float]) -> None:
    while call := queue.get():
        start_times.append(time.monotonic())
        _run_call(*call)
        start_times.clear()
        del call


def _run_call(future: Future[Any], work: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(work(*arguments))
    except Exception as error:
        future.set_exception(error)
    except BaseException as error:
        # Raised in a task, SystemExit would stop the event loop.
        future.set_exception(RuntimeError(f"the call raised {error!r}"))


async def run_in_daemon_thread[T](work: Callable[..., T], *arguments: Any) -> T:
    """Like `asyncio.to_thread`, but a hung call blocks neither a shared pool nor exit."""
    return await asyncio.wrap_future(DaemonWorker("expost-call").submit(work, *arguments))


@cache
def _get_background_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="expost", daemon=True).start()
    return loop


@cache
def _get_openmp_library() -> Any:
    try:
        return ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    except OSError, AttributeError:
        return None


def release_openmp_threads() -> None:
    """Stop this thread's idle OpenMP workers, before another thread runs a model.

    With more workers than cores, GNU OpenMP puts them to sleep after every operation, which halves
    the speed of decoding on a CPU.
    """
    if "torch" in sys.modules and (library := _get_openmp_library()):
        library.omp_pause_resource_all(1)


def submit_coroutine[T](work: Coroutine[Any, Any, T]) -> Future[T]:
    """Start `work` on the background event loop. Cancelling the future cancels it."""
    return asyncio.run_coroutine_threadsafe(work, _get_background_loop())


def run_sync[T](work: Coroutine[Any, Any, T]) -> T:
    """Block on a coroutine. Unlike `asyncio.run`, this keeps connections and works in notebooks."""
    release_openmp_threads()
    future = submit_coroutine(work)
    try:
        return future.result()
    finally:
        future.cancel()


def iterate_sync[T](items: AsyncIterator[T]) -> Iterator[T]:
    """Iterate over `items` from synchronous code, on the background event loop."""

    async def read_next() -> list[T]:
        async for item in items:
            return [item]
        return []

    while items_read := run_sync(read_next()):
        yield items_read[0]


async def gather_or_cancel[T](awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but one failure cancels the rest."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def map_ordered[T](awaitables: Iterable[Awaitable[T]], limit: int) -> AsyncGenerator[T]:
    """Yield the results in input order, keeping up to `limit` of `awaitables` running."""
    started: deque[asyncio.Future[T]] = deque()
    slots = asyncio.Semaphore(limit)
    try:
        for awaitable in awaitables:
            started.append(asyncio.ensure_future(awaitable))
            started[-1].add_done_callback(lambda _: slots.release())
            await slots.acquire()
            # Wait for a free slot before the next awaitable is created.
            if slots.locked():
                async with slots:
                    pass
            while started and (started[0].done() or len(started) > MAX_BUFFERED_PER_SLOT * limit):
                yield await started.popleft()
        while started:
            yield await started.popleft()
    finally:
        for task in started:
            if not task.cancel() and not task.cancelled():
                task.exception()  # Prevents the "exception was never retrieved" warning.
