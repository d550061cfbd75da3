"""The KV cache: tokens read, memory held, and scores that never depend on its state."""

import asyncio
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForSequenceClassification

from expost import Scorer
from expost.errors import InputError
from expost.scorer.inference import model_runner
from expost.scorer.inference.kv_cache import BUDGET_VARIABLE
from expost.scorer.inference.model_runner import ModelRunner
from expost.scorer.inference.page_table import PageTable
from expost.scorer.model.scorer_model import ScorerModel
from expost.scorer.tokenization import Window
from support import tiny

# 2 layers with a key and a value of 32 features, and 2 outputs, in float32.
PAGE_BYTES = 4 * (2 * 2 * 32 + 2)


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return tiny.save_causal_model(
        tmp_path_factory.mktemp("kv"),
        head="AutoModelForSequenceClassification",
        initializer_range=0.2,
        max_position_embeddings=1024,
    )


@pytest.fixture(scope="module")
def network(model_directory):
    model = AutoModelForSequenceClassification.from_pretrained(model_directory)
    return ScorerModel(model, True, None)


@pytest.fixture(scope="module")
def reference_model(model_directory):
    return AutoModelForSequenceClassification.from_pretrained(model_directory).requires_grad_(False)


def create_runner(network, capacity, max_length):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(BUDGET_VARIABLE, str(capacity * PAGE_BYTES / 2**30))
        return ModelRunner(network, max_length)


def get_kv_cache(runner):
    return runner._executor._cache


@contextmanager
def count_tokens(model):
    """Yield a list that receives the number of tokens of each forward pass."""
    counts = []
    embedding = model.get_input_embeddings()
    with embedding.register_forward_hook(lambda _, inputs, __: counts.append(inputs[0].numel())):
        yield counts


def draw_tokens(rng, count):
    return rng.integers(1, 200, count).tolist()


def compute_reference(model, windows):
    return torch.cat([model(torch.tensor([window.ids])).logits for window in windows])


def test_streamed_candidates_are_read_once(causal_scorer_directory):
    """16 candidates hold over 3,200 tokens. Checks end inside words, which are retokenized."""
    scorer = Scorer.load(causal_scorer_directory, "float32")
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(tiny.WORDS, 200)) for _ in range(16)]
    rendered = scorer.renderer.render([("question", text) for text in texts], [False] * 16)
    generated_count = sum(candidate.position for candidate in rendered)
    cache = scorer.create_cache()
    with count_tokens(scorer.engine.model) as counts:
        for end in range(100, max(map(len, texts)), 100):
            for text in texts:
                scorer.score_many([("question", text[:end])], [cache], [False])
        scorer.score_many([("question", text) for text in texts], [cache] * 16)
    assert generated_count > 3200 and not scorer.truncation_stats
    assert sum(counts) <= 1.5 * generated_count
    # The last checks cost no more than the first, which also read the prompt.
    assert max(counts[16:-1]) <= 2 * counts[0]


def test_requests_share_a_system_message_and_free_the_rest(causal_scorer_directory):
    scorer = Scorer.load(causal_scorer_directory, "float32")
    system = {"role": "system", "content": "so " * 100}
    candidates = [([system, {"role": "user", "content": word}], "right") for word in tiny.WORDS]
    window = scorer.renderer.render(candidates)[0].windows[0]
    assert window.system_length > 100
    with count_tokens(scorer.engine.model) as counts:
        for candidate in candidates:
            cache = scorer.create_cache()
            scorer.score_many([candidate], [cache])
            del cache
    assert counts[0] == len(window.ids)
    assert max(counts[1:]) <= len(window.ids) - window.system_length
    # Pages are freed at the start of the next step.
    scorer.engine.infer([window.get_prefix(1)])
    assert get_kv_cache(scorer.engine).page_table.used_page_count == window.system_length


