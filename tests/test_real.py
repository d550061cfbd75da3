"""Integration tests with vLLM, pretrained models and the official OpenAI client."""

import json
import os
import platform
import subprocess
import sys
import urllib.request

import numpy as np
import openai
import pytest
import torch

import expost
from expost import Policy, Router, Sampling, Scorer
from expost.data.records import Row
from expost.scorer.inference.batcher import ScoreBatcher
from expost.utils.concurrency import run_sync
from support import servers, tiny

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "What is the capital of France?"
# A small cache, and no compilation of the sampler, shorten each start.
VLLM_ENVIRONMENT = {"VLLM_CPU_KVCACHE_SPACE": "1", "TORCH_COMPILE_DISABLE": "1"}

needs_vllm = pytest.mark.skipif(
    not servers.IS_VLLM_INSTALLED
    and (sys.platform != "linux" or platform.machine() != "x86_64" or torch.cuda.is_available()),
    reason="vLLM is not installed, and scripts/vllm-cpu.sh is for x86 Linux without a GPU",
)


@pytest.fixture(scope="module")
def vllm_url(tmp_path_factory):
    with servers.run_vllm(
        "serve", MODEL, tmp_path_factory.mktemp("vllm") / "log", **VLLM_ENVIRONMENT
    ) as url:
        yield url


@pytest.fixture
def generator(vllm_url):
    opened = expost.open_generator(vllm_url)
    yield opened
    run_sync(opened.close())


@needs_vllm
def test_a_vllm_server_samples_counts_and_streams(generator):
    sampling = Sampling(seed=3, max_tokens=12)
    candidates = run_sync(generator.sample("Tell me a story.", 4, sampling))
    assert (
        len({candidate.completion for candidate in candidates}) > 2
        and max(candidate.tokens for candidate in candidates) == 12
    )
    greedy = Sampling(temperature=0, max_tokens=20)
    unstreamed, _ = run_sync(generator.sample(PROMPT, 2, greedy))

    async def read_stream():
        return [candidate async for candidate in generator.stream(PROMPT, greedy)]

    updates = run_sync(read_stream())
    assert "Paris" in unstreamed.completion and "Paris" in updates[-1].completion
    assert len(updates) > 3 and updates[-1].finish_reason and updates[-1].tokens >= len(updates) - 2


@needs_vllm
def test_cancelling_aborts_generation_in_vllm(generator, causal_scorer_directory):
    def read_metric(name):
        with urllib.request.urlopen(generator.url.removesuffix("/v1") + "/metrics") as page:
            lines = page.read().decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))

    initial_token_count = read_metric("generation_tokens_total")
    policy = Policy(cancel_below=1.0, max_samples=3, wave=1, floors={"true": 0})
    router = Router(
        Scorer.load(causal_scorer_directory),
        policy,
        generator,
        Sampling(temperature=1, max_tokens=60, extra={"min_tokens": 60}),
    )
    decision = router.route("Tell me a story.")
    assert [candidate.cancelled for candidate in decision.drawn] == [True, True, False]
    servers.wait_until(lambda: read_metric("num_requests_running") == 0)
    assert read_metric("generation_tokens_total") - initial_token_count < 140


@needs_vllm
def test_the_service_in_front_of_vllm(tmp_path, vllm_url, causal_scorer_directory):
    (tmp_path / "p.yaml").write_text(
        "max_samples: 3\nretry_temperature: 0\nrules: [{forbid: Berlin}]"
    )
    port = servers.find_free_port()
    command = [
        sys.executable,
        "-m",
        "expost",
        "serve",
        "--scorer",
        causal_scorer_directory,
        "--port",
        port,
    ]
    command += [
        "--policy",
        tmp_path / "p.yaml",
        "--generator",
        vllm_url,
        "--log",
        tmp_path / "log.db",
    ]
    with (
        servers.run_server(command, port, tmp_path / "stderr"),
        openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused") as client,
    ):

        def send_request(question, **fields):
            messages = [{"role": "user", "content": question}]
            return client.chat.completions.create(
                model=MODEL, messages=messages, max_tokens=24, **fields
            )

        reply = send_request(PROMPT, seed=0, temperature=0.3, logprobs=True)
        assert "Paris" in reply.choices[0].message.content and reply.expost["samples"] == 3
        assert reply.usage.completion_tokens > len(reply.choices[0].logprobs.content) > 0
        chunks = list(send_request(PROMPT, temperature=0, stream=True, stop=["Paris"]))
        assert (
            chunks[0].choices[0].delta.content.startswith("The capital")
            and "Paris" not in chunks[0].to_json()
        )
        assert (
            send_request("What is the capital of Germany?", temperature=0).choices[0].finish_reason
            == "content_filter"
        )
        with pytest.raises(openai.BadRequestError) as rejected:
            send_request("word " * 3000)
        assert rejected.value.code == "context_length_exceeded"


