"""Named policies, reloaded when their files, their Python files or the scorer change."""

import asyncio
import logging
import math
import time
from pathlib import Path

from expost.errors import InputError, get_first_line
from expost.router.policy.compiled import CompiledPolicy
from expost.router.policy.config import Policy
from expost.serving.deployment import Deployment, build_deployment, choose_deployment
from expost.serving.scorer_store import LoadedScorer, ScorerStore
from expost.serving.truncation import find_dropped_code, find_dropped_setting, has_end_marker
from expost.serving.watching import FileState, FileWatcher
from expost.utils.concurrency import run_in_daemon_thread

log = logging.getLogger(__name__)

POLL_SECONDS = 0.15
LOAD_TIMEOUT_SECONDS = 60
MAX_RETRY_SECONDS = 30

FileStates = dict[Path, FileState]


class LivePolicy:
    """A policy file, and the version of it that is in force.

    Args:
        name: The policy's name in the service.
        path: The policy file.
        scorers: Supplies the scorer.

    Attributes:
        deployment: The policy and the scorer in force.
        error: Why the policy on disk or the newest scorer is not in force, or None.
    """

    def __init__(self, name: str, path: Path, scorers: ScorerStore):
        self.name, self.path, self._scorers = name, path, scorers
        self._attempted_scorer = scorers.latest
        self._watcher = FileWatcher()
        self._attempted_states = {path: self._watcher.poll(path)}
        self._retry_time, self._retry_seconds = math.inf, POLL_SECONDS
        self.error: str | None = None
        self.deployment = build_deployment(Policy.load(path), scorers.latest)
        self.deployment.scorer.acquire()
        self._report_mismatch()
        for python_path, source in _get_python_sources(self.compiled_policy.policy).items():
            state = self._watcher.poll(python_path)
            if python_path.read_bytes() == source:
                self._attempted_states[python_path] = state

    @property
    def compiled_policy(self) -> CompiledPolicy:
        """The policy in force."""
        return self.deployment.compiled_policy

    async def run_reload_loop(self) -> None:
        """Reload whenever the files have changed and then stayed the same for one poll."""
        states = self._poll_files()
        while True:
            await asyncio.sleep(POLL_SECONDS)
            previous_states, states = states, self._poll_files()
            if states != previous_states:
                self._retry_seconds = POLL_SECONDS
            elif (
                states != self._attempted_states
                or self._scorers.latest is not self._attempted_scorer
                or time.monotonic() >= self._retry_time
            ):
                await self._reload(states)

    def close(self) -> None:
        """Stop watching the files."""
        self._watcher.close()

    def _poll_files(self) -> FileStates:
        paths = [self.path, *_get_python_sources(self.compiled_policy.policy)]
        return {path: self._watcher.poll(path) for path in paths}

    async def _reload(self, states: FileStates) -> None:
        latest = self._scorers.latest
        try:
            async with asyncio.timeout(LOAD_TIMEOUT_SECONDS):
                deployment = await run_in_daemon_thread(self._load, states, latest)
            if self._poll_files() != states or self._scorers.latest is not latest:
                return
        except Exception as error:
            self._report_error(error)
            # The cause can be in a file that isn't watched, such as that of a new rule.
            self._retry_seconds = min(2 * self._retry_seconds, MAX_RETRY_SECONDS)
            self._retry_time = time.monotonic() + self._retry_seconds
            if isinstance(error, TimeoutError):
                self._retry_time = math.inf
        else:
            self._activate(deployment)
            self._retry_time = math.inf
        self._attempted_states, self._attempted_scorer = states, latest

    def _load(self, states: FileStates, latest: LoadedScorer) -> Deployment:
        current, edited = self.compiled_policy.policy, Policy.load(self.path)
        content = self.path.read_bytes()
        dropped = find_dropped_setting(current, edited, content)
        _check_complete(self.path, states[self.path], content, dropped)
        current_sources = _get_python_sources(current)
        for path, source in _get_python_sources(edited).items():
            if path in current_sources:
                dropped = find_dropped_code(current_sources[path], source)
                _check_complete(path, states[path], source, dropped)
        return choose_deployment(edited, self.deployment, latest)

    def _activate(self, deployment: Deployment) -> None:
        previous, self.deployment = self.deployment, deployment
        self.error = deployment.rollout_blocker
        log.info(
            "The policy %r is now version %s, with the scorer %s.", self.name, *deployment.versions
        )
        if self.error:
            log.warning("The policy %r keeps its scorer: %s", self.name, self.error)
        self._report_mismatch()
        deployment.scorer.acquire()
        previous.scorer.release()

    def _report_mismatch(self) -> None:
        if mismatch := self.deployment.certificate_mismatch:
            log.warning("The policy %r is uncertified: %s", self.name, mismatch)

    def _report_error(self, error: Exception) -> None:
        message = str(error)
        if not isinstance(error, InputError):
            message = f"{self.path}: loading raised {type(error).__name__}: {get_first_line(error)}"
        if message != self.error:
            log.error("The policy %r was not reloaded, and stays in force. %s", self.name, message)
        self.error = message


def _get_python_sources(policy: Policy) -> dict[Path, bytes]:
    sources = {}
    for function in policy.loaded_functions:
        if function.path:
            sources[function.path] = function.source
    return sources


def _check_complete(path: Path, state: FileState, content: bytes, dropped: str | None) -> None:
    if dropped and not (state.is_atomic or has_end_marker(content)):
        raise InputError(
            f"{path} may be half written: it was edited in place and drops {dropped}. "
            "If it is complete, add a last line `...`, or rename a copy into place."
        )
