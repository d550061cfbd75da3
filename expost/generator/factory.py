"""Create a generator from the value of `--generator`, or from a function."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from expost.errors import InputError
from expost.generator.backends.function import FunctionGenerator
from expost.generator.base import KEY_VARIABLE, Generator
from expost.utils.concurrency import run_sync
from expost.utils.functions import load_function

GeneratorSpec = str | Path | Generator | Callable[..., Any]


def is_url(spec: str) -> bool:
    """Return whether `spec` names a server."""
    return spec.lower().startswith(("http://", "https://"))


def is_function_spec(spec: str) -> bool:
    """Return whether `spec` has the form `FILE.py:FUNCTION`."""
    return not is_url(spec) and bool(re.search(r"\.py:\w+$", spec))


def open_generator(
    spec: GeneratorSpec,
    model: str | None = None,
    *,
    key: str | None = None,
    key_variable: str = KEY_VARIABLE,
) -> Generator:
    """Connect to a server, load a model in this process, or wrap a function.

    Args:
        spec: A URL ending in /v1, `vllm:MODEL`, a model's name or directory, a function or
            `FILE.py:FUNCTION` (see `FunctionGenerator`), or a generator, which is returned.
        model: Selects one of a server's models, or names a function's model.
        key: The server's API key, or "" for none.
        key_variable: The environment variable that holds the key if `key` is None. By default,
            EXPOST_GENERATOR_KEY.

    Raises:
        InputError: `spec` or `model` is invalid.
        GeneratorError: The server is unreachable, or the engine can't start.
    """
    if isinstance(spec, Generator):
        return spec
    if callable(spec):
        return FunctionGenerator(spec, model)
    spec = os.fspath(spec)
    if is_function_spec(spec):
        return FunctionGenerator(load_function(spec), model)
    if is_url(spec):
        from expost.generator.backends.openai.server import ServerGenerator

        return ServerGenerator.connect(spec, model, key, key_variable)
    if model is not None:
        raise InputError(f"--model chooses among a server's models, and {spec} is no URL.")
    if spec.startswith("vllm:"):
        from expost.generator.backends.vllm_engine import VllmGenerator

        return VllmGenerator(spec.removeprefix("vllm:"))
    from expost.generator.backends.transformers.generator import TransformersGenerator

    return TransformersGenerator(spec)


@contextmanager
def generator_context(
    spec: GeneratorSpec, model: str | None = None, *, key_variable: str = KEY_VARIABLE
) -> Iterator[Generator]:
    """Yield the result of `open_generator`. On exit, close it unless it is `spec` itself."""
    generator = open_generator(spec, model, key_variable=key_variable)
    try:
        yield generator
    finally:
        if generator is not spec:
            run_sync(generator.close())
