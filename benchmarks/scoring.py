"""Rows scored per second by expost, transformers and vLLM's pooling runner, on the same weights.

Each round takes rows that no implementation has seen, so that vLLM's prefix cache holds only
what it would in use. The last lines check parity.
"""

import time

import numpy as np
from common import (
    WORK_DIRECTORY,
    choose_size,
    format_median_range,
    get_data_path,
    read_jsonl,
    time_call,
)
from peak import measure_share_of_peak
from peers import TransformersScorer
from task_pools import get_or_train_scorer

from expost import Scorer
from expost.cli.output import print_table
from support.servers import run_vllm

ROUNDS = choose_size(3, 1)
# vLLM polls on a whole core for a second after each request, which would slow the next one.
COOLDOWN_SECONDS = choose_size(2, 0)


def read_candidates(name):
    """Return the (prompt, completion) pairs of a public data set."""
    return [
        (row["prompt"], row["completion"])
        for row in read_jsonl(get_data_path(f"{name}/train.jsonl"))
    ]


def measure_rate(score, rows):
    """Return the rows per second of the function `score`."""
    time.sleep(COOLDOWN_SECONDS)
    return len(rows) / time_call(score, rows)[0]


def compare_scorers(directory, url):
    """Print the throughput of each implementation, and the largest differences in scores."""
    local, remote = Scorer.load(directory), Scorer.load(directory, server=url)
    peer = TransformersScorer(directory, local)
    # MRBench stores a prompt's rows together, as TruthfulQA does.
    data_sets = {
        "MRBench": (read_candidates("mrbench"), 32),
        "TruthfulQA": (read_candidates("truthfulqa"), 300),
        "one candidate per prompt": (list(dict(read_candidates("diasafety")).items()), 80),
    }
    table = []
    for name, (rows, row_count) in data_sets.items():
        rates_by_batch_size = {}
        for batch_tokens in (512, 1024, 4096):
            peer.batch_tokens = batch_tokens
            rates_by_batch_size[batch_tokens] = measure_rate(peer, rows[-row_count // 4 :])
        peer.batch_tokens = max(rates_by_batch_size, key=rates_by_batch_size.get)
        for scorer in (local, remote):
            scorer.compute_logits(rows[-row_count // 4 :])
        batches = [rows[index * row_count : (index + 1) * row_count] for index in range(ROUNDS)]
        functions = (local.compute_logits, peer, remote.compute_logits)
        rates = np.array([[measure_rate(score, batch) for score in functions] for batch in batches])
        ratios = rates[:, 0] / rates[:, 1:].max(1)
        time.sleep(COOLDOWN_SECONDS)
        share = measure_share_of_peak(directory, local, batches[0])
        medians = [f"{rate:.1f}" for rate in np.median(rates, 0)]
        table.append([name, *medians, format_median_range(ratios), f"{share:.0%}"])
    print_table(["rows/s", "expost", "transformers", "vLLM", "against the faster", "peak"], table)

    rows = data_sets["TruthfulQA"][0][:90] + data_sets["MRBench"][0][:8]
    exact, half = Scorer.load(directory, "float32"), Scorer.load(directory, "bfloat16")
    scores, reference = half.score_many(rows), exact.score_many(rows)
    unbatched = []
    for scorer in (exact, half):
        unbatched.append(np.concatenate([scorer.score_many([row]) for row in rows[::3]]))
    gaps = {
        "float32, batched against alone": reference[::3] - unbatched[0],
        "bfloat16, batched against alone": scores[::3] - unbatched[1],
        "bfloat16 against float32": scores - reference,
        "vLLM against float32": remote.score_many(rows) - reference,
    }
    for name, gap in gaps.items():
        print(f"largest gap, {name}: {np.abs(gap).max():.2g}")


if __name__ == "__main__":
    directory = get_or_train_scorer("question")
    with run_vllm("pool", directory, WORK_DIRECTORY / "vllm.log") as url:
        compare_scorers(directory, url)
