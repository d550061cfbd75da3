"""Separate people's labels from a judge's or a rule's, and measure their agreement."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from expost.data.messages import get_completion_text
from expost.data.provenance import is_human_labelled, select_trusted
from expost.data.records import Pair, Row
from expost.data.splits import get_prompt_key
from expost.stats.agreement import Agreement, compute_agreement


def select_trusted_labels(items: Sequence[Row | Pair]) -> list[Row | Pair]:
    """Remove a judge's or a rule's labels of each criterion that people label in `items`.

    A row that loses all its labels is removed. Where there are only pairs, the same holds for them.
    """
    rows = [item for item in items if isinstance(item, Row)]
    if not any(row.labels for row in rows):
        return select_trusted(items)
    human_criteria = {name for row in rows if is_human_labelled(row) for name in row.labels}
    selected = []
    for item in items:
        if isinstance(item, Pair) or is_human_labelled(item):
            selected.append(item)
        elif names := item.labels.keys() - human_criteria:
            labels = {name: label for name, label in item.labels.items() if name in names}
            selected.append(replace(item, labels=labels))
    return selected


def measure_judge_agreement(rows: Sequence[Row]) -> dict[str, Agreement]:
    """Return the agreement for each criterion on which some candidate has both kinds of label."""
    if not any(row.label_source == "judge" for row in rows):
        return {}
    # By criterion, prompt and candidate.
    human_labels: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    judge_labels: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    for row in rows:
        if row.label_source != "rule":
            labels = human_labels if is_human_labelled(row) else judge_labels
            candidate = get_prompt_key(row.prompt), get_completion_text(row.completion)
            for name, label in row.labels.items():
                labels[name, *candidate].append(label)
    keys_by_criterion = defaultdict(list)
    for key in sorted(human_labels.keys() & judge_labels.keys()):
        keys_by_criterion[key[0]].append(key)

    agreements = {}
    for name, keys in keys_by_criterion.items():
        human = np.array([np.mean(human_labels[key]) for key in keys])
        judge = np.array([np.mean(judge_labels[key]) for key in keys])
        prompt_indices = np.array([hash(key[1]) for key in keys])
        agreements[name] = compute_agreement(name, "human", human, judge, prompt_indices)
    return agreements
