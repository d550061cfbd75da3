"""The service's reads from the log, which never wait for the writer thread."""

from collections.abc import Callable
from typing import Any

from expost.decision_log.records import Record
from expost.decision_log.store import complete_record, require_record
from expost.decision_log.writer import LogWriter, call_with_timeout
from expost.utils.concurrency import DaemonWorker

# With the writer's, this many connections fit SQLAlchemy's default pool.
READER_THREAD_COUNT = 4


class LogReader:
    """Runs reads on their own threads and connections. Each raises `LogError` on a timeout.

    Args:
        writer: Supplies the store, and the records that are not yet committed.
        thread_count: How many reads can run at once.
    """

    def __init__(self, writer: LogWriter, thread_count: int = READER_THREAD_COUNT):
        self._writer, self._store = writer, writer.store
        self._workers = [DaemonWorker("expost-log-read") for _ in range(thread_count)]

    async def get_record(self, decision_id: str, caller: str | None = None) -> Record:
        """Like `DecisionLog.get_record`, but includes the writer's buffer."""
        # A record leaves the buffer only after its commit, so this order can't miss it.
        if record := self._writer.get_unwritten(decision_id):
            return require_record(complete_record(record), decision_id, caller)
        return await self.call(self._store.get_record, decision_id, caller)

    async def call[T](self, work: Callable[..., T], *arguments: Any) -> T:
        """Return `work(*arguments)`, which reads the store, from the least busy thread."""
        worker = min(self._workers, key=lambda worker: worker.busy_seconds)
        return await call_with_timeout(worker, self._store, work, *arguments)
