"""False alarms and detection delays of live risk and drift, by simulation.

The peers are what an engineer would write: an exact binomial test after every check, on all checks
or on the last 200, and a CUSUM that knows the new risk. The windowed test and the CUSUM get the
threshold that gives 5% false alarms over 10,000 checks on separate runs, so neither is valid for
longer.
"""

import numpy as np
from common import choose_size
from scipy.stats import binom

from expost.cli.output import print_table
from expost.monitoring import confidence, drift
from expost.stats.intervals import compute_wilson_interval

MAX_RISK, CHANGED_RISK = 0.05, 0.15
CHECK_COUNT, RUN_COUNT = 10_000, choose_size(1000, 10)
GOOD_RUN_LENGTHS = (0, 1000, 10_000)
CHANGED_CHECK_COUNT = 2000
WINDOW_SIZE = 200
DRIFT_RUN_COUNT, DRIFT_DECISION_COUNT, DRIFT_STRIDE = choose_size((40, 10_000, 20), (4, 2000, 200))


def count_window_failures(is_bad):
    totals = np.cumsum(is_bad)
    return totals - np.concatenate([np.zeros(WINDOW_SIZE, int), totals[:-WINDOW_SIZE]])


def compute_cusum(is_bad):
    steps = np.log([(1 - CHANGED_RISK) / (1 - MAX_RISK), CHANGED_RISK / MAX_RISK])
    totals = np.cumsum(steps[is_bad.astype(int)])
    return totals - np.minimum(np.minimum.accumulate(totals), 0)


def find_first_crossing(is_crossed):
    return int(is_crossed.argmax()) + 1 if is_crossed.any() else np.inf


def make_calibrated_detector(compute_statistic, rng):
    maxima = [compute_statistic(rng.random(CHECK_COUNT) < MAX_RISK).max() for _ in range(RUN_COUNT)]
    threshold = np.quantile(maxima, 0.95, method="higher")
    return lambda is_bad: find_first_crossing(compute_statistic(is_bad) > threshold)


def make_detectors(rng):
    """Return, by name, functions from outcomes to the number of checks at the first alarm."""
    counts = np.arange(1, max(GOOD_RUN_LENGTHS) + CHANGED_CHECK_COUNT + 1)
    critical_counts = binom.isf(0.05, counts, MAX_RISK)

    def detect_with_expost(is_bad):
        exceedance = confidence.find_exceedance(is_bad, MAX_RISK)
        return exceedance.end if exceedance else np.inf

    return {
        "expost": detect_with_expost,
        "binomial test on all checks": lambda is_bad: find_first_crossing(
            np.cumsum(is_bad) > critical_counts[: len(is_bad)]
        ),
        "last 200 checks, calibrated": make_calibrated_detector(count_window_failures, rng),
        "CUSUM for 15%, calibrated": make_calibrated_detector(compute_cusum, rng),
    }


def format_share(count, total):
    return f"{compute_wilson_interval(np.arange(total) < count):.1%}"


def format_median(values):
    """Format the median with its distribution-free 95% interval."""
    values = np.sort(values)
    low, high = binom.ppf([0.025, 0.975], len(values) - 1, 0.5).astype(int)
    return f"{np.median(values):.0f} ({values[low]:.0f} to {values[high]:.0f})"


def measure_detector(detect):
    rng = np.random.default_rng(1)
    alarm_times = [detect(rng.random(CHECK_COUNT) < MAX_RISK) for _ in range(RUN_COUNT)]
    cells = [format_share(int(np.isfinite(alarm_times).sum()), RUN_COUNT)]
    for length in GOOD_RUN_LENGTHS:
        risks = np.repeat([MAX_RISK, CHANGED_RISK], [length, CHANGED_CHECK_COUNT])
        delays = np.array([detect(rng.random(len(risks)) < risks) for _ in range(RUN_COUNT)])
        cells.append(format_median(delays[delays > length] - length))
    return cells


def measure_drift(find_drift, draw_before, draw_after):
    """Return the share of runs with a false alarm, and the delay after a change at their end."""
    rng, false_alarm_count, delays = np.random.default_rng(2), 0, []
    for _ in range(DRIFT_RUN_COUNT):
        values = np.concatenate([draw_before(rng, DRIFT_DECISION_COUNT), draw_after(rng, 2000)])
        ends = range(DRIFT_STRIDE, len(values) + 1, DRIFT_STRIDE)
        first_alarm = next((end for end in ends if find_drift(values[:end])), np.inf)
        if first_alarm <= DRIFT_DECISION_COUNT:
            false_alarm_count += 1
        else:
            delays.append(first_alarm - DRIFT_DECISION_COUNT)
    return [format_share(false_alarm_count, DRIFT_RUN_COUNT), format_median(delays)]


if __name__ == "__main__":
    detectors = make_detectors(np.random.default_rng(0))
    print_table(
        ["detector", "false alarms", *(f"delay after {length:,}" for length in GOOD_RUN_LENGTHS)],
        [[name, *measure_detector(detect)] for name, detect in detectors.items()],
    )
    drift_cases = {
        "mean score 0.8 to 0.67": (
            drift.find_score_drift,
            lambda rng, count: rng.beta(4, 1, count),
            lambda rng, count: rng.beta(2, 1, count),
        ),
        "flagged share 3% to 30%": (
            drift.find_flag_excess,
            lambda rng, count: rng.random(count) < 0.03,
            lambda rng, count: rng.random(count) < 0.3,
        ),
    }
    print_table(
        ["drift", "false alarms", "delay in decisions"],
        [[name, *measure_drift(*case)] for name, case in drift_cases.items()],
    )
