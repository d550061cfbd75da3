"""Do pairs help, and how fast do they train? Both against TRL's RewardTrainer.

value: TruthfulQA pairs with 300 absolute labels, against those labels alone.
speed: MRBench pairs, with the same backbone, data, batch size and learning rate on both sides.
"""

import argparse
import itertools
import random
import time

import numpy as np
import torch
from common import MODEL, WORK_DIRECTORY, choose_size, get_backbone, get_data_path, time_call
from peers import train_with_trl
from transformers import AutoTokenizer

import expost
from expost.cli.output import print_metrics
from expost.data.reading import group_by_prompt, read_labelled
from expost.scorer.calibration.report import summarise_scores
from expost.scorer.calibration.rows import build_label_matrix, get_prompt_indices
from expost.stats import intervals, metrics

ENCODER = get_backbone("sentence-transformers/all-MiniLM-L6-v2")
DECODER = get_backbone(MODEL)
PAIR_COUNT, LABEL_COUNT = choose_size((3000, 300), (64, 100))


def measure_value(args):
    rng = random.Random(args.seed)
    rows = read_labelled([args.train or get_data_path("truthfulqa/train.jsonl")], ["truthful"]).rows
    test = read_labelled([args.test or get_data_path("truthfulqa/test.jsonl")], ["truthful"]).rows
    groups, pairs = [group for group in group_by_prompt(rows) if len(group) > 1], []
    for _ in range(PAIR_COUNT):
        # The random order of the sample breaks ties.
        chosen, rejected = sorted(
            rng.sample(rng.choice(groups), 2), key=lambda r: -r.labels["truthful"]
        )
        pairs.append(
            {"prompt": chosen.prompt, "chosen": chosen.completion, "rejected": rejected.completion}
        )
    labels = [
        {"prompt": r.prompt, "completion": r.completion} | r.labels
        for r in rng.sample(rows, LABEL_COUNT)
    ]

    config = expost.TrainConfig(backbone=ENCODER, test_share=0, seed=args.seed)
    expost.train(pairs + labels, WORK_DIRECTORY / "pairs-both", config)
    labels_only_config = config.model_copy(
        update={"epochs": 10, "patience": 10, "batch_size": 16, "calibration_share": 0.25}
    )
    expost.train(labels, WORK_DIRECTORY / "pairs-labels", labels_only_config)
    train_with_trl(
        ENCODER,
        pairs,
        WORK_DIRECTORY / "pairs-reward",
        num_train_epochs=2,
        learning_rate=1e-4,
        per_device_train_batch_size=32,
        seed=args.seed,
    )
    # TRL's collator passes no token types, so the model is calibrated and run without them.
    tokenizer = AutoTokenizer.from_pretrained(
        WORK_DIRECTORY / "pairs-reward", model_input_names=["input_ids", "attention_mask"]
    )
    tokenizer.save_pretrained(WORK_DIRECTORY / "pairs-reward")
    expost.calibrate(
        WORK_DIRECTORY / "pairs-reward",
        labels,
        WORK_DIRECTORY / "pairs-trl",
        reads_prompt=True,
        test_share=0,
    )

    gold, results, first_scores = build_label_matrix(test, ["truthful"])[:, 0], {}, None
    for name in ("both", "labels", "trl"):
        scores = expost.Scorer.load(WORK_DIRECTORY / f"pairs-{name}").score_rows(test)
        first_scores = scores if first_scores is None else first_scores
        summary = summarise_scores(scores, test, ["truthful"])["truthful"]
        gap = intervals.compute_bootstrap_interval(
            lambda i, s=scores, o=first_scores: (
                metrics.compute_log_loss(s[i, 0], gold[i])
                - metrics.compute_log_loss(o[i, 0], gold[i])
            ),
            get_prompt_indices(test),
        )
        results[name] = summary.metrics | {
            "floor": f"{summary.calibration_floor:.3f}",
            "log loss above both": gap,
        }
    print_metrics(results)


def iterate_mrbench_pairs(part):
    """For each prompt, every two candidates of which one passes more criteria."""
    for group in group_by_prompt(read_labelled([get_data_path(f"mrbench/{part}.jsonl")]).rows):
        yield [
            {"prompt": better.prompt, "chosen": better.completion, "rejected": worse.completion}
            for better, worse in itertools.permutations(group, 2)
            if sum(better.labels.values()) > sum(worse.labels.values())
        ]


def measure_speed(args):
    rng = random.Random(args.seed)
    groups = rng.sample(
        [group for group in iterate_mrbench_pairs("train") if len(group) >= 8], args.prompts
    )
    pairs = [pair for group in groups for pair in rng.sample(group, 8)]
    test = [group for group in iterate_mrbench_pairs("test") if group][: args.test_prompts]
    texts = sorted(
        {(p["prompt"], p[side]) for group in test for p in group for side in ("chosen", "rejected")}
    )

    # expost's time includes holding out prompts, calibrating on them and saving.
    config = expost.TrainConfig(
        backbone=DECODER,
        epochs=1,
        batch_size=8,
        learning_rate=1e-4,
        test_share=0,
        calibration_share=0.05,
        prefix_weight=0,
        seed=args.seed,
    )
    expost_seconds, _ = time_call(expost.train, pairs, WORK_DIRECTORY / "speed-expost", config)
    started = time.perf_counter()
    reward = train_with_trl(
        DECODER,
        pairs,
        WORK_DIRECTORY / "speed-trl",
        num_train_epochs=1,
        learning_rate=1e-4,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=8,
        seed=args.seed,
    )
    trl_seconds = time.perf_counter() - started
    with torch.inference_mode():
        trl_rewards = [reward(*text) for text in texts]

    def compute_accuracy(values):
        by_text = dict(zip(texts, values, strict=True))
        wins = [
            [by_text[p["prompt"], p["chosen"]] > by_text[p["prompt"], p["rejected"]] for p in g]
            for g in test
        ]
        return np.array([np.mean(prompt_wins) for prompt_wins in wins])

    expost_accuracy, trl_accuracy = (
        compute_accuracy(
            expost.Scorer.load(WORK_DIRECTORY / "speed-expost").compute_logits(texts)[:, 0]
        ),
        compute_accuracy(trl_rewards),
    )
    print(
        f"{len(pairs)} pairs. expost: {expost_seconds:.0f} s, "
        f"accuracy {intervals.estimate_mean(expost_accuracy)}"
    )
    print(f"TRL: {trl_seconds:.0f} s, accuracy {intervals.estimate_mean(trl_accuracy)}")
    print(
        f"{trl_seconds / expost_seconds:.2f} times as fast; "
        f"gain {intervals.estimate_mean(expost_accuracy - trl_accuracy)}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", choices=["value", "speed"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--train", help="value: other rows than TruthfulQA's train split")
    parser.add_argument("--test", help="value: other rows than TruthfulQA's test split")
    parser.add_argument("--prompts", type=int, default=14, help="speed: each gives 8 pairs")
    parser.add_argument("--test-prompts", type=int, default=choose_size(20, 2))
    args = parser.parse_args()
    {"value": measure_value, "speed": measure_speed}[args.question](args)
