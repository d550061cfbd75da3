"""The whole job on the built-in task."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from expost.data import demo_task
from expost.data.reading import read_entries
from expost.data.records import Row
from expost.eval.frontier import Frontier, Measurement
from expost.generator import Generator, Sampling
from expost.generator.pool import sample_routing_pool
from expost.generator.temperatures import DEFAULT_RETRY_TEMPERATURE
from expost.reporting.frontier import plot_frontier
from expost.router.decision import Decision
from expost.router.offline.rows import build_gold_labels, flatten_groups
from expost.router.offline.scoring import build_pool, check_rows, score_pool_rows
from expost.router.policy.config import Costs, Policy
from expost.router.router import Router
from expost.scorer.calibration.report import Summary
from expost.scorer.scorer import Scorer
from expost.scorer.training.config import TrainConfig
from expost.scorer.training.train import train
from expost.utils.files import write_text
from expost.utils.progress import track_progress

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINING = TrainConfig(
    backbone=MODEL,
    epochs=1,
    learning_rate=5e-4,
    batch_size=24,
    contrast_weight=3,
    frozen_share=0.5,
    calibration_share=0.07,
    test_share=0.05,
)
# To save time, the demo takes every row of only this many prompts, and short rows of the others.
RANDOM_PROMPT_COUNT = 220
MAX_SELECTED_WORDS = 14
# The selection has under half of the pool's rows, so smaller batches keep the number of steps.
SELECTION_SETTINGS = {"batch_size": 10}
SAMPLING = Sampling(max_tokens=demo_task.MAX_TOKENS["question"], seed=0)
# The shipped pool's prompts come from seed 0.
PROMPT_SEED = 100
SAMPLE_COUNT = 16
PLOT_NAME = "quality-tokens.png"
# An example of changed weights is printed only if the scorer rates both answers this correct.
MIN_EXAMPLE_SCORE = 0.9

GREEDY_FIRST = Policy(weights={"correct": 1.0}, max_samples=SAMPLE_COUNT)
SAMPLED = GREEDY_FIRST.replace(first_temperature=DEFAULT_RETRY_TEMPERATURE)
GREEDY = GREEDY_FIRST.replace(max_samples=1)
BEST_OF_N = SAMPLED.replace(selection="best_of_n")
RETRY_LOOP = SAMPLED.replace(good_enough=0.5)
ROUTER = GREEDY_FIRST.replace(costs=Costs(bad=1, sample=0.02), wave=1)
REWEIGHTED = {
    criterion: GREEDY_FIRST.replace(selection="best_of_n", weights={"correct": 0.6, criterion: 0.4})
    for criterion in ("concise", "detailed")
}
CURVES = {
    "temperature 0": [GREEDY],
    "best of n": [BEST_OF_N.replace(max_samples=n) for n in (1, 2, 4, 8, 16)],
    "retry loop": [SAMPLED.replace(good_enough=score) for score in (0.05, 0.2, 0.5, 0.8, 0.95)],
    "router": [
        ROUTER.replace(costs=Costs(bad=1, sample=price)) for price in (0.2, 0.1, 0.05, 0.02, 0.01)
    ],
}


@dataclass
class DemoResults:
    """What each method achieved, and the decisions under each policy of `REWEIGHTED`."""

    measurements: dict[str, Measurement]
    reweighted: dict[str, list[Decision]]

    def find_changed_answers(self) -> list[Sequence[Decision]]:
        """Return the decisions of the prompts whose answer changes, and is likely correct."""
        return [
            decisions
            for decisions in zip(*self.reweighted.values(), strict=True)
            if decisions[0].completion != decisions[1].completion
            and min(decision.scores["correct"] for decision in decisions) >= MIN_EXAMPLE_SCORE
        ]


def get_gold_values(decisions: Sequence[Decision], criterion: str) -> np.ndarray:
    """Return the rule-made label of each decision's chosen candidate."""
    labels = []
    for decision in decisions:
        candidate = decision.drawn[decision.choice].candidate
        finished = candidate.finish_reason == "stop"
        labels.append(demo_task.gold(str(decision.prompt), str(candidate.completion), finished))
    return np.array([label[criterion] for label in labels], dtype=float)


