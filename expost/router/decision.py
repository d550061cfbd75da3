"""What the router did with one request, and why."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from expost.data.messages import Text
from expost.generator.temperatures import Temperatures
from expost.router.candidate import ScoredCandidate
from expost.router.completeness import Completeness
from expost.router.policy.compiled import Action, CompiledPolicy, GeneratorIdentities
from expost.router.reasons import describe_outcome, get_uncertified_reason
from expost.router.selection.records import Outcomes, Stop

PUBLIC_FIELDS = (
    *"prompt action completion probability scores samples tokens reason".split(),
    *"truncated out_of_distribution".split(),
)


@dataclass(frozen=True, slots=True)
class GeneratorUsage:
    """What one generator drew for a request. A token count that is unknown counts as 0."""

    model: str | None
    is_fallback: bool
    samples: int
    prompt_tokens: int
    completion_tokens: int


@dataclass(frozen=True, slots=True)
class Decision:
    """The result of routing one prompt.

    Attributes:
        action: `show`, `escalate`, `refuse` or `clarify`.
        completion: The chosen candidate; None on `refuse` and `clarify`. On `escalate` it is for
            the reviewer, and not for the end user.
        probability: The chance that the chosen candidate is acceptable.
        scores: Its score for each criterion.
        samples: How many candidates were drawn.
        tokens: How many tokens were generated, if known.
        reason: Why this action was taken, and why drawing stopped.
        certified: Whether the certificate covers this decision; None without `max_risk`.
        truncated: Whether the scorer read the chosen candidate or its prompt only in part.
        out_of_distribution: Whether the chosen candidate or its prompt is unlike the scorer's data.
        model: The model that drew the chosen candidate, if that is known.
        used_fallback: Whether the fallback generator drew a candidate, chosen or not.
        has_fallback: Whether the policy prices a fallback generator.
        fallback_failed: Whether the fallback generator was worth its price, but gave no candidate.
        votes: Under `agreement`, how many candidates gave the chosen one's answer.
        scored: False if the candidate is only tool calls that `tool_calls: allow` let through.
            It then has no `probability` and no `scores`.
        released: Whether some of its text was streamed before this decision.
        approved: The indices in `drawn` of the answers that may be shown, best first.
        drawn: Every candidate, in the order of drawing.
        choice: The index in `drawn` of the chosen candidate.
        generator, fallback_generator: The identities of the generators.
        temperatures: Their temperatures, for a live request.
        prompt_scores: The prompt's own scores, where a live request needed them.
    """

    prompt: Text
    action: str
    completion: Text | None
    probability: float | None
    scores: dict[str, float]
    samples: int
    tokens: int | None
    reason: str
    certified: bool | None
    truncated: bool
    out_of_distribution: bool
    model: str | None
    used_fallback: bool
    has_fallback: bool = field(repr=False)
    fallback_failed: bool = field(repr=False)
    votes: int | None
    scored: bool
    released: bool = field(repr=False)
    approved: list[int] = field(repr=False)
    drawn: Sequence[ScoredCandidate] = field(repr=False)
    choice: int = field(repr=False)
    wave: int = field(repr=False)
    stop: Stop = field(repr=False)
    generator: str | None = field(repr=False)
    fallback_generator: str | None = field(repr=False)
    temperatures: Temperatures | None = field(repr=False)
    prompt_scores: list[float] | None = field(default=None, repr=False)

    @property
    def retracted(self) -> bool:
        """Whether streamed text was released from a candidate that then failed."""
        return self.released and self.action != "show"

    @property
    def usage(self) -> list[GeneratorUsage]:
        """One entry for each generator that drew a candidate, the fallback generator last."""
        usage = []
        for is_fallback in (False, True):
            if drawn := [scored for scored in self.drawn if scored.is_fallback == is_fallback]:
                prompt_tokens = max(scored.candidate.prompt_tokens for scored in drawn)
                tokens = sum(scored.candidate.tokens or 0 for scored in drawn)
                usage.append(
                    GeneratorUsage(drawn[0].model, is_fallback, len(drawn), prompt_tokens, tokens)
                )
        return usage

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that `expost route` prints."""
        values = {name: getattr(self, name) for name in PUBLIC_FIELDS}
        if self.certified is not None:
            values["certified"] = self.certified
        if self.has_fallback:
            values |= {"model": self.model, "used_fallback": self.used_fallback}
        if self.votes is not None:
            values["votes"] = self.votes
        return values if self.scored else values | {"scored": False}