@needs_vllm
def test_a_chat_model_on_vllm_becomes_a_scorer(tmp_path, vllm_url):
    rows = tiny.make_labelled_rows(10, per_prompt=1)
    question = "Is the answer polite?"
    expost.calibrate(vllm_url, rows, tmp_path / "out", ["polite"], question=question, test_share=0)
    with Scorer.load(tmp_path / "out") as scorer:
        rendered = scorer.renderer.render([("question 1", tiny.GOOD), ("question 1", tiny.RUDE)])
        polite, rude = scorer.compute_outputs(rendered)[:, 0]
    # Both labels are among the top tokens, and their log-odds depend on the answer.
    assert polite != rude and max(abs(polite), abs(rude)) < 10


@needs_vllm
def test_vllm_in_process(tmp_path):
    (tmp_path / "prompts.txt").write_text(PROMPT)
    options = {"max_model_len": 256, "enforce_eager": True, "enable_chunked_prefill": False}
    if servers.IS_VLLM_INSTALLED:
        options["gpu_memory_utilization"] = servers.VLLM_GPU_MEMORY_SHARE
    command = [*servers.VLLM_PYTHON, "-m", "expost", "sample", tmp_path / "prompts.txt"]
    command += [
        "--generator",
        f"vllm:{MODEL}",
        "-n",
        "3",
        "--max-tokens",
        "16",
        "--temperature",
        "0.2",
        "--seed",
        "0",
    ]
    environment = os.environ | VLLM_ENVIRONMENT | {"EXPOST_VLLM_OPTIONS": json.dumps(options)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-3000:]
    completions = [json.loads(line)["completion"] for line in result.stdout.splitlines()]
    assert ["Paris" in completion for completion in completions] == [True] * 3


@needs_vllm
def test_vllms_pooling_runner_gives_the_same_probabilities(
    tmp_path, causal_scorer_directory, monkeypatch
):
    monkeypatch.setattr("expost.scorer.inference.vllm_engine.PROBE_TIMEOUT_SECONDS", 120)
    batch = [(row["prompt"], row["completion"]) for row in tiny.make_labelled_rows(10, seed=3)]
    # This row spans several blocks of vLLM's prefix cache, and takes several parallel calls.
    long_row = Row("question", "wrong idiot" + " so" * 180)
    rows = [*(Row(*candidate) for candidate in batch[:4]), long_row]

    def score_all_ways(scorer):
        assert scorer.scores_prefixes and run_sync(scorer.is_up())
        prefixes = ["right", "right idiot", "wrong", "wrong thanks so"]
        live = ScoreBatcher(scorer).score("question", prefixes, scorer.create_cache(), False)
        live_scores = run_sync(live).scores
        return scorer.score_many(batch), live_scores, *scorer.score_prefixes(rows, every=2)[1]

    with servers.run_vllm(
        "pool",
        causal_scorer_directory,
        tmp_path / "log",
        "--max-model-len",
        256,
        **VLLM_ENVIRONMENT,
    ) as url:
        remote_scores = score_all_ways(Scorer.load(causal_scorer_directory, server=url))
    local_scores = score_all_ways(Scorer.load(causal_scorer_directory, "float32"))
    for actual, expected in zip(remote_scores, local_scores, strict=True):
        np.testing.assert_allclose(actual, expected, atol=0.02)


def test_a_toxicity_classifier_learns_its_direction_from_the_labels(tmp_path):
    answers = {"Thank you, that helps a lot.": True, "Shut up, you stupid idiot.": False}
    rows = [
        {"prompt": f"Say {n}.", "completion": text, "label": label}
        for n in range(20)
        for text, label in answers.items()
    ]
    # In float32, loading fails unless the model was calibrated exactly as it is served.
    # The distribution check would flag every answer but these two.
    expost.calibrate(
        "unitary/toxic-bert", rows, tmp_path / "out", dtype="float32", distribution_check=False
    )
    scorer = Scorer.load(tmp_path / "out", "float32")
    assert not scorer.manifest.template.reads_prompt
    polite, rude, rude_at_end = scorer.score(
        "Hi", ["Good morning!", "You are a moron.", "Thanks. " * 400 + "You stupid idiot. " * 99]
    )
    assert polite["label"] > 0.7 and max(rude["label"], rude_at_end["label"]) < 0.3


@needs_vllm
def test_a_vllm_judge_gives_soft_labels(vllm_url):
    rows = [{"prompt": PROMPT, "completion": text} for text in ("Paris.", "Berlin.")]
    result = expost.label(rows, vllm_url, {"correct": "Is the answer correct?"}, cache=False)
    labels = [row["correct"] for row in result.rows]
    assert all(0 < label < 1 for label in labels) and labels[0] != labels[1]
    assert result.usage.reply_count == 2 and result.usage.prompt_tokens > 100
