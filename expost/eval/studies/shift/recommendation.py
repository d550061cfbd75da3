"""Recommend retraining or a policy change from the metrics of a shift study."""

from collections.abc import Mapping

from expost.eval.studies.shift.estimates import estimate_mean
from expost.eval.studies.shift.measures import Comparison, Metrics
from expost.stats.intervals import Estimate

NO_CLEAR_WINNER = "no clear difference"
ADVICE_TEMPLATES = {
    "policy": "Change the policy: the router is clearly better than {baseline} {scope}, and never "
    "clearly worse.",
    "retrain": "Retrain: {baseline} is clearly better than the router {scope}, and never clearly "
    "worse.",
    "depends": "It depends on the objective: {baseline} is clearly better under {rlhf}, and the "
    "router under {router}.",
    "unclear": "There is no clear difference between the router and {baseline}. Only the router "
    "needs no training.",
}


def get_winner(lead: Estimate) -> str:
    """Return the clear winner, if any. `lead` is the router's gold value minus the baseline's."""
    return "router" if lead.low > 0 else "rlhf" if lead.high < 0 else NO_CLEAR_WINNER


def make_advice(leads: Mapping[str, Estimate], baseline: str) -> tuple[str, str]:
    """Return the recommendation's key and text, given the router's lead per objective."""
    wins: dict[str, list[str]] = {"router": [], "rlhf": []}
    for objective, lead in leads.items():
        side = get_winner(lead)
        if side in wins:
            wins[side].append(f"“{objective}”")
    choices = {(True, True): "depends", (True, False): "policy", (False, True): "retrain"}
    choice = choices.get((bool(wins["router"]), bool(wins["rlhf"])), "unclear")
    scope = f"under {max(map(len, wins.values()))} of {len(leads)} objectives"
    objectives_by_side = {
        side: ", ".join([*names[:-2], " and ".join(names[-2:])]) for side, names in wins.items()
    }
    return choice, ADVICE_TEMPLATES[choice].format(
        baseline=baseline, scope=scope, **objectives_by_side
    )


def build_recommendation(comparison: Comparison) -> Metrics:
    """Compare the router with the best trained arm (or else tilt) under every objective.

    The baseline is selected on the test prompts, which biases the result in favour of training.
    """
    baseline = max(comparison.get_rivals(), key=lambda arm: comparison.compute_arm_gold(arm).mean())
    rows = []
    for objective in comparison.objectives:
        router_gold_sp = comparison.compute_arm_gold(comparison.router, objective)
        baseline_gold_sp = comparison.compute_arm_gold(baseline, objective)
        lead = estimate_mean(router_gold_sp - baseline_gold_sp)
        metrics: Metrics = {"objective": objective, "router_lead": lead, "winner": get_winner(lead)}
        metrics |= {"router": float(router_gold_sp.mean()), "rival": float(baseline_gold_sp.mean())}
        for arm in comparison.get_routed_arms(baseline):
            combined_gold_sp = comparison.compute_arm_gold(arm, objective)
            metrics["both_lead"] = estimate_mean(combined_gold_sp - router_gold_sp)
        rows.append(metrics)
    name = baseline.name if baseline.trained else f"the estimate of RLHF ({baseline.name})"
    leads = {row["objective"]: row["router_lead"] for row in rows}
    choice, text = make_advice(leads, name)
    return {"choice": choice, "text": text, "rival": baseline.name, "comparisons": rows}
