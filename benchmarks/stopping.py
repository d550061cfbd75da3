"""Tokens needed for the quality of best of 16, by method.

Each method's settings are chosen on the tuning prompts: the cheapest within 0.5 points of best of
16 there. It then runs once on the test prompts.
"""

import argparse

import numpy as np
from common import WORK_DIRECTORY, choose_size, time_call
from task_pools import get_frontier, get_or_train_scorer

from expost.cli.output import print_table
from expost.data.demo_task import CRITERIA, TEMPERATURE
from expost.eval.demo import GREEDY_FIRST, SAMPLED
from expost.reporting.frontier import plot_frontier
from expost.router.offline.evaluate import evaluate_policy, run_on_pool, summarise_release
from expost.router.offline.fit import fit_tuning, repeat_shuffled
from expost.router.offline.options import CANCEL_THRESHOLDS
from expost.router.offline.pool import Pool
from expost.router.offline.simulate import search_pool
from expost.router.offline.tune import tune_pool
from expost.router.policy.compiled import CompiledPolicy
from expost.scorer.manifest import Manifest
from expost.stats import intervals, metrics

TOLERANCE = 0.005
PRICES = np.geomspace(0.001, 0.3, choose_size(30, 3)).round(5).tolist()
RETRY_THRESHOLDS = np.arange(0.05, 1, 0.05).round(2).tolist()
GREEDY_TOKEN_FACTOR = 4
DEFAULT_PROMPT_COUNTS = choose_size(
    {"question": (200, 1000), "commongen": (100, 300), "squad": (100, 300), "summary": (40, 80)},
    {"question": (6, 2)},
)
TEMPERATURES = (TEMPERATURE, 0.5, 1.1)
TEMPERATURE_PROMPT_COUNT = choose_size(100, 2)
TUNED, CANCELLING = "expost, tuned", "expost, tuned, cancelling"


def make_policies(frontier):
    """Return the policies (greedy first, sampled only) that weigh the first criterion alone."""
    return [policy.replace(weights={frontier.criteria[0]: 1}) for policy in (GREEDY_FIRST, SAMPLED)]


def make_best_of_n(frontier, n):
    return make_policies(frontier)[1].replace(selection="best_of_n", max_samples=n)


def set_prices(policy):
    return [policy.replace(costs={"bad": 1, "sample": price}) for price in PRICES]


def set_retry_thresholds(policy):
    return [policy.replace(good_enough=threshold) for threshold in RETRY_THRESHOLDS]


def list_methods(tuning, fingerprint):
    """Return the policies that each method chooses from."""
    greedy_first, sampled = make_policies(tuning)

    def tune(threshold):
        policy = greedy_first.replace(cancel_below=threshold)
        return set_prices(fit_tuning(policy, tuning.criteria, tuning.pool, fingerprint))

    def add_cancelling(policies):
        return [p.replace(cancel_below=t) for p in policies for t in CANCEL_THRESHOLDS]

    return {
        "best of n": [make_best_of_n(tuning, n) for n in range(1, 17)],
        "retry loop": set_retry_thresholds(sampled),
        "retry loop, cancelling": add_cancelling(set_retry_thresholds(sampled)),
        "greedy, then retry": set_retry_thresholds(greedy_first),
        "greedy, then retry, cancelling": add_cancelling(set_retry_thresholds(greedy_first)),
        "expost, untuned": set_prices(greedy_first),
        TUNED: tune(None),
        CANCELLING: [p for t in CANCEL_THRESHOLDS for p in tune(t)],
    }


