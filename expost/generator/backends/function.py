"""A user's Python function as a generator."""

import inspect
import traceback
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, override

from expost.data.messages import Text
from expost.errors import GeneratorError, InputError
from expost.generator.backends.openai.allowlist import PARSE_ERRORS, filter_completion
from expost.generator.base import Candidate, Generator, Sampling
from expost.utils.concurrency import run_in_daemon_thread

SETTING_NAMES = ("temperature", "top_p", "top_k", "max_tokens", "seed")
MAX_CONCURRENT_CALLS = 16


class FunctionGenerator(Generator):
    """Calls `function(prompt)` once per candidate. A synchronous function runs on a thread.

    Args:
        function: Returns, or resolves to, a string, a chat message or a `Candidate`. It also
            receives each sampling setting and request field that it names as a parameter, or
            all of them if it takes `**kwargs`.
        model: The name that pools and certificates record. The default is the function's name.

    Raises:
        InputError: If `function` can't be called with a prompt and the sampling settings.
    """

    in_flight = MAX_CONCURRENT_CALLS

    def __init__(self, function: Callable[..., Any], model: str | None = None):
        self.model = model or getattr(function, "__name__", type(function).__name__)
        self._function = function
        self._is_async = inspect.iscoroutinefunction(function)
        signature = inspect.signature(function)
        parameters = list(signature.parameters.values())
        self._takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
        self._parameter_names = {parameter.name for parameter in parameters[1:]}
        try:
            signature.bind("", **self._select_arguments(Sampling()))
        except TypeError as error:
            raise InputError(
                f"the generator function {self.model} must take a prompt, and may take "
                f"{', '.join(SETTING_NAMES)}: {error}."
            ) from None

    @override
    def check(self, sampling: Sampling) -> None:
        unsupported = sampling.effective_extra.keys() - self._select_arguments(sampling).keys()
        if unsupported:
            raise InputError(
                f"the generator function {self.model} has no parameter {min(unsupported)!r}."
            )

    @override
    async def stream(self, prompt: Text, sampling: Sampling) -> AsyncGenerator[Candidate]:
        self.check(sampling)
        call = partial(self._function, prompt, **self._select_arguments(sampling))
        try:
            result = call() if self._is_async else await run_in_daemon_thread(call)
            if inspect.isawaitable(result):
                result = await result
        except Exception as error:
            # The error's message could quote unscored text, so only its origin is given.
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise GeneratorError(
                f"the generator function {self.model} raised {type(error).__name__} in "
                f"{frame.name}, line {frame.lineno}."
            ) from error
        yield self._build_candidate(result)

    def _select_arguments(self, sampling: Sampling) -> dict[str, Any]:
        arguments = {name: getattr(sampling, name) for name in SETTING_NAMES}
        arguments |= sampling.effective_extra
        if self._takes_all:
            return arguments
        return {name: value for name, value in arguments.items() if name in self._parameter_names}

    def _build_candidate(self, result: Any) -> Candidate:
        if isinstance(result, Candidate):
            return replace(result, finish_reason=result.finish_reason or "stop")
        if isinstance(result, str):
            return Candidate(result, finish_reason="stop")
        if isinstance(result, dict) and not result.keys().isdisjoint(("content", "tool_calls")):
            with suppress(*PARSE_ERRORS):
                finish_reason = "tool_calls" if result.get("tool_calls") else "stop"
                return Candidate(filter_completion(result), finish_reason=finish_reason)
        raise GeneratorError(
            f"the generator function {self.model} returned {type(result).__name__}; expected a "
            "string, a chat message or a Candidate."
        )
