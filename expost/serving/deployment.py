"""Pair a policy with the loaded scorer that it was made for."""

import logging
from dataclasses import dataclass
from functools import cached_property

from expost.errors import InputError
from expost.monitoring.queries import Versions
from expost.router.policy.compiled import CompiledPolicy, compile_policy
from expost.router.policy.config import Policy
from expost.serving.scorer_store import LoadedScorer

log = logging.getLogger(__name__)

WITHDRAWAL_REASON = "spot checks show that max_risk is exceeded, so its certificate is withdrawn"


@dataclass(frozen=True)
class Deployment:
    """A policy and a scorer that are in force together. A request uses one from start to end.

    Attributes:
        compiled_policy: The policy, compiled for `scorer`.
        scorer: The scorer.
        certificate_mismatch: Why the certificate can't apply to the service's settings, or None.
        rollout_blocker: Why `scorer` is not the newest scorer, or None if it is.
    """

    compiled_policy: CompiledPolicy
    scorer: LoadedScorer
    certificate_mismatch: str | None
    rollout_blocker: str | None

    @cached_property
    def versions(self) -> Versions:
        """The versions of the policy and the scorer."""
        return Versions(self.compiled_policy.version, self.scorer.version)

    @cached_property
    def withdrawn_policy(self) -> CompiledPolicy:
        """The policy as it applies once live risk has withdrawn its certificate."""
        return self.compiled_policy.withdraw_certificate(WITHDRAWAL_REASON)


def build_deployment(
    policy: Policy, scorer: LoadedScorer, rollout_blocker: str | None = None
) -> Deployment:
    """Compile `policy` for `scorer`. Raises `InputError` if it needs what the scorer lacks."""
    compiled = compile_policy(policy, scorer.scorer)
    if policy.has_fallback and scorer.router.generator and not scorer.router.fallback_generator:
        log.warning("The policy has `costs.fallback`, but there is no --fallback-generator.")
    mismatch = scorer.router.find_certificate_mismatch(compiled)
    return Deployment(compiled, scorer, mismatch, rollout_blocker)


def choose_deployment(policy: Policy, current: Deployment, latest: LoadedScorer) -> Deployment:
    """Pair `policy` with the `latest` scorer if it fits, and otherwise with that of `current`.

    Raises:
        InputError: `policy` fits neither scorer.
    """
    expected_version = _get_expected_scorer(policy)
    if expected_version == current.scorer.version != latest.version:
        blocker = (
            f"the scorer {latest.version} is loaded, but the policy was tuned for the scorer "
            f"{expected_version}, which stays in force. Run `expost tune` with the new one."
        )
        return build_deployment(policy, current.scorer, blocker)
    # A policy that was started with another scorer's tuning can still be edited.
    was_mismatched = expected_version == _get_expected_scorer(current.compiled_policy.policy)
    if expected_version not in (None, latest.version) and not was_mismatched:
        raise InputError(
            f"the policy was tuned for the scorer {expected_version}, and the scorer directory "
            f"holds {latest.version}. It takes effect together with its scorer."
        )
    try:
        return build_deployment(policy, latest)
    except InputError as error:
        if latest is current.scorer:
            raise
        blocker = f"the scorer {latest.version} is loaded, but doesn't fit the policy: {error}"
        return build_deployment(policy, current.scorer, blocker)


def _get_expected_scorer(policy: Policy) -> str | None:
    provenance = policy.certificate or policy.tuning
    return provenance.scorer if provenance else None
