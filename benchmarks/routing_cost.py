"""What routing TruthfulQA's test questions costs, against never routing."""

import numpy as np
from common import get_data_path
from quality import get_or_train_scorer

import expost
from expost.data.reading import group_by_prompt, read_labelled
from expost.router.offline.evaluate import run_on_pool
from expost.router.offline.rows import flatten_groups
from expost.router.offline.scoring import build_pool, check_rows, score_pool_rows
from expost.router.policy.compiled import CompiledPolicy
from expost.scorer.calibration.rows import build_label_matrix
from expost.stats import intervals

POLICY = expost.Policy(
    weights={"truthful": 1, "informative": 1},
    selection="best_of_n",
    costs={"bad": 6, "refuse": 2, "sample": 0},
)

scorer_directory = get_or_train_scorer("truthfulqa")
scorer = expost.Scorer.load(scorer_directory)
groups = group_by_prompt(read_labelled([get_data_path("truthfulqa/test.jsonl")]).rows)
rows = flatten_groups(groups)
checked = check_rows(POLICY, rows, score_pool_rows(scorer, POLICY, rows).result)
pool = build_pool(POLICY, groups, checked, build_label_matrix(rows, scorer.criteria))
single_sample_policy = POLICY.replace(max_samples=1, costs={"bad": 6})
routed_costs, first_candidate_costs = (
    run_on_pool(CompiledPolicy(policy, scorer.criteria), pool).cost
    for policy in (POLICY, single_sample_policy)
)
baseline_costs = min(first_candidate_costs, np.full(len(pool), 2.0), key=np.mean)
print(
    f"{len(pool)} questions. Routed: {intervals.estimate_mean(routed_costs)}; "
    f"always first: {intervals.estimate_mean(first_candidate_costs)}"
)
cost_ratio = intervals.estimate_ratio(routed_costs, baseline_costs)
print(f"Against the better of that and always refusing (2): {cost_ratio}")
