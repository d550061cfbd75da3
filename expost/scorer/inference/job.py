"""One call to an in-process engine, and the interface that executes it in steps."""

from collections import deque
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from typing import Protocol

import torch

from expost.scorer.tokenization import Window


class Job:
    """The windows of one call, with the outputs that have been computed so far.

    Attributes:
        pending: The indices of the windows without an output, in the order of execution.
        is_started: Whether a step has worked on this job.
        key: Identifies the job to a cache, without keeping its windows alive.
        future: Receives the outputs of a scheduled job. Cancelling it drops the job.
    """

    def __init__(
        self, windows: Sequence[Window], session_ids: Sequence[int] | None, order: Sequence[int]
    ):
        self.windows, self.session_ids = windows, session_ids
        self.pending = deque(order)
        self.is_started = False
        self.key = object()
        self.future: Future[torch.Tensor] = Future()
        self._outputs: dict[int, torch.Tensor] = {}

    def record_output(self, index: int, output: torch.Tensor) -> None:
        """Store the output of the window `index`, and remove it from `pending`."""
        self.pending.remove(index)
        self._outputs[index] = output

    def stack_outputs(self) -> torch.Tensor:
        """Return the outputs of a finished job, with shape [window, output]."""
        return torch.stack([self._outputs[index] for index in range(len(self.windows))])


class Executor(Protocol):
    """Runs jobs on a model, a bounded number of tokens at a time."""

    def create_job(self, windows: Sequence[Window], session_ids: Sequence[int] | None) -> Job:
        """Return a job with `windows` in the order that suits this executor."""

    def run_step(self, jobs: Sequence[Job], max_tokens: int) -> None:
        """Advance `jobs`, in order, by about `max_tokens` in all. The first always advances.

        If this raises, the jobs stay valid, and can be run again.
        """

    def can_interleave(self, jobs: Sequence[Job]) -> bool:
        """Return whether `jobs` can alternate without evicting each other's partial windows."""

    def free(self, owner: Hashable) -> None:
        """Release what is cached for a session id or `Job.key`. This never blocks."""
