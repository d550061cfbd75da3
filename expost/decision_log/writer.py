"""The service's writes to the log. Decisions other than escalations are written in batches."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from expost.decision_log.records import Record
from expost.decision_log.spill import BATCH_RECORDS, SpillFiles
from expost.decision_log.store import DecisionLog
from expost.errors import LogError
from expost.utils.concurrency import DaemonWorker

log = logging.getLogger(__name__)

FLUSH_SECONDS = 0.05
CALL_TIMEOUT_SECONDS = 4.0
MAX_UNWRITTEN = 10_000


async def call_with_timeout[T](
    worker: DaemonWorker, store: DecisionLog, work: Callable[..., T], *arguments: Any
) -> T:
    """Return `work(*arguments)`, a call to `store` that runs on `worker`.

    Raises:
        LogError: This call, or the one that occupies `worker`, exceeds `CALL_TIMEOUT_SECONDS`.
    """
    try:
        if worker.busy_seconds > CALL_TIMEOUT_SECONDS:
            raise TimeoutError
        async with asyncio.timeout(CALL_TIMEOUT_SECONDS):
            return await asyncio.wrap_future(worker.submit(work, *arguments))
    except TimeoutError:
        raise LogError(
            f"the decision log {store.name} didn't respond in {CALL_TIMEOUT_SECONDS:g} s."
        ) from None


class LogWriter:
    """Runs writes in order on one thread, with a timeout.

    Args:
        store: The decision log. Its spill files are ingested now.
        spill_directory: Where unwritten decisions go at shutdown. See `SpillFiles`.
    """

    def __init__(self, store: DecisionLog, spill_directory: Path | None = None):
        self.store = store
        self.is_failing = False
        # By id. A record stays until it is committed, so that a hung write can't lose it.
        self._unwritten: dict[str, Record] = {}
        # One thread, so that an update follows the insert of its record.
        self._worker = DaemonWorker("expost-log")
        self._spill_files = SpillFiles(store, spill_directory)
        self._spill_files.ingest()

    def append(self, record: Record) -> None:
        """Buffer `record` for the next batch.

        Raises:
            LogError: The buffer is full.
        """
        if len(self._unwritten) >= MAX_UNWRITTEN:
            raise LogError(f"the decision log is too far behind ({MAX_UNWRITTEN:,} records).")
        self._unwritten[record["id"]] = record

    def get_unwritten(self, decision_id: str) -> Record | None:
        """Return the buffered record with `decision_id`. None if it is committed or unknown."""
        return self._unwritten.get(decision_id)

    async def call[T](self, work: Callable[..., T], *arguments: Any) -> T:
        """Flush the buffer, then return `work(*arguments)`.

        Raises:
            LogError: The database failed or timed out. Work that hasn't started is dropped.
        """
        is_abandoned = False

        def flush_then_work() -> T:
            self._flush()
            if is_abandoned:
                raise LogError("the call was abandoned.")
            return work(*arguments)

        try:
            return await call_with_timeout(self._worker, self.store, flush_then_work)
        finally:
            is_abandoned = True

    async def is_up(self) -> bool:
        """Return whether the database accepts writes now."""
        try:
            await self.call(self.store.check_writable)
        except LogError:
            return False
        return True

    async def keep_flushing(self) -> None:
        """Write the buffer periodically, until cancelled."""
        while True:
            await asyncio.sleep(1 if self.is_failing else FLUSH_SECONDS)
            if self._unwritten:
                with suppress(LogError):
                    await self.call(lambda: None)

    async def close(self) -> None:
        """Flush or spill the buffer. If both fail, the records stay buffered."""
        with suppress(LogError):
            await self.call(self.store.engine.dispose)
        with suppress(LogError):
            self.spill()

    def spill(self) -> None:
        """Move any buffered records to a spill file.

        Raises:
            LogError: The file can't be written.
        """
        if records := list(self._unwritten.values()):
            self._spill_files.write(records)
            self._unwritten.clear()

    def _flush(self) -> None:
        records = list(self._unwritten.values())
        for batch in itertools.batched(records, BATCH_RECORDS, strict=False):
            try:
                (self.store.append_missing if self.is_failing else self.store.append)(batch)
            except LogError as error:
                if not self.is_failing:
                    log.error("%s. Decisions wait in memory until it works again.", error)
                self.is_failing = True
                raise
            self.is_failing = False
            for record in batch:
                self._unwritten.pop(record["id"], None)
