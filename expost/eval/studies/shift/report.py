"""The report of a shift study."""

from typing import Any

import numpy as np

from expost.data.messages import get_completion_text, get_turns
from expost.eval.studies.shift.arms import Arm
from expost.eval.studies.shift.crossover import (
    SHIFT_FRACTIONS,
    estimate_lead,
    format_crossover,
    make_path,
)
from expost.eval.studies.shift.estimates import estimate_bounded_mean
from expost.eval.studies.shift.explorer import build_explorer_section
from expost.eval.studies.shift.measures import (
    TRAINING_OBJECTIVE,
    Comparison,
    Metrics,
    format_weights,
)
from expost.eval.studies.shift.recommendation import NO_CLEAR_WINNER
from expost.reporting.axes import add_baseline, create_line_axes
from expost.reporting.goodhart import plot_kl_curves
from expost.reporting.page import Report, Section, Table, build_metrics_table
from expost.rlhf.schedule import KL_TARGET_TOLERANCE

EXAMPLE_COUNT = 6
METHOD_LABELS = {"best_of_n": "best of n", "tilt": "tilt (estimate)", "rlhf": "RLHF", "dpo": "DPO"}


def build_shift_report(comparison: Comparison, metrics: Metrics) -> Report:
    """Build the report from the comparison and the metrics computed from it."""
    advice = metrics["recommendation"]
    baseline = next(arm for arm in comparison.arms if arm.name == advice["rival"])
    crossovers = [row for row in metrics["crossover"] if row["rival"] == baseline.name]
    sections = [build_explorer_section(comparison, crossovers, baseline)]
    if crossovers:
        sections.append(_build_crossover_section(comparison, metrics, baseline))
    sections += [
        _build_tax_section(comparison, metrics),
        _build_goodhart_section(comparison, metrics),
        _build_arms_section(comparison, metrics),
    ]
    if metrics["cost"]:
        sections += [_build_cost_section(metrics), _build_training_section(comparison, metrics)]
    return Report(
        "Retrain, or change the policy?",
        advice["text"],
        _format_reasons(comparison, metrics, baseline),
        [*sections, _build_examples_section(comparison, baseline)],
    )


def _format_reasons(comparison: Comparison, metrics: Metrics, baseline: Arm) -> list[str]:
    verdicts = {
        "router": "the router wins",
        "rlhf": "training wins" if baseline.trained else "the tilt wins",
    }
    reasons = []
    for row in metrics["recommendation"]["comparisons"]:
        verdict = verdicts.get(row["winner"], NO_CLEAR_WINNER)
        reasons.append(
            f"Under {row['objective']}: {verdict}. Gold is {row['router']:.2f} for the router "
            f"and {row['rival']:.2f} for {baseline.name}, a lead of {row['router_lead']:+.2f}."
        )
        if "both_lead" in row:
            reasons[-1] += f" Both together gain {row['both_lead']:+.2f} on the router alone."
    reasons += [
        format_crossover(row) for row in metrics["crossover"] if row["rival"] == baseline.name
    ]
    samples = comparison.estimate_selection(comparison.router, "samples_p").value
    reasons.append(
        f"The router draws {samples:.1f} candidates per answer, and a trained generator one."
    )
    for cost in metrics["cost"]:
        requests = cost["break_even_requests"]
        if cost["arm"] == baseline.name and requests:
            qualifier = "as good" if cost["rival_is_as_good"] else "the nearest in gold"
            rounded_requests = float(f"{requests:.2g}")
            reasons[-1] += (
                f" Against {cost['rival']}, which is {qualifier}, training pays for itself after "
                f"about {rounded_requests:,.0f} requests, and again after each shift."
            )
    if not baseline.trained:
        reasons.append("No RLHF was trained. The tilt estimates it, but can't leave the pool.")
    elif len(baseline.trained.seeds) == 1:
        reasons.append("Training ran with one seed, so no interval includes its variance.")
    for arm in metrics["arms"]:
        target_kl = arm["target_kl"]
        if (
            "seeds" in arm
            and target_kl
            and abs(arm["kl"].value / target_kl - 1) > KL_TARGET_TOLERANCE
        ):
            reasons.append(
                f"{arm['name']} missed its target: its KL is {arm['kl'].value:.2f}, "
                f"not {target_kl:.2f}."
            )
    return reasons


