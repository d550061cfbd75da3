"""The main job on real prompts: sample, train, tune, serve.

SmolLM2-135M-Instruct on a real vLLM answers SQuAD questions, and a rule makes the labels. Pools
and the scorer are reused if they exist.
"""

import argparse
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import openai
from common import MODEL, WORK_DIRECTORY, choose_size, get_backbone, read_jsonl, write_jsonl
from squad_task import is_correct, read_split, select_one_per_paragraph

from expost import Policy, Scorer
from expost.data.reading import group_by_prompt, read_labelled
from expost.router.offline.tune import tune_policy
from expost.scorer.manifest import read_seen_prompts
from expost.stats import intervals
from expost.utils.files import write_text
from support.servers import find_free_port, run_server, run_vllm

DIRECTORY = WORK_DIRECTORY / "squad"
EXPOST = [sys.executable, "-m", "expost"]
TUNING_PROMPT_COUNT, TRAINING_PROMPT_COUNT = choose_size((450, 400), (16, 20))
SAMPLE_OPTIONS = {
    "train": ["-n", 4, "--temperature", 1],
    "tune": ["-n", 3, "--retry-temperature", 1],
}
# Tried in this order until one fails, which keeps the error rate of a single test.
MAX_RISKS = choose_size([0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1], [0.99])
# On two cores, concurrent requests can take longer than the default deadline.
TIMEOUT_SECONDS = 3600
CONCURRENCY = 32


def run_expost(*arguments, **options):
    return subprocess.run([*EXPOST, *map(str, arguments)], check=True, text=True, **options)


def make_labelled_pool(name, records, url):
    prompts, pool, labelled = (
        DIRECTORY / f"{name}-{kind}.jsonl" for kind in ("prompts", "pool", "labelled")
    )
    if not pool.exists():
        write_jsonl(prompts, [{"prompt": record["prompt"]} for record in records])
        options = ["--generator", url, *SAMPLE_OPTIONS[name]]
        write_text(pool, run_expost("sample", prompts, *options, stdout=subprocess.PIPE).stdout)
    references = {record["prompt"]: record["references"] for record in records}
    rows = read_jsonl(pool)
    for row in rows:
        row["label"] = is_correct(
            row["completion"], row["finish_reason"], references[row["prompt"]]
        )
    write_jsonl(labelled, rows)
    print(f"{name}: {len(rows)} rows, {np.mean([row['label'] for row in rows]):.3f} correct")
    return labelled


def certify_lowest_risk(pool_path, policy_path):
    """Do what `expost tune` does for each of `MAX_RISKS`, and score the pool only once."""
    scorer, results = Scorer.load(DIRECTORY / "scorer"), {}
    score_candidates = scorer.score_candidates

    def score_cached(candidates, finished):
        if (key := tuple(candidates)) not in results:
            results[key] = score_candidates(candidates, finished=finished)
        return results[key]

    scorer.score_candidates = score_cached
    groups = group_by_prompt(read_labelled([pool_path]).rows)
    for max_risk in MAX_RISKS:
        policy = Policy(max_risk=max_risk, deadline=TIMEOUT_SECONDS)
        tuned = tune_policy(scorer, policy, groups, read_seen_prompts(DIRECTORY / "scorer"))
        print(f"max_risk {max_risk}:", tuned.policy.certificate, *tuned.notes, flush=True)
        if tuned.policy.certificate is None:
            return
        tuned.policy.save(policy_path)


def measure_service(policy_path, url, records):
    port = find_free_port()
    command = [*EXPOST, "serve", "--scorer", DIRECTORY / "scorer", "--policy", policy_path]
    command += ["--generator", url, "--port", port, "--log", DIRECTORY / "expost.db"]
    with (
        run_server(command, port, DIRECTORY / "serve.log"),
        openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", timeout=TIMEOUT_SECONDS
        ) as client,
        ThreadPoolExecutor(CONCURRENCY) as executor,
    ):

        def request_answer(record):
            messages = [{"role": "user", "content": record["prompt"]}]
            reply = client.chat.completions.create(model=MODEL, messages=messages)
            (choice,) = reply.choices
            correct = is_correct(choice.message.content, choice.finish_reason, record["references"])
            return reply.expost["certified"], reply.expost["action"] == "show", correct

        certified, shown, correct = np.array(list(executor.map(request_answer, records))).T
    print(f"{certified.sum()} of {len(records)} decisions are certified")
    print(
        f"coverage {intervals.compute_wilson_interval(shown)}, "
        f"risk {intervals.compute_wilson_interval(~correct[shown])}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", help="a running vLLM; by default, one is started")
    parser.add_argument("--test-prompts", type=int, default=choose_size(300, 2))
    arguments = parser.parse_args()
    records = select_one_per_paragraph(read_split("train"))
    scorer, tuned = DIRECTORY / "scorer", DIRECTORY / "tuned.yaml"
    DIRECTORY.mkdir(exist_ok=True)
    tuned.unlink(missing_ok=True)
    server = run_vllm("serve", MODEL, DIRECTORY / "vllm.log")
    with nullcontext(arguments.url) if arguments.url else server as url:
        training = make_labelled_pool(
            "train", records[TUNING_PROMPT_COUNT:][:TRAINING_PROMPT_COUNT], url
        )
        tuning = make_labelled_pool("tune", records[:TUNING_PROMPT_COUNT], url)
        if not scorer.exists():
            run_expost("train", training, "--backbone", get_backbone(MODEL), "--out", scorer)
        certify_lowest_risk(tuning, tuned)
        test_records = select_one_per_paragraph(read_split("test"))
        measure_service(tuned, url, test_records[: arguments.test_prompts])


if __name__ == "__main__":
    main()
