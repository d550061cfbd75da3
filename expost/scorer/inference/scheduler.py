"""Share one model among concurrent jobs, fairly by tokens."""

import threading
from collections import deque
from collections.abc import Callable, Sequence

from expost.scorer.inference.job import Job
from expost.utils.concurrency import DaemonWorker, release_openmp_threads


class Scheduler:
    """Runs jobs on a thread of its own, in rounds of two steps.

    The first step batches the jobs that have just arrived. A job that it leaves unfinished is
    suspended. The second step runs one chunk of the suspended job whose turn it is. So a new job
    waits for at most one chunk, however many large jobs there are, and no job starves.

    Args:
        run_step: Advances jobs by a number of tokens, as `Executor.run_step` does.
        can_interleave: As `Executor.can_interleave`.
        batch_tokens: The tokens in a step of new jobs.
        chunk_tokens: The tokens in a step of a suspended job.
    """

    def __init__(
        self,
        run_step: Callable[[Sequence[Job], int], None],
        can_interleave: Callable[[Sequence[Job]], bool],
        batch_tokens: int,
        chunk_tokens: int,
    ):
        self._run_step, self._can_interleave = run_step, can_interleave
        self._batch_tokens, self._chunk_tokens = batch_tokens, chunk_tokens
        self._worker = DaemonWorker("expost-scorer")
        # Guards `_arrivals` and `_is_running`. Only the worker uses the other queues.
        self._lock = threading.Lock()
        self._arrivals: list[Job] = []
        self._is_running = False
        self._waiting: list[Job] = []
        self._suspended: deque[Job] = deque()

    @property
    def busy_seconds(self) -> float:
        """How long the current round has run, or 0 if idle."""
        return self._worker.busy_seconds

    def submit(self, job: Job) -> None:
        """Queue `job`. Its future receives its outputs or its error."""
        with self._lock:
            self._arrivals.append(job)
            if not self._is_running:
                self._is_running = True
                self._worker.submit(self._run_round)

    def _run_round(self) -> None:
        with self._lock:
            self._waiting += self._arrivals
            self._arrivals = []
        waiting = [job for job in self._waiting if not job.future.done()]
        if waiting:
            self._advance(waiting, self._batch_tokens)
        self._waiting = [job for job in waiting if not job.is_started]
        self._suspended += [job for job in waiting if job.is_started]
        self._suspended = deque(job for job in self._suspended if not job.future.done())
        if self._suspended:
            self._run_chunk()
        with self._lock:
            self._is_running = bool(self._arrivals or self._waiting or self._suspended)
            if self._is_running:
                self._worker.submit(self._run_round)
                return
        release_openmp_threads()

    def _run_chunk(self) -> None:
        job = self._suspended[0]
        pending_count = len(job.pending)
        self._advance([job], self._chunk_tokens)
        if job.future.done():
            self._suspended.popleft()
        # If the partial windows don't all fit in the cache, taking turns might finish none.
        elif len(job.pending) < pending_count or self._can_interleave(self._suspended):
            self._suspended.rotate(-1)

    def _advance(self, jobs: list[Job], max_tokens: int) -> None:
        """Run one step, and resolve the futures of the jobs that it finishes or fails."""
        try:
            self._run_step(jobs, max_tokens)
        except Exception as error:
            if len(jobs) > 1:
                # One job's fault must not fail the others.
                for job in jobs:
                    self._advance([job], max_tokens)
            elif jobs[0].future.set_running_or_notify_cancel():
                jobs[0].future.set_exception(error)
            return
        for job in jobs:
            if not job.pending and job.future.set_running_or_notify_cancel():
                job.future.set_result(job.stack_outputs())