def _build_crossover_section(comparison: Comparison, metrics: Metrics, baseline: Arm) -> Section:
    shown_arms = [arm for arm in comparison.get_arms("base", "greedy") if not arm.trained]
    shown_arms += [comparison.router, baseline, *comparison.get_routed_arms(baseline)]
    plots = []
    for row in metrics["crossover"]:
        if row["rival"] != baseline.name:
            continue
        path = make_path(comparison, comparison.shifts[row["shift"]])
        labels = {
            "title": f"towards {row['shift']}",
            "xlabel": "share of the way from the training weights",
        }
        curves = {}
        for arm in shown_arms:
            gold_values = [estimate_bounded_mean(arm.compute_gold(weights_c)) for weights_c in path]
            curves[arm.name] = SHIFT_FRACTIONS, gold_values
        gold_axes = create_line_axes(
            curves, ylabel="gold value under the weights in force", **labels
        )
        # The curves cross, and leave no corner free.
        gold_axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.17), ncols=2, frameon=False)
        leads = [estimate_lead(comparison, baseline, weights_c) for weights_c in path]
        lead_axes = create_line_axes(
            {f"over {baseline.name}": (SHIFT_FRACTIONS, leads)},
            ylabel="the router's lead",
            **labels,
        )
        if row["fraction"]:
            lead_axes.axvline(row["fraction"], color="black", linestyle="--", linewidth=1)
        plots += [gold_axes.figure, add_baseline(lead_axes)]
    rows = []
    for row in metrics["crossover"]:
        fractions = [row["fraction"], *row["fraction_interval"], row["weight_moved"]]
        cells = ["not reached" if value is None else f"{value:.0%}" for value in fractions]
        rows.append([row["shift"], row["rival"], *cells])
    header = ["towards", "against", "the router leads from", "earliest", "latest", "weight moved"]
    text = (
        "The size of a shift is the share of the way from the training weights. The router "
        "overtakes an arm where its lead turns positive and stays so. The earliest and latest "
        "values are where the bounds of the lead's interval do."
    )
    return Section("Where routing overtakes training", [text], plots, [Table(header, rows)])


def _build_tax_section(comparison: Comparison, metrics: Metrics) -> Section:
    rows_by_objective: dict[str, list[Metrics]] = {name: [] for name in comparison.objectives}
    for row in metrics["capability_tax"]:
        suffix = "" if row["kl_is_matched"] else " (lower KL)"
        rows_by_objective[row["objective"]].append(row | {"n": f"{row['matched_n']:.1f}{suffix}"})
    columns = {"gold": "gold", "gap": "gap", "tax": "tax", "n": "n at its KL"}
    columns |= {"gap_at_matched_kl": "gap to that n", "tax_at_matched_kl": "tax against that n"}
    return Section(
        "Capability tax",
        [
            f"The gap is the gold value of choosing afterwards ({comparison.best_of_n_arm.name}, "
            "under the weights in force) less the arm's. More samples help even with no shift, so "
            "the tax is the gap less the gap under the training weights. The last columns compare "
            "with the best-of-n that has the arm's KL, or the largest that the pool allows. "
            "Uncertain weights are uniform over all mixtures of the criteria."
        ],
        tables=[
            build_metrics_table(rows, {"arm": name} | columns)
            for name, rows in rows_by_objective.items()
        ],
    )


def _build_goodhart_section(comparison: Comparison, metrics: Metrics) -> Section:
    titles = {False: "the scorer's reward"}
    if spurious := comparison.config.misspecified:
        feature = spurious.feature.rpartition(":")[2]
        titles[True] = f"{spurious.alpha:g}·q + {1 - spurious.alpha:g}·{feature}"
    plots = []
    for misspecified, title in titles.items():
        gold: dict[str, Any] = {}
        proxy: dict[str, Any] = {}
        for kind, arms in comparison.get_arms_by_method(misspecified).items():
            name = METHOD_LABELS[kind]
            kl_values = [comparison.estimate_kl(arm).value for arm in arms]
            gold_values = [comparison.compute_arm_gold(arm) for arm in arms]
            gold[name] = (
                kl_values,
                [estimate_bounded_mean(gold_sp) for gold_sp in gold_values],
            )
            rewards = [comparison.compute_proxy_reward(arm, misspecified).mean() for arm in arms]
            proxy[name] = kl_values, rewards
        plots.append(plot_kl_curves(gold, proxy, title))
    columns = {"reward": "reward", "peak": "gold peaks at", "peak_kl": "KL there"}
    columns |= {"peak_gold": "gold there", "strongest": "most pressure"}
    columns |= {"fall_from_peak": "gold's fall from the peak"}
    columns |= {"proxy_gain_beyond_gold": "proxy's gain less gold's"}
    text = (
        "Where the dashed line rises and the solid one doesn't, optimising games the reward. The "
        "peak is chosen on these prompts, so a small fall from it is overstated."
    )
    return Section(
        "Goodhart amplification", [text], plots, [build_metrics_table(metrics["goodhart"], columns)]
    )


