"""Scheduling of concurrent requests, in this process and on a pooling server."""

import asyncio
import threading
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from aiohttp import web

from expost.data.records import Row
from expost.errors import ScorerError
from expost.scorer.inference import model_runner, vllm_engine
from expost.scorer.inference.batcher import ScoreBatcher
from expost.scorer.inference.vllm_engine import PoolingServer
from expost.scorer.scorer import Scorer
from expost.scorer.tokenization import Window

STORED_SCORER = Path(__file__).parent / "stored" / "scorer"
BATCH_TOKENS, CHUNK_TOKENS = 64, 16


@pytest.fixture
def small_steps(monkeypatch):
    monkeypatch.setattr(model_runner, "BATCH_TOKENS", {"cpu": BATCH_TOKENS})
    monkeypatch.setattr(model_runner, "CHUNK_TOKENS", {"cpu": CHUNK_TOKENS})


class StepRecorder:
    """Records the tokens of each forward pass.

    All passes wait for `start`, and the pass `pause_index` also waits for `resume`.
    """

    def __init__(self, pause_index, faulty_token=None, is_started=True):
        self.steps, self.pause_index, self.faulty_token = [], pause_index, faulty_token
        self.start, self.paused, self.resume = (threading.Event() for _ in range(3))
        if is_started:
            self.start.set()

    @contextmanager
    def attach(self, engine):
        with engine.model.get_input_embeddings().register_forward_pre_hook(self._record):
            yield self

    def _record(self, module, inputs):
        self.start.wait(20)
        self.steps.append(inputs[0].flatten().tolist())
        if len(self.steps) == self.pause_index + 1:
            self.paused.set()
            self.resume.wait(20)
        if self.faulty_token in self.steps[-1]:
            raise RuntimeError("fault")


def start_job(engine, token, length, window_count=1):
    """Start a job whose windows differ in their first token, and otherwise repeat `token`."""
    windows = [Window([token + index] + [token] * (length - 1), 1) for index in range(window_count)]
    return asyncio.create_task(engine.infer_async(windows))


@pytest.mark.usefixtures("small_steps")
def test_a_small_job_waits_for_one_chunk_and_cancelled_jobs_are_dropped(
    scorer_directory, monkeypatch
):
    engine = Scorer.load(scorer_directory, "float32").engine

    async def run_test(recorder):
        large_jobs = [start_job(engine, token, 100, window_count=5) for token in (5, 10, 15)]
        await asyncio.sleep(0)
        recorder.start.set()
        await asyncio.to_thread(recorder.paused.wait)
        assert await engine.is_up()
        monkeypatch.setattr(model_runner, "STALL_SECONDS", 0)
        assert not await engine.is_up()
        small_job = start_job(engine, 25, 3)
        await asyncio.sleep(0)
        for job in large_jobs[1:]:
            job.cancel()
        await asyncio.wait(large_jobs[1:])
        recorder.resume.set()
        await asyncio.gather(small_job, large_jobs[0])

    # By the pass at index 7, all large jobs have had their first step, and it is a chunk.
    with StepRecorder(pause_index=7, is_started=False).attach(engine) as recorder:
        asyncio.run(run_test(recorder))
    assert recorder.steps[8] == [25] * 3
    assert {step[-1] for step in recorder.steps[:8]} >= {5, 10, 15}
    assert recorder.steps[9:] and all(max(step) < 10 for step in recorder.steps[9:])


@pytest.mark.usefixtures("small_steps")
def test_large_jobs_take_turns_in_chunks(causal_scorer_directory):
    engine = Scorer.load(causal_scorer_directory, "float32").engine

    async def run_test(recorder):
        jobs = [start_job(engine, token, 250) for token in (5, 10)]
        await asyncio.sleep(0)
        recorder.resume.set()
        await asyncio.gather(*jobs)

    with StepRecorder(pause_index=0).attach(engine) as recorder:
        asyncio.run(run_test(recorder))
    assert sum(map(len, recorder.steps)) == 500
    assert [len(step) for step in recorder.steps[3:13]] == [CHUNK_TOKENS] * 10
    assert [step[0] for step in recorder.steps[3:13]] == [5, 10] * 5


@pytest.mark.parametrize("faulty_token", [None, 12])
def test_jobs_share_batches_but_not_faults(scorer_directory, faulty_token):
    engine = Scorer.load(scorer_directory, "float32").engine
    tokens = range(10, 20)
    expected = [engine.infer([Window([token] * 4, 1)]) for token in tokens]

    async def run_test(recorder):
        first_job = start_job(engine, 5, 4)
        await asyncio.to_thread(recorder.paused.wait)
        jobs = [start_job(engine, token, 4) for token in tokens]
        await asyncio.sleep(0)
        recorder.resume.set()
        await first_job
        return await asyncio.gather(*jobs, return_exceptions=True)

    with StepRecorder(0, faulty_token).attach(engine) as recorder:
        results = asyncio.run(run_test(recorder))
    assert set(recorder.steps[1]) == set(tokens)
    for token, actual, outputs in zip(tokens, results, expected, strict=True):
        if token == faulty_token:
            assert isinstance(actual, RuntimeError)
        else:
            torch.testing.assert_close(actual, outputs, atol=1e-4, rtol=0)


