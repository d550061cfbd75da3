"""Route one request for an answer: wait for a slot, search, and log the decision."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from starlette.exceptions import HTTPException

from expost.decision_log import reviews
from expost.decision_log.records import Record, get_returned_index, make_record
from expost.errors import InputError
from expost.generator import Sampling
from expost.router.decision import Decision
from expost.router.policy.compiled import CompiledPolicy
from expost.router.router import Router
from expost.router.search.base import ReleasedText
from expost.serving.auth import Caller
from expost.serving.result import RoutingResult, build_result
from expost.serving.schemas.base import RequestMetadata
from expost.serving.schemas.chat import ChatRequest
from expost.serving.service import Service


@dataclass(frozen=True, slots=True)
class RoutingJob:
    """One request for an answer, in any wire format.

    Attributes:
        id: The decision's id.
        request: The prompt and the sampling fields.
        caller: Who sent it.
        policy_name: The policy that applies.
        headers: The HTTP headers, which may hold a trace context.
        release_text: Receives scored text before the decision. None if nothing can be streamed.
    """

    id: str
    request: ChatRequest
    caller: Caller
    policy_name: str
    headers: Mapping[str, str]
    release_text: Callable[[ReleasedText], None] | None = None


async def route_job(service: Service, job: RoutingJob) -> RoutingResult:
    """Return what the caller of `job` may see, once its decision is made and logged.

    Raises:
        HTTPException: The deadline passed before any candidate was scored.
        InputError: The generator can't honour the request, or its `n` is too large.
        GeneratorError, ScorerError, LogError: That component failed.
    """
    if service.tracer is None:
        return await _route(service, job)
    with service.tracer.trace_decision(job.headers):
        result = await _route(service, job)
        service.tracer.record_result(result)
        return result


async def _route(service: Service, job: RoutingJob) -> RoutingResult:
    sampling = job.request.build_sampling(service.sampling)
    service.require_generator().check(sampling)
    live_policy, start_time = service.policies[job.policy_name], time.perf_counter()
    await service.admission.acquire_slot(live_policy.compiled_policy.policy.deadline)
    try:
        queue_seconds = time.perf_counter() - start_time
        service.record_stage("wait", queue_seconds)
        deployment = live_policy.deployment
        is_withdrawn = service.monitor.is_withdrawn(deployment.versions)
        compiled = deployment.withdrawn_policy if is_withdrawn else deployment.compiled_policy
        with deployment.scorer.hold() as scorer:
            decision = await _search(service, job, scorer.router, compiled, sampling, queue_seconds)
    finally:
        service.admission.slots.release()
    metadata: RequestMetadata = {
        "id": job.id,
        "policy": job.policy_name,
        "policy_version": compiled.version,
        "scorer_version": scorer.version,
    }
    latency = time.perf_counter() - start_time
    decision = await _log_decision(service, job, decision, compiled, metadata, latency)
    if service.shadow:
        service.shadow.submit(job.id, decision, compiled.policy)
    service.metrics.record_decision(job.policy_name, decision)
    service.metrics.record_duration("total", time.perf_counter() - start_time)
    observed_count = job.request.answer_count if service.settings.observe else 0
    return build_result(decision, compiled.policy, metadata, observed_count)


async def _search(
    service: Service,
    job: RoutingJob,
    router: Router,
    compiled: CompiledPolicy,
    sampling: Sampling,
    queue_seconds: float,
) -> Decision:
    answer_count, max_samples = job.request.answer_count, compiled.policy.max_samples
    if answer_count > max_samples:
        raise InputError(f"n={answer_count} exceeds the policy's max_samples={max_samples}.")
    is_observed = service.settings.observe
    release_text = None if is_observed else job.release_text
    events = router.search(
        job.request.messages,
        sampling,
        compiled_policy=compiled,
        queue_seconds=queue_seconds,
        has_caller_limit=job.request.token_limit is not None,
        can_release=release_text is not None,
        answer_count=answer_count,
        is_observed=is_observed,
    )
    async for event in events:
        if isinstance(event, Decision):
            decision = event
        elif release_text:
            release_text(event)
    if not decision.samples:
        raise HTTPException(503, "No candidate was generated and scored before the deadline.")
    return decision


async def _log_decision(
    service: Service,
    job: RoutingJob,
    decision: Decision,
    compiled: CompiledPolicy,
    metadata: RequestMetadata,
    latency: float,
) -> Decision:
    """Log and return `decision`. An escalation is committed first, or becomes a refusal."""
    settings = service.settings
    is_shown = settings.observe or decision.action == "show"
    is_spot_check = is_shown and service.monitor.choose_spot_check()
    record = make_record(
        decision,
        compiled,
        settings.keep_text,
        observed=settings.observe,
        caller=job.caller.name,
        user=job.request.user or job.request.safety_identifier,
        metadata=job.request.metadata,
        latency=latency,
        certified=decision.certified,
        out_of_distribution=decision.out_of_distribution,
        model=decision.model,
        **metadata,
    )
    if record["review"] is None:
        service.writer.append(_queue_spot_check(record, decision) if is_spot_check else record)
    elif not await service.writer.call(
        reviews.enqueue, service.store, record, settings.max_escalations
    ):
        reason = f"{decision.reason} The review queue is full, so it is refused."
        refusal = replace(decision, action="refuse", completion=None, reason=reason)
        return await _log_decision(service, job, refusal, compiled, metadata, latency)
    return decision


def _queue_spot_check(record: Record, decision: Decision) -> Record:
    """Return `record` as a pending spot check, which keeps the prompt and the shown answer."""
    index = get_returned_index(record)
    completions = record["completions"] or [None] * len(decision.drawn)
    completions[index] = decision.drawn[index].candidate.completion
    text = {"prompt": decision.prompt, "completions": completions}
    return record | text | {"spot_check": True, "review": "pending"}
