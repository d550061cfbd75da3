"""The overview page: traffic, backlog, live risk and calibration over time."""

import itertools
import math
import time
from typing import Literal

import numpy as np
from fastapi import APIRouter, Response

from expost.decision_log import reviews, traffic
from expost.decision_log.records import Record
from expost.decision_log.store import DAY_SECONDS, DecisionLog
from expost.decision_log.traffic import Bucket, Period
from expost.errors import NotFoundError
from expost.serving.console.charts import Chart, Series, build_bar_chart, build_share_chart
from expost.serving.console.context import ConsoleRoute, SessionContext
from expost.serving.console.presentation import ACTION_LABELS
from expost.serving.console.rendering import format_number, format_percent, format_seconds
from expost.stats.intervals import Estimate, compute_wilson_interval

PeriodName = Literal["hour", "day", "week", "month", "all"]
PERIOD_LABELS = {
    "hour": "1 hour",
    "day": "24 hours",
    "week": "7 days",
    "month": "30 days",
    "all": "All time",
}
# The seconds per bucket, and the number of buckets.
BUCKETS = {"hour": (120, 30), "day": (3600, 24), "week": (21_600, 28), "month": (DAY_SECONDS, 30)}
ALL_TIME_BUCKET_COUNT = 30
LATENCY_SAMPLE_SIZE = 1000
# Spot checks are few, so their chart merges buckets.
MAX_RISK_POINTS = 7
MEAN_CHARTS = {
    "tokens": ("Tokens", format_number),
    "latency": ("Average", format_seconds),
    "out_of_distribution": ("Unfamiliar", format_percent),
}

router = APIRouter(route_class=ConsoleRoute)


@router.get("/overview")
async def show_overview(
    context: SessionContext, period: PeriodName = "week", policy: str | None = None
) -> Response:
    """The overview of one policy, or of all."""
    service = context.service
    if policy and policy not in service.policies:
        raise NotFoundError
    values = await context.state.report_reader.call(_read_overview, service.store, period, policy)
    return await context.render(
        "overview.html",
        period=period,
        period_labels=PERIOD_LABELS,
        policy=policy or None,
        policy_names=list(service.policies),
        action_labels=ACTION_LABELS,
        is_observing=service.settings.observe,
        **values,
    )


def _resolve_period(store: DecisionLog, name: PeriodName) -> Period:
    now = time.time()
    if name == "all":
        age_seconds = now - (traffic.find_first_decision_time(store) or now)
        # The newest bucket may have only just started.
        minutes = math.ceil(age_seconds / (ALL_TIME_BUCKET_COUNT - 1) / 60)
        bucket_seconds, bucket_count = 60 * max(1, minutes), ALL_TIME_BUCKET_COUNT
    else:
        bucket_seconds, bucket_count = BUCKETS[name]
    return Period(math.ceil(now / bucket_seconds) * bucket_seconds, bucket_seconds, bucket_count)


def _read_overview(store: DecisionLog, period_name: PeriodName, policy: str | None) -> Record:
    period = _resolve_period(store, period_name)
    buckets = traffic.summarize_traffic(store, period, policy)
    total = traffic.merge_buckets(buckets)
    latencies = traffic.sample_latencies(store, policy, period.start, LATENCY_SAMPLE_SIZE)
    oldest = reviews.list_records(store, kind="escalation", limit=1)
    return {
        "total": total,
        "is_partial": len(buckets) < period.bucket_count,
        "latency_count": len(latencies),
        "latency_quantiles": np.quantile(latencies, [0.5, 0.95]).tolist() if latencies else None,
        "pending_count": reviews.count_reviews(store),
        "oldest_escalation_time": oldest[0]["created"] if oldest else None,
        "bad_interval": _estimate_bad_share(total),
        "charts": _build_charts(buckets, total),
    }


def _estimate_bad_share(bucket: Bucket) -> Estimate | None:
    if not (count := bucket.counts["is_bad"]):
        return None
    return compute_wilson_interval(np.arange(count) < bucket.sums["is_bad"])


def _build_mean_series(buckets: list[Bucket], name: str, label: str) -> Series:
    return Series(label, "neutral", [bucket.get_mean(name) for bucket in buckets])


def _build_risk_chart(buckets: list[Bucket]) -> Chart:
    group_size = math.ceil(len(buckets) / MAX_RISK_POINTS)
    groups = itertools.batched(buckets, group_size, strict=False)
    merged = [traffic.merge_buckets(list(group)) for group in groups]
    found = Series(
        "Found by reviewers",
        "refuse",
        [bucket.get_mean("is_bad") for bucket in merged],
        list(map(_estimate_bad_share, merged)),
    )
    predicted = _build_mean_series(merged, "expected_bad", "Predicted by the automatic check")
    return build_share_chart(
        [bucket.start for bucket in merged], [found, predicted], format_percent
    )


def _build_charts(buckets: list[Bucket], total: Bucket) -> dict[str, Chart]:
    start_times = [bucket.start for bucket in buckets]
    actions = []
    for action, label in ACTION_LABELS.items():
        if total.actions[action] or action == "show":
            actions.append(Series(label, action, [bucket.actions[action] for bucket in buckets]))
    backlog = Series("Waiting", "escalate", [bucket.backlog for bucket in buckets])
    charts = {
        "actions": build_bar_chart(start_times, actions, format_number),
        "backlog": build_bar_chart(start_times, [backlog], format_number),
        "risk": _build_risk_chart(buckets),
    }
    for name, (label, format_value) in MEAN_CHARTS.items():
        series = _build_mean_series(buckets, name, label)
        charts[name] = build_bar_chart(start_times, [series], format_value)
    return charts
