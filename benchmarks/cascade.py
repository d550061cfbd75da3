"""Mixtral falling back to GPT-4 on GSM8K: the strong calls that recover a share of the gap.

Policies are fitted on validation. With --validation, they are also reported on it. With --live,
SmolLM2-135M falls back to SmolLM2-360M on the built-in task instead.
"""

import sys
from statistics import fmean

import gsm8k
import numpy as np
from common import MODEL, choose_size

from expost import Policy, Router, Sampling
from expost.data import demo_task
from expost.router.offline.evaluate import run_on_pool
from expost.router.offline.fit import fit_tuning
from expost.router.policy.compiled import CompiledPolicy
from expost.stats.intervals import compute_bootstrap_interval

STRONG_MODEL, LIVE_STRONG_MODEL = "gpt-4-1106-preview", "HuggingFaceTB/SmolLM2-360M-Instruct"
GAP_SHARES = (0.5, 0.8)
PRICES = np.linspace(0.8, 0, choose_size(81, 5))
LIVE_PROMPT_COUNT = choose_size(12, 1)
# The answers of GSM8K are whole numbers, and these rows don't say which were cut off.
RULES = [
    {"name": "whole number", "forbid": r"#### *\$?(-|[\d,]*\.\d*[1-9]|[\d ]+/)"},
    {"name": "ends", "require": r"(####.*|[.!)\]*])\s*$"},
]


def trace_policy(policy, fitting, test):
    """Return which questions are answered correctly, and make a strong call: [price, question]."""
    fitting_pool, pool = (
        gsm8k.build_labelled_pool(policy, *split, STRONG_MODEL) for split in (fitting, test)
    )
    tuned, correct, calls = fit_tuning(policy, gsm8k.CRITERIA, fitting_pool), [], []
    for price in PRICES:
        priced = tuned.replace(costs=policy.costs.model_copy(update={"fallback": float(price)}))
        results = run_on_pool(CompiledPolicy(priced, gsm8k.CRITERIA), pool)
        correct.append(results.gold * results.shown)
        calls.append(results.outcomes.used_fallback)
    return np.array(correct), np.array(calls)


def trace_ranking(priority, weak, strong):
    """The same for sending the questions of highest `priority` to the strong model."""
    calls = priority >= np.quantile(priority, np.linspace(1, 0, len(PRICES)))[:, None]
    return np.where(calls, strong, weak), calls


def estimate_calls_needed(curve, weak, strong, gap_share, baseline=None):
    """Interpolate the share of strong calls that recovers `gap_share`, less the `baseline`'s."""

    def compute_share(curve, questions):
        weak_accuracy, strong_accuracy = weak[questions].mean(), strong[questions].mean()
        accuracies, shares = (values[:, questions].mean(1) for values in curve)
        accuracies = np.maximum.accumulate([weak_accuracy, *accuracies, strong_accuracy])
        target = weak_accuracy + gap_share * (strong_accuracy - weak_accuracy)
        index, shares = np.argmax(accuracies >= target), [0, *shares, 1]
        # The index is 0 in a resample where the strong model is no better.
        segment = slice(max(index - 1, 0), index + 1)
        return np.interp(target, accuracies[segment], shares[segment])

    def compute_statistic(questions):
        return compute_share(curve, questions) - (
            compute_share(baseline, questions) if baseline else 0
        )

    return compute_bootstrap_interval(compute_statistic, np.arange(len(weak)))


def compare_cascades(split):
    fitting, test = (
        gsm8k.get_scored_groups(f"gsm8k_cascade/{s}", 2) for s in ("validation", split)
    )
    groups, _ = test
    assert all(group[1].generator == STRONG_MODEL for group in groups)
    weak, strong = np.array([[row.labels["label"] for row in group] for group in groups]).T
    print(f"{len(groups)} questions: weak {weak.mean():.3f}, strong {strong.mean():.3f}")
    policy = Policy(costs={"bad": 1, "fallback": 0.3}, max_samples=1)
    ruled = policy.replace(costs={"bad": 1, "refuse": 1, "fallback": 0.3}, rules=RULES)
    lengths = np.array([len(group[0].completion) for group in groups])
    is_broken = ~gsm8k.build_labelled_pool(ruled, *test, STRONG_MODEL).allowed
    curves = {
        "longest weak answers first": trace_ranking(lengths, weak, strong),
        "rules, then longest first": trace_ranking(lengths + 1e6 * is_broken, weak, strong),
        "scorer": trace_policy(policy, fitting, test),
        "scorer and rules": trace_policy(ruled, fitting, test),
    }
    for name, curve in curves.items():
        shares = (f"{s:.0%}: {estimate_calls_needed(curve, weak, strong, s)}" for s in GAP_SHARES)
        print(name, *shares, sep=", ")
    for gap_share in GAP_SHARES:
        baseline = curves["rules, then longest first"]
        difference = estimate_calls_needed(
            curves["scorer and rules"], weak, strong, gap_share, baseline
        )
        print(f"scorer and rules, minus rules then longest first, {gap_share:.0%}: {difference}")


def run_live():
    from task_pools import get_or_train_scorer

    from expost import Scorer

    costs = {"bad": 10, "sample": 0.5, "fallback": 2}
    policy = Policy(weights={"correct": 1}, costs=costs, max_samples=2, wave=1)
    scorer = Scorer.load(get_or_train_scorer("question"))
    sampling = Sampling(max_tokens=demo_task.MAX_TOKENS["question"], seed=0)
    with Router(scorer, policy, MODEL, sampling, fallback_generator=LIVE_STRONG_MODEL) as router:
        decisions = list(router.route_all(demo_task.make_prompts(LIVE_PROMPT_COUNT, 77)))
    first_gold, chosen_gold = [], []
    for decision in decisions:
        gold = []
        for scored in decision.drawn:
            candidate = scored.candidate
            is_finished = candidate.finish_reason == "stop"
            gold.append(
                demo_task.gold(decision.prompt, candidate.completion, is_finished)["correct"]
            )
        first_gold.append(gold[0])
        chosen_gold.append(gold[decision.choice])
        print(decision.model, decision.samples, decision.used_fallback, gold, decision.reason)
    print(f"Correct: first candidate {fmean(first_gold):.2f}, shown {fmean(chosen_gold):.2f}")


if __name__ == "__main__":
    if "--live" in sys.argv:
        run_live()
    else:
        compare_cascades("validation" if "--validation" in sys.argv else "test")
