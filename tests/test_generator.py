import asyncio
import random
import sys
import threading
from unittest.mock import Mock

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from expost import Sampling, open_generator
from expost.errors import GeneratorError, InputError
from expost.generator.backends.transformers import generator
from expost.generator.backends.transformers.decode_state import (
    SharedPrefixDecodeState,
    start_decoding,
)
from expost.generator.backends.transformers.decoding import SequenceState, choose_tokens
from expost.utils.concurrency import gather_or_cancel, release_openmp_threads, run_sync
from support import tiny
from support.mock_upstream import MockUpstream
from support.servers import find_free_port, wait_until


@pytest.fixture(scope="module")
def local_generator(causal_backbone):
    return generator.TransformersGenerator(str(causal_backbone), "float32")


@pytest.fixture
def connection(request):
    upstream = MockUpstream(**getattr(request, "param", {}))
    generator = open_generator(upstream.url)
    yield upstream, generator
    run_sync(generator.close())
    upstream.stop()


def test_batched_greedy_decoding_equals_transformers(local_generator, causal_backbone):
    model, tokenizer = (
        loader.from_pretrained(causal_backbone) for loader in (AutoModelForCausalLM, AutoTokenizer)
    )
    lengths = {"question": 12, "so so so so right": 3, "well well": 8}
    results = run_sync(
        gather_or_cancel(
            local_generator.sample(prompt, 2, Sampling(temperature=0, max_tokens=length))
            for prompt, length in lengths.items()
        )
    )
    for (prompt, length), candidates in zip(lengths.items(), results, strict=True):
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        new_ids = model.generate(**inputs, max_new_tokens=length, do_sample=False)[
            0, inputs.input_ids.shape[1] :
        ]
        assert {(candidate.completion, candidate.tokens) for candidate in candidates} == {
            (tokenizer.decode(new_ids, skip_special_tokens=True), len(new_ids))
        }


@pytest.mark.parametrize("prefix", [[], [*range(10, 30)]], ids=["distinct", "common prefix"])
@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3", "smollm3", "gpt2", "mistral"])
@torch.inference_mode()
def test_cached_decoding_equals_a_full_forward_pass(tmp_path, model_type, prefix):
    changes = {"sliding_window": 6} if model_type == "mistral" else {}
    directory = tiny.save_causal_model(
        tmp_path, model_type, initializer_range=0.2, bos_token_id=1, **changes
    )
    model = AutoModelForCausalLM.from_pretrained(directory)
    rows = [prefix + suffix for suffix in ([5, 6, 7, 8], [9], [3, 4])]
    reference_model = AutoModelForCausalLM.from_pretrained(directory)
    with start_decoding(model, rows) as state:
        assert isinstance(state, SharedPrefixDecodeState) == (model_type not in ("gpt2", "mistral"))
        for row_indices in ([0, 1, 0, 2, 0], [4, 1, 3, 0], *[[0, 1, 2, 3]] * 9, [0, 3]):
            tokens = torch.randint(2, 99, [len(row_indices)])
            rows = [
                [*rows[index], token]
                for index, token in zip(row_indices, tokens.tolist(), strict=True)
            ]
            state.reorder_cache(torch.tensor(row_indices))
            state.advance(tokens, torch.ones(len(row_indices), dtype=torch.bool))
            expected = torch.stack(
                [reference_model(torch.tensor([row])).logits[0, -1] for row in rows]
            )
            torch.testing.assert_close(state.logits, expected, atol=1e-4, rtol=0)


@torch.inference_mode()
def test_the_common_prefix_of_prompts_is_read_once(causal_backbone):
    model, token_counts = AutoModelForCausalLM.from_pretrained(causal_backbone), []
    embeddings = model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, inputs: token_counts.append(inputs[0].numel()))
    prefix = [*range(10, 50)]
    with start_decoding(model, [prefix, [*prefix, 3], [*prefix, 4, 5]]):
        # The shortest prompt keeps its last token.
        assert token_counts == [39, 3 * 3]


def test_idle_openmp_threads_are_released():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.ones(10**6).sum()
    initial_thread_count = psutil.Process().num_threads()
    release_openmp_threads()
    torch.set_num_threads(threads)
    assert sys.platform != "linux" or wait_until(
        lambda: psutil.Process().num_threads() < initial_thread_count
    )


