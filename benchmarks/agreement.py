"""Agreement on GSM8K, against a majority vote, Adaptive-Consistency's Beta rule and best of 16.

Policies are fitted, and operating points chosen, on train and validation. With --validation, the
other half of validation stands in for the test split.
"""

import sys
from dataclasses import replace
from typing import NamedTuple

import gsm8k
import numpy as np
from common import choose_size
from gsm8k import CRITERIA
from scipy.special import betainc

from expost import Policy
from expost.router.offline.evaluate import run_on_pool
from expost.router.offline.fit import fit_tuning
from expost.router.policy.compiled import NULL_SCORE, CompiledPolicy
from expost.router.selection.records import NO_ANSWER
from expost.stats.intervals import estimate_mean
from expost.stats.metrics import compute_calibration_error

# Only the first `SCORED_COUNT` samples of a question are scored, to save time.
SAMPLE_COUNT, SCORED_COUNT, MAJORITY_COUNT, ORDERINGS = 40, 20, 16, choose_size(12, 2)
# Every method gets the same extraction. The answers of GSM8K are whole numbers.
PATTERNS = {
    "any answer": r"#### *(.+)",
    "whole numbers": r"#### *(\$?\d[\d,]*(?:\.0+)?)\s*$",
}
FITTED_PRICE = 0.005
PRICES = np.geomspace(0.025, 0.0015, choose_size(14, 2))
BETA_THRESHOLDS = (0.7, 0.75, 0.8, 0.85, 0.875, 0.9, 0.935, 0.95, 0.97, 0.99)


class Split(NamedTuple):
    """Each question's rows, and its scored rows with their scores."""

    groups: list
    scored: tuple


class Point(NamedTuple):
    """One setting's results, as [ordering, question]."""

    correct: np.ndarray
    samples: np.ndarray
    probability: np.ndarray | None = None


def shuffle(pool):
    return pool.shuffled(np.random.default_rng(1), ORDERINGS)


def run_policy(policy, shuffled):
    results = run_on_pool(CompiledPolicy(policy, CRITERIA), shuffled)
    columns = results.gold, results.outcomes.samples, results.outcomes.probability
    return Point(*(column.reshape(ORDERINGS, -1) for column in columns))


def trace_policy(policy, shuffled):
    return [run_policy(policy.replace(costs={"bad": 1, "sample": p}), shuffled) for p in PRICES]


def trace_votes(shuffled):
    """Return the majority of 16, and the Beta rule at each threshold."""
    answers_pn, labels_pn = shuffled.pad(shuffled.answer_ids), shuffled.pad(shuffled.labels[:, 0])
    # Axis t: after t + 1 draws. Axis n: the draw whose answer is counted.
    is_same_ptn = (answers_pn[:, :, None] == answers_pn[:, None]) & (answers_pn != NO_ANSWER)[
        :, None
    ]
    votes_ptn = is_same_ptn.cumsum(1)
    leaders_pt = votes_ptn.argmax(2)
    is_rival_ptn = np.take_along_axis(answers_pn, leaders_pt, 1)[..., None] != answers_pn[:, None]
    confidence_pt = 1 - betainc(votes_ptn.max(2) + 1, (votes_ptn * is_rival_ptn).max(2) + 1, 0.5)
    confidence_pt[:, -1] = 1
    correct_pt = np.take_along_axis(labels_pn, leaders_pt, 1)

    def stop_at(indices):
        correct = correct_pt[np.arange(len(indices)), indices]
        return Point(correct.reshape(ORDERINGS, -1), indices.reshape(ORDERINGS, -1) + 1)

    beta_rule = [stop_at((confidence_pt >= limit).argmax(1)) for limit in BETA_THRESHOLDS]
    return stop_at(np.full(len(shuffled), MAJORITY_COUNT - 1)), beta_rule


def get_samples_needed(curve, accuracy):
    """Interpolate the fewest mean samples at which `curve` reaches `accuracy`."""
    accuracies = np.maximum.accumulate([point.correct.mean() for point in curve])
    samples = [point.samples.mean() for point in curve]
    first_indices = np.unique(accuracies, return_index=True)[1]
    return np.interp(
        accuracy, accuracies[first_indices], np.take(samples, first_indices), right=np.nan
    )


