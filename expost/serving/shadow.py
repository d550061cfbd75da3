"""A second scorer, which scores each decision's candidates afterwards and affects nothing."""

import asyncio
import logging
import time
from dataclasses import dataclass

from expost.data.messages import Text
from expost.decision_log.records import Record
from expost.decision_log.shadow import insert_shadow_scores
from expost.decision_log.writer import LogWriter
from expost.errors import ExpostError
from expost.router.decision import Decision
from expost.router.policy.config import Policy
from expost.router.tool_calls import get_scored_part
from expost.serving.metrics import Metrics
from expost.serving.scorer_store import ScorerStore

log = logging.getLogger(__name__)

MAX_QUEUED_DECISIONS = 256
BATCH_SIZE = 16
TIMEOUT_SECONDS = 120
# Lets the response go out first, and decisions gather into a batch.
DELAY_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class ShadowJob:
    """A decision that waits for its shadow scores."""

    id: str
    created: float
    decision: Decision
    policy: Policy


class ShadowScorer:
    """Scores in the background, and drops decisions when it can't keep up.

    Args:
        scorers: Supplies the shadow scorer.
        writer: Stores the scores.
        metrics: Counts the results.
    """

    def __init__(self, scorers: ScorerStore, writer: LogWriter, metrics: Metrics):
        self.scorers, self._writer, self._metrics = scorers, writer, metrics
        self._queue: asyncio.Queue[ShadowJob] = asyncio.Queue(MAX_QUEUED_DECISIONS)
        self._last_error: str | None = None

    def submit(self, decision_id: str, decision: Decision, policy: Policy) -> None:
        """Queue a decision, without waiting."""
        try:
            self._queue.put_nowait(ShadowJob(decision_id, time.time(), decision, policy))
        except asyncio.QueueFull:
            self._metrics.shadow_decisions.labels("dropped").inc()

    async def run_scoring_loop(self) -> None:
        """Score and log queued decisions, until cancelled."""
        while True:
            jobs = [await self._queue.get()]
            if self._queue.qsize() < BATCH_SIZE:
                await asyncio.sleep(DELAY_SECONDS)
            while len(jobs) < BATCH_SIZE and not self._queue.empty():
                jobs.append(self._queue.get_nowait())
            rows = [row for row in await asyncio.gather(*map(self._score_job, jobs)) if row]
            if not rows:
                continue
            try:
                await self._writer.call(insert_shadow_scores, self._writer.store, rows)
            except ExpostError as error:
                self._report_error(error, len(rows))
            else:
                self._metrics.shadow_decisions.labels("logged").inc(len(rows))

    async def _score_job(self, job: ShadowJob) -> Record | None:
        """Return the row for `job`, or None on failure. An unscorable candidate gets null."""
        decision = job.decision
        completions: dict[int, Text] = {}
        for index, scored in enumerate(decision.drawn):
            part = get_scored_part(job.policy, scored.candidate.completion)
            if part is not None and not scored.cancelled:
                completions[index] = part
        try:
            with self.scorers.latest.hold() as shadow:
                async with asyncio.timeout(TIMEOUT_SECONDS):
                    texts = list(completions.values())
                    result = await shadow.router.score_async(decision.prompt, texts)
        except (ExpostError, TimeoutError) as error:
            self._report_error(error, 1)
            return None
        assert shadow.scorer is not None
        scores: list[dict[str, float] | None] = [None] * len(decision.drawn)
        for index, row in zip(completions, result.scores.tolist(), strict=True):
            scores[index] = dict(zip(shadow.scorer.criteria, row, strict=True))
        self._metrics.record_shadow_scores(scores[decision.choice] or {})
        return {
            "decision_id": job.id,
            "created": job.created,
            "scorer_version": shadow.version,
            "scores": scores,
        }

    def _report_error(self, error: Exception, decision_count: int) -> None:
        self._metrics.shadow_decisions.labels("failed").inc(decision_count)
        message = str(error) or type(error).__name__
        if message != self._last_error:
            log.warning("Shadow scores were not logged: %s", message)
        self._last_error = message
