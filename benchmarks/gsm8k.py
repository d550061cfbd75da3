"""The GSM8K pools, and one small scorer for them. Its scores are cached."""

import time

import numpy as np
from common import WORK_DIRECTORY, get_backbone, get_data_path

from expost.data.reading import group_by_prompt, read_pool
from expost.router.offline.rows import build_gold_labels, flatten_groups
from expost.router.offline.scoring import build_pool, check_rows
from expost.router.policy.compiled import NULL_SCORE
from expost.scorer.result import ScoreResult

DIRECTORY = WORK_DIRECTORY / "gsm8k"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
CRITERIA = ["label"]
LAYER_COUNT = 2
TRAINING_SAMPLES = 12


def read_groups(name):
    """Return the labelled rows of each question in `name`, such as `gsm8k_samples/test`."""
    rows, _ = read_pool(get_data_path(f"{name}.jsonl.gz"), ["label"])
    return group_by_prompt(rows)


def get_or_train_scorer():
    """Return the directory of a scorer that learned from `gsm8k_samples/train` alone."""
    if (directory := DIRECTORY / "scorer").exists():
        return directory
    from expost import TrainConfig, train

    records = []
    for group in read_groups("gsm8k_samples/train"):
        for row in group[:TRAINING_SAMPLES]:
            records.append({"prompt": row.prompt, "completion": row.completion} | row.labels)
    config = TrainConfig(
        backbone=get_backbone(ENCODER, LAYER_COUNT),
        epochs=1,
        learning_rate=3e-4,
        max_length=512,
        contrast_weight=0,
        candidates_per_prompt=2,
        test_share=0,
    )
    start_time = time.process_time()
    train(records, directory, config, distribution_check=False)
    print(f"Trained the scorer in {(time.process_time() - start_time) / 60:.1f} CPU minutes.")
    return directory


def get_or_compute_scores(name, rows):
    """Return the scores of `rows` as [row, criterion], cached under `name`."""
    path = DIRECTORY / f"{name.replace('/', '-')}-{len(rows)}.npy"
    if not path.exists():
        from expost import Scorer

        np.save(path, Scorer.load(get_or_train_scorer()).score_rows(rows))
    return np.load(path)


def get_scored_groups(name, sample_count):
    """Return the first `sample_count` rows of each question in `name`, and their scores."""
    groups = [group[:sample_count] for group in read_groups(name)]
    return groups, get_or_compute_scores(name, flatten_groups(groups))


def build_labelled_pool(policy, groups, scores=None, fallback_model=None):
    """Return the pool of `groups` under `policy`. Without `scores`, it is that of no scorer."""
    rows = flatten_groups(groups)
    scores = np.full((len(rows), 1), NULL_SCORE) if scores is None else scores
    flags = np.zeros(len(rows), dtype=bool)
    checked = check_rows(policy, rows, ScoreResult(scores, flags, flags), fallback_model)
    return build_pool(policy, groups, checked, build_gold_labels(policy, CRITERIA, rows))
