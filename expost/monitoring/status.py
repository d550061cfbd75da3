"""What the monitor reports."""

from typing import Literal, TypedDict, get_args

from expost.monitoring.risk import RiskEstimate

AlarmKind = Literal["risk", "unconfirmed_risk", "score_drift", "out_of_distribution", "rollout"]
ALARM_KINDS = get_args(AlarmKind)


class AlarmStatus(TypedDict):
    """An active alarm of a policy in force. `raised` is in seconds since the epoch."""

    kind: AlarmKind
    policy: str
    message: str
    raised: float


class PolicyRisk(TypedDict):
    """The live risk of a policy and its scorer. `risk` is null until a spot check is reviewed."""

    name: str
    policy_version: str
    scorer_version: str
    max_risk: float | None
    certificate_withdrawn: bool
    risk: RiskEstimate | None


class MonitoringStatus(TypedDict):
    """The backlog, the alarms and the live risk, which all replicas of one log share."""

    spot_check_rate: float
    pending_escalations: int
    pending_spot_checks: int
    alarms: list[AlarmStatus]
    policies: list[PolicyRisk]
