"""A policy bound to one scorer's criteria: its thresholds, costs and objective."""

import copy
import logging
import math
from collections.abc import Sequence
from enum import IntEnum
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from expost.errors import InputError
from expost.router.policy.config import Costs, Policy
from expost.router.policy.fitted import CERTIFICATE_METHOD, Tuning
from expost.stats.arrays import Bools, Floats, Ints

if TYPE_CHECKING:
    from expost.scorer.scorer import Scorer

log = logging.getLogger(__name__)

# Where draws are free, stop once a perfect candidate would save under this share of a failure.
NEGLIGIBLE_COST_SHARE = 0.01
# Under agreement, a draw without a price is priced at this share of a failure.
DEFAULT_VOTE_PRICE_SHARE = 0.002
# Thresholds are rounded, so that floating-point error never decides a score that equals one.
THRESHOLD_DIGITS = 12
# With no scorer: the fingerprint, the one criterion that gold labels are read as, and every score.
NO_SCORER, NULL_CRITERIA, NULL_SCORE = "none", ["label"], 0.5


class Action(IntEnum):
    """What is done with a request. The decision log stores the names, in lower case."""

    SHOW = 0
    ESCALATE = 1
    REFUSE = 2
    CLARIFY = 3


# NumPy probes an enum for array methods on every use, which costs more than a small operation.
SHOW, ESCALATE, REFUSE, CLARIFY = map(int, Action)


class GeneratorIdentities(NamedTuple):
    """The identities of the primary and the fallback generator, where they are known."""

    primary: str | None
    fallback: str | None = None


def compute_cost_thresholds(costs: Costs | None) -> tuple[float, float]:
    """Return the probabilities from which showing is cheapest, and escalating beats refusing."""
    if costs is None or costs.refuse is None:
        return 0.0, math.inf
    show_from, escalate_from = 1 - costs.refuse / costs.bad, math.inf
    if costs.escalate is not None and costs.refuse > 0:
        escalate_from = costs.escalate / costs.refuse
        if costs.bad > costs.refuse:
            show_from = max(show_from, 1 - costs.escalate / (costs.bad - costs.refuse))
    return round(max(show_from, 0.0), THRESHOLD_DIGITS), round(escalate_from, THRESHOLD_DIGITS)


