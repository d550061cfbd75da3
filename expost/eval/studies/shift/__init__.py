"""Compare RLHF with inference-time selection when the objective shifts."""

from typing import Any

from expost.eval.studies.shift import measures
from expost.eval.studies.shift.arms import make_arms
from expost.eval.studies.shift.config import Config
from expost.eval.studies.shift.costs import compute_costs
from expost.eval.studies.shift.crossover import compute_crossovers
from expost.eval.studies.shift.pools import build_pools
from expost.eval.studies.shift.recommendation import build_recommendation
from expost.eval.studies.shift.report import build_shift_report
from expost.eval.studies.stages import Stages
from expost.reporting.page import Report

__all__ = ["Config", "run"]


def run(config: Config, stages: Stages) -> tuple[dict[str, Any], Report]:
    """Build the pools, evaluate every arm on them, and return the metrics and the report."""
    pools = build_pools(config, stages)
    arms = make_arms(config, pools)
    comparison = measures.Comparison(config, arms)
    seeds = pools.trained[0].seeds if pools.trained else []
    metrics = {
        "seeds": {"study": config.seed, "rlhf": seeds[0] if seeds else None, "training": seeds},
        "prompts": len(pools.base.sampled.groups),
        "prompts_seen_by_scorer": pools.seen_prompt_count,
        "scorer": pools.scorer_fingerprint,
        "recommendation": build_recommendation(comparison),
        "arms": [comparison.compute_arm_metrics(arm) for arm in arms],
        "capability_tax": comparison.compute_capability_tax(),
        "crossover": compute_crossovers(comparison),
        "goodhart": comparison.compute_goodhart_metrics(),
        "cost": compute_costs(comparison),
    }
    return metrics, build_shift_report(comparison, metrics)
