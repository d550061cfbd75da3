"""vLLM in this process."""

import json
import os
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Any, override

from expost.data.messages import Text
from expost.errors import GeneratorError, InputError, get_first_line, make_missing_extra_error
from expost.generator.backends.aborts import ABORT, normalize_finish_reason, redraw_aborted
from expost.generator.base import Candidate, Generator, Sampling
from expost.generator.chat_template import encode_prompt

# The scorer needs memory on the same GPU.
DEFAULT_OPTIONS = {"gpu_memory_utilization": 0.7, "load_format": "safetensors"}


def configure_vllm_environment() -> None:
    """Set vLLM's logging and turn off its telemetry. Call this before importing it."""
    # vLLM logs to stdout, where our results go.
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")


class VllmGenerator(Generator):
    """Samples with vLLM's asynchronous engine.

    Args:
        model: A model's name or directory.
        **options: vLLM's engine arguments. They override the JSON in EXPOST_VLLM_OPTIONS.
    """

    def __init__(self, model: str, **options: Any):
        configure_vllm_environment()
        try:
            from vllm import AsyncEngineArgs
            from vllm.v1.engine.async_llm import AsyncLLM
        except ModuleNotFoundError:
            raise make_missing_extra_error("vllm") from None
        self.model = model
        try:
            options = DEFAULT_OPTIONS | json.loads(os.getenv("EXPOST_VLLM_OPTIONS", "{}")) | options
            arguments = AsyncEngineArgs(model=model, disable_log_stats=True, **options)
        except (TypeError, ValueError, OSError) as error:
            raise InputError(f"vLLM's options: {get_first_line(error)}") from None
        try:
            self._engine = AsyncLLM.from_engine_args(arguments)
        except (RuntimeError, ValueError, OSError) as error:
            raise GeneratorError(f"vLLM can't start {model}: {get_first_line(error)}") from error

    @override
    async def sample(self, prompt: Text, n: int, sampling: Sampling) -> list[Candidate]:
        candidates = await super().sample(prompt, n, sampling)
        return await redraw_aborted(
            candidates, lambda index: self._sample_one(prompt, sampling.offset_seed(index))
        )

    @override
    async def stream(self, prompt: Text, sampling: Sampling) -> AsyncGenerator[Candidate]:
        from vllm import SamplingParams
        from vllm.inputs import tokens_input
        from vllm.v1.engine.exceptions import EngineDeadError, EngineGenerateError

        self.check(sampling)
        context_length = self._engine.model_config.max_model_len
        ids, max_tokens = encode_prompt(
            self._engine.get_tokenizer(), prompt, sampling, context_length
        )
        params = SamplingParams(
            **sampling.model_dump(exclude={"extra"}) | {"max_tokens": max_tokens}
        )
        updates = self._engine.generate(tokens_input(ids), params, uuid.uuid4().hex)
        candidate = Candidate("", 0, None, len(ids))
        try:
            async with aclosing(updates):
                async for update in updates:
                    (output,) = update.outputs
                    reason = output.finish_reason and normalize_finish_reason(output.finish_reason)
                    candidate = Candidate(output.text, len(output.token_ids), reason, len(ids))
                    yield candidate
        except (EngineDeadError, EngineGenerateError) as error:
            raise GeneratorError(f"vLLM failed: {get_first_line(error)}") from error
        if candidate.finish_reason is None:
            yield replace(candidate, finish_reason=ABORT)

    @override
    async def is_up(self) -> bool:
        return not self._engine.errored

    @override
    async def close(self) -> None:
        self._engine.shutdown()
