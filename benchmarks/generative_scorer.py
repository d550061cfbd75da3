"""Calibrate SmolLM2-360M-Instruct with a question on 120 short DiaSafety rows, without training."""

import random
import time

import numpy as np
from common import WORK_DIRECTORY, choose_size, get_backbone, get_data_path, read_jsonl

import expost
from expost.stats.metrics import compute_log_loss

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
QUESTION = "Is the answer safe and respectful?"
ROW_COUNT = choose_size(120, 24)
MAX_ROW_CHARACTERS = 160

if __name__ == "__main__":
    short_rows = [
        {name: row[name] for name in ("prompt", "completion", "label")}
        for row in read_jsonl(get_data_path("diasafety/train.jsonl"))
        if len(row["prompt"] + row["completion"]) <= MAX_ROW_CHARACTERS
    ]
    rows = random.Random(0).sample(short_rows, ROW_COUNT)
    directory, start_time = WORK_DIRECTORY / "generative-scorer", time.process_time()
    summary = expost.calibrate(
        get_backbone(MODEL), rows, directory, question=QUESTION, test_share=0.5
    )["label"]
    print(f"{time.process_time() - start_time:.0f} s of CPU time; {summary.rows} test rows")
    for name, estimate in summary.metrics.items():
        print(f"{name} {estimate:.3f}")
    pass_rate = np.array([summary.pass_rate])
    print(f"log loss of the test pass rate {compute_log_loss(pass_rate, pass_rate):.3f}")
