"""Verdicts that have been paid for, so that a job resumes wherever its output goes."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from expost.errors import InputError
from expost.reporting.results import compute_digest


def get_default_cache_directory() -> Path:
    """Return `expost/verdicts` in the user's cache directory."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "expost" / "verdicts"


class VerdictCache:
    """An append-only file of one judge's labels. It holds digests and numbers, and no text.

    Args:
        directory: Holds a file for each judge.
        judge_identity: Values that change if the judge does.
        max_tokens: The limit on a reply. An unreadable verdict is reused only under the same limit.

    Attributes:
        labels: The stored labels by the digest of their request. None is an unreadable verdict.

    Raises:
        InputError: If `directory` is not writable.
    """

    def __init__(self, directory: Path, judge_identity: Any, max_tokens: int):
        self.labels: dict[str, float | None] = {}
        self._path = directory / f"{compute_digest(judge_identity)}.jsonl"
        self._max_tokens = max_tokens
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._path.open("ab+") as file:
                file.seek(0)
                for line in file:
                    self._load_line(line)
        except OSError as error:
            raise InputError(
                f"can't keep verdicts in {directory} ({error.strerror}). Pass --cache DIRECTORY, "
                "or --no-cache."
            ) from None

    def _load_line(self, line: bytes) -> None:
        # A kill or a full disk can leave part of a line.
        with suppress(ValueError, TypeError):
            digest, label, max_tokens = json.loads(line)
            if label is not None or max_tokens == self._max_tokens:
                self.labels[digest] = label

    def append(self, digest: str, label: float | None) -> None:
        """Store `label`. The newline comes first, so that it ends any partial line."""
        with self._path.open("a") as file:
            file.write("\n" + json.dumps([digest, label, self._max_tokens]))
