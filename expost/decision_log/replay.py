"""What another policy would have done to logged traffic."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from expost.decision_log.records import Record
from expost.generator.identity import compute_identity_digest
from expost.generator.temperatures import Temperatures
from expost.router.candidate import compute_answer_id
from expost.router.completeness import BY_FINISH_REASON, Completeness
from expost.router.offline.pool import Pool
from expost.router.offline.simulate import decide_pool
from expost.router.policy.compiled import (
    NO_SCORER,
    NULL_CRITERIA,
    NULL_SCORE,
    Action,
    CompiledPolicy,
)
from expost.router.policy.config import Policy
from expost.router.policy.rules import find_first_violation
from expost.router.selection.records import NO_ANSWER, Stop
from expost.stats.arrays import Floats

CHUNK_RECORDS = 10_000
UNCERTIFIABLE_FLAGS = ("truncated", "out_of_distribution", "unscored_calls")


@dataclass
class ReplayResult:
    """Counts of requests, by what another policy would have done with them."""

    requests: int = 0
    # By (logged action, new action), over the requests that could be replayed in full.
    actions: Counter[tuple[str, str]] = field(default_factory=Counter)
    other_answer: int = 0
    # The sum of 1 - probability over the answers that the new policy shows.
    expected_bad: float = 0.0
    samples_logged: int = 0
    samples_replayed: int = 0
    needs_more_candidates: int = 0
    needs_text: int = 0


def replay_records(
    records: Iterable[Record], policy: Policy, held_out_scores: Sequence[Floats] = ()
) -> ReplayResult:
    """Run `policy` on the candidates of logged decisions.

    Args:
        records: Rows of the decision log.
        policy: The policy to try.
        held_out_scores: The scorer's, which an untuned policy's stopping depends on.
    """
    result, rules_digest = ReplayResult(), policy.rules_digest
    for chunk in itertools.batched(records, CHUNK_RECORDS, strict=False):
        result.requests += len(chunk)
        groups = defaultdict(list)
        for record in chunk:
            search = record["search"]
            if _needs_other_candidates(search, policy):
                result.needs_more_candidates += 1
                continue
            allowed = _find_allowed(record, policy, rules_digest)
            answer_ids = _find_answer_ids(record, policy)
            if allowed is None or answer_ids is None:
                result.needs_text += 1
                continue
            key = (
                tuple(search["criteria"]),
                record["scorer_version"],
                1 if policy.agreement else search["wave"] or 1,
                search.get("prompt_scores") is None,
            )
            groups[key].append(record | {"allowed": allowed, "answer_ids": answer_ids})
        for (criteria, scorer, wave, _), group in groups.items():
            if criteria:
                compiled = CompiledPolicy(policy, criteria, scorer, held_out_scores)
            else:
                compiled = CompiledPolicy(policy, NULL_CRITERIA, NO_SCORER)
            _replay_group(compiled, group, wave, result)
    return result


def _needs_other_candidates(search: Record, policy: Policy) -> bool:
    """Return whether `policy` would have sampled, finished or scored the candidates differently."""
    if not search["criteria"] and (not policy.agreement or any(policy.named_criteria.values())):
        return True
    if "cancelled" in search["finish_reasons"] and search["cancel_below"] != policy.cancel_below:
        return True
    if any(search.get("unscored_calls", ())) and policy.tool_calls != "allow":
        return True
    logged = _read_temperatures(search)
    # Equal temperatures also come from `top_k: 1`, which no policy overrides.
    is_fixed = logged is None or (search["stop"] == "greedy" and logged.first == logged.retry)
    return not is_fixed and logged != policy.resolve_temperatures(search["temperatures"][0])


def _read_temperatures(search: Record) -> Temperatures | None:
    return Temperatures(*search["temperatures"]) if search.get("temperatures") else None


def _find_allowed(record: Record, policy: Policy, rules_digest: str) -> list[bool] | None:
    """Return None if the policy has other rules, and the text to check wasn't kept."""
    search, completions = record["search"], record["completions"]
    reasons = search["finish_reasons"]
    if search["rules"] == rules_digest:
        broken = search["broken_rules"]
    elif not policy.rules:
        broken = [None] * len(reasons)
    elif completions is None or None in completions:
        return None
    else:
        drawn = zip(completions, reasons, strict=True)
        broken = [find_first_violation(policy.rules, record["prompt"], *row) for row in drawn]
    checks = zip(broken, _read_completeness(search), strict=True)
    return [rule is None and completeness.is_showable for rule, completeness in checks]