def select_training_records() -> list[dict[str, Any]]:
    """Return the rows of the shipped pool from which a scorer learns most per token.

    Those are short candidates of one prompt, of which some are correct and some are not. They have
    `selected_by`, so only the rows of the first `RANDOM_PROMPT_COUNT` prompts calibrate and test.
    """
    records_by_prompt = defaultdict(list)
    for entry in read_entries(demo_task.POOL, report=False):
        records_by_prompt[entry.record["prompt"]].append(entry.record)
    groups = list(records_by_prompt.values())
    selected = [record for group in groups[:RANDOM_PROMPT_COUNT] for record in group]
    for group in groups[RANDOM_PROMPT_COUNT:]:
        short_records = {
            record["completion"]: record | {"selected_by": "contrast"}
            for record in group
            if len(record["completion"].split()) <= MAX_SELECTED_WORDS
        }
        if len({record["correct"] for record in short_records.values()}) == 2:
            selected += short_records.values()
    return selected


def train_scorer(directory: Path) -> Summary:
    """Train the demo's scorer on a part of the shipped pool."""
    config = TRAINING.model_copy(update=SELECTION_SETTINGS)
    return train(select_training_records(), directory, config) or {}


def compare_methods(
    scorer: Scorer, generator: Generator, prompt_count: int, output_directory: Path
) -> DemoResults:
    """Answer prompts that the scorer has never seen, and write the pool, policies and plot."""
    prompts = demo_task.make_prompts(prompt_count, PROMPT_SEED)
    groups = _sample_labelled_pool(generator, prompts, output_directory / "pool.jsonl")
    for name, policy in {"policy": ROUTER, **REWEIGHTED}.items():
        policy.save(output_directory / f"{name}.yaml")

    rows = flatten_groups(groups)
    scores = score_pool_rows(scorer, ROUTER, rows)
    labels = build_gold_labels(ROUTER, scorer.criteria, rows)
    pool = build_pool(ROUTER, groups, check_rows(ROUTER, rows, scores.result), labels)
    frontier = Frontier(pool, scorer.criteria, scorer.held_out_scores)
    curves = {name: frontier.trace(policies) for name, policies in CURVES.items()}
    plot_frontier(curves).savefig(output_directory / PLOT_NAME)
    methods = {
        "one sample": SAMPLED.replace(max_samples=1),
        "temperature 0": GREEDY,
        "retry loop": RETRY_LOOP,
        f"best of {SAMPLE_COUNT}": BEST_OF_N,
    }
    measurements = {name: frontier.measure(policy) for name, policy in methods.items()}

    live = Router(scorer, ROUTER, generator, SAMPLING).route_all(prompts)
    decisions = list(track_progress(live, "Routing", prompt_count))
    tokens = np.array([decision.tokens or 0 for decision in decisions], dtype=float)
    measurements["router, live"] = Measurement(get_gold_values(decisions, "correct"), tokens)
    reweighted = {
        name: Router(scorer, policy).decide_scored(groups, scores)
        for name, policy in REWEIGHTED.items()
    }
    return DemoResults(measurements, reweighted)


def _sample_labelled_pool(generator: Generator, prompts: list[str], path: Path) -> list[list[Row]]:
    """Sample a greedy candidate and `SAMPLE_COUNT` others for each prompt, and label them."""
    pool = sample_routing_pool(generator, prompts, 1 + SAMPLE_COUNT, SAMPLING)
    groups, lines = [], []
    for records in track_progress(pool, "Sampling", len(prompts)):
        rows = []
        for sampled in records:
            record: dict[str, Any] = sampled | {"label_source": "rule"}
            finished = record["finish_reason"] == "stop"
            labels = demo_task.gold(record["prompt"], record["completion"], finished)
            rows.append(Row(**record, labels={name: float(labels[name]) for name in labels}))
            lines.append(json.dumps(record | labels) + "\n")
        groups.append(rows)
    write_text(path, "".join(lines))
    return groups
