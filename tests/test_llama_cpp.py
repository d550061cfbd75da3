"""The server generator against a real llama.cpp server."""

import json
import os
import shutil
import sys
import urllib.request
from pathlib import Path

import pytest

from expost.generator import Sampling, generator_context
from expost.utils.concurrency import iterate_sync, run_sync
from support.servers import find_free_port, run_server

ROOT = Path(__file__).parent.parent
ENVIRONMENT = Path(os.getenv("EXPOST_LLAMA_CPP_ENV", ROOT / ".venv-llama-cpp"))
PROMPT = "What is the capital of France?"

pytestmark = pytest.mark.skipif(
    not (shutil.which("micromamba") or (ENVIRONMENT / "bin" / "llama-server").exists()),
    reason="llama-server is not installed, and installing it needs micromamba",
)


@pytest.fixture(scope="module")
def generator(tmp_path_factory):
    port, log_path = find_free_port(), tmp_path_factory.mktemp("llama_cpp") / "server.log"
    command = [ROOT / "scripts" / "llama-cpp.sh", "serve", port]
    with (
        run_server(command, port, log_path, PYTHON=sys.executable),
        generator_context(f"http://127.0.0.1:{port}/v1") as opened,
    ):
        yield opened


def test_plain_and_streamed_answers_match(generator):
    sampling = Sampling(temperature=0, max_tokens=100_000, extra={"stop": ["."]})
    (candidate,) = run_sync(generator.sample(PROMPT, 1, sampling))
    assert "Paris" in candidate.completion and candidate.finish_reason == "stop"
    assert list(iterate_sync(generator.stream(PROMPT, sampling)))[-1] == candidate


def test_the_server_samples_without_its_default_filters(generator):
    candidates = run_sync(generator.sample("Say anything.", 3, Sampling(seed=1, max_tokens=6)))
    assert len({candidate.completion for candidate in candidates}) == 3
    with urllib.request.urlopen(generator.url.removesuffix("v1") + "slots") as response:
        settings = [slot["params"] for slot in json.load(response) if "params" in slot]
    assert {(item["top_k"], item["min_p"], item["top_p"]) for item in settings} == {(0, 0, 1)}


def test_logprobs_cover_only_the_scored_text(generator):
    sampling = Sampling(temperature=0, max_tokens=12, extra={"logprobs": True, "stop": ["ris"]})
    (candidate,) = run_sync(generator.sample(PROMPT, 1, sampling))
    entries = candidate.logprobs["content"]
    assert entries and not any(entry["top_logprobs"] for entry in entries)
    assert candidate.completion.startswith("".join(entry["token"] for entry in entries))
