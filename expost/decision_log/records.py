"""Conversion of a decision to a row of the decision log."""

import time
from typing import Any

from expost.data.messages import get_completion_text
from expost.generator.identity import compute_identity_digest
from expost.router.decision import Decision
from expost.router.policy.compiled import CompiledPolicy
from expost.router.selection.records import NO_ANSWER

Record = dict[str, Any]


def make_record(
    decision: Decision, compiled: CompiledPolicy, keep_text: bool, **columns: Any
) -> Record:
    """Return the log row of `decision`, with the further `columns`.

    It holds text only under `keep_text`, or for an escalation that awaits review.
    """
    is_queued = decision.action == "escalate" and not columns["observed"]
    completions = [
        scored.candidate.completion if keep_text or index == decision.choice else None
        for index, scored in enumerate(decision.drawn)
    ]
    return columns | {
        "created": time.time(),
        "action": decision.action,
        "probability": decision.probability,
        "reason": decision.reason,
        "search": _describe_search(decision, compiled),
        "prompt": decision.prompt if keep_text or is_queued else None,
        "completions": completions if keep_text or is_queued else None,
        "review": "pending" if is_queued else None,
        "labels": None,
    }


def _describe_search(decision: Decision, compiled: CompiledPolicy) -> Record:
    """Return what replay needs, which includes no text."""
    policy, drawn = compiled.policy, decision.drawn
    first_indices: dict[object, int] = {}
    text_ids = []
    for index, scored in enumerate(drawn):
        key = index if scored.cancelled else get_completion_text(scored.candidate.completion)
        text_ids.append(first_indices.setdefault(key, index))
    criteria = compiled.criteria if compiled.has_scorer else []
    search: Record = {
        "criteria": criteria,
        "in_use": policy.get_answer_criteria(criteria),
        "rules": compiled.rules_version,
        "cancel_below": policy.cancel_below,
        "wave": decision.wave if compiled.stops_early else None,
        "stop": decision.stop.name.lower(),
        "choice": decision.choice,
        "scores": [scored.scores if criteria else [] for scored in drawn],
        "tokens": [scored.candidate.tokens for scored in drawn],
        "finish_reasons": [scored.candidate.finish_reason for scored in drawn],
        "broken_rules": [scored.broken_rule for scored in drawn],
        "completeness": [scored.completeness for scored in drawn],
        "truncated": [scored.truncated for scored in drawn],
        "out_of_distribution": [scored.out_of_distribution for scored in drawn],
        "unscored_calls": [scored.has_unscored_calls for scored in drawn],
        "text_ids": text_ids,
        "generator": compute_identity_digest(decision.generator),
        "temperatures": decision.temperatures and list(decision.temperatures),
        "retracted": decision.retracted,
    }
    if policy.agreement:
        answer_ids: dict[str | None, int] = {None: NO_ANSWER}
        search["agreement"] = policy.agreement.digest
        search["answer_ids"] = [
            answer_ids.setdefault(scored.answer, index) for index, scored in enumerate(drawn)
        ]
    if policy.has_fallback:
        # Whether the last candidate is the fallback generator's.
        search["fallback"] = decision.used_fallback
        search["fallback_failed"] = decision.fallback_failed
        search["fallback_generator"] = compute_identity_digest(decision.fallback_generator)
        search["prompt_scores"] = decision.prompt_scores
    return search


def get_returned_index(record: Record) -> int:
    """Return the index of the candidate that a person saw: in observe mode, the first drawn."""
    return 0 if record["observed"] else int(record["search"]["choice"])
