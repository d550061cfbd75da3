"""The cost of training, and the number of requests after which it is repaid."""

from statistics import fmean
from typing import Any

from expost.eval.studies.shift.arms import SINGLE_ANSWER_KINDS, Arm
from expost.eval.studies.shift.measures import Comparison, Metrics


def compute_costs(comparison: Comparison) -> list[Metrics]:
    """Return one row per trained arm that gives a single answer. Costs are those of one seed."""
    rows = []
    for arm in comparison.get_trained_arms():
        assert arm.trained
        records, data = arm.trained.records, arm.trained.data
        training_seconds = data.seconds + fmean(record["device_seconds"] for record in records)
        token_counts = [_count_sampled_tokens(record, arm.trained.method) for record in records]
        cheapest = _find_cheapest_baseline(comparison, arm)
        baseline = cheapest or comparison.best_of_n_arm
        arm_seconds = _estimate_seconds_per_answer(comparison, arm)
        baseline_seconds = _estimate_seconds_per_answer(comparison, baseline)
        break_even_requests = None
        if baseline_seconds > arm_seconds and baseline.kind not in SINGLE_ANSWER_KINDS:
            break_even_requests = training_seconds / (baseline_seconds - arm_seconds)
        rows.append(
            {
                "arm": arm.name,
                "training_seconds": training_seconds,
                "training_tokens": data.tokens + fmean(token_counts),
                "seconds_per_answer": arm_seconds,
                "rival": baseline.name,
                "rival_is_as_good": cheapest is not None,
                "rival_seconds_per_answer": baseline_seconds,
                "break_even_requests": break_even_requests,
            }
        )
    return rows


def _count_sampled_tokens(record: dict[str, Any], method: str) -> float:
    config = record["config"]
    samples_per_prompt = config["samples_per_prompt"] if method == "rlhf" else 1
    summed_mean_tokens = sum(step["tokens"] for step in record["history"])
    return float(config["prompts_per_step"] * samples_per_prompt * summed_mean_tokens)


def _estimate_seconds_per_answer(comparison: Comparison, arm: Arm) -> float:
    """Estimate from the sampling and scoring throughput measured in this study."""
    seconds = fmean(pool.sampling_seconds for pool in arm.pools)
    if arm.kind not in SINGLE_ANSWER_KINDS:
        seconds += fmean(pool.scoring_seconds for pool in arm.pools)
    return comparison.estimate_selection(arm, "samples_p").value * seconds


def _find_cheapest_baseline(comparison: Comparison, arm: Arm) -> Arm | None:
    """Return the cheapest untrained arm whose gold value is at least that of `arm`."""
    target = comparison.compute_arm_gold(arm).mean()
    qualifying = [
        baseline
        for baseline in comparison.get_arms("base", "greedy", "best_of_n", "router")
        if not baseline.trained and comparison.compute_arm_gold(baseline).mean() >= target
    ]
    return min(
        qualifying, key=lambda other: _estimate_seconds_per_answer(comparison, other), default=None
    )
