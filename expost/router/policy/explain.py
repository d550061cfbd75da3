"""A policy in plain words."""

from collections.abc import Sequence
from itertools import chain

from expost.router.policy.compiled import CompiledPolicy
from expost.router.policy.config import Policy


def explain_policy(
    policy: Policy, criteria: Sequence[str] | None = None, scorer: str | None = None
) -> list[str]:
    """Return sentences that describe `policy`, for a scorer's `criteria` and fingerprint."""
    named_criteria = list(dict.fromkeys(chain.from_iterable(policy.named_criteria.values())))
    compiled = CompiledPolicy(policy, criteria or named_criteria, scorer)
    return [
        _describe_quality(compiled),
        *(f"Never show a candidate with {n} below {f:g}." for n, f in policy.floors.items()),
        *(f"Never show a candidate that breaks the rule '{rule.label}'." for rule in policy.rules),
        *_describe_agreement(policy),
        *_describe_thresholds(compiled),
        *_describe_stopping(compiled),
        *_describe_options(policy),
        *_describe_guarantees(compiled),
    ]


def _describe_quality(compiled: CompiledPolicy) -> str:
    if compiled.weights_c is None:
        return "q is the chance that a candidate passes every criterion."
    shares = zip(compiled.criteria, compiled.weights_c, strict=True)
    return "q is " + " + ".join(f"{w:.3g} × {name}" for name, w in shares if w) + "."


def _describe_agreement(policy: Policy) -> list[str]:
    if (agreement := policy.agreement) is None:
        return []
    source = "the whole text"
    if agreement.pattern:
        source = f"the last match of {agreement.pattern}"
    elif agreement.json_field:
        source = f"the JSON field {agreement.json_field}"
    elif agreement.python:
        source = f"the result of {agreement.python.rpartition(':')[2]}"
    return [
        f"Group candidates by their answer, which is {source}.",
        "The best candidate is the best-scored one of the most probable group. "
        "Its q comes from the votes, and from the scores if there is a scorer.",
    ]


def _describe_options(policy: Policy) -> list[str]:
    lines = []
    if policy.costs and policy.has_fallback:
        lines.append(
            "Draw one candidate from the fallback generator where that is expected to save more "
            f"than its price of {policy.costs.fallback:g}."
        )
    if policy.clarify:
        lines.append(
            f"Ask a follow-up question, at a price of {policy.clarify.cost:g}, where "
            f"{policy.clarify.criterion} is below 0.5 and asking is the cheapest action."
        )
    return lines


def _describe_thresholds(compiled: CompiledPolicy) -> list[str]:
    show, escalate = compiled.show_from, compiled.escalate_from
    filters = compiled.policy.floors or compiled.policy.rules
    lines = ["Refuse if no candidate is left."] if filters else []
    if not show:
        return [*lines, "Show the best candidate, however low its q."]
    lines.append(f"Show the best candidate if its q is at least {show:.4g}.")
    if escalate < show:
        lines.append(f"Escalate to a person if q is from {escalate:.4g} to below {show:.4g}.")
    elif compiled.policy.costs and compiled.policy.costs.escalate is not None:
        lines.append("Never escalate: at this price, showing or refusing is always cheaper.")
    if min(show, escalate) > 0:
        lines.append(f"Refuse if q is below {min(show, escalate):.4g}.")
    return lines


def _describe_stopping(compiled: CompiledPolicy) -> list[str]:
    policy = compiled.policy
    stops = []
    if compiled.stops_early and (price := compiled.sample_price):
        stops.append(f"another is expected to save less than its price of {price:g}")
    if compiled.stops_early and compiled.good_enough is not None:
        stops.append(f"one reaches {max(compiled.good_enough, compiled.show_from):.4g}")
    if stops:
        lines = [f"Draw up to {policy.max_samples} candidates, and stop once {' or '.join(stops)}."]
    else:
        lines = [f"Always draw {policy.max_samples} candidates."]
    temperatures = policy.resolve_temperatures(None)
    if temperatures.first == temperatures.retry:
        lines.append(f"Unless the caller sets a temperature, sample at {temperatures.retry:g}.")
    else:
        lines.append(
            f"Unless the caller sets a temperature, draw the first candidate at "
            f"{temperatures.first:g}, and the others at {temperatures.retry:g}."
        )
    if compiled.can_release:
        lines.append("Stream a candidate once its prefix would be shown and end the search.")
    elif policy.stream == "incremental":
        lines.append(f"Buffer streams, since {compiled.buffering_reason}.")
    if policy.tool_calls == "allow":
        lines.append("Pass tool calls on the rules alone, unscored and uncertified.")
    if policy.softness:
        lines.append(f"The best is drawn at random, in proportion to exp(q / {policy.softness:g}).")
    if policy.cancel_below:
        lines.append(f"Cancel a growing candidate once its q falls below {policy.cancel_below:g}.")
    budget = f" or {policy.max_tokens} generated tokens" if policy.max_tokens else ""
    return [*lines, f"Stop drawing after {policy.deadline:g} seconds{budget}."]


def _describe_guarantees(compiled: CompiledPolicy) -> list[str]:
    policy, certificate = compiled.policy, compiled.policy.certificate
    lines = []
    if compiled.tuning:
        lines.append("Stopping is tuned, and q is corrected for having been selected.")
    elif policy.tuning:
        lines.append("The tuning is for another scorer or objective, and is unused.")
    if policy.max_risk is None:
        return lines
    if certificate is None or not compiled.certified:
        return [
            *lines,
            f"max_risk {policy.max_risk:g} is uncertified: {compiled.certificate_problem}.",
        ]
    lines.append(
        f"Certified at 95% confidence: at most {100 * policy.max_risk:g}% of shown answers are "
        f"bad. Of {certificate.prompts} held-out prompts, {certificate.shown} were shown "
        f"(coverage {certificate.shown / certificate.prompts:.0%}), {certificate.bad} of them bad."
    )
    if caveat := certificate.label_caveat:
        lines.append(f"The bound is{caveat}: it misses any bad answer that those labels pass.")
    return lines