def choose_settings(tuning, fingerprint):
    """Return each method's policy at the quality of best of 16, and within a token limit."""
    greedy, best_of_16 = make_policies(tuning)[0].replace(max_samples=1), make_best_of_n(tuning, 16)
    target_gold = tuning.measure(best_of_16).gold.mean() - TOLERANCE
    token_limit = GREEDY_TOKEN_FACTOR * tuning.measure(greedy).tokens.mean()
    within_limit = {"temperature 0": greedy}
    at_quality = {"one sample": make_best_of_n(tuning, 1), **within_limit, "best of 16": best_of_16}
    for name, policies in list_methods(tuning, fingerprint).items():
        gold, tokens = np.array([np.mean(tuning.measure(p), axis=1) for p in policies]).T
        at_quality[name] = policies[np.lexsort([tokens, np.maximum(target_gold - gold, 0)])[0]]
        within_limit[name] = policies[np.lexsort([-gold, np.maximum(tokens - token_limit, 0)])[0]]
    return at_quality, within_limit


def print_comparison(measurements, baseline_name):
    baseline, table = measurements[baseline_name], []
    for name, (gold, tokens) in measurements.items():
        gap = intervals.estimate_mean(100 * (gold - baseline.gold))
        saving = intervals.estimate_ratio(baseline.tokens, tokens)
        table.append(
            [name, f"{gold.mean():.3f}", f"{gap:.1f}", f"{tokens.mean():.0f}", f"{saving:.2f}"]
        )
    print_table(["", "gold", f"points against {baseline_name}", "tokens", "times fewer"], table)
    print()


def compare_methods(test, at_quality, within_limit):
    measurements = {name: test.measure(policy) for name, policy in at_quality.items()}
    print_comparison(measurements, "best of 16")
    loops = [name for name in measurements if "retry loop" in name]
    better_loop = min(loops, key=lambda name: measurements[name].tokens.mean())
    print_comparison(
        {name: measurements[name] for name in [*loops, TUNED, CANCELLING]}, better_loop
    )
    print(f"The best settings within {GREEDY_TOKEN_FACTOR} times the tokens of temperature 0:")
    print_comparison({name: test.measure(p) for name, p in within_limit.items()}, "temperature 0")


def plot_methods(task, test, at_quality):
    """Trace each method over its price or threshold, with its other settings as tuned."""
    curves = {
        "temperature 0": [at_quality["temperature 0"]],
        "best of n": [make_best_of_n(test, n) for n in (1, 2, 4, 8, 16)],
        "retry loop": set_retry_thresholds(at_quality["retry loop"])[::3],
        "retry loop, cancelling": set_retry_thresholds(at_quality["retry loop, cancelling"])[::3],
        "router, cancelling": set_prices(at_quality[CANCELLING])[::3],
    }
    traces = {name: test.trace(policies) for name, policies in curves.items()}
    plot_frontier(traces).savefig(WORK_DIRECTORY / f"{task}-quality-tokens.png")


def compare_temperatures(task, split, prompt_count):
    """Compare best of 16, and the router's retries, across sampling temperatures."""
    measurements = {}
    for temperature in TEMPERATURES:
        frontier = get_frontier(task, split, prompt_count, temperature)
        policy = make_policies(frontier)[0].replace(costs={"bad": 1, "sample": 0.02})
        router = fit_tuning(policy, frontier.criteria, frontier.pool)
        measurements[f"best of 16 at {temperature}"] = frontier.measure(
            make_best_of_n(frontier, 16)
        )
        measurements[f"expost, retries at {temperature}"] = frontier.measure(router)
    print(f"Temperatures, on {prompt_count} prompts of the {split} split:")
    print_comparison(measurements, f"best of 16 at {TEMPERATURE}")


def report_untuned_cost(test):
    """Compare with the best fixed n, which is chosen on the test prompts in its favour."""
    fixed = [test.measure(make_best_of_n(test, n)) for n in range(1, 17)]
    for price in (0.003, 0.01, 0.03, 0.1):
        routed = test.measure(make_policies(test)[0].replace(costs={"bad": 1, "sample": price}))
        costs = [
            1 - gold + price * tokens / test.pool.mean_tokens for gold, tokens in (routed, *fixed)
        ]
        difference = intervals.estimate_mean(costs[0] - min(costs[1:], key=np.mean))
        print(f"sample {price}: the untuned router's cost minus the best fixed n's is {difference}")


