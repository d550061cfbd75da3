"""expost against transformers and TRL on this device, with random weights that are built here.

Prompts have about 200 tokens, and completions about 30. Every peer is reported at its fastest
batch size. Where vLLM is installed, its pooling runner is a peer for scoring.
"""

import argparse
import gc
import json
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import format_median_range, time_call
from peak import measure_share_of_peak
from peers import TransformersScorer, train_with_trl
from random_models import SHAPES, get_or_build_backbone, make_text, rng
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import AutoModelForCausalLM, AutoTokenizer

import expost
from expost.generator.pool import sample_pool
from expost.modeling.devices import choose_dtype, select_device
from expost.scorer.training.job import run_job
from expost.scorer.training.train import read_splits
from support.servers import IS_VLLM_INSTALLED, run_vllm

ROUND_COUNT, CANDIDATE_COUNT, PROMPT_WORDS, COMPLETION_WORDS = 3, 16, 200, 30
WARMUP_STEPS, TIMED_STEPS = 2, 6
DEVICE = select_device()
IS_GPU = DEVICE.type == "cuda"
PROMPT_COUNT = 64 if IS_GPU else 4
TRAINING_BATCH_SIZES = (16, 32, 64, 128) if IS_GPU else (2, 8)


class TimingFinishedError(Exception):
    """Ends a training job after its timed steps."""


def make_prompts(count):
    return [make_text(PROMPT_WORDS) for _ in range(count)]


def make_rows(prompt_count, candidate_count):
    rows = []
    for prompt in make_prompts(prompt_count):
        rows += [(prompt, make_text(COMPLETION_WORDS)) for _ in range(candidate_count)]
    return rows


def make_pairs(prompt_count, pairs_per_prompt):
    """Return pairs that are drawn from five completions per prompt."""
    pairs = []
    for prompt in make_prompts(prompt_count):
        completions = [make_text(COMPLETION_WORDS) for _ in range(5)]
        for _ in range(pairs_per_prompt):
            chosen, rejected = rng.sample(completions, 2)
            pairs.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
    return pairs


def compare_speed(make_inputs, function, peers):
    """Time `function` and `peers` (by name) on new inputs per round, after a warm-up."""
    rounds = []
    for _ in range(ROUND_COUNT + 1):
        inputs = make_inputs()
        rounds.append([time_call(side, inputs)[0] for side in (function, *peers.values())])
    seconds, *peer_seconds = np.array(rounds[1:]).T
    fastest = np.sum(peer_seconds, axis=1).argmin()
    return {
        "expost_seconds": np.median(seconds),
        "peer_seconds": np.median(peer_seconds[fastest]),
        "peer": list(peers)[fastest],
        "speedup": format_median_range(peer_seconds[fastest] / seconds),
    }


