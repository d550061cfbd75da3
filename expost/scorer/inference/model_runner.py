"""The engine that runs a scorer's model in this process."""

import asyncio
import threading
from collections.abc import Sequence
from functools import cached_property, partial

import torch

from expost.scorer.inference.job import Executor, Job
from expost.scorer.inference.packed_executor import PackedExecutor
from expost.scorer.inference.padded_executor import PaddedExecutor
from expost.scorer.inference.scheduler import Scheduler
from expost.scorer.model.scorer_model import ScorerModel
from expost.scorer.tokenization import Window

# Tokens per step. On a CPU, a batch that fits the processor's cache is faster than a larger one.
BATCH_TOKENS = {"cpu": 512, "accelerator": 8192}
# Tokens per step of a concurrent call that did not finish in its first step.
CHUNK_TOKENS = {"cpu": 128, "accelerator": 2048}
STALL_SECONDS = 60.0


class ModelRunner:
    """Implements `Engine` for a model in this process.

    Args:
        network: The model, on its device and in evaluation mode.
        max_length: The most tokens in a window.

    Raises:
        InputError: If the KV cache's budget is invalid, or too small for `max_length` tokens.
    """

    def __init__(self, network: ScorerModel, max_length: int):
        self.model = network.model
        self.is_float32 = network.compute_dtype == torch.float32
        self._device_kind = "cpu" if network.device.type == "cpu" else "accelerator"
        self._executor: Executor = (
            PackedExecutor(network, max_length) if network.packed else PaddedExecutor(network)
        )
        # Not a method: through it, the scheduler would keep the runner in a reference cycle.
        self._run_step = partial(_run_locked_step, threading.Lock(), self._executor)

    def infer(
        self, windows: Sequence[Window], session_ids: Sequence[int] | None = None
    ) -> torch.Tensor:
        """Run `windows` on the calling thread, and return outputs with shape [window, output]."""
        job = self._executor.create_job(windows, session_ids)
        try:
            while job.pending:
                self._run_step([job], BATCH_TOKENS[self._device_kind])
        finally:
            self._executor.free(job.key)
        return job.stack_outputs()

    async def infer_async(
        self, windows: Sequence[Window], session_ids: Sequence[int] | None = None
    ) -> torch.Tensor:
        """Like `infer`, but on the scheduler's thread, batched with concurrent calls."""
        job = self._executor.create_job(windows, session_ids)
        self._scheduler.submit(job)
        try:
            return await asyncio.wrap_future(job.future)
        finally:
            self._executor.free(job.key)

    def free_session(self, session_id: int) -> None:
        """Free the cache pages that only `session_id` uses."""
        self._executor.free(session_id)

    async def is_up(self) -> bool:
        """Return whether the scheduler's current round has run for under `STALL_SECONDS`."""
        return self._scheduler.busy_seconds < STALL_SECONDS

    @cached_property
    def _scheduler(self) -> Scheduler:
        kind, can_interleave = self._device_kind, self._executor.can_interleave
        return Scheduler(self._run_step, can_interleave, BATCH_TOKENS[kind], CHUNK_TOKENS[kind])


def _run_locked_step(
    lock: threading.Lock, executor: Executor, jobs: Sequence[Job], max_tokens: int
) -> None:
    with lock:
        executor.run_step(jobs, max_tokens)
