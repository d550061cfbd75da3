"""Prometheus metrics."""

from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram

from expost.router.decision import Decision

DURATION_BUCKETS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)
SCORE_BUCKETS = [step / 10 for step in range(1, 11)]


class Metrics:
    """The metrics of one service, in a registry of their own."""

    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        self.decisions = Counter(
            "expost_decisions", "Decisions.", ["policy", "action"], registry=registry
        )
        self.releases = Counter(
            "expost_releases",
            "Streams that sent text before their decision.",
            ["policy"],
            registry=registry,
        )
        self.retractions = Counter(
            "expost_retractions",
            "Streams whose candidate failed after some of its text was sent.",
            ["policy"],
            registry=registry,
        )
        self.errors = Counter("expost_errors", "Error responses.", ["status"], registry=registry)
        self.tokens = Counter("expost_tokens", "Tokens generated.", registry=registry)
        self.answers = Counter(
            "expost_answers", "Shown answers, by their model.", ["model"], registry=registry
        )
        self.fallbacks = Counter(
            "expost_fallbacks",
            "Decisions whose fallback candidate was shown, was not shown, or failed.",
            ["policy", "result"],
            registry=registry,
        )
        self.fallback_tokens = Counter(
            "expost_fallback_tokens", "The fallback generator's tokens.", registry=registry
        )
        self.truncated = Counter(
            "expost_truncated",
            "Decisions and /v1/score or /v1/rerank candidates whose input was truncated.",
            registry=registry,
        )
        self.out_of_distribution = Counter(
            "expost_out_of_distribution",
            "Decisions and /v1/score or /v1/rerank candidates that were flagged as unfamiliar.",
            registry=registry,
        )
        self.uncertified = Counter(
            "expost_uncertified",
            "Decisions under max_risk that no certificate covers.",
            ["policy"],
            registry=registry,
        )
        self.samples = Histogram(
            "expost_samples",
            "Candidates per request.",
            buckets=(1, 2, 4, 8, 16, 32, 64),
            registry=registry,
        )
        self.scores = Histogram(
            "expost_score",
            "Scores of the chosen candidates.",
            ["criterion"],
            buckets=SCORE_BUCKETS,
            registry=registry,
        )
        self.stage_seconds = Histogram(
            "expost_stage_seconds",
            "Latency by stage.",
            ["stage"],
            buckets=DURATION_BUCKETS,
            registry=registry,
        )
        self.shadow_decisions = Counter(
            "expost_shadow_decisions",
            "Decisions whose shadow scores were logged, dropped under load, or failed.",
            ["result"],
            registry=registry,
        )
        self.shadow_scores = Histogram(
            "expost_shadow_score",
            "The shadow scorer's scores of the chosen candidates.",
            ["criterion"],
            buckets=SCORE_BUCKETS,
            registry=registry,
        )
        self._get_series = cache(lambda metric, *labels: metric.labels(*labels))

    def record_duration(self, stage: str, seconds: float) -> None:
        """Record how long one run of `stage` took."""
        self._get_series(self.stage_seconds, stage).observe(seconds)

    def record_decision(self, policy: str, decision: Decision) -> None:
        """Record a decision that was made under the policy named `policy`."""
        self._get_series(self.decisions, policy, decision.action).inc()
        if decision.released:
            self._get_series(self.releases, policy).inc()
            self._get_series(self.retractions, policy).inc(decision.retracted)
        if decision.action == "show":
            self._get_series(self.answers, decision.model).inc()
        if decision.used_fallback or decision.fallback_failed:
            self._record_fallback(policy, decision)
        if decision.out_of_distribution:
            self.out_of_distribution.inc()
        if decision.truncated:
            self.truncated.inc()
        self._get_series(self.uncertified, policy).inc(decision.certified is False)
        self.samples.observe(decision.samples)
        self.tokens.inc(decision.tokens or 0)
        for criterion, score in decision.scores.items():
            self._get_series(self.scores, criterion).observe(score)

    def record_shadow_scores(self, scores: dict[str, float]) -> None:
        """Record the shadow scorer's `scores` of a chosen candidate."""
        for criterion, score in scores.items():
            self._get_series(self.shadow_scores, criterion).observe(score)

    def _record_fallback(self, policy: str, decision: Decision) -> None:
        result = "failed"
        if decision.used_fallback:
            is_shown = decision.action == "show" and decision.drawn[decision.choice].is_fallback
            result = "shown" if is_shown else "not_shown"
            self.fallback_tokens.inc(decision.usage[-1].completion_tokens)
        self._get_series(self.fallbacks, policy, result).inc()
