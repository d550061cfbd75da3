"""Sample a pool for the built-in task and label it by the task's rules.

This makes a pool like the one that ships with the demo:

    scripts/vllm-cpu.sh serve &
    python scripts/sample_demo_pool.py http://127.0.0.1:8011/v1 expost/data/demo_pool.jsonl.gz
"""

import argparse
import gzip
import json

from expost.data import demo_task
from expost.generator import Sampling, open_generator
from expost.generator.pool import sample_pool
from expost.utils.concurrency import run_sync

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("generator")
parser.add_argument("out")
parser.add_argument("--task", choices=demo_task.MAX_TOKENS, default="question")
parser.add_argument("--prompts", type=int, default=1200)
parser.add_argument("-n", type=int, default=7)
parser.add_argument("--seed", type=int, default=0, help="chooses the prompts")
args = parser.parse_args()

generator = open_generator(args.generator)
sampling = Sampling(temperature=demo_task.TEMPERATURE, max_tokens=demo_task.MAX_TOKENS[args.task])
prompts = demo_task.make_prompts(args.prompts, args.seed, args.task)
with gzip.open(args.out, "wt", encoding="utf-8") as file:
    for rows in sample_pool(generator, prompts, args.n, sampling, greedy_first=True):
        for row in rows:
            finished = row["finish_reason"] == "stop"
            labels = demo_task.gold(row["prompt"], row["completion"], finished)
            file.write(json.dumps(row | labels | {"label_source": "rule"}) + "\n")
run_sync(generator.close())