def test_candidate_i_has_seed_plus_i(local_generator):
    sampling = Sampling(seed=5, max_tokens=6)
    candidates = run_sync(local_generator.sample("question", 3, sampling))
    assert len({candidate.completion for candidate in candidates}) == 3
    assert (
        run_sync(local_generator.sample("question", 1, sampling.offset_seed(2))) == candidates[2:]
    )


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [5, 3, 2]),
        ({"temperature": 0.5}, [25, 9, 4]),
        ({"top_k": 2}, [5, 3, 0]),
        ({"top_p": 0.6}, [5, 3, 0]),
        ({"temperature": 0}, [1, 0, 0]),
    ],
)
def test_tokens_follow_the_stated_distribution(settings, weights):
    sequences = [
        SequenceState((), 1, Sampling(**settings), random.Random(seed), print)
        for seed in range(4000)
    ]
    tokens = choose_tokens(torch.tensor([[0.5, 0.3, 0.2]]).log().expand(4000, 3), sequences)
    frequencies = [tokens.count(token) / 4000 for token in range(3)]
    assert frequencies == pytest.approx([weight / sum(weights) for weight in weights], abs=0.025)


def test_closing_a_stream_stops_its_decoding(local_generator, monkeypatch):
    closed, batches, original_decode = threading.Event(), [], generator.decode

    def decode_until_closed(model, sequences, _):
        (sequence,), notify = sequences, sequences[0].on_token
        sequence.on_token = lambda sequence: (notify(sequence), closed.wait())
        original_decode(model, sequences, set())
        batches.append(len(sequence.tokens))

    async def read_one_token():
        stream = local_generator.stream("question", Sampling(max_tokens=100))
        await anext(stream)
        await stream.aclose()
        closed.set()

    monkeypatch.setattr(generator, "decode", decode_until_closed)
    asyncio.run(read_one_token())
    local_generator._worker.submit(int).result()
    assert batches == [1]


@pytest.mark.parametrize(
    ("raised", "expected"), [(RuntimeError, GeneratorError), (TypeError, TypeError)]
)
def test_only_torch_failures_become_generator_errors(
    local_generator, monkeypatch, raised, expected
):
    monkeypatch.setattr(generator, "decode", Mock(side_effect=raised))
    with pytest.raises(expected):
        run_sync(local_generator.sample("q", 1, Sampling()))


def test_transformers_generator_rejects_unsupported_requests(local_generator):
    with pytest.raises(InputError, match="can't honour tools"):
        run_sync(local_generator.sample("q", 1, Sampling(extra={"tools": [{}]})))
    with pytest.raises(InputError, match="takes 1 to 255"):
        run_sync(local_generator.sample("so " * 300, 1, Sampling()))


@pytest.mark.parametrize(
    "connection", [{}, {"honours_n": False}, {"owner": "other"}], indirect=True
)
def test_every_server_kind_returns_n_candidates(connection):
    upstream, generator = connection
    assert [
        candidate.tokens for candidate in run_sync(generator.sample("a", 3, Sampling(seed=7)))
    ] == [
        3,
        3,
        3,
    ]
    bodies = [body for body, _ in upstream.requests]
    assert all({"temperature", "top_p", "max_tokens"} <= body.keys() for body in bodies)
    assert len({body["seed"] for body in bodies}) == len(bodies)
    assert upstream.owner == "vllm" or not any("n" in body or "top_k" in body for body in bodies)


@pytest.mark.parametrize(
    "script",
    [
        "status=500",
        "raw=<html>",
        'raw={"choices": []}',
        'raw={"choices": [{"message": {}}]}',
        'raw={"choices": [{"message": {"content": 5}}]}',
    ],
)
def test_a_malformed_response_raises(connection, script):
    with pytest.raises(GeneratorError):
        run_sync(connection[1].sample(script, 1, Sampling()))


@pytest.mark.parametrize("end", ["", 'data: {"error": {"message": "out of memory"}}\n\n'])
def test_an_incomplete_stream_raises(connection, end):
    async def read_stream():
        script = 'raw=data: {"choices": [{"delta": {"content": "half"}}]}\n\n' + end
        return [candidate async for candidate in connection[1].stream(script, Sampling())]

    with pytest.raises(GeneratorError):
        run_sync(read_stream())


def test_a_refused_key_names_its_own_variable(connection):
    upstream, _ = connection
    judge = open_generator(upstream.url, key_variable="EXPOST_JUDGE_KEY")
    with pytest.raises(GeneratorError, match="Set EXPOST_JUDGE_KEY"):
        run_sync(judge.sample("status=401", 1, Sampling()))
    run_sync(judge.close())


def test_an_invalid_url_or_model_fails_on_connect(connection):
    with pytest.raises(GeneratorError, match="Is it running"):
        open_generator(f"http://127.0.0.1:{find_free_port()}/v1")
    with pytest.raises(InputError, match="must end in /v1"):
        open_generator(connection[0].url.removesuffix("/v1"))
    with pytest.raises(InputError, match="one of: mock"):
        open_generator(connection[0].url, "other")