class CompiledPolicy:
    """A policy, with everything that follows from it for one scorer.

    Args:
        policy: The policy.
        criteria: The scorer's criteria, in the order of its outputs.
        scorer: The scorer's fingerprint. Without it, the tuning and certificate are trusted.
        held_out_scores: The scorer's scores on its held-out prompts, which an untuned policy
            estimates its stopping prior from.

    Attributes:
        tuning: The policy's tuning, if it was fitted to this scorer and objective.
        generator: The identity of the generator that sampled the tuning pool.
        identities: That, and the identity of its fallback generator.
        failure_cost: The cost of a request without an acceptable answer.
        certificate_problem: Why the certificate covers no request, or None.
        show_from: The lowest probability that is shown.
        uncertified_show_from: The same for a request that the certificate doesn't cover.
        escalate_from: The lowest probability at which a review is worth its cost.

    Raises:
        InputError: The policy names a criterion that is not in `criteria`.
    """

    def __init__(
        self,
        policy: Policy,
        criteria: Sequence[str],
        scorer: str | None = None,
        held_out_scores: Sequence[Floats] = (),
    ):
        self.has_scorer = scorer != NO_SCORER
        if not self.has_scorer:
            policy.check_without_scorer()
        policy.check_scorer(criteria)
        self.policy, self.criteria = policy, list(criteria)
        self.held_out_scores = held_out_scores
        self.version, self.rules_version = policy.decision_digest, policy.rules_digest
        self.weights_c = None
        if policy.weights is not None:
            weights_c = np.array([policy.weights.get(name, 0.0) for name in criteria])
            self.weights_c = weights_c / weights_c.sum()
        self.floors_c = np.array([policy.floors.get(name, 0.0) for name in criteria])
        self.clarity_index = (
            self.criteria.index(policy.clarify.criterion) if policy.clarify else None
        )
        costs = policy.costs or Costs(bad=1)
        self.bad_cost, self.failure_cost = costs.bad, min(costs.bad, costs.refuse or costs.bad)
        self.sample_price = costs.sample
        if policy.agreement and not costs.sample and policy.good_enough is None:
            self.sample_price = DEFAULT_VOTE_PRICE_SHARE * self.failure_cost

        self.tuning = self._get_applicable_tuning(scorer)
        self.fallback_tuning = self.tuning.fallback if self.tuning and policy.has_fallback else None
        provenance = policy.certificate or self.tuning
        self.generator = provenance.generator if provenance else None
        fallback_generator = self.fallback_tuning.generator if self.fallback_tuning else None
        self.identities = GeneratorIdentities(self.generator, fallback_generator)
        self.certificate_problem = self._find_certificate_problem(scorer)
        self.certified = self.certificate_problem is None

        self.show_from, self.escalate_from = compute_cost_thresholds(policy.costs)
        self.uncertified_show_from = self.show_from
        if policy.max_risk is not None:
            if policy.certificate:
                self.show_from = max(self.show_from, policy.certificate.show_from)
            # Without a certificate, each answer on its own must meet the bound.
            risk_threshold = round(1 - policy.max_risk, THRESHOLD_DIGITS)
            self.uncertified_show_from = max(self.show_from, risk_threshold)
            if not self.certified:
                self.show_from = self.uncertified_show_from

    def _get_applicable_tuning(self, scorer: str | None) -> Tuning | None:
        tuning = self.policy.tuning
        if tuning is None or tuning.objective != self.policy.objective_digest:
            return None
        return tuning if scorer in (None, tuning.scorer) else None

    def _find_certificate_problem(self, scorer: str | None) -> str | None:
        certificate = self.policy.certificate
        if certificate is None:
            return "the policy has no certificate; run `expost tune`"
        if certificate.method != CERTIFICATE_METHOD:
            return "the certificate depends on its pool's row order; run `expost tune` again"
        if scorer not in (None, certificate.scorer):
            return "the scorer has changed since `expost tune`"
        if certificate.policy != self.version:
            return "the policy has changed since `expost tune`"
        return None

    def withdraw_certificate(self, reason: str) -> Self:
        """Return a copy, of the same `version`, whose decisions are uncertified for `reason`."""
        withdrawn = copy.copy(self)
        withdrawn.certificate_problem, withdrawn.certified = reason, False
        withdrawn.show_from = self.uncertified_show_from
        return withdrawn

    @property
    def stops_early(self) -> bool:
        """Whether the search can end before `max_samples`."""
        return self.policy.selection == "adaptive"

    @property
    def can_skip_primary(self) -> bool:
        """Whether a request may go to the fallback generator before any other draw."""
        policy = self.policy
        return (
            policy.has_fallback
            and self.stops_early
            and self.sample_price > 0
            and not policy.agreement
        )

    @cached_property
    def _rules_check_prefixes(self) -> bool:
        return all(rule.checks_prefixes for rule in self.policy.rules)

    @property
    def buffering_reason(self) -> str | None:
        """Why `stream: incremental` can't release text under this policy, or None."""
        policy = self.policy
        if policy.agreement:
            return "agreement needs whole answers"
        if not self._rules_check_prefixes:
            return "a rule needs the whole text"
        is_certified = self.certified and policy.certificate and policy.certificate.incremental
        if policy.max_risk is not None and not is_certified:
            return "max_risk has no certificate for incremental streaming"
        return None

    @property
    def can_release(self) -> bool:
        """Whether a streamed request may be sent text before its decision."""
        return self.policy.stream == "incremental" and self.buffering_reason is None

    @cached_property
    def good_enough(self) -> float | None:
        """The probability from which a candidate that would be shown ends the search."""
        policy, costs = self.policy, self.policy.costs
        if policy.good_enough is not None:
            return policy.good_enough
        if costs is None:
            return 0.0 if policy.max_risk else 1 - NEGLIGIBLE_COST_SHARE
        if costs.sample:
            return None
        return round(1 - NEGLIGIBLE_COST_SHARE * self.failure_cost / costs.bad, THRESHOLD_DIGITS)

    def get_wave_size(self, default: int) -> int:
        """Return how many candidates to draw at once; `default` applies to adaptive policies."""
        policy = self.policy
        # The stopping rule of agreement prices one vote at a time.
        default = 1 if policy.agreement else default
        wave_size = policy.wave or (default if self.stops_early else policy.max_samples)
        return min(wave_size, policy.max_samples)

    def aggregate_scores(self, scores: Floats) -> Floats:
        """Reduce the last axis (the criterion) to the quality q. On labels, this gives gold."""
        return scores.prod(-1) if self.weights_c is None else (scores @ self.weights_c).clip(0, 1)

    def meets_floors(self, scores: Floats) -> Bools:
        """Return whether every score on the last axis is at or above its criterion's floor."""
        return np.asarray((scores >= self.floors_c).all(-1))

    def choose_actions(self, probability: Floats, show_from: Floats) -> Ints:
        """Return the cheapest `Action` value for each probability."""
        withheld = np.where(probability >= self.escalate_from, ESCALATE, REFUSE)
        return np.where(probability >= show_from, SHOW, withheld)

    def compute_cost(self, actions: Ints, quality: Floats) -> Floats:
        """Return the expected cost if `quality` is a probability, or the realised cost if gold."""
        costs = self.policy.costs
        if costs is None:
            # The costs under which `show_from` is the cheapest threshold.
            return np.where(actions == SHOW, 1 - quality, 1 - self.show_from)
        refuse = math.inf if costs.refuse is None else costs.refuse
        cost = np.where(actions == SHOW, (1 - quality) * costs.bad, refuse)
        if costs.escalate is None:
            return cost
        return np.where(actions == ESCALATE, costs.escalate + (1 - quality) * refuse, cost)

    def compute_realised_cost(self, actions: Ints, gold: Floats) -> Floats:
        """Like `compute_cost`, but without `costs.refuse`, a refusal costs as a bad answer."""
        return np.nan_to_num(self.compute_cost(actions, gold), posinf=self.bad_cost)

    def compute_clarify_cost(self, clarity: Floats) -> Floats:
        """Return the cost of asking. A request that was clear is left without an answer."""
        costs, clarify = self.policy.costs, self.policy.clarify
        assert costs is not None and clarify is not None
        return clarify.cost + clarity * (costs.bad if costs.refuse is None else costs.refuse)


def compile_policy(policy: Policy, scorer: Scorer | None) -> CompiledPolicy:
    """Bind `policy` to a loaded scorer, or to none.

    Raises:
        InputError: The policy needs a criterion or an ability that the scorer lacks.
    """
    if scorer is None:
        compiled = CompiledPolicy(policy, NULL_CRITERIA, NO_SCORER)
    else:
        policy.check_scorer(scorer.criteria, scorer.meaning)
        streams = policy.stream == "incremental" and policy.agreement is None
        if (policy.cancel_below or streams) and not scorer.scores_prefixes:
            key = "cancel_below" if policy.cancel_below else "stream"
            raise InputError(
                f"{key}: this scorer can't score unfinished candidates. "
                "Remove the key, or train the scorer on a causal backbone."
            )
        criteria, fingerprint = scorer.criteria, scorer.fingerprint
        compiled = CompiledPolicy(policy, criteria, fingerprint, scorer.held_out_scores)
    if policy.stream == "incremental" and compiled.buffering_reason:
        log.warning("Streams are buffered, since %s.", compiled.buffering_reason)
    if policy.tuning and not compiled.tuning:
        log.warning("The policy was tuned for another scorer or objective; that tuning is unused.")
    return compiled
