"""Does a scorer use a `context` column? Trains on BEGIN with and without it.

BEGIN's label says whether an answer is fully attributable to its context. A second run reuses the
trained scorers.
"""

import argparse

import numpy as np
from common import MODEL, WORK_DIRECTORY, get_backbone, get_data_path

import expost
from expost.cli.output import print_metrics
from expost.data.columns import normalize_name
from expost.data.reading import read_candidates, read_entries, read_labelled
from expost.scorer.calibration.report import build_label_matrix, get_prompt_indices
from expost.stats import intervals, metrics

ARMS = {"with context": {}, "without context": {"ignore": "context"}}


def swap_contexts(records, rng):
    """Return one row per record, with the context of a random record that has another context."""
    rows = []
    for record in records:
        others = [other["context"] for other in records if other["context"] != record["context"]]
        swapped = record | {"context": others[rng.integers(len(others))]}
        rows += read_candidates(
            [{key: swapped[key] for key in ("context", "prompt", "completion")}]
        )[0]
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default=MODEL)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    train_path, test_path = (get_data_path(f"begin/{part}.jsonl.gz") for part in ("train", "test"))

    scorers, rows, scores = {}, {}, {}
    for name, columns in ARMS.items():
        config = expost.TrainConfig(
            backbone=get_backbone(arguments.backbone),
            columns=columns,
            test_share=0,
            seed=arguments.seed,
        )
        run_name = f"begin {name} {arguments.backbone} {arguments.seed}"
        directory = WORK_DIRECTORY / normalize_name(run_name)
        if not directory.exists():
            expost.train(train_path, directory, config)
        scorers[name] = expost.Scorer.load(directory)
        rows[name] = read_labelled([test_path], columns=columns).rows
        scores[name] = scorers[name].score_rows(rows[name])[:, 0]

    # The prompts without context give the coarser clusters, so both arms use them.
    prompt_ids = get_prompt_indices(rows["without context"])
    labels = build_label_matrix(rows["with context"], ["label"])[:, 0]

    def estimate(statistic):
        return intervals.compute_bootstrap_interval(statistic, prompt_ids)

    def compute_auc(name, indices):
        return metrics.compute_auc(scores[name][indices], labels[indices])

    table = {
        name: {"AUC": estimate(lambda indices, name=name: compute_auc(name, indices))}
        for name in ARMS
    }
    table["difference"] = {
        "AUC": estimate(
            lambda i: compute_auc("with context", i) - compute_auc("without context", i)
        )
    }
    print(f"{len(labels)} test rows, {len(set(prompt_ids))} prompts; 95% intervals by prompt.")
    print_metrics(table)

    records = [entry.record for entry in read_entries(test_path, report=False)]
    swapped_rows = swap_contexts(records, np.random.default_rng(arguments.seed))
    swapped_scores = scorers["with context"].score_rows(swapped_rows)[:, 0]
    is_attributable = labels == 1
    own, swapped = scores["with context"][is_attributable], swapped_scores[is_attributable]
    print(f"\nThe {len(own)} attributable answers, under the scorer trained with context:")
    values = {
        "mean score, own context": own,
        "mean score, another row's context": swapped,
        "share that score lower": (swapped < own).astype(float),
    }
    for name, value in values.items():
        mean = intervals.estimate_clustered_mean(value, prompt_ids[is_attributable])
        print(f"{name}: {mean.clip(0, 1)}")


if __name__ == "__main__":
    main()
