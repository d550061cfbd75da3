"""Paths, sizes and timing helpers for the benchmarks.

With EXPOST_QUICK=1, every benchmark runs on little data and on scorers of one layer. That checks
that it works, and its figures mean nothing.
"""

import gzip
import json
import os
import random
import statistics
import sys
import time
from pathlib import Path

from expost.cli import LIBRARY_SETTINGS
from expost.utils.files import write_text
from support.pretrained import save_first_layers

os.environ.update(LIBRARY_SETTINGS)
ROOT = Path(__file__).parent.parent

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IS_QUICK = os.environ.get("EXPOST_QUICK") == "1"
QUICK_PROMPT_COUNT = 80
# Models and pools are kept here, so that a second run reuses them.
WORK_DIRECTORY = Path(os.environ.get("EXPOST_WORK", ROOT / "runs"), "quick" if IS_QUICK else "")
WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)


def choose_size(full, quick):
    """Return the value of a setting in this mode."""
    return quick if IS_QUICK else full


def get_backbone(name, layer_count=None):
    """Return `name`, or the directory of its first `layer_count` layers; in quick mode, of one."""
    if not (layer_count := choose_size(layer_count, 1)):
        return name
    directory = WORK_DIRECTORY / "backbones" / f"{Path(name).name}-{layer_count}"
    return str(save_first_layers(name, layer_count, directory))


def get_data_path(name):
    """Return the path of the public data file `name`; in quick mode, of a sample of its prompts."""
    if "EXPOST_DATA" not in os.environ:
        sys.exit("Set EXPOST_DATA to the directory of public data sets (see docs/performance.md).")
    path = Path(os.environ["EXPOST_DATA"]) / name
    if not IS_QUICK:
        return path
    sample_path = WORK_DIRECTORY / "data" / name.removesuffix(".gz")
    if not sample_path.exists():
        groups = {}
        for index, record in enumerate(read_jsonl(path)):
            groups.setdefault(str(record.get("prompt", index)), []).append(record)
        sample = random.Random(0).sample([*groups.values()], min(QUICK_PROMPT_COUNT, len(groups)))
        write_jsonl(sample_path, [record for group in sample for record in group])
    return sample_path


def read_jsonl(path):
    """Return the records of a JSON Lines file, which is compressed if its name ends in .gz."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def write_jsonl(path, records):
    """Write `records` as a JSON Lines file, atomically."""
    write_text(path, "".join(json.dumps(record) + "\n" for record in records))


def time_call(function, *arguments):
    """Call `function`, and return (seconds, result)."""
    start_time = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start_time, result


def format_median_range(values, digits=2):
    """Format `values` as "median (minimum to maximum)"."""
    low, median, high = min(values), statistics.median(values), max(values)
    return f"{median:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"