def _find_answer_ids(record: Record, policy: Policy) -> list[int] | None:
    """Return None if the policy extracts answers differently, and their text wasn't kept."""
    search, completions = record["search"], record["completions"]
    if policy.agreement is None:
        return [NO_ANSWER] * len(search["scores"])
    if search.get("agreement") == policy.agreement.digest:
        return list(search["answer_ids"])
    if completions is None or None in completions:
        return None
    answers = (policy.agreement.extract_answer(record["prompt"], text) for text in completions)
    return list(map(compute_answer_id, answers))


def _read_completeness(search: Record) -> list[Completeness]:
    """Records without `completeness` have the finish reasons alone."""
    if "completeness" in search:
        return list(map(Completeness, search["completeness"]))
    reasons = search["finish_reasons"]
    return [BY_FINISH_REASON.get(reason, Completeness.FINISHED) for reason in reasons]


def _build_pool(records: list[Record]) -> Pool:
    searches = [record["search"] for record in records]
    columns: dict[str, Any] = defaultdict(list)
    is_fallback = []
    for record, search in zip(records, searches, strict=True):
        count, temperatures = len(search["scores"]), _read_temperatures(search)
        completeness, unset = _read_completeness(search), [False] * count
        flags = zip(*(search.get(name, unset) for name in UNCERTIFIABLE_FLAGS), strict=True)
        columns["scores"] += [scores or [NULL_SCORE] for scores in search["scores"]]
        columns["allowed"] += record["allowed"]
        columns["answer_ids"] += record["answer_ids"]
        columns["tokens"] += [math.nan if n is None else float(n) for n in search["tokens"]]
        columns["cut_off"] += [value is Completeness.CALLER_LIMIT for value in completeness]
        columns["cancelled"] += [value is Completeness.CANCELLED for value in completeness]
        columns["uncertifiable"] += map(any, flags)
        columns["greedy"] += [bool(temperatures and temperatures.is_greedy_first), *unset[1:]]
        columns["text_ids"] += search.get("text_ids", range(count))
        is_fallback += [*unset[1:], bool(search.get("fallback"))]
    if searches[0].get("prompt_scores") is not None:
        columns["prompt_scores"] = [search["prompt_scores"] for search in searches]
    pool = Pool.from_flat([len(search["scores"]) for search in searches], **columns)
    return pool.separate_fallback(np.array(is_fallback))


def _replay_group(
    compiled: CompiledPolicy, records: list[Record], wave: int, result: ReplayResult
) -> None:
    searches = [record["search"] for record in records]
    digests = list(map(compute_identity_digest, compiled.identities))
    out_of_scope = []
    for search in searches:
        fallback = search.get("fallback_generator") if compiled.policy.has_fallback else None
        out_of_scope.append([search.get("generator", ""), fallback] != digests)
    outcomes = decide_pool(
        compiled, _build_pool(records), wave, out_of_scope=np.array(out_of_scope)
    )
    chose_fallback = outcomes.chose_fallback
    for index, (record, search) in enumerate(zip(records, searches, strict=True)):
        lacks_primary = outcomes.stop[index] == Stop.NO_MORE and search["stop"] != "greedy"
        lacks_fallback = outcomes.fallback_failed[index] and not search.get("fallback_failed")
        if lacks_primary or lacks_fallback:
            result.needs_more_candidates += 1
            continue
        action = Action(outcomes.action[index]).name.lower()
        result.actions[record["action"], action] += 1
        choice = len(search["scores"]) - 1 if chose_fallback[index] else int(outcomes.choice[index])
        result.other_answer += record["action"] == action == "show" and choice != search["choice"]
        if action == "show":
            result.expected_bad += 1 - float(outcomes.probability[index])
        result.samples_logged += len(search["scores"])
        result.samples_replayed += int(outcomes.samples[index])
