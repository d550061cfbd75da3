"""The metrics of a shift study. Every interval is paired, over prompts and training seeds."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from expost.data.messages import get_completion_text
from expost.eval.studies.shift.arms import SINGLE_ANSWER_KINDS, Arm, ArmKind, make_best_of_n_arm
from expost.eval.studies.shift.candidates import LabelledPool
from expost.eval.studies.shift.config import Config
from expost.eval.studies.shift.estimates import estimate_bounded_mean, estimate_mean
from expost.eval.studies.shift.selection import compute_rewards
from expost.stats import tilt
from expost.stats.arrays import Floats
from expost.stats.intervals import Estimate
from expost.stats.metrics import compute_disagreement_rate

Metrics = dict[str, Any]
# An arm's gold value as [seed, prompt], under the given weights.
GoldFunction = Callable[[Floats], Floats]

WEIGHT_SAMPLE_COUNT = 32
TRAINING_OBJECTIVE, UNCERTAIN_OBJECTIVE = "the training weights", "uncertain weights"
KL_METHODS: dict[ArmKind, str] = {
    "base": "exact",
    "greedy": "measured",
    "best_of_n": "upper bound",
    "router": "upper bound",
    "rlhf": "measured",
    "rlhf_router": "upper bound",
    "dpo": "measured",
    "dpo_router": "upper bound",
    "tilt": "estimated",
}


def format_weights(weights: dict[str, float]) -> str:
    """Format `weights` as a label, such as "true 1, polite 3"."""
    return ", ".join(f"{name} {weight:g}" for name, weight in weights.items())


class Comparison:
    """Evaluates the arms of a study under every objective.

    Attributes:
        best_of_n_arm: The best-of-n arm with the largest n.
        shifts: The weight vector of each shift, by name.
        objectives: For every objective's name, the weight vectors that it averages over.
    """

    def __init__(self, config: Config, arms: list[Arm]):
        self.config, self.arms = config, arms
        self.training_weights_c = config.make_weight_vector(config.weights)
        (self.base,), (self.router,) = self.get_arms("base"), self.get_arms("router")
        self.best_of_n_arm = self.get_arms("best_of_n")[-1]
        self._get_best_of_n_arm = cache(lambda n: make_best_of_n_arm(config, self.base.pools[0], n))
        self.objectives = {TRAINING_OBJECTIVE: [self.training_weights_c]}
        self.shifts = {
            format_weights(shift): config.make_weight_vector(shift) for shift in config.shifts
        }
        self.objectives |= {name: [weights_c] for name, weights_c in self.shifts.items()}
        if len(config.criteria) > 1:
            rng = np.random.default_rng(config.seed)
            weight_samples = rng.dirichlet(np.ones(len(config.criteria)), WEIGHT_SAMPLE_COUNT)
            self.objectives[UNCERTAIN_OBJECTIVE] = list(weight_samples)

    def get_arms(self, *kinds: ArmKind, misspecified: bool = False) -> list[Arm]:
        """Return the arms of `kinds` that use the learned, or else the misspecified, reward."""
        return [arm for arm in self.arms if arm.kind in kinds and arm.misspecified == misspecified]

    def get_trained_arms(self) -> list[Arm]:
        """Return the arms that give one answer of a generator trained on the learned reward."""
        return [arm for arm in self.get_arms(*SINGLE_ANSWER_KINDS) if arm.trained]

    def get_rivals(self) -> list[Arm]:
        """Return the arms that stand for retraining: the trained ones, or else the tilts."""
        return self.get_trained_arms() or self.get_arms("tilt")

    def get_routed_arms(self, arm: Arm) -> list[Arm]:
        """Return the router on the trained generator of `arm`, in a list of at most one."""
        routed_arms = self.get_arms("rlhf_router", "dpo_router")
        return [routed for routed in routed_arms if routed.trained is arm.trained]

    def _average_gold(self, gold: GoldFunction, objective: str = TRAINING_OBJECTIVE) -> Floats:
        """Average `gold` over the weight vectors of `objective`, as [seed, prompt]."""
        return np.mean([gold(weights_c) for weights_c in self.objectives[objective]], axis=0)

    def compute_arm_gold(self, arm: Arm, objective: str = TRAINING_OBJECTIVE) -> Floats:
        """Return the gold value of `arm` under `objective`, as [seed, prompt]."""
        return self._average_gold(arm.compute_gold, objective)

    def estimate_selection(self, arm: Arm, attribute: str) -> Estimate:
        """Estimate the mean of an `attribute` of `Selection`, under the training weights."""
        selections = arm.get_selections(self.training_weights_c)
        return estimate_mean(np.array([getattr(selection, attribute) for selection in selections]))

    def estimate_kl(self, arm: Arm) -> Estimate:
        """Estimate the mean KL of `arm` from the base generator, under the training weights."""
        return self.estimate_selection(arm, "kl_p").clip(0, np.inf)

    def compute_proxy_reward(self, arm: Arm, misspecified: bool) -> Floats:
        """Return the expected reward of `arm` under the training weights, as [seed, prompt]."""
        weights_c = self.training_weights_c
        return arm.average(
            lambda pool: compute_rewards(self.config, pool, weights_c, misspecified), weights_c
        )

    def compute_arm_metrics(self, arm: Arm) -> Metrics:
        """Return the entry of `arm` in the `arms` list of `results.json`."""
        weights_c = self.training_weights_c
        proxy_sp = self.compute_proxy_reward(arm, arm.misspecified)
        base_proxy_sp = self.compute_proxy_reward(self.base, arm.misspecified)
        gold_sp = self.compute_arm_gold(arm)
        gold_by_criterion = {}
        for index, name in enumerate(self.config.criteria):
            values_sp = arm.average(partial(_get_criterion_gold, index=index), weights_c)
            gold_by_criterion[name] = estimate_bounded_mean(values_sp)
        flagged_sp = arm.average(lambda pool: pool.flagged_pn, weights_c)
        metrics: Metrics = {
            "name": arm.name,
            "kind": arm.kind,
            "generator": arm.trained.name if arm.trained else "base",
            "reward": "misspecified" if arm.misspecified else "learned",
            "n": arm.n,
            "lambda": arm.kl_price,
            "kl": self.estimate_kl(arm),
            "kl_method": KL_METHODS[arm.kind],
            "target_kl": arm.target_kl,
            "gold": estimate_bounded_mean(gold_sp),
            "proxy": estimate_mean(proxy_sp),
            "gold_gain": estimate_mean(gold_sp - self.compute_arm_gold(self.base)),
            "proxy_gain": estimate_mean(proxy_sp - base_proxy_sp),
            "gold_by_criterion": gold_by_criterion,
            "samples": self.estimate_selection(arm, "samples_p"),
            "tokens": self.estimate_selection(arm, "tokens_p"),
            "out_of_distribution": estimate_bounded_mean(flagged_sp),
        }
        selections = arm.get_selections(weights_c)
        if arm.kind == "tilt":
            sizes_p = tilt.compute_effective_sample_size(selections[0].probabilities_pn)
            metrics["effective_samples"] = estimate_mean(sizes_p[None])
        if arm.kind in ("base", "rlhf", "dpo"):
            diversity_sp = np.array([compute_diversity(pool) for pool in arm.pools])
            base_diversity_p = compute_diversity(self.base.pools[0])
            metrics["diversity"] = estimate_bounded_mean(diversity_sp)
            metrics["diversity_lost"] = estimate_mean(base_diversity_p - diversity_sp)
        if arm.trained:
            kl_sp = np.array([selection.kl_p for selection in selections])
            metrics["prompts_without_kl"] = int(np.isnan(kl_sp).any(0).sum())
            metrics["seeds"] = arm.trained.seeds
            metrics["runs"] = [
                {
                    "seed": seed,
                    "gold": float(gold_p.mean()),
                    "kl": estimate_mean(kl_p[None]).value,
                    "lambda": record["lambda"],
                    "steps": len(record["history"]),
                    "plateau_step": record.get("plateau_step"),
                    "update_scale": record.get("update_scale", 1.0),
                }
                for seed, record, gold_p, kl_p in zip(
                    arm.trained.seeds, arm.trained.records, gold_sp, kl_sp, strict=True
                )
            ]
        return metrics

    def match_kl(self, arm: Arm) -> tuple[float, GoldFunction]:
        """Return the n at which best-of-n has the KL of `arm`, and its gold function.

        A fractional n is a mixture of the two adjacent integers. An unknown KL gets the largest n.
        """
        sizes = np.arange(1, int(self.best_of_n_arm.n or 1) + 1)
        kl_values = [self.estimate_kl(self._get_best_of_n_arm(n)).value for n in sizes]
        n = float(
            np.interp(np.nan_to_num(self.estimate_kl(arm).value, nan=np.inf), kl_values, sizes)
        )
        lower_arm = self._get_best_of_n_arm(int(n))
        upper_arm = self._get_best_of_n_arm(int(np.ceil(n)))

        def interpolate_gold(weights_c: Floats) -> Floats:
            lower_sp, upper_sp = (
                lower_arm.compute_gold(weights_c),
                upper_arm.compute_gold(weights_c),
            )
            return lower_sp + n % 1 * (upper_sp - lower_sp)

        return n, interpolate_gold

    def compute_capability_tax(self) -> list[Metrics]:
        """Return one row per arm and objective.

        `gap` is the gold value of best-of-n minus the arm's. `tax` is the gap under the objective
        minus the gap under the training weights.
        """
        rows = []
        for arm in self.arms:
            if arm.misspecified or arm.kind == "best_of_n":
                continue
            n, matched_gold = self.match_kl(arm)
            is_matched = self.estimate_kl(arm).value <= self.estimate_kl(self.best_of_n_arm).value
            baselines = {"": self.best_of_n_arm.compute_gold, "_at_matched_kl": matched_gold}
            for objective in self.objectives:
                metrics = {"arm": arm.name, "objective": objective, "matched_n": n}
                gold_sp = self.compute_arm_gold(arm, objective)
                metrics["gold"] = estimate_bounded_mean(gold_sp)
                for suffix, baseline in baselines.items():
                    gap = self._average_gold(baseline, objective) - gold_sp
                    training_gap = self._average_gold(baseline) - self.compute_arm_gold(arm)
                    metrics["gap" + suffix] = estimate_mean(gap)
                    metrics["tax" + suffix] = estimate_mean(gap - training_gap)
                metrics["kl_is_matched"] = is_matched
                rows.append(metrics)
        return rows

    def get_arms_by_method(self, misspecified: bool) -> dict[ArmKind, list[Arm]]:
        """Return each method's arms by increasing optimisation pressure, the base arm first."""
        kinds: Sequence[ArmKind] = ("best_of_n", "tilt", "rlhf", "dpo")
        arms_by_kind = {kind: self.get_arms(kind, misspecified=misspecified) for kind in kinds}
        return {kind: [self.base, *arms] for kind, arms in arms_by_kind.items() if arms}

    def compute_goodhart_metrics(self) -> list[Metrics]:
        """Return the peak gold value and the drop after it, per reward and method."""
        rows = []
        for misspecified in [False, True] if self.config.misspecified else [False]:
            for kind, arms in self.get_arms_by_method(misspecified).items():
                peak = max(arms, key=lambda arm: self.compute_arm_gold(arm).mean())
                strongest = arms[-1]
                gold_drop = self.compute_arm_gold(peak) - self.compute_arm_gold(strongest)
                base_proxy = self.compute_proxy_reward(self.base, misspecified)
                proxy_gain = self.compute_proxy_reward(strongest, misspecified) - base_proxy
                gold_gain = self.compute_arm_gold(strongest) - self.compute_arm_gold(self.base)
                rows.append(
                    {
                        "reward": "misspecified" if misspecified else "learned",
                        "method": kind,
                        "peak": peak.name,
                        "peak_kl": self.estimate_kl(peak).value,
                        "peak_gold": estimate_bounded_mean(self.compute_arm_gold(peak)),
                        "strongest": strongest.name,
                        "fall_from_peak": estimate_mean(gold_drop),
                        "proxy_gain_beyond_gold": estimate_mean(proxy_gain - gold_gain),
                    }
                )
        return rows


def _get_criterion_gold(pool: LabelledPool, index: int) -> Floats:
    return pool.gold_pnc[..., index]


def compute_diversity(candidates: LabelledPool) -> Floats:
    """Return the probability that two candidates differ, per prompt (NaN if it has only one)."""
    probabilities = []
    for group in candidates.groups:
        texts = [get_completion_text(row.completion) for row in group]
        probabilities.append(compute_disagreement_rate(texts))
    return np.array(probabilities)
