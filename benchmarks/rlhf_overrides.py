"""Measure what each private TRL override in expost/rlhf/trl_adapter.py saves, with SmolLM2-135M."""

import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

from common import MODEL, choose_size, format_median_range, get_backbone
from trl import RLOOTrainer

from expost import Sampling
from expost.data import demo_task
from expost.rlhf import training
from expost.rlhf.config import KlPenalty, RlhfConfig
from expost.rlhf.method import Objective
from expost.rlhf.trl_adapter import SharedPromptRlooTrainer

OVERRIDES = ("_generate_single_turn", "_get_per_token_logps_and_entropies")
CONFIG = RlhfConfig(steps=2, prompts_per_step=4, samples_per_prompt=6, dtype="float32")
SAMPLING = Sampling(temperature=0.8, max_tokens=choose_size(24, 2))


def measure_seconds(trainer_classes):
    """Train with each of `OVERRIDES` from its class; return the CPU seconds of each later step."""
    times = []

    def compute_rewards(prompts, completions):
        times.append(time.process_time())
        return [len(completion) / 100 for completion in completions]

    objective = Objective(demo_task.make_prompts(12, 0), compute_rewards, KlPenalty(0.1), SAMPLING)
    methods = {
        name: getattr(trainer_class, name)
        for name, trainer_class in zip(OVERRIDES, trainer_classes, strict=True)
    }
    with (
        patch.multiple(SharedPromptRlooTrainer, **methods),
        tempfile.TemporaryDirectory() as directory,
    ):
        training.train(get_backbone(MODEL), objective, CONFIG, Path(directory), "")
    return [end - start for start, end in pairwise(times)]


def main():
    baseline_seconds = measure_seconds([SharedPromptRlooTrainer] * 2)
    print(f"With both overrides: {format_median_range(baseline_seconds)} CPU seconds a step")
    for removed in OVERRIDES:
        classes = [
            RLOOTrainer if name == removed else SharedPromptRlooTrainer for name in OVERRIDES
        ]
        seconds = measure_seconds(classes)
        ratio = statistics.median(seconds) / statistics.median(baseline_seconds)
        print(f"Without {removed}: {format_median_range(seconds)}, {ratio:.1f} times as long")


if __name__ == "__main__":
    main()