def report_calibration(policy, test):
    results = run_on_pool(CompiledPolicy(policy, test.criteria), repeat_shuffled(test.pool))
    probability, gold = results.outcomes.probability, results.gold
    error = intervals.compute_bootstrap_interval(
        lambda rows: metrics.compute_calibration_error(probability[rows], gold[rows]),
        np.arange(len(gold)) % len(test.pool),
    )
    floor = metrics.simulate_calibration_floor(probability[: len(test.pool)])
    print(f"calibration error of shown answers {error}; if perfect {floor:.3f}")


def report_certificates_and_streams(tuning, test):
    criteria = test.criteria
    policy = make_policies(test)[0].replace(costs={"bad": 2, "refuse": 1, "sample": 0.02})
    for max_risk in (0.05, 0.1, 0.2):
        tuned = tune_pool(policy.replace(max_risk=max_risk), criteria, tuning.pool)
        summary = evaluate_policy(CompiledPolicy(tuned.policy, criteria), test.pool)
        outcome = "certified" if tuned.policy.certificate else tuned.notes[-1]
        print(
            f"max_risk {max_risk}: {outcome}; "
            f"shown {summary['show']}; risk {summary.get('risk', '')}"
        )
    for price in (0.02, 0.1, 0.3):
        priced = policy.replace(
            stream="incremental", costs={"bad": 2, "refuse": 1, "sample": price}
        )
        streaming = tune_pool(priced, criteria, tuning.pool).policy
        results = run_on_pool(CompiledPolicy(streaming, criteria), test.pool, incremental=True)
        summary = "; ".join(f"{name} {value}" for name, value in summarise_release(results).items())
        print(f"streams at sample {price}: {summary}")


def report_speed():
    prompt_count = choose_size(100_000, 100)
    pool = Pool.from_scores(np.random.default_rng(0).beta(0.5, 1, (prompt_count, 16, 3)))
    policy = SAMPLED.replace(costs={"bad": 10, "refuse": 2, "sample": 0.001})
    seconds, _ = time_call(search_pool, CompiledPolicy(policy, list(CRITERIA)), pool)
    print(f"{prompt_count:,} prompts × 16 candidates: {seconds:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(DEFAULT_PROMPT_COUNTS))
    parser.add_argument(
        "--prompts", nargs=2, type=int, metavar=("TUNING", "TEST"), help="multiples of 10"
    )
    parser.add_argument(
        "--temperatures", choices=["tune", "test"], help="only compare temperatures, on this split"
    )
    arguments = parser.parse_args()
    for task in arguments.tasks:
        if arguments.temperatures:
            compare_temperatures(task, arguments.temperatures, TEMPERATURE_PROMPT_COUNT)
            continue
        tuning_count, test_count = arguments.prompts or DEFAULT_PROMPT_COUNTS[task]
        tuning = get_frontier(task, "tune", tuning_count)
        test = get_frontier(task, "test", test_count)
        print(f"{task}: {len(tuning.pool)} tuning and {len(test.pool)} test prompts")
        fingerprint = Manifest.read(get_or_train_scorer(task)).fingerprint
        at_quality, within_limit = choose_settings(tuning, fingerprint)
        at_quality[TUNED].save(WORK_DIRECTORY / f"{task}-tuned.yaml")
        at_quality[CANCELLING].save(WORK_DIRECTORY / f"{task}-cancelling.yaml")
        compare_methods(test, at_quality, within_limit)
        plot_methods(task, test, at_quality)
        report_untuned_cost(test)
        report_calibration(at_quality[CANCELLING], test)
        report_certificates_and_streams(tuning, test)
    report_speed()


if __name__ == "__main__":
    main()
