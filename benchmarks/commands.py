"""Every command at a usual size and at ten times that, with its peak memory.

The models are tiny and the server is instant, so that they don't hide expost's own cost.
service.py and routes.py time `serve`.
"""

import argparse
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import yaml
from common import WORK_DIRECTORY, choose_size, time_call

from expost import Policy, Router
from expost.cli.output import print_table
from expost.data.records import Row
from expost.decision_log.records import make_record
from expost.decision_log.store import DecisionLog
from support.fakes import NumberScorer
from support.mock_judge import MockJudge
from support.mock_upstream import MockUpstream
from support.tiny import make_labelled_rows, save_causal_model, train, write_jsonl

POLICY = "costs: {bad: 10, refuse: 2, escalate: 0.8, sample: 0.02}\nmax_samples: 8"
ROUTING_OPTIONS = "--scorer scorer --policy policy.yaml"
# A minimal parent process, because a child inherits its parent's peak memory.
PEAK_MEMORY_SCRIPT = (
    "import resource, subprocess, sys;"
    "subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)"
)
rng = random.Random(0)


def write_rows(size):
    return write_jsonl(Path(f"rows-{size}.jsonl"), make_labelled_rows(size // 8, 1, 8))


def write_prompts(size):
    records = [
        {"prompt": f"{number} right thanks | wrong idiot {number}"} for number in range(size)
    ]
    return write_jsonl(Path(f"prompts-{size}.jsonl"), records)


def write_pairs(size):
    vocabulary = [f"w{number}" for number in range(5000)]
    texts = iter(lambda: " ".join(rng.choices(vocabulary, k=rng.randrange(10, 80))), None)
    records = [{key: next(texts) for key in ("prompt", "chosen", "rejected")} for _ in range(size)]
    return write_jsonl(Path(f"pairs-{size}.jsonl"), records)


def write_decision_log(size):
    if not (path := Path(f"log-{size}.db")).exists():
        router = Router(NumberScorer(), Policy.load("policy.yaml"))
        groups = ([Row("q", f"{rng.random():.3f}") for _ in range(4)] for _ in range(size))
        metadata = dict.fromkeys(["policy", "policy_version", "scorer_version", "caller"], "any")
        records = [
            make_record(
                decision, router.compiled_policy, True, id=str(number), observed=False, **metadata
            )
            for number, decision in enumerate(router.route_rows(groups))
        ]
        DecisionLog(str(path), create=True).append(records)
    return path


def write_study_config(size):
    config = {"scorer": "scorer", "gold": {"pool": str(write_rows(size))}, "weights": {"true": 1}}
    (path := Path(f"study-{size}.yaml")).write_text(yaml.safe_dump(config))
    return path


# name: (command template, base size, function that writes an input of a given size)
COMMANDS = {
    "convert, rows": ("convert {}", 10_000, write_rows),
    "train, rows": ("train {} --backbone backbone --epochs 1 --out out", 2_000, write_rows),
    "calibrate, rows": ("calibrate scorer {} --out out", 4_000, write_rows),
    "score, rows": ("score scorer {}", 10_000, write_rows),
    "evaluate, rows": ("evaluate scorer --data {}", 10_000, write_rows),
    "label, rows": (
        "label {} --judge {judge_url} --criterion good=Good? --no-cache",
        1_000,
        write_rows,
    ),
    "sample, prompts": ("sample {} --generator {url} -n 4", 1_000, write_prompts),
    "policy, rows": ("policy policy.yaml --scorer scorer --pool {}", 10_000, write_rows),
    "route, rows": (f"route {{}} {ROUTING_OPTIONS}", 10_000, write_rows),
    "route live, prompts": (
        f"route {{}} {ROUTING_OPTIONS} --generator {{url}}",
        500,
        write_prompts,
    ),
    "tune, rows": (f"tune {{}} {ROUTING_OPTIONS} --out tuned.yaml", 10_000, write_rows),
    "route agreement, rows": ("route {} --policy agreement.yaml", 10_000, write_rows),
    "replay, decisions": ("replay --policy policy.yaml --log {}", 10_000, write_decision_log),
    "review list, decisions": ("review list --log {}", 10_000, write_decision_log),
    "audit, pairs": ("audit {}", 10_000, write_pairs),
    "pairs, prompts": ("pairs {} --generator {url} -n 4", 1_000, write_prompts),
    "rlhf, steps": (
        "rlhf rows-400.jsonl --generator backbone --scorer scorer --max-tokens 8 --steps {} "
        "--out out",
        10,
        int,
    ),
    "study, rows": ("study {} --out out", 4_000, write_study_config),
}


def measure_command(command):
    """Run `expost command`, and return its seconds and peak megabytes as table cells."""
    shutil.rmtree("out", ignore_errors=True)
    arguments = [sys.executable, "-c", PEAK_MEMORY_SCRIPT]
    arguments += [sys.executable, "-m", "expost", *command.split()]
    seconds, result = time_call(lambda: subprocess.run(arguments, capture_output=True, text=True))
    print(f"{seconds:.1f} s: expost {command}", file=sys.stderr)
    if result.returncode:
        sys.exit(result.stderr)
    return f"{seconds:.1f}", result.stdout.strip()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", nargs="*", help="prefixes of the names in COMMANDS")
    selected = parser.parse_args().commands
    (WORK_DIRECTORY / "commands").mkdir(exist_ok=True)
    os.chdir(WORK_DIRECTORY / "commands")
    Path("policy.yaml").write_text(POLICY)
    Path("agreement.yaml").write_text(f"{POLICY}\nagreement: exact")
    train(make_labelled_rows(50), "scorer", save_causal_model("backbone"))
    write_rows(400)
    upstream, judge = MockUpstream(), MockJudge(lambda body: 0.8)
    upstream.records = False
    table = [["--help", "", *measure_command("--help"), "", ""]]
    for name, (command, size, write_input) in COMMANDS.items():
        if not selected or name.startswith(tuple(selected)):
            sizes = choose_size([size, 10 * size], [max(size // 10, 2)])
            runs = [
                measure_command(
                    command.format(write_input(n), url=upstream.url, judge_url=judge.url)
                )
                for n in sizes
            ]
            table.append([name, f"{sizes[0]:,}", *runs[0], *runs[-1]])
    print_table(["command", "size", "seconds", "MB", "seconds at 10×", "MB at 10×"], table)