def test_a_call_without_a_session_holds_only_its_current_step(network):
    runner = create_runner(network, capacity=100_000, max_length=1024)
    rng = np.random.default_rng(0)
    prompt = draw_tokens(rng, 700)
    windows = [Window([*prompt, index, *draw_tokens(rng, 99)], 700) for index in range(1, 60)]
    with count_tokens(network.model) as counts:
        runner.infer(windows)
    assert sum(counts) == 700 + 59 * 100
    assert get_kv_cache(runner).page_table.peak_page_count <= 800 + model_runner.BATCH_TOKENS["cpu"]


def test_memory_stays_within_the_budget_at_256_requests(network, reference_model):
    runner = create_runner(network, capacity=500, max_length=100)
    rng = np.random.default_rng(0)
    windows = [Window(draw_tokens(rng, 40), 10) for _ in range(256)]

    async def run_request(session_id):
        for length in (20, 40):
            prefix = windows[session_id].get_prefix(length)
            outputs = await runner.infer_async([prefix], [session_id])
        return outputs

    async def run_requests():
        return torch.cat(await asyncio.gather(*map(run_request, range(256))))

    expected = reference_model(torch.tensor([window.ids for window in windows])).logits
    torch.testing.assert_close(asyncio.run(run_requests()), expected, atol=1e-3, rtol=0)
    assert get_kv_cache(runner).byte_count == 500 * PAGE_BYTES


def test_long_jobs_finish_in_a_cache_that_holds_only_one(network, reference_model, monkeypatch):
    monkeypatch.setattr(model_runner, "BATCH_TOKENS", {"cpu": 16})
    monkeypatch.setattr(model_runner, "CHUNK_TOKENS", {"cpu": 16})
    runner = create_runner(network, capacity=200, max_length=200)
    rng = np.random.default_rng(0)
    windows = [Window(draw_tokens(rng, 200), 10) for _ in range(4)]

    async def run_jobs():
        async with asyncio.timeout(30):
            return await asyncio.gather(*(runner.infer_async([window]) for window in windows))

    expected = compute_reference(reference_model, windows)
    torch.testing.assert_close(torch.cat(asyncio.run(run_jobs())), expected, atol=1e-3, rtol=0)


SEQUENCES = st.lists(st.integers(1, 3), min_size=1, max_size=12)
CALLS = st.tuples(st.lists(SEQUENCES, min_size=1, max_size=4), st.integers(0, 3), st.booleans())


@settings(max_examples=25)
@given(st.lists(CALLS, max_size=6), st.integers(12, 30))
def test_eviction_and_freeing_change_no_output(network, reference_model, calls, capacity):
    runner = create_runner(network, capacity, max_length=12)
    for sequences, session_id, frees_session in calls:
        windows = [Window(ids, 1, system_length=len(ids) // 3) for ids in sequences]
        outputs = runner.infer(windows, [session_id] * len(windows) if session_id else None)
        expected = compute_reference(reference_model, windows)
        torch.testing.assert_close(outputs, expected, atol=1e-3, rtol=0)
        if frees_session:
            runner.free_session(session_id)


def test_the_least_recently_used_sequence_is_evicted():
    table = PageTable(capacity=6)
    new_counts = []
    for ids in ([1, 2, 3], [1, 4, 5], [1, 2, 3], [6, 7], [1, 2, 3], [1, 4, 5]):
        table.start_step()
        new_counts.append(table.extend("session", ids, 10)[1])
    assert new_counts == [3, 2, 0, 2, 0, 2]


@pytest.mark.parametrize(
    ("setting", "message"),
    [("lots", "expected a number"), ("inf", "expected a number"), ("1e-6", "max_length=256")],
)
def test_an_invalid_budget_is_rejected(causal_scorer_directory, monkeypatch, setting, message):
    monkeypatch.setenv(BUDGET_VARIABLE, setting)
    with pytest.raises(InputError, match=f"{BUDGET_VARIABLE}.*{message}"):
        Scorer.load(causal_scorer_directory)
