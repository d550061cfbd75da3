"""A scorer directory, which is loaded again whenever it is replaced."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self

from expost.errors import ExpostError, get_first_line
from expost.router.policy.compiled import NO_SCORER
from expost.router.router import Router
from expost.scorer.manifest import FILE_NAME
from expost.utils.concurrency import run_in_daemon_thread

if TYPE_CHECKING:
    from expost.scorer.scorer import Scorer

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25
LOAD_TIMEOUT_SECONDS = 1800
MIN_RETRY_SECONDS, MAX_RETRY_SECONDS = 2, 300
# Other files in the directory, such as a decision log, don't cause a reload.
WATCHED_PATTERNS = (FILE_NAME, "config.json", "*.safetensors*", "tokenizer*")

# transformers changes global state while it loads a model.
LOAD_LOCK = threading.Lock()

# By file name: inode, change time and size.
Signature = dict[str, tuple[int, int, int]]


class LoadedScorer:
    """A scorer and its router. The scorer is closed when the last reference is released.

    The creator holds the first reference.
    """

    def __init__(self, scorer: Scorer | None, router: Router):
        self.scorer, self.router = scorer, router
        self.version = scorer.fingerprint if scorer else NO_SCORER
        self._reference_count = 1

    def acquire(self) -> None:
        """Add a reference."""
        self._reference_count += 1

    def release(self) -> None:
        """Remove a reference."""
        self._reference_count -= 1
        if self.scorer and not self._reference_count:
            self.scorer.close()
            log.info("The scorer %s is closed.", self.version)

    @contextmanager
    def hold(self) -> Iterator[Self]:
        """Keep the scorer open for the duration of the block."""
        self.acquire()
        try:
            yield self
        finally:
            self.release()


class ScorerStore:
    """The newest scorer in a directory that has loaded and passed its probes.

    Args:
        directory: The directory to watch, or None for a service without a scorer.
        load_scorer: Loads the directory. It blocks, and raises for a broken scorer.
        create_router: Returns the router for a scorer.

    Attributes:
        latest: The newest valid scorer. A policy may still be bound to an earlier one.
        error: Why the directory's present contents are not `latest`, or None.
    """

    def __init__(
        self,
        directory: Path | None,
        load_scorer: Callable[[Path], Scorer],
        create_router: Callable[[Scorer | None], Router],
    ):
        self.directory = directory
        self._load_scorer, self._create_router = load_scorer, create_router
        self._attempted_signature = self._read_signature()
        self._retry_time, self._retry_seconds = math.inf, MIN_RETRY_SECONDS
        self.error: str | None = None
        self.latest = self._load()

    async def run_reload_loop(self) -> None:
        """Reload whenever the files have changed and then stayed the same for one poll."""
        signature = self._read_signature()
        while True:
            await asyncio.sleep(POLL_SECONDS)
            previous_signature, signature = signature, self._read_signature()
            if signature != previous_signature:
                self._retry_seconds = MIN_RETRY_SECONDS
            elif signature != self._attempted_signature or time.monotonic() >= self._retry_time:
                await self._reload()
                self._attempted_signature = signature

    def _read_signature(self) -> Signature:
        signature: Signature = {}
        if self.directory is None:
            return signature
        with suppress(OSError):
            for pattern in WATCHED_PATTERNS:
                for path in self.directory.glob(pattern):
                    status = path.stat()
                    signature[path.name] = status.st_ino, status.st_ctime_ns, status.st_size
        return signature

    def _load(self) -> LoadedScorer:
        with LOAD_LOCK:
            scorer = self._load_scorer(self.directory) if self.directory else None
        return LoadedScorer(scorer, self._create_router(scorer))

    async def _reload(self) -> None:
        self._retry_time = math.inf
        try:
            async with asyncio.timeout(LOAD_TIMEOUT_SECONDS):
                loaded = await run_in_daemon_thread(self._load)
        except Exception as error:
            self._report_error(error)
            # The cause can be outside the directory: lack of memory, or a pooling server.
            if not isinstance(error, TimeoutError):
                self._retry_time = time.monotonic() + self._retry_seconds
                self._retry_seconds = min(2 * self._retry_seconds, MAX_RETRY_SECONDS)
            return
        log.info("%s now holds the scorer %s.", self.directory, loaded.version)
        previous, self.latest, self.error = self.latest, loaded, None
        previous.release()

    def _report_error(self, error: Exception) -> None:
        message = str(error)
        if not isinstance(error, ExpostError):
            cause = f"{type(error).__name__}: {get_first_line(error)}"
            message = f"{self.directory}: loading raised {cause}"
        if message != self.error:
            log.error("The scorer was not replaced, and stays in force. %s", message)
        self.error = message
