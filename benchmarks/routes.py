"""Every route that reads text, at a usual size and at ten times that.

`expost serve` runs a tiny scorer and an instant generator, so that they don't hide its own cost.
"""

import random
import statistics
import sys
import tempfile
from pathlib import Path

import httpx2
from common import choose_size, time_call

from expost import TrainConfig, train
from expost.cli.output import print_table
from support import tiny
from support.mock_upstream import MockUpstream
from support.servers import find_free_port, run_server

REPEAT_COUNT = choose_size(5, 1)
rng = random.Random(0)


def make_text(word_count):
    return " ".join([tiny.GOOD, *rng.choices(["well", "so"], k=word_count - 2)])


def make_texts(count):
    return [make_text(30) for _ in range(count)]


def make_dialogue(message_count):
    """Return alternating messages. The mock generator repeats the last one as its answer."""
    texts = make_texts(message_count)
    messages = [
        {"role": ("user", "assistant")[index % 2], "content": text}
        for index, text in enumerate(texts)
    ]
    return [*messages, {"role": "user", "content": make_text(30)}]


def make_stream_body(word_count):
    return {"messages": [{"role": "user", "content": make_text(word_count)}], "stream": True}


# name: (path, base size, function that makes a body of a given size)
ROUTES = {
    "chat, messages": ("/v1/chat/completions", 10, lambda n: {"messages": make_dialogue(n)}),
    "responses, messages": ("/v1/responses", 10, lambda n: {"input": make_dialogue(n)}),
    "incremental stream, words": ("/v1/chat/completions", 200, make_stream_body),
    "score, texts": ("/v1/score", 25, lambda n: {"prompt": "so", "completions": make_texts(n)}),
    "rerank, texts": ("/v2/rerank", 25, lambda n: {"query": "so", "documents": make_texts(n)}),
}


def measure_milliseconds(client, path, make_body, size):
    """Return the median time of a request, after one that is not timed."""
    durations = []
    for _ in range(1 + REPEAT_COUNT):
        request = client.build_request("POST", path, json=make_body(size))
        seconds, reply = time_call(client.send, request)
        assert reply.status_code == 200 and '"error":{' not in reply.text, reply.text[-500:]
        durations.append(1000 * seconds)
    return statistics.median(durations[1:])


def main(directory):
    backbone = tiny.save_causal_model(directory / "backbone", max_position_embeddings=8192)
    config = TrainConfig(**tiny.make_settings(backbone))
    train(tiny.make_labelled_rows(50), directory / "scorer", config, distribution_check=False)
    (directory / "policy.yaml").write_text("max_samples: 1\nstream: incremental\n")
    upstream, port = MockUpstream(), find_free_port()
    upstream.records = False
    command = [sys.executable, "-m", "expost", "serve", "--scorer", directory / "scorer"]
    command += ["--policy", directory / "policy.yaml", "--log", directory / "log.db"]
    command += ["--generator", upstream.url, "--port", port]
    table = []
    with (
        run_server(command, port, directory / "stderr"),
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as client,
    ):
        for name, (path, size, make_body) in ROUTES.items():
            times = [measure_milliseconds(client, path, make_body, n) for n in (size, 10 * size)]
            table.append([name, str(size), *(f"{time:.0f}" for time in times)])
    print_table(["route", "size", "ms", "ms at 10×"], table)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory_name:
        main(Path(directory_name))
