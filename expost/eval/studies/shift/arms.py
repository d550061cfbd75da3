"""The arms of a shift study: each pairs a selector with one pool per training seed."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from expost.eval.studies.shift.candidates import LabelledPool
from expost.eval.studies.shift.config import Config
from expost.eval.studies.shift.pools import StudyPools
from expost.eval.studies.shift.selection import (
    RouterSelector,
    Selection,
    Selector,
    estimate_tilt,
    make_best_of_n_selector,
    select_single_answer,
)
from expost.eval.studies.shift.training import TrainedGenerator
from expost.rlhf.config import KlPenalty
from expost.stats.arrays import Floats

ArmKind = Literal[
    "base", "greedy", "best_of_n", "router", "rlhf", "rlhf_router", "dpo", "dpo_router", "tilt"
]
# These generate one answer, and need no scorer at deployment.
SINGLE_ANSWER_KINDS: tuple[ArmKind, ...] = ("base", "greedy", "rlhf", "dpo")


@dataclass(eq=False)
class Arm:
    """One method of answering.

    Attributes:
        pools: One per training seed, or just one if the generator is the base one.
        selector: Selects from a pool.
        trained: The training setup of the generator, unless it is the base one.
    """

    name: str
    kind: ArmKind
    pools: list[LabelledPool]
    selector: Selector
    misspecified: bool = False
    n: int | None = None
    kl_price: float | None = None
    target_kl: float | None = None
    trained: TrainedGenerator | None = None
    _gold_cache: dict[bytes, Floats] = field(default_factory=dict, init=False)
    _latest_selections: dict[bytes, list[Selection]] = field(default_factory=dict, init=False)

    def get_selections(self, weights_c: Floats) -> list[Selection]:
        """Return the selection from each pool under `weights_c`."""
        key = weights_c.tobytes()
        if key not in self._latest_selections:
            self._latest_selections = {key: [self.selector(pool, weights_c) for pool in self.pools]}
        return self._latest_selections[key]

    def average(self, get_values: Callable[[LabelledPool], Floats], weights_c: Floats) -> Floats:
        """Return the selected candidate's expected value as [seed, prompt].

        `get_values` returns the value of each candidate of a pool, as [prompt, candidate].
        """
        pairs = zip(self.get_selections(weights_c), self.pools, strict=True)
        return np.array([selection.average(get_values(pool)) for selection, pool in pairs])

    def compute_gold(self, weights_c: Floats) -> Floats:
        """Return the expected gold value under `weights_c`, as [seed, prompt]."""
        key = weights_c.round(9).tobytes()
        if key not in self._gold_cache:
            self._gold_cache[key] = self.average(lambda pool: pool.gold_pnc @ weights_c, weights_c)
        return self._gold_cache[key]


def make_arms(config: Config, pools: StudyPools) -> list[Arm]:
    """Build every arm. Arms of one kind are ordered by increasing optimisation pressure."""
    base, router = pools.base.sampled, RouterSelector(config, pools.held_out_scores)
    max_n = min(config.samples, int(base.sizes.max()))
    sizes = {min(2**power, max_n) for power in range(1, max_n.bit_length() + 1)}
    sizes |= {min(n, max_n) for n in (config.rlhf.match_best_of if config.rlhf else [])}
    arms = [Arm("base", "base", [base], select_single_answer)]
    if pools.base.greedy:
        arms.append(Arm("greedy", "greedy", [pools.base.greedy], select_single_answer))
    arms.append(Arm("router", "router", [pools.base.routed], router))
    for misspecified in [False, True] if config.misspecified else [False]:
        group = [make_best_of_n_arm(config, base, n, misspecified) for n in sorted(sizes)]
        for penalty in config.get_kl_penalties(misspecified):
            group.append(_make_tilt_arm(config, base, penalty, misspecified))
        for trained in pools.trained:
            if trained.misspecified == misspecified:
                group += _make_trained_arms(trained, router)
        suffix = ", misspecified" if misspecified else ""
        arms += [replace(arm, name=arm.name + suffix, misspecified=misspecified) for arm in group]
    return arms


def make_best_of_n_arm(
    config: Config, base: LabelledPool, n: int, misspecified: bool = False
) -> Arm:
    """Build the arm that selects the highest reward among `n` candidates from `base`."""
    selector = make_best_of_n_selector(config, n, misspecified)
    return Arm(f"best of {n}", "best_of_n", [base], selector, n=n)


def _make_tilt_arm(
    config: Config, base: LabelledPool, penalty: KlPenalty, misspecified: bool
) -> Arm:
    kl_price, selection = estimate_tilt(config, base, penalty, misspecified)
    name = f"tilt {penalty.format_label()}"
    return Arm(
        name, "tilt", [base], lambda *_: selection, kl_price=kl_price, target_kl=penalty.target_kl
    )


def _make_trained_arms(trained: TrainedGenerator, router: Selector) -> list[Arm]:
    runs = trained.pools
    prices = [record["lambda"] for record in trained.records]
    arm = Arm(
        trained.name,
        trained.method,
        [run.sampled for run in runs],
        select_single_answer,
        kl_price=trained.penalty.price or float(np.mean(prices)),
        target_kl=trained.penalty.target_kl,
        trained=trained,
    )
    derived = replace(arm, target_kl=None)
    greedy_pools = [run.greedy for run in runs if run.greedy]
    arms = [arm, replace(derived, name=f"{arm.name}, greedy", kind="greedy", pools=greedy_pools)]
    if not trained.misspecified:
        kind: ArmKind = "dpo_router" if trained.method == "dpo" else "rlhf_router"
        pools = [run.routed for run in runs]
        name = f"{arm.name} + router"
        arms.append(replace(derived, name=name, kind=kind, pools=pools, selector=router))
    return arms