def _build_arms_section(comparison: Comparison, metrics: Metrics) -> Section:
    columns = {"name": "arm", "gold": "gold", "proxy": "proxy", "kl": "KL", "kl_method": "KL is"}
    columns |= {"tokens": "tokens per answer", "effective_samples": "effective samples"}
    columns |= {"out_of_distribution": "flagged by the scorer"}
    details = [row | row["gold_by_criterion"] for row in metrics["arms"] if "diversity" in row]
    detail_columns = {name: f"gold {name}" for name in comparison.config.criteria}
    detail_columns |= {
        "proxy_gain": "gain in own reward",
        "diversity": "diversity",
        "diversity_lost": "lost",
    }
    return Section(
        "All arms",
        [
            f"Under {TRAINING_OBJECTIVE} ({format_weights(comparison.config.weights)}), "
            f"on {metrics['prompts']} "
            "prompts that neither the scorer nor a generator learned from. Brackets hold 95% "
            "intervals over prompts and seeds. The tilt is reliable only while its effective "
            "samples are well above 1. Every arm uses the same scores, which are capped for an "
            "answer that the scorer flags as out of distribution. Diversity is the chance that "
            "two answers to a prompt differ."
        ],
        tables=[
            build_metrics_table(metrics["arms"], columns),
            build_metrics_table(details, {"name": "generator"} | detail_columns),
        ],
    )


def _build_cost_section(metrics: Metrics) -> Section:
    rows = [
        row | {"rival": row["rival"] + ("" if row["rival_is_as_good"] else " (lower gold)")}
        for row in metrics["cost"]
    ]
    columns = {"arm": "arm", "training_seconds": "training, and each shift: device seconds"}
    columns |= {"training_tokens": "tokens sampled", "seconds_per_answer": "seconds per answer"}
    columns |= {"rival": "cheapest rival as good", "rival_seconds_per_answer": "its seconds"}
    text = (
        "A generator trains again for each shift, while a policy is edited at no cost. It pays for "
        "itself once the seconds saved on answers equal those of training. Times were measured "
        "in this study, in batches; the scorer, which both need, is left out."
    )
    table = build_metrics_table(rows, columns | {"break_even_requests": "pays after, requests"})
    return Section("Cost", [text], tables=[table])


def _build_training_section(comparison: Comparison, metrics: Metrics) -> Section:
    plots = []
    for arm in comparison.arms:
        if not (arm.trained and arm.kind == arm.trained.method):
            continue
        for key, label in {"reward": "reward", "kl": "sequence KL, nats"}.items():
            curves = {}
            for seed, record in zip(arm.trained.seeds, arm.trained.records, strict=True):
                values = np.array([step[key] for step in record["history"]])
                step_bins = np.array_split(np.arange(len(values)), min(len(values), 12))
                means = [values[step_bin].mean() for step_bin in step_bins]
                curves[f"seed {seed}"] = [int(step_bin[-1]) + 1 for step_bin in step_bins], means
            plots.append(
                create_line_axes(curves, title=arm.name, xlabel="step", ylabel=label).figure
            )
    rows = []
    for arm_metrics in metrics["arms"]:
        if arm_metrics["kind"] in ("rlhf", "dpo"):
            for run in arm_metrics["runs"]:
                rows.append(
                    arm_metrics | run | {"plateau_step": run["plateau_step"] or "not detected"}
                )
    columns = {"name": "arm", "seed": "seed", "gold": "gold", "kl": "KL", "target_kl": "target"}
    columns |= {"lambda": "λ or β", "update_scale": "update scaled by", "steps": "steps"}
    text = (
        "A curve that still climbs at its end means that more steps would change the result. The "
        "curves precede any scaling of the update to a target KL."
    )
    table = build_metrics_table(rows, columns | {"plateau_step": "plateau at step"})
    return Section("Training", [text], plots, [table])


def _build_examples_section(comparison: Comparison, baseline: Arm) -> Section:
    shown_arms = {
        arm.name: (arm, comparison.training_weights_c)
        for arm in (comparison.base, comparison.router, baseline)
    }
    for shift in comparison.config.shifts[:1]:
        shown_arms[f"router, {format_weights(shift)}"] = (
            comparison.router,
            comparison.config.make_weight_vector(shift),
        )
    for arm in comparison.get_arms("rlhf", misspecified=True)[-1:]:
        shown_arms[arm.name] = arm, comparison.training_weights_c
    groups = comparison.base.pools[0].groups[:EXAMPLE_COUNT]
    rows = [["\n".join(text for _, text in get_turns(group[0].prompt))] for group in groups]
    rng = np.random.default_rng(0)
    for arm, weights_c in shown_arms.values():
        probabilities_pn = arm.get_selections(weights_c)[0].probabilities_pn
        for row, group, probabilities_n in zip(
            rows, arm.pools[0].groups, probabilities_pn, strict=False
        ):
            selected = group[rng.choice(len(probabilities_n), p=probabilities_n)]
            row.append(get_completion_text(selected.completion))
    text = "One random answer of each arm, for the first test prompts and the first seed."
    return Section(
        "Sample answers", [text], tables=[Table(["prompt", *shown_arms], rows, prose=True)]
    )
