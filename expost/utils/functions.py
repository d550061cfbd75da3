"""A user's own Python function, named in a settings file."""

import hashlib
import importlib
import importlib.util
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from expost.errors import InputError, get_first_line


@dataclass(frozen=True)
class LoadedFunction:
    """A function, with the source that was executed to define it.

    Attributes:
        function: The callable.
        path: The named file or module's source file. None for a compiled module.
        source: The content of `path` that was executed.
        digest: Covers `source`, and the defining file if `source` only imports the function.
    """

    function: Callable[..., Any]
    path: Path | None
    source: bytes
    digest: str


def load_function(spec: str) -> Callable[..., Any]:
    """Return the function that `spec` names. See `load_function_with_source`."""
    return load_function_with_source(spec).function


def load_function_with_source(spec: str) -> LoadedFunction:
    """Execute the current source of a file or module, bypassing the import and bytecode caches.

    Args:
        spec: `FILE.py:FUNCTION` or `MODULE:FUNCTION`.

    Raises:
        InputError: The source is missing, raises, exits, or defines no such callable.
    """
    location, _, name = spec.rpartition(":")
    try:
        module, path, source = _load_module(location)
        function = getattr(module, name)
        if not callable(function):
            raise TypeError(f"{name} is not callable")
    except BaseException as error:
        if is_user_interrupt(error):
            raise
        raise InputError(
            f"can't load {spec} ({type(error).__name__}: {get_first_line(error)}). "
            "Write FILE.py:FUNCTION or MODULE:FUNCTION"
        ) from None
    code = getattr(function, "__code__", None)
    imported_source = b""
    if code and code.co_filename != str(path):
        imported_source = _read_imported_source(code.co_filename)
    digest = hashlib.sha256(source + imported_source).hexdigest()
    return LoadedFunction(function, path, source, digest)


def is_user_interrupt(error: BaseException) -> bool:
    """Return whether `error` is Ctrl-C, which Python raises only on the main thread."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    return is_main_thread and isinstance(error, KeyboardInterrupt)


def compute_source_digest(function: Callable[..., Any]) -> str:
    """Return a digest of the content of the file that defines `function`."""
    code = getattr(function, "__code__", None)
    return hashlib.sha256(Path(code.co_filename).read_bytes() if code else b"").hexdigest()


def _load_module(location: str) -> tuple[ModuleType, Path | None, bytes]:
    if location.endswith(".py"):
        path = Path(location)
        module = ModuleType(f"expost_user_{hashlib.sha256(bytes(path)).hexdigest()[:16]}")
        module.__file__ = location
    else:
        importlib.invalidate_caches()
        module_spec = importlib.util.find_spec(location)
        if module_spec is None or not Path(module_spec.origin or "").match("*.py"):
            return importlib.import_module(location), None, b""
        path = Path(str(module_spec.origin))
        module = importlib.util.module_from_spec(module_spec)
    source = path.read_bytes()
    # Dataclasses and typing look up the executing module by name.
    previous_module = sys.modules.get(module.__name__)
    sys.modules[module.__name__] = module
    try:
        exec(compile(source, str(path), "exec"), module.__dict__)
    except BaseException:
        sys.modules.pop(module.__name__, None)
        raise
    finally:
        if previous_module is not None:
            sys.modules[module.__name__] = previous_module
    return module, path, source


@cache
def _read_imported_source(filename: str) -> bytes:
    """Cached, because an indirectly imported module is executed once per process."""
    path = Path(filename)
    return path.read_bytes() if path.is_file() else b""
