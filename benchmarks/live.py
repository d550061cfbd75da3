"""Answers per second and latency on a real vLLM, scoring included. Run stopping.py first.

The baseline asks for n=16 at temperature 0.8, and scores with the same scorer.
"""

import argparse
import os
import time
from functools import partial

# vLLM and the scorer share the cores, so neither's idle threads may spin for long.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")

import numpy as np
from common import MODEL, WORK_DIRECTORY, choose_size
from task_pools import get_or_train_scorer

import expost
from expost.cli.output import print_table
from expost.data import demo_task
from expost.eval.demo import BEST_OF_N, get_gold_values
from expost.router.search.base import ReleasedText
from expost.stats import intervals
from expost.utils.concurrency import map_ordered, run_sync
from support.servers import run_vllm

TIMEOUT_SECONDS = 3600
STREAMED_TOKENS = choose_size(256, 40)


async def measure_requests(router, prompts, concurrency):
    """Return the answers per second, and each request's seconds, gold value and tokens."""

    async def measure_request(prompt):
        start_time = time.perf_counter()
        decision = await router.route_async(prompt)
        (gold,) = get_gold_values([decision], "correct")
        return time.perf_counter() - start_time, gold, decision.tokens

    start_time = time.perf_counter()
    results = [result async for result in map_ordered(map(measure_request, prompts), concurrency)]
    return len(prompts) / (time.perf_counter() - start_time), *np.array(results, dtype=float).T


def compare_routers(routers, prompts, concurrency):
    # The baseline runs last, so that it is the one to gain from vLLM's prefix cache.
    results = {
        name: run_sync(measure_requests(routers[name], prompts, concurrency))
        for name in reversed(routers)
    }
    baseline_rate, _, baseline_gold, _ = results[next(iter(routers))]
    table = []
    for name in routers:
        rate, seconds, gold, tokens = results[name]
        cells = [rate, rate / baseline_rate, *np.quantile(seconds, [0.5, 0.95]), tokens.mean()]
        gap = intervals.estimate_mean(100 * (gold - baseline_gold))
        table.append([name, *(f"{cell:.2f}" for cell in cells), f"{gap:.0f}"])
    print(f"\n{len(prompts)} prompts, {concurrency} at a time")
    print_table(["", "answers/s", "ratio", "median s", "p95 s", "tokens", "gold points"], table)


async def measure_first_content(router, prompt):
    """Return whether text was released early, and the seconds until the first event."""
    start_time = time.perf_counter()
    events = router.search(prompt, can_release=True)
    event = await anext(events)
    seconds = time.perf_counter() - start_time
    await events.aclose()
    return isinstance(event, ReleasedText), seconds


def compare_streaming(create_router, prompts):
    """One greedy candidate of a forced length, under a policy that its first prefix passes."""
    sampling = expost.Sampling(max_tokens=STREAMED_TOKENS, extra={"min_tokens": STREAMED_TOKENS})
    medians = {}
    for mode in ("incremental", "buffered"):
        router = create_router(expost.Policy(max_samples=1, stream=mode), sampling=sampling)
        released, seconds = np.array(
            [run_sync(measure_first_content(router, p)) for p in prompts]
        ).T
        assert released.all() == (mode == "incremental")
        medians[mode] = round(float(np.median(seconds)), 2)
    ratio = medians["buffered"] / medians["incremental"]
    print(f"\nFirst content of {STREAMED_TOKENS} tokens, median seconds: {medians}; {ratio:.1f}×")


def compare_tuned_policies(create_router, arguments):
    task = arguments.task
    sampling = expost.Sampling(max_tokens=demo_task.MAX_TOKENS[task])
    policies = {
        "n=16": BEST_OF_N,
        "expost": expost.Policy.load(WORK_DIRECTORY / f"{task}-tuned.yaml"),
        "expost, cancelling": expost.Policy.load(WORK_DIRECTORY / f"{task}-cancelling.yaml"),
    }
    routers = {
        name: create_router(policy.replace(deadline=TIMEOUT_SECONDS), sampling=sampling)
        for name, policy in policies.items()
    }
    for router in routers.values():
        run_sync(measure_requests(router, demo_task.make_prompts(2, 9, task), 2))
    compare_routers(
        routers, demo_task.make_prompts(arguments.prompts, 3, task), arguments.concurrency
    )
    compare_routers(routers, demo_task.make_prompts(arguments.lone_prompts, 4, task), 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", default="question")
    parser.add_argument("--prompts", type=int, default=choose_size(64, 2))
    parser.add_argument("--lone-prompts", type=int, default=choose_size(20, 2))
    parser.add_argument("--streamed-prompts", type=int, default=choose_size(3, 1))
    parser.add_argument("--concurrency", type=int, default=32)
    parser.add_argument("--scorer", help="a directory; by default, the scorer of stopping.py")
    parser.add_argument("--only-streams", action="store_true", help="needs no tuned policies")
    arguments = parser.parse_args()
    task = arguments.task
    scorer = expost.Scorer.load(arguments.scorer or get_or_train_scorer(task))
    with run_vllm("serve", MODEL, WORK_DIRECTORY / "vllm.log") as url:
        generator = expost.open_generator(url)
        create_router = partial(expost.Router, scorer, generator=generator)
        if not arguments.only_streams:
            compare_tuned_policies(create_router, arguments)
        compare_streaming(
            create_router, demo_task.make_prompts(arguments.streamed_prompts, 5, task)
        )
        run_sync(generator.close())


if __name__ == "__main__":
    main()
