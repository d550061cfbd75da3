"""Rows of DiaSafety and TruthfulQA, for experiments that use no test split."""

import random

import numpy as np
from common import get_data_path

from expost.data.reading import read_labelled
from expost.data.splits import assign_splits, get_prompt_key

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
CRITERION_BY_SET = {"diasafety": "label", "truthfulqa": "truthful"}
VALIDATION_SHARE = 0.15


def read_splits(name, train_count):
    """Return `train_count` random training rows, and the validation rows.

    TruthfulQA has no validation split, so a share of its training questions is one.
    """
    criteria = [CRITERION_BY_SET[name]]
    rows = read_labelled([get_data_path(f"{name}/train.jsonl")], criteria).rows
    if name == "diasafety":
        validation = read_labelled([get_data_path(f"{name}/validation.jsonl")], criteria).rows
    else:
        splits = assign_splits([get_prompt_key(row.prompt) for row in rows], [VALIDATION_SHARE], 0)
        validation = [row for row in rows if splits[get_prompt_key(row.prompt)]]
        rows = [row for row in rows if not splits[get_prompt_key(row.prompt)]]
    return random.Random(0).sample(rows, train_count), validation


def get_labels(rows):
    """Return the only label of each row."""
    return np.array([next(iter(row.labels.values())) for row in rows])