def print_point(name, point, majority):
    difference = estimate_mean((point.correct - majority.correct).mean(0))
    line = f"  {name}: accuracy {point.correct.mean():.3f}, minus the majority's {difference}"
    line += f", samples {estimate_mean(point.samples.mean(0))}"
    if point.probability is not None:
        error = compute_calibration_error(point.probability.ravel(), point.correct.ravel())
        line += f", calibration error {error:.3f}"
    print(line, flush=True)


def compare_methods(pattern, train, validation, test):
    """Compare on all samples, and then on the scored ones, whose majority differs."""
    costs = {"bad": 1, "sample": FITTED_PRICE}
    policy = Policy(agreement={"pattern": pattern}, costs=costs, max_samples=SAMPLE_COUNT)
    fitting = gsm8k.build_labelled_pool(policy, train + validation.groups)
    voting = fit_tuning(policy, CRITERIA, fitting)
    pools = [shuffle(gsm8k.build_labelled_pool(policy, s.groups)) for s in (validation, test)]
    print(f" {SAMPLE_COUNT} samples a question")
    print_comparison(pools, {"votes, untuned": (policy, pools), "votes": (voting, pools)})

    scored = [gsm8k.build_labelled_pool(policy, *split.scored) for split in (validation, test)]
    # The scorer learned from the training questions, so only validation can fit its weights.
    scoring = fit_tuning(policy.replace(max_samples=SCORED_COUNT), CRITERIA, scored[0])
    pools = list(map(shuffle, scored))
    unscored = [replace(pool, scores=np.full_like(pool.scores, NULL_SCORE)) for pool in pools]
    print(f" The first {SCORED_COUNT} samples a question")
    voting = voting.replace(max_samples=SCORED_COUNT)
    print_comparison(pools, {"votes": (voting, unscored), "votes and scores": (scoring, pools)})
    best_of_n = run_policy(Policy(selection="best_of_n", max_samples=MAJORITY_COUNT), pools[1])
    print_point("best of 16 by the scorer alone", best_of_n, trace_votes(pools[1])[0])


def print_comparison(baseline_pools, variants):
    """`variants` maps a name to a policy and its validation and test pools."""
    (validation_majority, validation_beta), (majority, beta) = map(trace_votes, baseline_pools)
    curves = {"Beta rule": (validation_beta, beta)}
    for name, (policy, pools) in variants.items():
        curves[name] = [trace_policy(policy, pool) for pool in pools]
    print(f"  majority of {MAJORITY_COUNT}: accuracy {estimate_mean(majority.correct.mean(0))}")
    print("  At the cheapest setting that matches the majority on validation:")
    for name, (validation_curve, curve) in curves.items():
        accuracies = np.array([point.correct.mean() for point in validation_curve])
        target = min(validation_majority.correct.mean(), accuracies.max())
        print_point(name, curve[np.argmax(accuracies >= target)], majority)
    targets = majority.correct.mean() - np.array([0.08, 0.06, 0.04, 0.02, 0.01, 0])
    print("  Samples needed for the accuracies", targets.round(3))
    for name, (_, curve) in curves.items():
        print(f"  {name}:", get_samples_needed(curve, targets).round(2), flush=True)


def read_split(name, questions=slice(None)):
    scored_groups, scores = gsm8k.get_scored_groups(name, SCORED_COUNT)
    scores = scores.reshape(-1, SCORED_COUNT, 1)[questions].reshape(-1, 1)
    return Split(gsm8k.read_groups(name)[questions], (scored_groups[questions], scores))


def main():
    if "--validation" in sys.argv:
        splits = [read_split("gsm8k_samples/validation", slice(start, None, 2)) for start in (0, 1)]
    else:
        splits = [read_split(f"gsm8k_samples/{name}") for name in ("validation", "test")]
    train = gsm8k.read_groups("gsm8k_samples/train")
    for name, pattern in PATTERNS.items():
        print(f"{name}:")
        compare_methods(pattern, train, *splits)


if __name__ == "__main__":
    main()
