"""A disk cache of a study's stages, keyed by a digest of their inputs."""

import json
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from expost.errors import InputError
from expost.reporting.results import compute_digest
from expost.utils.files import write_text

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


@dataclass
class Stage:
    """A cached result, with its cache key and the seconds taken to compute it."""

    key: str
    value: Any
    seconds: float


@dataclass
class Stages:
    """The stage cache in `directory`."""

    directory: Path

    def get_path(self, name: str, inputs: Any) -> Path:
        """Return the path, without a suffix, of stage `name` for `inputs`."""
        return self.directory / f"{name}-{compute_digest(inputs)}"

    def get_or_compute(
        self, name: str, inputs: Any, compute: Callable[..., Any], *loaders: Callable[[], Any]
    ) -> Stage:
        """Return the cached stage, computing and storing it on a cache miss.

        Args:
            name: Prefix of the cache key.
            inputs: Everything that the result depends on. It is hashed into the cache key.
            compute: Takes one argument per loader, and returns a JSON-serialisable value.
            loaders: Called only on a cache miss. Their time is excluded from `Stage.seconds`.

        Raises:
            InputError: If the cached file is corrupt or has another `format_version`.
        """
        path = self.get_path(name, inputs).with_suffix(".json")
        if not path.exists():
            log.info("Stage %s.", path.stem)
            resources = [load() for load in loaders]
            start_time = time.perf_counter()
            stored = {"format_version": FORMAT_VERSION, "value": compute(*resources)}
            write_text(path, json.dumps(stored | {"seconds": time.perf_counter() - start_time}))
        try:
            stored = json.loads(path.read_bytes())
            if stored["format_version"] == FORMAT_VERSION:
                return Stage(path.stem, stored["value"], stored["seconds"])
        except ValueError, LookupError, TypeError:
            raise InputError(f"{path} is damaged. Delete it, and run the study again.") from None
        raise InputError(f"{path} is from a later release. Upgrade expost to read it.")
