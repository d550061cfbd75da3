"""The routes that describe the service: models, policies, monitoring, health and metrics."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from expost.monitoring.status import MonitoringStatus
from expost.serving.deployment import WITHDRAWAL_REASON
from expost.serving.routes.context import CallerContext, GuardedRoute, get_service
from expost.serving.schemas.status import (
    Health,
    ModelCard,
    ModelList,
    PolicyList,
    PolicyStatus,
    Readiness,
)
from expost.serving.service import Service
from expost.serving.transport import build_json_response

NO_AUTHENTICATION: dict[str, Any] = {"security": []}

router = APIRouter(route_class=GuardedRoute, tags=["status"])


@router.get("/v1/models")
async def list_models(context: CallerContext) -> ModelList:
    """The generator's model, and the aliases that the key may use."""
    return {"object": "list", "data": context.service.models.list_cards(context.caller)}


@router.get("/v1/models/{name:path}")
async def get_model(context: CallerContext, name: str) -> ModelCard:
    """One of the models that the key may use."""
    return context.service.models.get_card(name, context.caller)


@router.get("/v1/policies")
async def list_policies(context: CallerContext) -> PolicyList:
    """The key's policies."""
    service = context.service
    statuses: list[PolicyStatus] = []
    for name in context.caller.policies:
        policy = service.policies[name]
        deployment = policy.deployment
        is_withdrawn = service.monitor.is_withdrawn(deployment.versions)
        statuses.append(
            {
                "name": name,
                "version": deployment.versions.policy_version,
                "scorer_version": deployment.versions.scorer_version,
                "error": policy.error,
                "scorer_error": service.scorers.error,
                "certificate_mismatch": (
                    WITHDRAWAL_REASON if is_withdrawn else deployment.certificate_mismatch
                ),
            }
        )
    return {"data": statuses}


@router.get("/v1/monitoring")
async def get_monitoring_status(context: CallerContext) -> MonitoringStatus:
    """The backlog, and the live risk and alarms of the key's policies. A reviewer sees all."""
    status, caller = context.service.monitor.get_status(), context.caller
    if not caller.can_review:
        names = caller.policies
        status["alarms"] = [alarm for alarm in status["alarms"] if alarm["policy"] in names]
        status["policies"] = [policy for policy in status["policies"] if policy["name"] in names]
    return status


@router.get("/health", openapi_extra=NO_AUTHENTICATION)
async def get_health() -> Health:
    """The liveness probe."""
    return {"status": "ok"}


@router.get(
    "/ready",
    response_model=Readiness,
    responses={503: {"model": Readiness}},
    openapi_extra=NO_AUTHENTICATION,
)
async def get_readiness(service: Annotated[Service, Depends(get_service)]) -> Response:
    """503 while the generator, the scorer, the decision log or a background task is failing."""
    components = await service.check_readiness()
    return build_json_response(components, 200 if all(components.values()) else 503)


@router.get("/metrics", response_class=PlainTextResponse)
async def get_metrics(context: CallerContext) -> Response:
    """Prometheus metrics."""
    content = generate_latest(context.service.metrics.registry)
    return Response(content, media_type=CONTENT_TYPE_LATEST)
