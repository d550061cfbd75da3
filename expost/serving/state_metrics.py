"""Prometheus metrics that are read from the service's state at each scrape."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from expost.monitoring.status import ALARM_KINDS, MonitoringStatus

if TYPE_CHECKING:
    from expost.serving.service import Service


class StateCollector(Collector):
    """Reports load, rollouts, the backlog, live risk, alarms and the webhook of `service`."""

    def __init__(self, service: Service):
        self._service = service

    def collect(self) -> Iterator[Metric]:
        """Yield the current values."""
        service, status = self._service, self._service.monitor.get_status()
        yield GaugeMetricFamily(
            "expost_requests", "Requests running or waiting.", service.admission.admitted_count
        )
        yield GaugeMetricFamily(
            "expost_invalid_policies",
            "Policies whose edit or new scorer is not in force. /v1/policies gives the cause.",
            sum(policy.error is not None for policy in service.policies.values()),
        )
        yield GaugeMetricFamily(
            "expost_invalid_scorers",
            "Scorer directories that were replaced by one that fails to load.",
            bool(service.scorers.error) + bool(service.shadow and service.shadow.scorers.error),
        )
        backlog = GaugeMetricFamily("expost_review_backlog", "Pending reviews.", labels=["kind"])
        backlog.add_metric(["escalation"], status["pending_escalations"])
        backlog.add_metric(["spot_check"], status["pending_spot_checks"])
        yield backlog
        yield CounterMetricFamily(
            "expost_skipped_spot_checks",
            "Spot checks that were not taken, because --max-spot-checks were pending.",
            service.monitor.skipped_spot_check_count,
        )
        yield from _collect_risk(status)
        if service.webhook:
            yield GaugeMetricFamily(
                "expost_webhook_backlog", "Undelivered events.", service.webhook.backlog_count
            )
            attempts = CounterMetricFamily("expost_webhooks", "Attempts.", labels=["result"])
            for result, count in service.webhook.result_counts.items():
                attempts.add_metric([result], count)
            yield attempts


def _collect_risk(status: MonitoringStatus) -> Iterator[Metric]:
    alarms = GaugeMetricFamily("expost_alarm", "1 while active.", labels=["policy", "kind"])
    risks = GaugeMetricFamily(
        "expost_live_risk",
        "The share of shown answers that are bad, and its 95% confidence sequence.",
        labels=["policy", "statistic"],
    )
    active = {(alarm["policy"], alarm["kind"]) for alarm in status["alarms"]}
    for policy in status["policies"]:
        name = policy["name"]
        for kind in ALARM_KINDS:
            alarms.add_metric([name, kind], (name, kind) in active)
        if risk := policy["risk"]:
            for statistic in ("estimate", "lower", "upper", "recent_estimate"):
                risks.add_metric([name, statistic], risk[statistic])
    yield alarms
    yield risks
