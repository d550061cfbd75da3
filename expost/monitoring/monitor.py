"""Keeps the backlog, the live risk and the alarms of the policies in force up to date.

All of them are functions of the decision log, so replicas and restarts agree without talking.
"""

import asyncio
import logging
import random
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

import sqlalchemy as sa

from expost.decision_log.store import DecisionLog
from expost.errors import LogError
from expost.monitoring import queries
from expost.monitoring.checks import VersionChecks
from expost.monitoring.queries import Alarm, Versions
from expost.monitoring.status import AlarmKind, AlarmStatus, MonitoringStatus, PolicyRisk
from expost.utils.concurrency import DaemonWorker

log = logging.getLogger(__name__)

REFRESH_SECONDS = 1.0
# A refresh over a long history is followed by a pause that keeps it to this share of a core.
MAX_CPU_SHARE = 0.05
MAX_REFRESH_SECONDS = 30

# By kind and versions.
Alarms = dict[tuple[str, Versions], Alarm]


@dataclass(frozen=True, slots=True)
class MonitoredPolicy:
    """A policy in force. `rollout_error` says why a newer policy or scorer is not."""

    name: str
    versions: Versions
    max_risk: float | None
    rollout_error: str | None = None


class Monitor:
    """Chooses spot checks, and reads their verdicts and recent traffic from the log.

    Only `refresh` does I/O. While the log is unavailable, the last state stays.

    Args:
        store: The decision log.
        list_policies: Returns the policies in force.
        spot_check_rate: The chance that a shown answer is sent for review.
        max_spot_checks: No more are chosen while this many are pending.

    Attributes:
        skipped_spot_check_count: How many were not chosen because of `max_spot_checks`.
    """

    def __init__(
        self,
        store: DecisionLog,
        list_policies: Callable[[], list[MonitoredPolicy]],
        spot_check_rate: float,
        max_spot_checks: int,
    ):
        self._store, self._list_policies = store, list_policies
        self._spot_check_rate, self._max_spot_checks = spot_check_rate, max_spot_checks
        self._random = random.Random()
        self._checks: dict[Versions, VersionChecks] = {}
        self._alarms: Alarms = {}
        self._rollout_error_times: dict[str, float] = {}
        self._pending_escalation_count = self._pending_spot_check_count = 0
        self.skipped_spot_check_count = 0

    def choose_spot_check(self) -> bool:
        """Return whether the next shown answer is reviewed. Nothing about it affects the choice."""
        if self._random.random() >= self._spot_check_rate:
            return False
        if self._pending_spot_check_count >= self._max_spot_checks:
            self.skipped_spot_check_count += 1
            return False
        self._pending_spot_check_count += 1
        return True

    def is_withdrawn(self, versions: Versions) -> bool:
        """Return whether spot checks have shown that `versions` exceed their `max_risk`."""
        return ("risk", versions) in self._alarms

    def get_status(self) -> MonitoringStatus:
        """Return the state as of the last refresh."""
        alarms: list[AlarmStatus] = []
        policy_risks: list[PolicyRisk] = []
        for policy in self._list_policies():
            alarms += self._list_alarms(policy)
            checks = self._checks.get(policy.versions)
            policy_risks.append(
                {
                    "name": policy.name,
                    "policy_version": policy.versions.policy_version,
                    "scorer_version": policy.versions.scorer_version,
                    "max_risk": policy.max_risk,
                    "certificate_withdrawn": self.is_withdrawn(policy.versions),
                    "risk": checks.risk.estimate if checks else None,
                }
            )
        return {
            "spot_check_rate": self._spot_check_rate,
            "pending_escalations": self._pending_escalation_count,
            "pending_spot_checks": self._pending_spot_check_count,
            "alarms": alarms,
            "policies": policy_risks,
        }

    async def run_refresh_loop(self) -> None:
        """Refresh on a thread of its own, until cancelled."""
        worker = DaemonWorker("expost-monitor")
        # The lesser of two, so that a one-off cost such as an import delays no alarm.
        cpu_seconds = deque([0.0], maxlen=2)
        while True:
            pause_seconds = min(min(cpu_seconds) / MAX_CPU_SHARE, MAX_REFRESH_SECONDS)
            await asyncio.sleep(max(REFRESH_SECONDS, pause_seconds))
            cpu_seconds.append(await asyncio.wrap_future(worker.submit(self._run_timed_refresh)))

    def refresh(self) -> None:
        """Read the log, then raise and clear alarms. Blocks, and raises `LogError` on failure."""
        policies = self._list_policies()
        self._rollout_error_times = {
            policy.name: self._rollout_error_times.get(policy.name, time.time())
            for policy in policies
            if policy.rollout_error
        }
        with self._store.transaction() as connection:
            counts = queries.count_pending_reviews(connection)
            self._pending_escalation_count, self._pending_spot_check_count = counts
            stored_alarms = queries.read_active_alarms(connection)
            stored: Alarms = {(alarm.kind, alarm.versions): alarm for alarm in stored_alarms}
            active = self._find_alarms(connection, policies, stored)
        self._log_changes(active)
        # An alarm applies here even if it can't be stored.
        self._alarms = active
        if active.keys() != stored.keys():
            with self._store.transaction() as connection:
                queries.write_alarms(
                    connection, _subtract_alarms(active, stored), _subtract_alarms(stored, active)
                )

    def _run_timed_refresh(self) -> float:
        start_time = time.thread_time()
        # The log writer and `/ready` report an unavailable log.
        with suppress(LogError):
            self.refresh()
        return time.thread_time() - start_time

    def _find_alarms(
        self, connection: sa.Connection, policies: list[MonitoredPolicy], stored: Alarms
    ) -> Alarms:
        """Return the alarms that should be active. Those of versions not in force don't change."""
        active, checks = dict(stored), {}
        revision = queries.read_spot_check_revision(connection)
        for policy in policies:
            versions = policy.versions
            checks[versions] = self._checks.get(versions) or VersionChecks(
                versions, policy.max_risk
            )
            raised_kinds = [kind for kind, other in stored if other == versions]
            messages = checks[versions].find_alarms(connection, revision, raised_kinds)
            for kind, message in messages.items():
                if message is None:
                    active.pop((kind, versions), None)
                elif (kind, versions) not in active:
                    alarm = Alarm(kind, versions, policy.name, message, time.time())
                    active[kind, versions] = alarm
        self._checks = checks
        return active

    def _log_changes(self, active: Alarms) -> None:
        for alarm in _subtract_alarms(active, self._alarms):
            if alarm.versions in self._checks:
                log.error("Alarm %s on the policy %r: %s", alarm.kind, alarm.policy, alarm.message)
        for alarm in _subtract_alarms(self._alarms, active):
            log.info("The alarm %s on the policy %r is cleared.", alarm.kind, alarm.policy)

    def _list_alarms(self, policy: MonitoredPolicy) -> list[AlarmStatus]:
        alarms = [alarm for alarm in self._alarms.values() if alarm.versions == policy.versions]
        if policy.rollout_error:
            raised = self._rollout_error_times.get(policy.name, time.time())
            message = f"A new policy or scorer is not in force: {policy.rollout_error}"
            alarms.append(Alarm("rollout", policy.versions, policy.name, message, raised))
        return [
            {
                "kind": cast(AlarmKind, alarm.kind),
                "policy": policy.name,
                "message": alarm.message,
                "raised": alarm.raised,
            }
            for alarm in alarms
        ]


def _subtract_alarms(alarms: Alarms, others: Alarms) -> list[Alarm]:
    return [alarm for key, alarm in alarms.items() if key not in others]
