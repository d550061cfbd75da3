"""The report of a separation study."""

from typing import Any

from expost.reporting.axes import add_baseline, create_line_axes
from expost.reporting.page import Report, Section, build_metrics_table
from expost.stats.intervals import Estimate

Metrics = dict[str, Any]
RECALIBRATED = "weighted, recalibrated"


def _format_extra_cost(extra: Estimate) -> str:
    if extra.low > 0:
        verdict = "costs more"
    elif extra.high < 0:
        verdict = "costs less"
    else:
        verdict = "no clear difference"
    return f"{verdict} ({extra:+.4f})"


def build_separation_report(metrics: Metrics) -> Report:
    """Build the report from the result of `separation.analyse_scores`."""
    *curve, overall = metrics["cost"]
    at_threshold = next(entry for entry in curve if entry["threshold"] == metrics["threshold"])
    extra = at_threshold["extra"][RECALIBRATED]
    verdict = (
        "Apply costs afterwards: class weights made no clear difference, even at their own costs."
    )
    if extra.low > 0:
        verdict = "Apply costs afterwards: class weights did worse, even at their own costs."
    elif extra.high < 0:
        verdict = "Class weights helped at their own costs."
    reasons = [
        f"{name.capitalize()}, against log loss. At the weights' own threshold of "
        f"{metrics['threshold']:.2f}: {_format_extra_cost(at_threshold['extra'][name])}. "
        f"Over all thresholds: {_format_extra_cost(overall['extra'][name])}."
        for name in overall["extra"]
    ]
    reasons += [
        f"Convex order of log loss against {entry['against']}: {entry['verdict']}."
        for entry in metrics["convex_order"]
    ]
    sections = [
        _build_cost_section(curve),
        _build_convex_order_section(metrics),
        _build_information_section(metrics),
    ]
    return Report("Train with costs, or apply them afterwards?", verdict, reasons, sections)


def _build_cost_section(curve: list[Metrics]) -> Section:
    thresholds, names = [entry["threshold"] for entry in curve], list(curve[0]["extra"])
    totals = {"log": (thresholds, [entry["log"] for entry in curve])}
    for name in names:
        costs = [entry["log"].value + entry["extra"][name].value for entry in curve]
        totals[name] = thresholds, costs
    extras = {}
    for name in names[:2]:
        extras[name] = thresholds, [entry["extra"][name] for entry in curve]
    plots = [
        create_line_axes(totals, xlabel="threshold t", ylabel="realised cost per row").figure,
        add_baseline(create_line_axes(extras, xlabel="threshold t", ylabel="cost above log loss")),
    ]
    text = (
        "Showing a bad answer costs t, and withholding a good one 1 − t. Calibrated scorers move "
        "their threshold with t; the weighted one at 0.5 can't. Intervals are 95%, over test "
        "prompts and training seeds."
    )
    columns = {"threshold": "t", "log": "log loss's cost"} | {
        name: f"extra: {name}" for name in names
    }
    rows = [entry | entry["extra"] for entry in curve]
    return Section("Realised cost", [text], plots, [build_metrics_table(rows, columns)])


def _build_convex_order_section(metrics: Metrics) -> Section:
    curves = {}
    for comparison in metrics["convex_order"]:
        levels = [level["k"] for level in comparison["levels"]]
        gaps = [level["gap"] for level in comparison["levels"]]
        curves[f"log less {comparison['against']}"] = levels, gaps
    curvature = metrics["curvature"]
    conclusion = (
        "holds, so the theory predicts"
        if curvature["holds"]
        else "fails, so the theory doesn't predict"
    )
    text = [
        "A scorer whose E[(q − k)₊] is higher at every k is worth more in every decision. Scores "
        "are calibrated, then shifted to the same mean. The band holds for all k together.",
        f"The weighted loss has {curvature['low']:.2f} to {curvature['high']:.2f} times the "
        f"curvature of the log loss. The condition that it is never above 1 {conclusion} that "
        "log loss dominates. The theory ties this to the loss's scale, to which the Adam "
        "optimiser is nearly blind.",
    ]
    plot = add_baseline(create_line_axes(curves, xlabel="k", ylabel="difference in E[(q − k)₊]"))
    return Section("Convex order", text, [plot])


def _build_information_section(metrics: Metrics) -> Section:
    attention = metrics["attention"]
    value_lost, information_lost = attention["value_lost"], attention["information_lost"]
    text = f"Class weights lose {value_lost:.4f} in value and {information_lost:.4f} nats. "
    price = attention["reversal_price"]
    if not attention["is_determined"]:
        text += f"Their ratio, λ* = {price:.3f}, is undetermined: either may be 0."
    elif price > 0:
        text += f"The ranking reverses at an attention price of λ* = {price:.3f} per nat."
    else:
        text += "The two differ in sign, so no attention price reverses the ranking."
    columns = {"loss": "loss", "auc": "AUC", "log_loss": "log loss"}
    columns |= {"value_of_information": "value of information", "mutual_information": "nats"}
    columns |= {"ignored_above": "not worth attending to above, per nat"}
    return Section(
        "Information and attention",
        [text],
        tables=[build_metrics_table(metrics["scorers"], columns)],
    )