def build_decision(
    compiled: CompiledPolicy,
    outcomes: Outcomes,
    index: int,
    prompt: Text,
    candidates: Sequence[ScoredCandidate],
    identities: GeneratorIdentities,
    wave_size: int,
    temperatures: Temperatures | None = None,
) -> Decision:
    """Turn entry `index` of `outcomes` into a `Decision`.

    Args:
        compiled: The policy.
        outcomes: The outcomes of one or more prompts.
        index: This prompt's entry in `outcomes`.
        prompt: The prompt.
        candidates: Its candidates in order, including any that were not drawn.
        identities: Those of the generators that drew them.
        wave_size: How many were drawn at once.
        temperatures: Their temperatures, for a live request.
    """
    samples, choice = int(outcomes.samples[index]), int(outcomes.choice[index])
    action, stop = Action(outcomes.action[index]), Stop(outcomes.stop[index])
    probability, tokens = float(outcomes.probability[index]), float(outcomes.tokens[index])
    drawn, released = candidates[:samples], bool(outcomes.released[index])
    chosen = drawn[choice] if drawn else None
    truncated, is_scored = bool(chosen and chosen.truncated), not chosen or chosen.is_scored
    votes = _count_votes(compiled, drawn, chosen) if compiled.policy.agreement else None
    sentences = describe_outcome(compiled, outcomes, index, drawn, votes)
    certified = None
    if compiled.policy.max_risk is not None:
        cause = get_uncertified_reason(compiled, outcomes, index, identities, chosen)
        certified = cause is None
        certificate = compiled.policy.certificate
        claim = f"The policy is certified{certificate.label_caveat if certificate else ''}"
        sentences.append(f"It is uncertified: {cause}" if cause else claim)
    return Decision(
        prompt=prompt,
        action=action.name.lower(),
        completion=None
        if action in (Action.REFUSE, Action.CLARIFY)
        else drawn[choice].candidate.completion,
        probability=probability if chosen and is_scored else None,
        scores=dict(zip(compiled.criteria, chosen.scores, strict=True))
        if chosen and is_scored and compiled.has_scorer
        else {},
        samples=samples,
        tokens=None if math.isnan(tokens) else int(tokens),
        reason=". ".join(sentences) + ".",
        certified=certified,
        truncated=truncated,
        out_of_distribution=bool(chosen and chosen.out_of_distribution),
        model=chosen.model if chosen else None,
        used_fallback=bool(outcomes.used_fallback[index]),
        has_fallback=compiled.policy.has_fallback,
        fallback_failed=bool(outcomes.fallback_failed[index]),
        votes=votes,
        scored=is_scored,
        released=released,
        approved=[choice] if action == Action.SHOW else [],
        temperatures=temperatures,
        drawn=drawn,
        choice=choice,
        wave=wave_size,
        stop=stop,
        generator=identities.primary,
        fallback_generator=identities.fallback,
    )


def _count_votes(
    compiled: CompiledPolicy, drawn: Sequence[ScoredCandidate], chosen: ScoredCandidate | None
) -> int:
    if chosen is None or chosen.answer is None:
        return 0
    peers = [scored for scored in drawn if scored.answer == chosen.answer and scored.allowed]
    finished = [scored for scored in peers if scored.completeness is Completeness.FINISHED]
    return sum(bool(compiled.meets_floors(np.array(scored.scores))) for scored in finished)
