"""The what-if page: logged traffic replayed with other costs. It changes nothing."""

import math
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import quote

from fastapi import APIRouter, Response
from starlette.datastructures import QueryParams

from expost.decision_log import traffic
from expost.decision_log.records import Record
from expost.decision_log.replay import replay_records
from expost.decision_log.store import DecisionLog
from expost.errors import InputError, NotFoundError
from expost.router.policy.compiled import CompiledPolicy
from expost.router.policy.config import Policy
from expost.serving.console.context import ConsoleContext, ConsoleRoute, SessionContext
from expost.serving.console.presentation import ACTION_LABELS

SAMPLE_SIZE = 2000
MAX_COST = 1e12
# While a replay runs, a request waits this long each time it needs the GIL. The default is 5 ms.
REPLAY_SWITCH_SECONDS = 0.0002
# The label and the help of each key of a policy's `costs`, and of `clarify.cost`.
COST_FIELDS = {
    "bad": ("Sending a bad answer", "The harm of one wrong or unhelpful answer."),
    "refuse": ("Giving no answer", "Leave empty to always answer."),
    "escalate": ("A review by a person", "Leave empty if nobody reviews."),
    "sample": ("Drafting one more answer", "What the model charges for one draft."),
    "fallback": ("Asking the stronger model", "Leave empty to never ask it."),
    "clarify": ("Asking the customer to clarify", "The bother of one more question."),
}
# These are offered only if the policy has them, since otherwise the log can't replay them.
OPTIONAL_COSTS = ("fallback", "clarify")

router = APIRouter(route_class=ConsoleRoute)
_switch_interval_lock = threading.Lock()


@dataclass(frozen=True, slots=True)
class Scenario:
    """What one policy does with the sample.

    Attributes:
        actions: The number of requests with each action.
        unknown_count: The requests whose outcome the log can't tell.
        mean_samples: The candidates per replayed request.
        expected_bad_share: The share of shown answers that the scorer expects to be bad.
        show_from: The lowest probability that is shown.
        escalate_from: The lowest that is escalated, or None if none is.
    """

    actions: Counter[str]
    unknown_count: int
    mean_samples: float | None
    expected_bad_share: float | None
    show_from: float
    escalate_from: float | None


@router.get("/what-if")
async def show_what_if(context: SessionContext, policy: str | None = None) -> Response:
    """The costs form, and the replay of the current and the entered costs."""
    name, query = _select_policy(context, policy), context.request.query_params
    current = context.service.policies[name].compiled_policy
    costs = {key: repr(cost).removesuffix(".0") for key, cost in _get_costs(current.policy).items()}
    fields = {key: COST_FIELDS[key] for key in _list_editable_costs(current.policy)}
    proposed, problem = None, None
    if "bad" in query:
        costs = {key: query.get(key, costs.get(key, "")) for key in fields}
        try:
            proposed = _apply_costs(current.policy, query)
        except InputError as error:
            problem = str(error)
    comparison = await context.state.report_reader.call(
        _compare_policies, context.service.store, name, current, proposed
    )
    return await context.render(
        "what_if.html",
        400 if problem else 200,
        policy=name,
        policy_names=list(context.service.policies),
        fields=fields,
        costs=costs,
        problem=problem,
        action_labels=ACTION_LABELS,
        voids_certificate=current.certified
        and proposed
        and proposed.decision_digest != current.version,
        **comparison,
    )


@router.get("/what-if/file")
async def download_policy(context: SessionContext, policy: str | None = None) -> Response:
    """The policy in force with the entered costs, as a file for the directory of the original."""
    live_policy = context.service.policies[_select_policy(context, policy)]
    proposed = _apply_costs(live_policy.compiled_policy.policy, context.request.query_params)
    # The end marker lets a running service load a file that drops a cost.
    content = proposed.format_yaml(live_policy.path.parent) + "...\n"
    disposition = f"attachment; filename*=UTF-8''{quote(live_policy.path.name, safe='')}"
    return Response(content, 200, {"Content-Disposition": disposition}, "application/yaml")


def _select_policy(context: ConsoleContext, name: str | None) -> str:
    if name and name not in context.service.policies:
        raise NotFoundError
    return name or next(iter(context.service.policies))


def _get_costs(policy: Policy) -> dict[str, float]:
    costs = policy.costs.model_dump(exclude_none=True) if policy.costs else {}
    return costs | ({"clarify": policy.clarify.cost} if policy.clarify else {})


def _list_editable_costs(policy: Policy) -> list[str]:
    costs = _get_costs(policy)
    return [key for key in COST_FIELDS if key in costs or key not in OPTIONAL_COSTS]


def _apply_costs(policy: Policy, query: QueryParams) -> Policy:
    """Return `policy` with the costs in `query`, or raise an `InputError` in plain words."""
    costs = _get_costs(policy)
    for key in _list_editable_costs(policy):
        if text := query.get(key, str(costs.get(key, ""))).strip():
            costs[key] = _parse_cost(text, COST_FIELDS[key][0])
        else:
            costs.pop(key, None)
    if not costs.get("bad"):
        raise InputError(f"“{COST_FIELDS['bad'][0]}” needs a cost above 0.")
    clarify = None
    if policy.clarify and "clarify" in costs:
        clarify = policy.clarify.model_copy(update={"cost": costs.pop("clarify")})
    try:
        return policy.replace(costs=costs, clarify=clarify)
    except InputError:
        if "refuse" in costs:
            raise
        raise InputError(
            f"“{COST_FIELDS['refuse'][0]}” needs a cost, since some requests can go unanswered."
        ) from None


def _parse_cost(text: str, label: str) -> float:
    try:
        cost = float(text)
    except ValueError:
        cost = math.nan
    if not 0 <= cost <= MAX_COST:
        raise InputError(f"“{label}” needs a number from 0 to a trillion, such as 2 or 0.5.")
    return cost


@contextmanager
def _shorten_switch_interval() -> Iterator[None]:
    with _switch_interval_lock:
        original_seconds = sys.getswitchinterval()
        sys.setswitchinterval(REPLAY_SWITCH_SECONDS)
        try:
            yield
        finally:
            sys.setswitchinterval(original_seconds)


@_shorten_switch_interval()
def _compare_policies(
    store: DecisionLog, name: str, current: CompiledPolicy, proposed: Policy | None
) -> Record:
    records = traffic.sample_records(store, name, SAMPLE_SIZE)
    records = [record for record in records if record["search"]["criteria"] == current.criteria]
    scenarios = {"Current costs": _replay_policy(records, current.policy, current)}
    if proposed:
        scenarios["Your costs"] = _replay_policy(records, proposed, current)
    return {
        "scenarios": scenarios,
        "sample_size": len(records),
        "sample_start": min((record["created"] for record in records), default=None),
    }


def _replay_policy(records: list[Record], policy: Policy, current: CompiledPolicy) -> Scenario:
    result = replay_records(records, policy, current.held_out_scores)
    actions: Counter[str] = Counter()
    for (_, action), count in result.actions.items():
        actions[action] += count
    is_unchanged = policy.decision_digest == current.version
    compiled = current if is_unchanged else CompiledPolicy(policy, current.criteria)
    escalates = compiled.escalate_from < compiled.show_from
    return Scenario(
        actions,
        unknown_count=len(records) - actions.total(),
        mean_samples=result.samples_replayed / actions.total() if actions else None,
        expected_bad_share=result.expected_bad / actions["show"] if actions["show"] else None,
        show_from=compiled.show_from,
        escalate_from=compiled.escalate_from if escalates else None,
    )
