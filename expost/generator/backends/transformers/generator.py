"""Sample with transformers in this process. Concurrent candidates are decoded as one batch."""

import asyncio
import random
from collections import deque
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import override

import torch

from expost.data.messages import Text
from expost.errors import GeneratorError, get_first_line
from expost.generator.backends.transformers.causal_model import CausalModel
from expost.generator.backends.transformers.decoding import SequenceState, decode
from expost.generator.base import Candidate, Generator, Sampling
from expost.modeling.devices import choose_dtype, select_device
from expost.utils.concurrency import release_openmp_threads

CPU_BATCH_ROWS, GPU_BATCH_ROWS = 128, 1024
CPU_PROMPT_TOKENS = 32_768
# The KV cache's share of free GPU memory. The rest is for activations, logits and a scorer.
CACHE_SHARE = 0.3
# The delay before a batch starts, so that concurrent requests join it.
BATCH_DELAY_SECONDS = 0.002


class TransformersGenerator(Generator):
    """Decodes batches on one worker thread.

    Args:
        model: A Hugging Face name or a directory.
        dtype: "float32", "bfloat16" or "auto".
    """

    def __init__(self, model: str, dtype: str = "auto"):
        self.model = model
        device = select_device()
        self._model = CausalModel(model, choose_dtype(dtype, device))
        self._model.prepare_for_inference(device)
        self._max_batch_rows, self._max_cache_tokens = CPU_BATCH_ROWS, None
        if device.type == "cuda":
            self._max_batch_rows = self.in_flight = GPU_BATCH_ROWS
            cache_bytes = CACHE_SHARE * torch.cuda.mem_get_info(device)[0]
            self._max_cache_tokens = cache_bytes / self._model.cache_bytes_per_token
        self._waiting: deque[SequenceState] = deque()
        self._worker = ThreadPoolExecutor(1, "expost-generator")
        release_openmp_threads()

    @override
    def supports_batch(self, sampling: Sampling) -> bool:
        return True

    @override
    async def sample(self, prompt: Text, n: int, sampling: Sampling) -> list[Candidate]:
        finished: asyncio.Queue[None] = asyncio.Queue()
        sequences = self._submit(
            prompt, n, sampling, finished, lambda sequence: not sequence.is_running
        )
        try:
            for _ in sequences:
                await finished.get()
            return [self._build_candidate(sequence) for sequence in sequences]
        finally:
            for sequence in sequences:
                sequence.aborted = True

    @override
    async def stream(self, prompt: Text, sampling: Sampling) -> AsyncGenerator[Candidate]:
        notifications: asyncio.Queue[None] = asyncio.Queue()
        (sequence,) = self._submit(prompt, 1, sampling, notifications, lambda _: True)
        try:
            while True:
                await notifications.get()
                yield (candidate := self._build_candidate(sequence))
                if candidate.finish_reason:
                    return
        finally:
            sequence.aborted = True

    def _submit(
        self,
        prompt: Text,
        n: int,
        sampling: Sampling,
        notifications: asyncio.Queue[None],
        should_notify: Callable[[SequenceState], bool],
    ) -> list[SequenceState]:
        self.check(sampling)
        loop = asyncio.get_running_loop()

        def notify(sequence: SequenceState) -> None:
            if should_notify(sequence):
                with suppress(RuntimeError):  # The caller's loop has closed.
                    loop.call_soon_threadsafe(notifications.put_nowait, None)

        ids, max_tokens = self._model.encode_prompt(prompt, sampling)
        rngs = (random.Random(sampling.offset_seed(i).seed) for i in range(n))
        sequences = [SequenceState(tuple(ids), max_tokens, sampling, rng, notify) for rng in rngs]
        self._waiting.extend(sequences)
        loop.call_later(BATCH_DELAY_SECONDS, self._worker.submit, self._decode_waiting)
        return sequences

    def _build_candidate(self, sequence: SequenceState) -> Candidate:
        # torch reports device and allocation failures with these types. Any other is a defect.
        if isinstance(sequence.error, RuntimeError | MemoryError):
            raise GeneratorError(
                f"{self.model} failed: {get_first_line(sequence.error)}"
            ) from sequence.error
        if sequence.error:
            raise sequence.error
        finish_reason, tokens = sequence.finish_reason, sequence.tokens[:]
        return Candidate(
            self._model.decode(tokens), len(tokens), finish_reason, len(sequence.prompt)
        )

    def _decode_waiting(self) -> None:
        while batch := self._take_batch():
            try:
                decode(self._model.network, batch, self._model.end_tokens)
            except Exception as error:  # `_build_candidate` raises it in the caller's task.
                for sequence in batch:
                    if sequence.is_running:
                        sequence.error, sequence.finish_reason = error, "error"
                        sequence.on_token(sequence)
        release_openmp_threads()

    def _take_batch(self) -> list[SequenceState]:
        batch: list[SequenceState] = []
        max_prompt_length = max_completion_length = 0
        while self._waiting and len(batch) < self._max_batch_rows:
            max_prompt_length = max(max_prompt_length, len(self._waiting[0].prompt))
            if self._max_cache_tokens:
                max_completion_length = max(max_completion_length, self._waiting[0].max_tokens)
            token_count = (max_prompt_length + max_completion_length) * (len(batch) + 1)
            if batch and token_count > (self._max_cache_tokens or CPU_PROMPT_TOKENS):
                break
            if (sequence := self._waiting.popleft()).is_running:
                batch.append(sequence)
        return batch
