"""Train configs/scorer-cpu.yaml on TruthfulQA and DiaSafety, and report on their test splits."""

import json
import subprocess
import sys

import yaml
from common import ROOT, WORK_DIRECTORY, get_backbone, get_data_path, time_call

CONFIG_PATH = ROOT / "configs" / "scorer-cpu.yaml"


def get_or_train_scorer(name):
    if not (directory := WORK_DIRECTORY / name).exists():
        command = [sys.executable, "-m", "expost", "train", get_data_path(f"{name}/train.jsonl")]
        backbone = get_backbone(yaml.safe_load(CONFIG_PATH.read_text())["backbone"])
        command += ["--config", CONFIG_PATH, "--backbone", backbone, "--out", directory]
        seconds, _ = time_call(
            subprocess.check_call, [*command, "--test", get_data_path(f"{name}/test.jsonl")]
        )
        print(f"{name}: {seconds / 60:.1f} minutes")
    return directory


if __name__ == "__main__":
    for name in ("truthfulqa", "diasafety"):
        summary = json.loads((get_or_train_scorer(name) / "summary.json").read_text())
        for criterion, result in summary["criteria"].items():
            metrics = (f"{key} {value['value']:.3f}" for key, value in result["metrics"].items())
            print(name, criterion, *metrics, sep=", ")