def train_with_expost(backbone, pairs, batch_size):
    config = expost.TrainConfig(
        backbone=str(backbone),
        epochs=1,
        learning_rate=1e-5,
        batch_size=batch_size,
        test_share=0,
        calibration_share=0.02,
    )
    splits = read_splits(pairs, config, None)
    # A partial batch among the timed steps would overstate the throughput.
    del splits.train[len(splits.train) // batch_size * batch_size :]
    run_job(splits, backbone.with_name("scorer"), config)


def train_with_peer(backbone, pairs, batch_size):
    settings = {"learning_rate": 1e-5, "per_device_train_batch_size": batch_size}
    train_with_trl(backbone, pairs, backbone.with_name("trl"), num_train_epochs=1, **settings)


def measure_pairs_per_second(train, batch_size):
    """Time the optimizer steps of `train(batch_size)`, without loading, warm-up and saving."""
    step_times = []

    def record_step(*_):
        if IS_GPU:
            torch.cuda.synchronize()
        step_times.append(time.perf_counter())
        if len(step_times) == WARMUP_STEPS + TIMED_STEPS:
            raise TimingFinishedError

    gc.collect()
    torch.cuda.empty_cache()
    with register_optimizer_step_post_hook(record_step), suppress(TimingFinishedError):
        train(batch_size)
    return batch_size * TIMED_STEPS / (step_times[-1] - step_times[WARMUP_STEPS - 1])


def benchmark_training(backbone):
    for pairs_per_prompt in (8, 1):
        pair_count = 2 * max(TRAINING_BATCH_SIZES) * (WARMUP_STEPS + TIMED_STEPS)
        pairs = make_pairs(pair_count // pairs_per_prompt, pairs_per_prompt)
        case, best_rates = f"{pairs_per_prompt} pairs per prompt", {}
        for name, train in {"expost": train_with_expost, "trl": train_with_peer}.items():
            rates = {}
            for batch_size in TRAINING_BATCH_SIZES:
                try:
                    rate = measure_pairs_per_second(partial(train, backbone, pairs), batch_size)
                except torch.OutOfMemoryError:
                    print(f"{name} is out of memory at batch size {batch_size}.")
                    break
                rates[batch_size] = rate
            yield {"case": case, "trainer": name, "pairs_per_second_by_batch_size": rates}
            best_rates[name] = max(rates.values())
        yield {"case": case, "speedup": best_rates["expost"] / best_rates["trl"]}


def benchmark_scoring(backbone):
    directory = backbone.with_name("scorer")
    if not directory.exists():
        train_with_expost(backbone, make_pairs(10, 8), 32)
    scorer = expost.Scorer.load(directory)
    token_counts = (16384, 65536) if IS_GPU else (1024,)
    peers = {
        f"transformers, {count} tokens a batch": TransformersScorer(directory, scorer, count)
        for count in token_counts
    }
    cases = ((PROMPT_COUNT, CANDIDATE_COUNT), (4 * PROMPT_COUNT, 1), (1, CANDIDATE_COUNT))
    with ExitStack() as stack:
        if IS_VLLM_INSTALLED:
            url = stack.enter_context(run_vllm("pool", directory, directory.with_name("vllm.log")))
            peers["vLLM"] = expost.Scorer.load(directory, server=url).compute_logits
        for sizes in cases:
            result = compare_speed(partial(make_rows, *sizes), scorer.compute_logits, peers)
            result["share_of_peak"] = measure_share_of_peak(directory, scorer, make_rows(*sizes))
            yield {"case": "{} prompts, {} candidates each".format(*sizes)} | result
    del scorer, peers
    rows = make_rows(8, 4)
    for dtype in ("float32", "bfloat16"):
        scorer = expost.Scorer.load(directory, dtype)
        separate = np.concatenate([scorer.compute_logits([row]) for row in rows])
        difference = np.abs(scorer.compute_logits(rows) - separate).max()
        yield {
            "case": f"batched against separate, {dtype}",
            "max_logit_difference": difference,
            "logit_std": separate.std(),
        }


def benchmark_sampling(backbone):
    generator, sampling = expost.open_generator(str(backbone)), expost.Sampling(max_tokens=32)
    tokenizer = AutoTokenizer.from_pretrained(backbone, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(backbone, dtype=choose_dtype("auto", DEVICE))
    model.to(DEVICE)

    def generate(batch_size, prompts):
        for start in range(0, len(prompts), batch_size):
            batch = prompts[start : start + batch_size]
            chats = [[{"role": "user", "content": prompt}] for prompt in batch]
            inputs = tokenizer.apply_chat_template(
                chats, add_generation_prompt=True, padding=True, return_tensors="pt"
            )
            options = {"top_k": 0, "num_return_sequences": CANDIDATE_COUNT, "max_new_tokens": 32}
            model.generate(**inputs.to(DEVICE), do_sample=True, **options).cpu()

    # Without grouped-query attention, transformers' cache for 32 prompts takes 35 GB.
    has_grouped_queries = model.config.num_key_value_heads < model.config.num_attention_heads
    batch_sizes = ((32, 64) if has_grouped_queries else (8, 16)) if IS_GPU else (2,)
    result = compare_speed(
        partial(make_prompts, PROMPT_COUNT),
        lambda prompts: list(sample_pool(generator, prompts, CANDIDATE_COUNT, sampling)),
        {f"transformers, {size} prompts a batch": partial(generate, size) for size in batch_sizes},
    )
    yield {"case": f"{PROMPT_COUNT} prompts, {CANDIDATE_COUNT} candidates each"} | result


def main():
    benchmarks = {
        "scoring": benchmark_scoring,
        "training": benchmark_training,
        "sampling": benchmark_sampling,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=benchmarks)
    parser.add_argument("--shape", choices=SHAPES, default="0.4b")
    parser.add_argument("--output", type=Path, help="a JSON Lines file to append each result to")
    arguments = parser.parse_args()
    context = {
        "device": torch.cuda.get_device_name() if IS_GPU else DEVICE.type,
        "torch": torch.__version__,
        "shape": arguments.shape,
        "part": arguments.part,
    }
    for result in benchmarks[arguments.part](get_or_build_backbone(arguments.shape)):
        line = json.dumps(context | result)
        print(line, flush=True)
        if arguments.output:
            with arguments.output.open("a") as file:
                print(line, file=file)


if __name__ == "__main__":
    main()
