"""The simulation of cancelling, and the choice of its threshold."""

import random

import numpy as np

from expost import Policy
from expost.data.records import Row
from expost.router.offline.pool import Pool, Prefixes
from expost.router.offline.simulate import decide_pool
from expost.router.offline.tune import tune_policy
from expost.router.policy.compiled import CompiledPolicy
from support.fakes import NumberScorer


def simulate(prefix_scores, scores, **policy):
    """One prompt, whose candidates have 20 tokens each, and a check every 4."""
    prefixes = [
        Prefixes(np.reshape(path, (-1, 1)), np.arange(1, len(path) + 1) * 4.0)
        for path in prefix_scores
    ]
    tokens = [20.0] * len(scores)
    pool = Pool.from_flat([len(scores)], np.array(scores)[:, None], prefixes, tokens=tokens)
    outcomes = decide_pool(CompiledPolicy(Policy(good_enough=0.9, **policy), ["label"]), pool)
    return outcomes.choice[0], outcomes.samples[0], outcomes.tokens[0]


def test_a_cancelled_candidate_costs_its_tokens_up_to_the_first_low_check():
    prefixes, scores = [[0.5, 0.05, 0.01], [], [0.3]], [0.99, 0.2, 0.95]
    assert simulate(prefixes, scores) == (0, 1, 20)
    assert simulate(prefixes, scores, cancel_below=0.1) == (2, 3, 8 + 20 + 20)
    assert simulate(prefixes, scores, cancel_below=0.4) == (1, 3, 8 + 20 + 4)


def test_the_final_candidate_finishes_if_no_other_is_eligible():
    assert simulate([[0.01], [0.01]], [0.6, 0.5], cancel_below=0.1) == (1, 2, 4 + 20)


def tune_cancelling(passing_prefix, failing_prefix):
    rng = random.Random(0)

    def make_row(prompt):
        passes = rng.random() < 0.3
        score, prefix = (0.97, passing_prefix) if passes else (0.03, failing_prefix)
        return Row(prompt, f"{score} {prefix}" + " word" * 38, {"label": float(passes)}, 40)

    groups = [[make_row(f"p{index}") for _ in range(8)] for index in range(100)]
    policy = Policy(costs={"bad": 1, "sample": 0.05}, max_samples=8)
    return tune_policy(NumberScorer(), policy, groups).policy.cancel_below


def test_tuning_chooses_the_threshold_that_separates_failing_prefixes():
    assert tune_cancelling(passing_prefix=0.17, failing_prefix=0.12) == 0.15


def test_tuning_leaves_cancelling_off_where_prefixes_mislead():
    assert tune_cancelling(passing_prefix=0.005, failing_prefix=0.9) is None
