"""The sentences that say why a decision was made, and why it is uncertified."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from expost.generator.identity import describe_difference
from expost.router.candidate import ScoredCandidate
from expost.router.completeness import Completeness
from expost.router.policy.compiled import Action, CompiledPolicy, GeneratorIdentities
from expost.router.selection.records import UNPLANNED_STOPS, Outcomes, Stop
from expost.router.tool_calls import has_tool_calls

STOP_DESCRIPTIONS = {
    Stop.MAX_SAMPLES: "that is max_samples",
    Stop.GOOD_ENOUGH: "one was good enough",
    Stop.NOT_WORTH_IT: "more would cost more than they are likely to save",
    Stop.MAX_TOKENS: "the token budget is spent",
    Stop.NO_MORE: "the pool has no more candidates",
    Stop.GREEDY: "greedy sampling would repeat itself",
    Stop.DEADLINE: "the deadline passed",
    Stop.FAULT: "drawing or scoring more failed",
    Stop.RELEASED: "its text was released",
    Stop.FALLBACK: "the fallback generator was the cheaper choice from the start",
}
INCOMPLETE_DESCRIPTIONS = {
    Completeness.CALLER_LIMIT: "reached the caller's token limit",
    Completeness.CUT_OFF: "cut off before the end",
    Completeness.ABORTED: "aborted by the generator",
    Completeness.NO_ANSWER: "had reasoning but no answer",
    Completeness.CANCELLED: "cancelled as unpromising",
}


def describe_outcome(
    compiled: CompiledPolicy,
    outcomes: Outcomes,
    index: int,
    drawn: Sequence[ScoredCandidate],
    votes: int | None,
) -> list[str]:
    """Return sentences on the action, the stop and the candidates of entry `index`."""
    samples, choice = len(drawn), int(outcomes.choice[index])
    action, stop = Action(outcomes.action[index]), Stop(outcomes.stop[index])
    chosen = drawn[choice] if drawn else None
    primary_count = samples - int(outcomes.used_fallback[index])
    if action == Action.CLARIFY:
        action_reason = (
            f"The request is clear with probability {outcomes.clarity[index]:.3f}, "
            "so a follow-up question is the cheapest action"
        )
    elif not outcomes.eligible[index]:
        action_reason = "No candidate may be shown"
    elif drawn[choice].is_scored:
        action_reason = _format_action_reason(
            compiled, action, outcomes.probability[index], outcomes.show_from[index]
        )
    else:
        action_reason = (
            "The candidate is only tool calls, which `tool_calls: allow` passes unscored"
        )
    sentences = [
        action_reason,
        f"Stopped at {primary_count} candidate{'s' * (primary_count != 1)}: "
        f"{STOP_DESCRIPTIONS[stop]}",
        *_format_exclusions(compiled, drawn),
    ]
    if votes:
        sentences.append(f"{votes} of {samples} give the chosen answer")
    elif votes is not None:
        sentences.append("The chosen candidate has no answer to compare")
    if primary_count < samples:
        verdict = "is the choice" if choice == primary_count else "is not the choice"
        sentences.append(f"The fallback generator was worth its price, and its candidate {verdict}")
    if outcomes.fallback_failed[index]:
        sentences.append("The fallback generator was worth its price, but gave no candidate")
    if chosen and chosen.out_of_distribution:
        sentences.append("The prompt or candidate is out of the scorer's distribution")
    if chosen and chosen.truncated:
        sentences.append("The prompt and candidate exceed the scorer's max_length")
    if action != Action.SHOW and outcomes.released[index]:
        sentences.append("The released text is retracted")
    if (
        action != Action.SHOW
        and compiled.policy.tool_calls == "score"
        and any(has_tool_calls(scored.candidate.completion) for scored in drawn)
    ):
        sentences.append(
            "Tool calls are scored; `tool_calls: allow` passes them on the rules alone"
        )
    return sentences


def find_certificate_mismatch(
    compiled: CompiledPolicy, identities: GeneratorIdentities
) -> str | None:
    """Return why the certificate doesn't cover the generators with these identities, or None."""
    expected = compiled.identities
    if compiled.certificate_problem is not None or identities == expected:
        return compiled.certificate_problem
    if identities.primary != expected.primary:
        return describe_difference(identities.primary, expected.primary)
    if identities.fallback is None:
        return "the policy was tuned with a fallback generator, and none is available"
    return (
        f"for the fallback generator, {describe_difference(identities.fallback, expected.fallback)}"
    )


def get_uncertified_reason(
    compiled: CompiledPolicy,
    outcomes: Outcomes,
    index: int,
    identities: GeneratorIdentities,
    chosen: ScoredCandidate | None,
) -> str | None:
    """Return why the certificate doesn't cover entry `index` of `outcomes`, or None."""
    if mismatch := find_certificate_mismatch(compiled, identities):
        return mismatch
    if outcomes.fallback_failed[index]:
        return "the fallback generator gave no candidate"
    if outcomes.out_of_scope[index]:
        stop = Stop(outcomes.stop[index])
        if stop in UNPLANNED_STOPS or stop == Stop.NO_MORE:
            return STOP_DESCRIPTIONS[stop]
        return "the token budget, a fault or `n` above 1 changed the draws"
    if chosen is None or not chosen.uncertifiable:
        return None
    if chosen.out_of_distribution:
        return "the input is unlike the scorer's data"
    return "the scorer's input was truncated" if chosen.truncated else "tool calls were not scored"


def _format_action_reason(
    compiled: CompiledPolicy, action: Action, probability: float, show_from: float
) -> str:
    subject = f"The chosen candidate's probability is {probability:.3f}"
    if action == Action.SHOW:
        rule = f"shows from {show_from:.3g}" if show_from else "always shows one"
        return f"{subject}, and the policy {rule}"
    sentence = f"{subject}, below the {show_from:.3g} needed to show"
    if compiled.escalate_from >= show_from:
        return sentence
    conjunction = "but at least" if action == Action.ESCALATE else "and"
    threshold = f"the {compiled.escalate_from:.3g} that makes a review worth its cost"
    return f"{sentence} {conjunction} {threshold}"


def _format_exclusions(compiled: CompiledPolicy, drawn: Sequence[ScoredCandidate]) -> list[str]:
    causes: Counter[str] = Counter()
    for scored in drawn:
        if scored.broken_rule:
            causes[f"broke {scored.broken_rule}"] += 1
        elif scored.completeness in INCOMPLETE_DESCRIPTIONS:
            causes[INCOMPLETE_DESCRIPTIONS[scored.completeness]] += 1
        elif compiled.policy.floors:
            for criterion in np.flatnonzero(scored.scores < compiled.floors_c)[:1]:
                causes[f"fell below the floor on {compiled.criteria[criterion]}"] += 1
    return [f"{count} {cause}" for cause, count in causes.items()]
