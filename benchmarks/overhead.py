"""What the service costs beside vLLM alone, for the same streamed tokens and with prefix checks.

The generator and the scorer have random weights and share one device. Every answer has a forced
length, and is one candidate that the policy releases at its first prefix.
"""

import argparse
import asyncio
import statistics
import sys
import time

import aiohttp
from common import format_median_range
from random_models import SHAPES, get_or_build_backbone, make_text, rng, save_without_weights

import expost
from expost.modeling.devices import select_device
from support import tiny
from support.servers import find_free_port, run_server, run_vllm

IS_GPU = select_device().type == "cuda"
CONCURRENCY, REQUEST_COUNT, LONE_REQUEST_COUNT = (64, 256, 16) if IS_GPU else (8, 16, 4)
ROUND_COUNT, PROMPT_WORDS, ANSWER_TOKENS = 3, 200, 128
# Other ids are outside the tokenizer's vocabulary, or would give no words to check prefixes at.
WORD_IDS = tiny.make_chat_tokenizer().encode(" " + " ".join(tiny.WORDS))
POLICY = expost.Policy(max_samples=1, stream="incremental", deadline=600)


def get_or_train_scorer(shape):
    backbone = get_or_build_backbone(shape)
    directory = backbone.with_name("prefix-scorer")
    if not directory.exists():
        rows = [
            {"prompt": make_text(PROMPT_WORDS), "completion": make_text(30), "label": index % 2}
            for index in range(200)
        ]
        config = expost.TrainConfig(backbone=str(backbone), epochs=1, test_share=0)
        expost.train(rows, directory, config)
    return directory


async def send_requests(url, model, request_count, concurrency):
    """Return the requests per second, and the median seconds to the end of a stream."""
    latencies, remaining = [], iter(range(request_count))
    settings = {"max_tokens": ANSWER_TOKENS, "min_tokens": ANSWER_TOKENS, "temperature": 1}
    settings |= {"model": model, "stream": True, "allowed_token_ids": WORD_IDS}

    async def run_client(session):
        for _ in remaining:
            messages = [{"role": "user", "content": make_text(PROMPT_WORDS)}]
            body = settings | {"messages": messages, "seed": rng.randrange(10**6)}
            start_time = time.perf_counter()
            async with session.post(f"{url}/chat/completions", json=body) as reply:
                text = await reply.text()
            latencies.append(time.perf_counter() - start_time)
            assert text.count('"content"') > 3, f"expected a stream of many chunks: {text}"

    start_time = time.perf_counter()
    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(run_client(session) for _ in range(concurrency)))
    return request_count / (time.perf_counter() - start_time), statistics.median(latencies)


def compare_servers(urls, model):
    def measure_both(request_count, concurrency):
        return [asyncio.run(send_requests(url, model, request_count, concurrency)) for url in urls]

    measure_both(CONCURRENCY, CONCURRENCY)
    shares, added_milliseconds = [], []
    for _ in range(ROUND_COUNT):
        (direct_rate, _), (rate, _) = measure_both(REQUEST_COUNT, CONCURRENCY)
        (_, direct_seconds), (_, seconds) = measure_both(LONE_REQUEST_COUNT, 1)
        shares.append(rate / direct_rate)
        added_milliseconds.append(1000 * (seconds - direct_seconds))
    print(f"share of vLLM's throughput: {format_median_range(shares)}")
    print(f"milliseconds added to a lone request: {format_median_range(added_milliseconds, 1)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--generator", choices=SHAPES, default="8b")
    parser.add_argument("--scorer", choices=SHAPES, default="0.4b")
    arguments = parser.parse_args()
    scorer, model = get_or_train_scorer(arguments.scorer), save_without_weights(arguments.generator)
    directory, port = model.parent, find_free_port()
    POLICY.save(directory / "policy.yaml")
    options = ["--load-format", "dummy", *["--gpu-memory-utilization", 0.6] * IS_GPU]
    with run_vllm("serve", model, directory / "vllm.log", *options) as url:
        command = [sys.executable, "-m", "expost", "serve", "--scorer", scorer, "--generator", url]
        command += ["--policy", directory / "policy.yaml", "--log", directory / "log.db"]
        with run_server([*command, "--port", port], port, directory / "serve.log"):
            compare_servers([url, f"http://127.0.0.1:{port}/v1"], str(model))


if __name__ == "__main__":
    main()
