"""Certify a whole policy: the unit is a prompt, and what is tested is the answer shown."""

import math
from dataclasses import dataclass

import numpy as np

from expost.data.provenance import LabelSource
from expost.router.offline.evaluate import run_on_pool
from expost.router.offline.pool import Pool
from expost.router.policy.compiled import CompiledPolicy, compute_cost_thresholds
from expost.router.policy.config import Policy
from expost.router.policy.fitted import CERTIFICATE_METHOD, Certificate
from expost.stats import risk
from expost.stats.arrays import sigmoid

THRESHOLDS = [*np.round(sigmoid(np.arange(7, -3.1, -0.2)), 4).tolist(), 0.0]
PLANNING_ORDERINGS = 8
PLANNING_PROMPTS = 20_000


@dataclass
class Certification:
    """The policy, with a certificate if one was found."""

    policy: Policy
    # If there is no certificate: about how many further held-out prompts would give one, if any.
    prompts_needed: int | None = None


def certify_policy(
    policy: Policy,
    criteria: list[str],
    fitting: Pool,
    held_out: Pool,
    scorer: str,
    generator: str | None,
    label_source: LabelSource | None = None,
) -> Certification:
    """Find the lowest threshold for showing that keeps the risk under `max_risk`."""
    assert policy.max_risk is not None
    lowest, _ = compute_cost_thresholds(policy.costs)
    thresholds = [*(threshold for threshold in THRESHOLDS if threshold > lowest), lowest]
    max_risk = policy.max_risk
    # A policy that streams also serves buffered requests, so both modes must pass every test.
    # Rules apply to prefixes live, which a pool can't simulate.
    streams = policy.stream == "incremental" and not (policy.rules or policy.agreement)
    modes = [False, True] if streams else [False]

    def build_certified_policy(
        index: int, prompts: int = 0, bad: int = 0, shown: int = 0
    ) -> Policy:
        certificate = Certificate(
            show_from=thresholds[index],
            scorer=scorer,
            generator=generator,
            policy="",
            prompts=prompts,
            shown=shown,
            bad=bad,
            method=CERTIFICATE_METHOD,
            incremental=True in modes,
            label_source=label_source,
        )
        digest = policy.replace(certificate=certificate).decision_digest
        return policy.replace(certificate=certificate.model_copy(update={"policy": digest}))

    def count_shown(index: int, pool: Pool) -> tuple[int, int]:
        compiled, counts = CompiledPolicy(build_certified_policy(index), criteria), []
        for incremental in modes:
            results = run_on_pool(compiled, pool, incremental=incremental)
            # An uncertifiable decision is never marked certified, so the bound is on the others.
            is_covered = results.exposed & ~results.outcomes.uncertifiable
            counts.append((int(results.is_bad[is_covered].sum()), int(is_covered.sum())))
        return max(
            counts, key=lambda count: float(risk.compute_p_values(count[0], count[1], max_risk))
        )

    copies = max(1, min(PLANNING_ORDERINGS, PLANNING_PROMPTS // len(fitting)))
    planning = fitting.shuffled(np.random.default_rng(0), copies)
    bad, shown = (
        np.array([count_shown(index, planning) for index in range(len(thresholds))]).T / copies
    )
    order = risk.choose_testing_order(bad, shown, policy.max_risk)
    passed = risk.find_last_passing(
        order, lambda index: count_shown(index, held_out), policy.max_risk
    )
    if passed is not None:
        return Certification(
            build_certified_policy(passed, len(held_out), *count_shown(passed, held_out))
        )

    # This estimate certifies nothing, so it may use both parts of the pool.
    required_sizes = []
    for index in range(len(thresholds)):
        bad_count, shown_count = np.add(count_shown(index, held_out), (bad[index], shown[index]))
        if not shown_count:
            continue
        if required := risk.compute_required_sample_size(bad_count / shown_count, policy.max_risk):
            required_sizes.append(required * (len(fitting) + len(held_out)) / shown_count)
    if not required_sizes:
        return Certification(policy)
    missing_count = math.ceil(min(required_sizes)) - len(held_out)
    return Certification(policy, max(missing_count, len(held_out) // 2, 1))
