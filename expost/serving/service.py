"""The service's components, and their background tasks."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from expost.decision_log import reviews
from expost.decision_log.reader import LogReader
from expost.decision_log.records import Record
from expost.decision_log.store import DecisionLog
from expost.decision_log.writer import LogWriter
from expost.errors import LogError, NotFoundError, make_missing_extra_error
from expost.generator import Generator, Sampling
from expost.monitoring.monitor import Monitor, MonitoredPolicy
from expost.monitoring.webhook import WebhookSender
from expost.router.router import Router
from expost.router.search.fallback import FallbackGenerator
from expost.serving.admission import AdmissionController
from expost.serving.auth import Authenticator
from expost.serving.bodies import BodyReader
from expost.serving.errors import describe_error
from expost.serving.metrics import Metrics
from expost.serving.models import ModelCatalog
from expost.serving.policy_store import LivePolicy
from expost.serving.schemas.base import ErrorResponse
from expost.serving.scorer_store import ScorerStore
from expost.serving.settings import ServiceSettings
from expost.serving.shadow import ShadowScorer
from expost.serving.state_metrics import StateCollector
from expost.serving.supervision import Supervisor

if TYPE_CHECKING:
    from expost.scorer.scorer import Scorer
    from expost.serving.tracing import Tracer

log = logging.getLogger(__name__)

EXPIRY_INTERVAL_SECONDS = 600
# Between batches, so that other replicas get the write lock.
EXPIRY_PAUSE_SECONDS = 0.05


class Service:
    """The state that requests share.

    Args:
        settings: The operator's options.
        load_scorer: Loads `settings.scorer` or `settings.shadow_scorer`: now, and on another
            thread whenever the directory is replaced.
        generator: Draws the candidates. With None, the service only scores and reranks.
        sampling: The defaults for fields that a request omits.
        fallback_generator: For the policies that have `costs.fallback`.
    """

    def __init__(
        self,
        settings: ServiceSettings,
        load_scorer: Callable[[Path], Scorer],
        generator: Generator | None,
        sampling: Sampling,
        fallback_generator: FallbackGenerator | None = None,
    ):
        self.settings, self.generator, self.sampling = settings, generator, sampling
        self.fallback_generator = fallback_generator
        self.authenticator = Authenticator(settings)
        self.models = ModelCatalog(generator.model if generator else None, settings.aliases)
        self.metrics = Metrics()
        self.tracer = _create_tracer() if settings.trace else None
        self.scorers = ScorerStore(settings.scorer, load_scorer, self._create_router)
        self.policies = {
            name: LivePolicy(name, path, self.scorers) for name, path in settings.policies.items()
        }
        self.store = DecisionLog(settings.log, create=True)
        self.writer = LogWriter(self.store, settings.spill_directory)
        self.reader = LogReader(self.writer)
        self.monitor = Monitor(
            self.store, self._list_monitored_policies, settings.spot_check, settings.max_spot_checks
        )
        # A withdrawn certificate must not cover even the first request.
        self.monitor.refresh()
        self.webhook = self.shadow = None
        if settings.webhook:
            self.webhook = WebhookSender(self.store, settings.webhook, self.describe_outcome)
        if settings.shadow_scorer:
            shadow_scorers = ScorerStore(settings.shadow_scorer, load_scorer, _create_shadow_router)
            self.shadow = ShadowScorer(shadow_scorers, self.writer, self.metrics)
        self.admission = AdmissionController(settings.max_requests, settings.max_waiting)
        max_total_bytes = self.admission.capacity * settings.max_body_bytes
        self.body_reader = BodyReader(settings.max_body_bytes, max_total_bytes)
        self._supervisor = Supervisor()
        self.metrics.registry.register(StateCollector(self))

    def record_stage(self, stage: str, seconds: float) -> None:
        """Record that `stage` of a request has just ended, and took `seconds`."""
        self.metrics.record_duration(stage, seconds)
        if self.tracer:
            self.tracer.record_stage(stage, seconds)

    @asynccontextmanager
    async def run_background_tasks(self) -> AsyncIterator[None]:
        """Reload, monitor, and maintain the log. On exit, flush or spill the decision log."""
        start_task = self._supervisor.start
        for name, policy in self.policies.items():
            start_task(f"reload {name}", policy.run_reload_loop)
        start_task("reload scorer", self.scorers.run_reload_loop)
        start_task("flush log", self.writer.keep_flushing)
        start_task("monitor", self.monitor.run_refresh_loop)
        if self.settings.retention_days:
            start_task("expire log", self._run_expiry_loop)
        if self.webhook:
            start_task("send webhooks", self.webhook.run_delivery_loop)
        if self.shadow:
            start_task("reload shadow scorer", self.shadow.scorers.run_reload_loop)
            start_task("shadow scoring", self.shadow.run_scoring_loop)
        try:
            yield
        finally:
            await self._supervisor.stop()
            await self.writer.close()
            for policy in self.policies.values():
                policy.close()
            for generator in (self.generator, self.fallback_generator):
                if generator:
                    await generator.close()
            if self.tracer:
                self.tracer.close()

    async def check_readiness(self) -> dict[str, bool]:
        """Return whether each component works. No request needs the fallback generator."""
        probes = {"generator": self.generator.is_up()} if self.generator else {}
        probes |= {"scorer": self._are_scorers_up(), "log": self.writer.is_up()}
        results = dict(zip(probes, await asyncio.gather(*probes.values()), strict=True))
        return results | {"tasks": self._supervisor.is_healthy}

    def report_error(self, error: Exception) -> tuple[int, ErrorResponse]:
        """Count `error`, and return its HTTP status and body."""
        status, body = describe_error(error)
        self.metrics.errors.labels(status).inc()
        # A failed task and its traceback form a cycle, which would keep the request's body alive.
        cause: BaseException | None = error
        while cause:
            cause.__traceback__, cause = None, cause.__context__
        return status, body

    def require_generator(self) -> Generator:
        """Return the generator. Raises `NotFoundError` if the service has none."""
        if self.generator is None:
            raise NotFoundError("This service only scores and reranks: it has no --generator.")
        return self.generator

    def describe_outcome(self, record: Record) -> Record:
        """Return what the app may see of a logged decision."""
        policy = self.policies.get(record["policy"])
        refusal_message = policy.compiled_policy.policy.messages.refuse if policy else None
        return reviews.describe_outcome(record, refusal_message)

    def _create_router(self, scorer: Scorer | None) -> Router:
        if scorer and not scorer.has_distribution_check:
            log.warning(
                "The scorer %s has no check for unfamiliar input, so no decision is marked "
                "out_of_distribution. Train or calibrate it again to add one.",
                scorer.fingerprint,
            )
        return Router(
            scorer,
            None,
            self.generator,
            self.sampling,
            fallback_generator=self.fallback_generator,
            record_duration=self.record_stage,
        )

    def _list_monitored_policies(self) -> list[MonitoredPolicy]:
        monitored = []
        for name, policy in self.policies.items():
            deployment = policy.deployment
            max_risk = deployment.compiled_policy.policy.max_risk
            error = self.scorers.error or policy.error
            monitored.append(MonitoredPolicy(name, deployment.versions, max_risk, error))
        return monitored

    async def _are_scorers_up(self) -> bool:
        for policy in self.policies.values():
            with policy.deployment.scorer.hold() as scorer:
                if not await scorer.router.is_scorer_up():
                    return False
        return True

    async def _run_expiry_loop(self) -> None:
        while True:
            try:
                days = self.settings.retention_days
                while await self.writer.call(self.store.delete_expired, days):
                    await asyncio.sleep(EXPIRY_PAUSE_SECONDS)
            except LogError as error:
                log.warning("Old decisions may not have been deleted: %s", error)
            await asyncio.sleep(EXPIRY_INTERVAL_SECONDS)


def _create_shadow_router(scorer: Scorer | None) -> Router:
    return Router(scorer, None)


def _create_tracer() -> Tracer:
    try:
        from expost.serving.tracing import Tracer
    except ModuleNotFoundError:
        raise make_missing_extra_error("tracing") from None
    return Tracer()
