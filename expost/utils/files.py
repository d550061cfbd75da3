"""Atomic writes of files and directories."""

import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from expost.errors import InputError


def _make_temporary_path(path: Path) -> Path:
    """Return a random hidden path next to `path`, creating the parent directory."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}")


@contextmanager
def open_atomic(path: Path, mode: int = 0o666) -> Iterator[TextIO]:
    """Yield a temporary UTF-8 file with permissions `mode` that replaces `path` on success."""
    temporary_path = _make_temporary_path(path)
    try:
        descriptor = os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        with open(descriptor, "w", encoding="utf-8") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically."""
    with open_atomic(path) as file:
        file.write(text)


@contextmanager
def create_atomic_directory(path: Path, owned_patterns: Sequence[str]) -> Iterator[Path]:
    """Yield a temporary directory that replaces `path` on success.

    Existing entries of `path` are preserved, unless they match a glob in `owned_patterns` or the
    new directory has an entry of the same name.
    """
    path = path.resolve()
    temporary_path, backup_path = _make_temporary_path(path), _make_temporary_path(path)
    temporary_path.mkdir()
    try:
        yield temporary_path
        # safetensors creates files with mode 0600, but a service often runs as another user.
        for file in temporary_path.glob("*.safetensors"):
            file.chmod(temporary_path.stat().st_mode & 0o666)
        if path.exists():

            def list_replaced_entries(directory: str, names: list[str]) -> list[str]:
                stale = shutil.ignore_patterns(*owned_patterns)(directory, names)
                return [*stale, *os.listdir(temporary_path)] if Path(directory) == path else []

            shutil.copytree(
                path,
                temporary_path,
                symlinks=True,
                ignore=list_replaced_entries,
                dirs_exist_ok=True,
            )
            path.rename(backup_path)
        temporary_path.rename(path)
        shutil.rmtree(backup_path, ignore_errors=True)
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)


def check_replaceable(path: Path, manifest_name: str) -> None:
    """Raise `InputError` unless `path` is absent, empty, or contains `manifest_name`."""
    if not path.exists() or (path / manifest_name).is_file():
        return
    if path.is_file() or any(path.iterdir()):
        raise InputError(f"{path} already holds something else. Choose a new or empty directory.")
