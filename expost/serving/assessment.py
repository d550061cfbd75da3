"""Score a caller's own candidates under a policy."""

import asyncio

from starlette.exceptions import HTTPException

from expost.data.messages import Text
from expost.errors import NotFoundError
from expost.router.policy.rules import find_first_violation
from expost.serving.schemas.scoring import ScoreEntry
from expost.serving.service import Service
from expost.utils.concurrency import run_in_daemon_thread


async def assess_completions(
    service: Service, prompt: Text, completions: list[Text], policy_name: str
) -> list[ScoreEntry]:
    """Score `completions` and apply the rules, within the policy's deadline.

    Raises:
        HTTPException: The deadline passed.
        NotFoundError: The service has no scorer.
        ScorerError: The scorer failed.
    """
    deployment = service.policies[policy_name].deployment
    compiled = deployment.compiled_policy
    if not compiled.has_scorer:
        raise NotFoundError("This service can't score or rerank: it has no --scorer.")
    rules = compiled.policy.rules
    violations: list[str | None] = [None] * len(completions)
    try:
        with deployment.scorer.hold() as scorer:
            async with asyncio.timeout(compiled.policy.deadline), service.admission.slots:
                result = await scorer.router.score_async(prompt, completions)
                if rules:
                    for index, completion in enumerate(completions):
                        violations[index] = await run_in_daemon_thread(
                            find_first_violation, rules, prompt, completion, None
                        )
    except TimeoutError:
        raise HTTPException(503, "The candidates weren't scored before the deadline.") from None
    service.metrics.truncated.inc(int(result.truncated.sum()))
    service.metrics.out_of_distribution.inc(int(result.out_of_distribution.sum()))
    return [
        {
            "index": index,
            "scores": dict(zip(compiled.criteria, scores.tolist(), strict=True)),
            "q": float(compiled.aggregate_scores(scores)),
            "eligible": violations[index] is None and bool(compiled.meets_floors(scores)),
            "broken_rule": violations[index],
            "truncated": bool(result.truncated[index]),
            "out_of_distribution": bool(result.out_of_distribution[index]),
        }
        for index, scores in enumerate(result.scores)
    ]
