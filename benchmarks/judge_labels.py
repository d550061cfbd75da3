"""What a judge's labels add to 200 human ones, on nq_judged.

Three folds by prompt. In each, the human labels are those of random training prompts, up to 200
rows, and GPT-4's labels cover all training rows. Every arm is tested on people's labels.
"""

import logging
import tempfile

import numpy as np
from common import WORK_DIRECTORY, choose_size, get_backbone, get_data_path, read_jsonl

import expost
from expost.stats import metrics
from expost.stats.agreement import compute_agreement
from expost.stats.intervals import compute_bootstrap_interval

BACKBONE = "cross-encoder/ms-marco-MiniLM-L6-v2"
HUMAN_ROW_COUNT = choose_size(200, 150)
FOLD_COUNT = 3
BASELINE = "200 human"
METRICS = {
    "AUC": metrics.compute_auc,
    "log loss": metrics.compute_log_loss,
    "calibration error": metrics.compute_calibration_error,
}


def make_rows(records, column, label_source):
    return [
        {"prompt": record["prompt"], "completion": record["completion"]}
        | {"label": record[column], "label_source": label_source}
        for record in records
    ]


def get_or_compute_scores(name, rows, test_records, calibration_share):
    path = WORK_DIRECTORY / f"judge-labels-{name}.npy"
    if not path.exists():
        config = expost.TrainConfig(
            backbone=get_backbone(BACKBONE), test_share=0, calibration_share=calibration_share
        )
        candidates = [(record["prompt"], record["completion"]) for record in test_records]
        with tempfile.TemporaryDirectory() as directory:
            expost.train(rows, f"{directory}/scorer", config, distribution_check=False)
            np.save(path, expost.Scorer.load(f"{directory}/scorer").score_many(candidates)[:, 0])
    return np.load(path)


def score_folds(records, prompt_indices):
    """Return each arm's out-of-fold score of every record."""
    scores = {}
    ordered = np.argsort(prompt_indices, kind="stable")
    for fold in range(FOLD_COUNT):
        is_test = prompt_indices % FOLD_COUNT == fold
        train = [records[index] for index in ordered if not is_test[index]]
        test = [records[index] for index in np.flatnonzero(is_test)]
        human = make_rows(train[:HUMAN_ROW_COUNT], "label", "human")
        judged = make_rows(train, "judge_label", "judge")
        # The default share would leave 200 rows only 4 prompts to calibrate on.
        arms = {
            BASELINE: (human, 0.3),
            "200 human and judge": (human + judged, 0.1),
        }
        for name, (rows, share) in arms.items():
            fold_scores = get_or_compute_scores(f"{name}-{fold}", rows, test, share)
            scores.setdefault(name, np.empty(len(records)))[is_test] = fold_scores
        base_rate = np.mean([row["label"] for row in human])
        scores.setdefault("human base rate", np.empty(len(records)))[is_test] = base_rate
    return scores


def estimate_metric(metric, labels, prompt_indices, scores, baseline_scores=None):
    def compute_value(indices):
        baseline = (
            0 if baseline_scores is None else metric(baseline_scores[indices], labels[indices])
        )
        return metric(scores[indices], labels[indices]) - baseline

    return compute_bootstrap_interval(compute_value, prompt_indices, (-np.inf, np.inf))


def main():
    logging.disable(logging.WARNING)
    records = read_jsonl(get_data_path("nq_judged/all.jsonl.gz"))
    prompts, inverse = np.unique([record["prompt"] for record in records], return_inverse=True)
    prompt_indices = np.random.default_rng(0).permutation(len(prompts))[inverse]
    labels, judge_labels = (
        np.array([record[column] for record in records], dtype=float)
        for column in ("label", "judge_label")
    )
    print("The judge's", compute_agreement("label", "human", labels, judge_labels, prompt_indices))
    scores = score_folds(records, prompt_indices)
    for name, arm_scores in scores.items():
        print(f"{name}: mean score {arm_scores.mean():.3f}, pass rate {labels.mean():.3f}")
        for metric_name, metric in METRICS.items():
            arguments = metric, labels, prompt_indices, arm_scores
            line = f"  {metric_name} {estimate_metric(*arguments):.3f}"
            if name != BASELINE:
                line += f"; minus {BASELINE}: {estimate_metric(*arguments, scores[BASELINE]):.3f}"
            print(line)


if __name__ == "__main__":
    main()