@pytest.mark.usefixtures("small_steps")
def test_chunks_give_the_same_scores(scorer_directory, monkeypatch):
    scorer = Scorer.load(scorer_directory, "float32")
    completions = ["yes", "please thanks " * scorer.manifest.max_length, "no", "maybe"]
    expected = scorer.score_candidates([("question", text) for text in completions])
    monkeypatch.setattr("expost.scorer.scorer.CHUNK_CANDIDATES", 3)
    with StepRecorder(pause_index=-1).attach(scorer.engine) as recorder:
        actual = asyncio.run(ScoreBatcher(scorer).score("question", completions))
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)
    assert actual.truncated.tolist() == expected.truncated.tolist()
    assert len(recorder.steps) > 4


def test_a_model_fault_is_a_scorer_error(causal_scorer_directory):
    scorer = Scorer.load(causal_scorer_directory, "float32")
    with (
        StepRecorder(-1, scorer.manifest.template.end[0]).attach(scorer.engine),
        pytest.raises(ScorerError, match="RuntimeError"),
    ):
        asyncio.run(ScoreBatcher(scorer).score("question", ["yes"]))


@asynccontextmanager
async def serve_classify(compute_outputs):
    """Yield the address of a `/classify` server that answers with `compute_outputs(inputs)`."""

    async def classify(request):
        outputs = await compute_outputs((await request.json())["input"])
        rows = [{"index": index, "probs": row} for index, row in enumerate(outputs)]
        return web.json_response({"data": rows[::-1]})

    app = web.Application()
    app.router.add_post("/classify", classify)
    runner = web.AppRunner(app, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        async with asyncio.timeout(30):
            yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


def test_a_hung_remote_call_blocks_no_other_and_ends_with_its_request(monkeypatch):
    scorer = Scorer.load(STORED_SCORER)
    monkeypatch.setattr(vllm_engine, "PROBE_TIMEOUT_SECONDS", 20)

    async def run_test():
        entered, aborted = asyncio.Event(), asyncio.Event()

        async def hang_once(inputs):
            if not entered.is_set():
                entered.set()
                try:
                    await asyncio.Future()
                finally:
                    aborted.set()
            return [[0.0] * len(scorer.criteria)] * len(inputs)

        async with serve_classify(hang_once) as url:
            scorer.engine = PoolingServer(url, scorer.manifest)
            batcher = ScoreBatcher(scorer)
            hung = asyncio.create_task(batcher.score("question", ["first"]))
            await entered.wait()
            assert len((await batcher.score("question", ["second"])).scores) == 1
            hung.cancel()
            await aborted.wait()
            assert await batcher.is_up()
        assert not await batcher.is_up()

    asyncio.run(run_test())


def test_a_remote_scorer_scores_prefixes_in_parallel_calls(causal_scorer_directory, monkeypatch):
    local = Scorer.load(causal_scorer_directory, "float32")
    prefixes = ["right", "right thanks", "right thanks so", "wrong"] * 3
    rows = [Row("question", "right thanks so well")]
    running_count = peak_count = 0

    async def run_test():
        barrier = None

        async def run_local_model(inputs):
            nonlocal running_count, peak_count
            running_count += 1
            peak_count = max(peak_count, running_count)
            if barrier:
                await barrier.wait()
            running_count -= 1
            return local.engine.infer([Window(ids, 0) for ids in inputs]).tolist()

        async with serve_classify(run_local_model) as url:
            remote = await asyncio.to_thread(Scorer.load, causal_scorer_directory, server=url)
            assert remote.scores_prefixes
            _, (offline,) = await asyncio.to_thread(remote.score_prefixes, rows, 1)
            monkeypatch.setattr(vllm_engine, "MAX_CALL_TOKENS", 1)
            barrier = asyncio.Barrier(vllm_engine.MAX_PARALLEL_CALLS)
            cache = remote.create_cache()
            return offline, await ScoreBatcher(remote).score("question", prefixes, cache, False)

    offline, live = asyncio.run(run_test())
    expected = local.score_many([("question", text) for text in prefixes], None, [False] * 12)
    np.testing.assert_allclose(live.scores, expected, atol=1e-4)
    np.testing.assert_allclose(offline, local.score_prefixes(rows, 1)[1][0], atol=1e-4)
    assert peak_count == vllm_engine.MAX_PARALLEL_CALLS
