"""The in-process scorer under long answers, many requests and one very large request.

    python benchmarks/scorer_load.py [reads] [memory] [fairness] [--layers N]

The scorer is SmolLM2-135M under an untrained head, since no measurement here depends on a score.
Token counts don't depend on `--layers` while the cache holds the tokens; times and bytes do.
"""

import argparse
import asyncio
import itertools
import random
import time

import numpy as np
import psutil
import torch
from common import MODEL, ROOT, choose_size

from expost import Scorer
from expost.modeling.devices import choose_dtype, select_device
from expost.scorer.inference.batcher import ScoreBatcher
from expost.scorer.inference.model_runner import ModelRunner
from expost.scorer.inference.precision import prepare_for_inference
from expost.scorer.manifest import Head, Manifest
from expost.scorer.model.backbone import create_backbone
from expost.stats.calibration import PrefixCalibrator

MAX_LENGTH = 8192
CHECK_INTERVAL = 16
LONG_TOKENS, REQUEST_COUNT, TIMED_COUNT = choose_size((4000, 256, 40), (64, 4, 2))
WORDS = (ROOT / "LICENSE").read_text().split()


class Workload:
    """A scorer with `layer_count` layers, a counter of the tokens that it reads, and texts."""

    def __init__(self, layer_count):
        backbone = create_backbone(MODEL, ["label"], MAX_LENGTH, torch.float32)
        model, device = backbone.network.model, select_device()
        model.base_model.layers = model.base_model.layers[:layer_count]
        prepare_for_inference(backbone.network, choose_dtype("auto", device), device)
        manifest = Manifest(
            backbone=MODEL,
            meaning="acceptability",
            criteria={"label": Head(prefix_calibrator=PrefixCalibrator())},
            template=backbone.renderer.template,
            max_length=MAX_LENGTH,
            packed=True,
        )
        self.scorer = Scorer(manifest, backbone.renderer, ModelRunner(backbone.network, MAX_LENGTH))
        self.batcher = ScoreBatcher(self.scorer)
        self.tokenizer, self.read_count = backbone.tokenizer, 0
        self._rng = random.Random(0)
        model.get_input_embeddings().register_forward_pre_hook(self._count_tokens)

    def draw_tokens(self, token_count):
        """Return the texts of `token_count` tokens of random words."""
        text = " ".join(self._rng.choices(WORDS, k=token_count))
        ids = self.tokenizer.backend_tokenizer.encode(text).ids[:token_count]
        return self.tokenizer.backend_tokenizer.decode_batch([[token] for token in ids])

    def draw_text(self, token_count):
        """Return a text of `token_count` tokens."""
        return "".join(self.draw_tokens(token_count))

    async def stream_request(self, prompt, candidates):
        """Check all `candidates` every `CHECK_INTERVAL` tokens, and then score them as finished."""
        cache = self.scorer.create_cache()

        async def stream_candidate(tokens):
            for end in range(CHECK_INTERVAL, len(tokens), CHECK_INTERVAL):
                await self.batcher.score(prompt, ["".join(tokens[:end])], cache, finished=False)
            await self.batcher.score(prompt, ["".join(tokens)], cache)

        await asyncio.gather(*map(stream_candidate, candidates))

    def _count_tokens(self, module, inputs):
        self.read_count += inputs[0].numel()


async def measure_reads(workload):
    """Count the tokens read while 16 candidates of 4,000 tokens are streamed."""
    candidates = [workload.draw_tokens(LONG_TOKENS) for _ in range(16)]
    workload.read_count = 0
    await workload.stream_request(workload.draw_text(200), candidates)
    ratio = workload.read_count / sum(map(len, candidates))
    print(f"16 candidates of {LONG_TOKENS:,} tokens: {ratio:.3f} reads per generated token")


async def measure_memory(workload):
    """Report resident memory after each of 4 rounds of 256 concurrent requests."""
    system = {"role": "system", "content": workload.draw_text(500)}
    for round_index in range(4):
        workload.read_count, requests = 0, []
        for _ in range(REQUEST_COUNT):
            prompt = [system, {"role": "user", "content": workload.draw_text(20)}]
            candidates = [workload.draw_tokens(32) for _ in range(2)]
            requests.append(workload.stream_request(prompt, candidates))
        await asyncio.gather(*requests)
        rss_mib = psutil.Process().memory_info().rss / 2**20
        print(
            f"{REQUEST_COUNT} concurrent requests, round {round_index + 1}: RSS {rss_mib:.0f} MiB, "
            f"{workload.read_count / REQUEST_COUNT:.0f} reads per request with a "
            "500-token system message"
        )


async def measure_fairness(workload):
    """Time a request of 4 short candidates, alone and beside requests of 100,000 tokens."""

    async def time_small_requests():
        durations = []
        for _ in range(TIMED_COUNT):
            prompt, completions = workload.draw_text(40), [workload.draw_text(30) for _ in range(4)]
            # Arrive at a random point of the large request's current chunk.
            await asyncio.sleep(random.uniform(0, durations[-1]) if durations else 0)
            start_time = time.perf_counter()
            await workload.batcher.score(prompt, completions)
            durations.append(time.perf_counter() - start_time)
        return 1000 * np.percentile(durations, [50, 95])

    async def repeat_large_request(texts):
        for index in itertools.count():
            await workload.batcher.score(f"Question {index}", texts)

    alone = await time_small_requests()
    long_texts = [workload.draw_text(LONG_TOKENS) for _ in range(25)]
    async with asyncio.TaskGroup() as tasks:
        large_request = tasks.create_task(repeat_large_request(long_texts))
        beside = await time_small_requests()
        large_request.cancel()
    for name, alone_ms, beside_ms in zip(["p50", "p95"], alone, beside, strict=True):
        print(
            f"small request, {name}: {alone_ms:.0f} ms alone, {beside_ms:.0f} ms beside "
            f"{25 * LONG_TOKENS:,} tokens ({beside_ms / alone_ms:.2f} times)"
        )


MEASUREMENTS = {"memory": measure_memory, "fairness": measure_fairness, "reads": measure_reads}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurements", nargs="*", choices=list(MEASUREMENTS))
    parser.add_argument("--layers", type=int, help="run only this many of the model's layers")
    arguments = parser.parse_args()
    shared_workload = Workload(arguments.layers)
    for measurement in arguments.measurements or MEASUREMENTS:
        asyncio.run(MEASUREMENTS[measurement](shared_workload))
