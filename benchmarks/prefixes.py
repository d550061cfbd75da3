"""Prefix scores by position: two training targets, each under two calibrators.

    python benchmarks/prefixes.py [--layers 4] [--seeds 0]

The data is the demo's shipped pool, and the backbone is the first layers of SmolLM2-135M.
"""

import argparse
import random
from pathlib import Path
from unittest.mock import patch

import numpy as np
from common import MODEL, WORK_DIRECTORY, choose_size, get_backbone

import expost
from expost.data import demo_task
from expost.data.reading import read_entries
from expost.scorer.calibration.prefixes import compute_prefix_logits
from expost.scorer.calibration.report import summarise_prefixes
from expost.scorer.calibration.rows import build_label_matrix, get_prompt_indices
from expost.scorer.tokenization import RenderedCandidate
from expost.scorer.training import losses
from expost.scorer.training.train import read_splits
from expost.stats.calibration import fit_calibrator
from expost.stats.intervals import compute_bootstrap_interval
from expost.stats.metrics import compute_log_loss

OUTPUT_DIRECTORY = WORK_DIRECTORY / "prefixes"
TARGETS = {"label": 0.0, "mixed": 0.5}


def fit_random_cut_calibrators(scorer, rows):
    """The baseline: one calibrator for all positions, fitted on one random prefix per row."""
    rng, prefixes = random.Random(0), []
    candidates = [(row.prompt, row.completion) for row in rows]
    for rendered in scorer.renderer.render(candidates, [False] * len(rows)):
        window = rendered.windows[0]
        end = rng.randint(window.start, len(window.ids))
        prefixes.append(RenderedCandidate([window.get_prefix(end)], False))
    logits, labels = scorer.compute_outputs(prefixes), build_label_matrix(rows, scorer.criteria)
    prompt_indices = get_prompt_indices(rows)
    return [
        fit_calibrator(logits[:, index], labels[:, index], prompt_indices)
        for index in range(len(scorer.criteria))
    ]


def print_difference(scores, baseline, labels, prompt_indices):
    def compute_difference(indices):
        loss = compute_log_loss(scores[indices], labels[indices])
        return loss - compute_log_loss(baseline[indices], labels[indices])

    difference = compute_bootstrap_interval(compute_difference, prompt_indices, (-np.inf, np.inf))
    print(f"  log loss {compute_log_loss(scores, labels):.4f}; minus the first arm's: {difference}")


def compare_arms(records, config):
    splits = read_splits(records, config, None)
    scores = {}
    for target, share in TARGETS.items():
        directory = OUTPUT_DIRECTORY / f"{target}-{Path(config.backbone).name}-{config.seed}"
        if not directory.exists():
            with patch.object(losses, "FINAL_SCORE_SHARE", share):
                expost.train(records, directory, config)
        scorer = expost.Scorer.load(directory)
        prefixes = compute_prefix_logits(scorer, splits.test)
        baselines = fit_random_cut_calibrators(scorer, splits.calibration)
        for index, (name, head) in enumerate(scorer.manifest.criteria.items()):
            logits = prefixes.logits[:, index]
            scores.setdefault(name, {}).update(
                {
                    f"{target} target, random cut": baselines[index](logits),
                    f"{target} target, by position": head.prefix_calibrator(
                        logits, prefixes.positions
                    ),
                }
            )

    prompt_indices = get_prompt_indices(splits.test)[prefixes.row_indices]
    for name, arms in scores.items():
        labels = build_label_matrix(splits.test, [name])[prefixes.row_indices, 0]
        for arm, arm_scores in arms.items():
            ranges = summarise_prefixes(
                arm_scores, labels, prefixes.positions, prefixes.row_indices
            )
            print(f"seed {config.seed}, {name}: {arm}")
            print("  tokens", *(f"{item.min_tokens:>2}-{item.max_tokens:<2}" for item in ranges))
            print("  AUC   ", *(f"{item.auc:.3f}" for item in ranges))
            print("  error ", *(f"{item.calibration_error:.3f}" for item in ranges))
            print_difference(arm_scores, next(iter(arms.values())), labels, prompt_indices)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    arguments = parser.parse_args()
    records = [entry.record for entry in read_entries(demo_task.POOL) if not entry.item.greedy]
    for seed in arguments.seeds:
        config = expost.TrainConfig(
            backbone=get_backbone(MODEL, arguments.layers),
            epochs=1,
            learning_rate=5e-4,
            batch_size=24,
            contrast_weight=3,
            calibration_share=0.1,
            test_share=0.25,
            seed=seed,
        )
        compare_arms(records[: choose_size(None, 600)], config)


if __name__ == "__main__":
    main()
