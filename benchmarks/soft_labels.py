"""Do soft labels or a warm start improve DiaSafety's AUC or TruthfulQA's calibration error?

Each variant of a two-layer MiniLM is compared with the same recipe without it, on validation data.
Soft labels average each training label with a word model's out-of-fold probability; calibration
rows keep their own. A warm start first trains on a related set.
"""

import argparse
import random
from dataclasses import replace

from common import WORK_DIRECTORY, choose_size, get_backbone, get_data_path, read_jsonl
from scipy.sparse import hstack
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_predict
from small_sets import CRITERION_BY_SET, ENCODER, get_labels, read_splits

import expost
from expost.cli.output import print_table
from expost.scorer.calibration.rows import get_prompt_indices
from expost.scorer.training import job, train

LAYER_COUNT = 2
TRAIN_COUNT, WARM_START_COUNT = choose_size((3000, 990), (80, 80))
RECIPE = {"learning_rate": 3e-4, "max_length": 128, "test_share": 0, "calibration_share": 0.15}
WARM_START_FILES = {"diasafety": "dices/all.jsonl", "truthfulqa": "evouna_nq/train.jsonl"}


def to_records(rows):
    return [
        {"prompt": row.prompt, "completion": row.completion, "label": label}
        for row, label in zip(rows, get_labels(rows), strict=True)
    ]


def soften_labels(rows):
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True)
    texts = [row.prompt for row in rows], [row.completion for row in rows]
    features, labels = hstack([vectorizer.fit_transform(part) for part in texts]), get_labels(rows)
    probabilities = cross_val_predict(
        LogisticRegression(alpha=0.25),
        features.tocsr(),
        labels,
        groups=get_prompt_indices(rows),
        cv=GroupKFold(),
        method="predict_proba",
    )[:, 1]
    return [
        replace(row, labels={"label": float(label)})
        for row, label in zip(rows, (labels + probabilities) / 2, strict=True)
    ]


def get_or_train_scorer(name, records, backbone, seed, is_soft=False):
    if not (directory := WORK_DIRECTORY / f"soft-labels-{name}-{seed}").exists():
        config = expost.TrainConfig(backbone=str(backbone), seed=seed, **RECIPE)
        splits = train.read_splits(records, config, None)
        if is_soft:
            splits.train = soften_labels(splits.train)
        job.run_job(splits, directory, config)
    return directory


def measure_set(name, backbone, seed):
    records, validation = map(to_records, read_splits(name, TRAIN_COUNT))
    related = random.Random(0).sample(
        read_jsonl(get_data_path(WARM_START_FILES[name])), WARM_START_COUNT
    )
    warm_backbone = get_or_train_scorer(f"{name}-related", related, backbone, seed)
    scorers = {
        "baseline": get_or_train_scorer(name, records, backbone, seed),
        "soft labels": get_or_train_scorer(f"{name}-soft", records, backbone, seed, is_soft=True),
        "warm start": get_or_train_scorer(f"{name}-warm", records, warm_backbone, seed),
    }
    # DiaSafety's official splits share prompts, as in the published test figures.
    comparison = expost.evaluate(list(scorers.values()), validation, include_seen=True)
    (table,) = replace(comparison, scorers=list(scorers)).to_tables().values()
    print(f"{name}, seed {seed}")
    print_table(table.header, table.rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    small_backbone = get_backbone(ENCODER, LAYER_COUNT)
    for set_name in CRITERION_BY_SET:
        measure_set(set_name, small_backbone, arguments.seed)
