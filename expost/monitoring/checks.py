"""The risk and drift checks of one policy and scorer version."""

from collections.abc import Collection

import numpy as np
import sqlalchemy as sa

from expost.monitoring import drift, queries
from expost.monitoring.queries import Versions
from expost.monitoring.risk import RiskAssessment, assess_risk
from expost.monitoring.status import AlarmKind


class VersionChecks:
    """Runs the checks of `versions`, each only when its data has changed.

    Attributes:
        risk: The latest assessment of the spot checks.
    """

    def __init__(self, versions: Versions, max_risk: float | None):
        self._versions, self._max_risk = versions, max_risk
        self.risk = RiskAssessment()
        self._drift_messages: dict[AlarmKind, str | None] = {}
        self._spot_check_revision: object = None
        self._traffic_revision: object = None

    def find_alarms(
        self, connection: sa.Connection, spot_check_revision: object, raised_kinds: Collection[str]
    ) -> dict[AlarmKind, str | None]:
        """Return, for each kind of alarm, its message, or None if it should not be active.

        Args:
            connection: To the decision log.
            spot_check_revision: From `read_spot_check_revision`.
            raised_kinds: The alarms that are active now.
        """
        if spot_check_revision != self._spot_check_revision:
            outcomes = queries.read_outcomes(connection, self._versions)
            self.risk = assess_risk(outcomes, self._max_risk)
            self._spot_check_revision = spot_check_revision
        newest_time = queries.read_newest_decision_time(connection, self._versions)
        traffic_revision = newest_time, set(raised_kinds)
        if traffic_revision != self._traffic_revision:
            self._drift_messages = self._find_drift(connection, raised_kinds)
            self._traffic_revision = traffic_revision
        exceedance, suspicion = self.risk.exceedance, self.risk.suspicion
        messages: dict[AlarmKind, str | None] = {
            "risk": exceedance and f"{exceedance} The certificate is withdrawn.",
            "unconfirmed_risk": suspicion
            and f"{suspicion} Review the skipped ones, oldest first, to confirm or dismiss it.",
        }
        return messages | self._drift_messages

    def _find_drift(
        self, connection: sa.Connection, raised_kinds: Collection[str]
    ) -> dict[AlarmKind, str | None]:
        probabilities, flags = queries.read_traffic(
            connection, self._versions, drift.BASELINE_SIZE, max(drift.WINDOW_SIZES)
        )
        return {
            "score_drift": drift.find_score_drift(
                probabilities[~np.isnan(probabilities)], "score_drift" in raised_kinds
            ),
            "out_of_distribution": drift.find_flag_excess(
                flags == 1, "out_of_distribution" in raised_kinds
            ),
        }
