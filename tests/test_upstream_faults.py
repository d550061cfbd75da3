"""Retries, aborted candidates, stream faults and server dialects, over loopback."""

import asyncio
import json
import sys
import time
from contextlib import ExitStack
from email.utils import formatdate
from unittest.mock import Mock

import pytest
from aiohttp import web

from expost.errors import GeneratorError, RejectedError
from expost.generator import Sampling, generator_context, open_generator
from expost.generator.backends import vllm_engine
from expost.generator.backends.openai import liveness, retries, server
from expost.generator.base import request_deadline
from expost.serving.schemas.chat import ChatRequest
from expost.utils.concurrency import run_sync
from support.mock_upstream import MockUpstream

DISCONNECT = "disconnect"


class QueuedUpstream(MockUpstream):
    """Sends `responses` in order, then "ok". A list is a stream of events."""

    def __init__(self, responses, owner):
        self.responses, self.bodies = list(responses), []
        super().__init__(owner)

    async def _chat(self, request):
        self.bodies.append(await request.json())
        default = [make_event("stop", content="ok")]
        if not self.bodies[-1].get("stream"):
            default = make_reply("stop")
        response = self.responses.pop(0) if self.responses else default
        if not isinstance(response, list):
            return response
        stream = web.StreamResponse()
        await stream.prepare(request)
        for event in response:
            if event == DISCONNECT:
                request.transport.close()
                break
            await stream.write(f"data: {json.dumps(event)}\n\n".encode())
        return stream


def make_event(finish_reason=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish_reason}]}


def make_reply(*reasons):
    choices = [{"message": {"content": "ok"}, "finish_reason": reason} for reason in reasons]
    return web.json_response({"choices": choices})


@pytest.fixture
def connect(monkeypatch):
    monkeypatch.setattr(retries, "LIVE_DELAYS", [0] * len(retries.LIVE_DELAYS))
    monkeypatch.setattr(retries, "BATCH_DELAYS", [0] * len(retries.BATCH_DELAYS))
    opened = []

    def start_upstream(*responses, owner="vllm"):
        upstream = QueuedUpstream(responses, owner)
        opened.append((upstream, open_generator(upstream.url)))
        return opened[-1][1], upstream.bodies

    yield start_upstream
    for upstream, generator in opened:
        run_sync(generator.close())
        upstream.stop()


def draw_candidate(generator, streamed=False, timeout=None, sampling=None):
    async def send_request():
        request_deadline.set(timeout and asyncio.get_running_loop().time() + timeout)
        if streamed:
            return [item async for item in generator.stream("q", sampling or Sampling())][-1]
        return (await generator.sample("q", 1, sampling or Sampling()))[0]

    return run_sync(send_request())


@pytest.mark.parametrize("streamed", [False, True])
def test_transient_failures_are_retried(connect, streamed):
    failures = [web.Response(status=status) for status in (429, 502, 503, 504)]
    generator, bodies = connect(*failures, [DISCONNECT])
    assert draw_candidate(generator, streamed).completion == "ok"
    assert len(bodies) == 6


@pytest.mark.parametrize(
    ("status", "retry_after", "timeout", "attempt_count"),
    [(503, "", 60, 4), (503, "", None, 12), (429, "90", 60, 1), (500, "", None, 1)],
)
def test_retries_are_bounded(connect, status, retry_after, timeout, attempt_count):
    headers = {"Retry-After": retry_after}
    generator, bodies = connect(*(web.Response(status=status, headers=headers) for _ in range(20)))
    with pytest.raises(GeneratorError, match=str(status)):
        draw_candidate(generator, timeout=timeout)
    assert len(bodies) == attempt_count


def test_backoff_waits_for_retry_after(monkeypatch):
    delays = []

    async def record_delay(delay):
        delays.append(delay)

    monkeypatch.setattr(time, "time", lambda: 1000)
    monkeypatch.setattr(asyncio, "sleep", record_delay)
    for value in ("7", formatdate(1007, usegmt=True)):
        error = retries.TransientError("", retries.parse_retry_after({"Retry-After": value}))
        asyncio.run(retries.Backoff().wait_or_raise(error))
    assert delays == pytest.approx([7.25, 7.25], abs=0.25)


@pytest.mark.parametrize(
    ("redraws", "expected"), [(["stop"], "stop"), (["abort", "error"], "abort"), ([500], "abort")]
)
def test_an_aborted_choice_is_redrawn_and_the_others_are_kept(connect, redraws, expected):
    replies = [web.Response(status=500) if item == 500 else make_reply(item) for item in redraws]
    generator, bodies = connect(make_reply("stop", "abort", "length"), *replies)
    candidates = run_sync(generator.sample("q", 3, Sampling(seed=10)))
    assert [candidate.finish_reason for candidate in candidates] == ["stop", expected, "length"]
    assert [body["seed"] for body in bodies] == [10] + [11] * len(redraws)


@pytest.mark.parametrize("last_event", [make_event("abort"), {"error": {"code": 503}}, DISCONNECT])
def test_an_interrupted_stream_is_aborted(connect, last_event):
    generator, _ = connect([make_event(content="half"), last_event])
    assert draw_candidate(generator, streamed=True).finish_reason == "abort"


def test_list_deltas_and_long_lines_are_assembled(connect):
    first = {"index": 0, "id": "c1", "function": {"name": "f", "arguments": "{"}}
    events = [
        make_event(content=[{"type": "thinking", "thinking": [{"type": "text", "text": "Re"}]}]),
        make_event(reasoning="call", provider_specific_fields={"note": "x"}),
        make_event(content=[{"type": "text", "text": "a" * 2**21}], tool_calls=[first]),
        make_event("tool_calls", tool_calls=[{"index": 0, "function": {"arguments": "}"}}]),
    ]
    (message,) = draw_candidate(connect(events)[0], streamed=True).completion
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    assert len(message.pop("content")) == 2**21
    assert message == {"role": "assistant", "reasoning": "Recall", "tool_calls": [call]}


@pytest.mark.parametrize("streamed", [False, True])
def test_a_rejected_token_limit_is_renamed_or_removed(connect, streamed):
    generator, bodies = connect(
        web.Response(status=400, text="Unsupported. Use 'max_completion_tokens' instead."),
        web.Response(status=400, text="max_completion_tokens is too large: 512"),
    )
    for _ in range(2):
        draw_candidate(generator, streamed)
    limits = [(body.get("max_tokens"), body.get("max_completion_tokens")) for body in bodies]
    assert limits == [(512, None), (None, 512), (None, None), (None, 512)]


def test_other_rejections_keep_the_token_limit(connect):
    text = "min_tokens must be less than or equal to max_tokens=512, got 600."
    with pytest.raises(RejectedError):
        draw_candidate(connect(web.Response(status=400, text=text))[0])


@pytest.mark.parametrize(
    ("owner", "expected"),
    [
        ("vllm", {"top_k": 0, "presence_penalty": 0, "frequency_penalty": 0, "top_logprobs": 0}),
        ("sglang", {"top_k": -1, "min_p": 0, "repetition_penalty": 1}),
        ("llamacpp", {"top_k": 0, "min_p": 0, "repeat_penalty": 1}),
        ("openai", {"top_k": None, "min_p": None, "presence_penalty": None, "seed": None}),
    ],
)
def test_each_server_gets_its_neutral_values(connect, owner, expected):
    generator, bodies = connect(owner=owner)
    draw_candidate(generator, sampling=Sampling(extra={"logprobs": True}))
    assert {field: bodies[0].get(field) for field in expected} == expected
    assert generator.supports_batch(Sampling()) == (owner == "vllm")
    assert not generator.supports_batch(Sampling(temperature=0))


def test_explicit_neutral_values_are_forwarded(connect):
    fields = {"top_k": 0, "min_p": 0, "presence_penalty": 0, "frequency_penalty": 0}
    request = ChatRequest(messages=[{"role": "user", "content": "q"}], **fields)
    generator, bodies = connect(owner="proxy")
    draw_candidate(generator, sampling=request.build_sampling(Sampling()))
    assert fields.items() <= bodies[0].items()


def test_unseeded_sglang_requests_get_distinct_seeds(connect):
    generator, bodies = connect(owner="sglang")
    run_sync(generator.sample("q", 3, Sampling()))
    assert len({body["seed"] for body in bodies}) == 3


@pytest.mark.parametrize("reason", ["abort", "error", None])
def test_the_vllm_engine_redraws_and_marks_aborted_candidates(monkeypatch, reason):
    async def generate_updates(*_):
        yield Mock(outputs=[Mock(text="half", token_ids=[1], finish_reason=reason)])

    vllm = Mock()
    engine = vllm.AsyncLLM.from_engine_args.return_value
    engine.generate.side_effect = generate_updates
    for module in ("vllm", "vllm.inputs", "vllm.v1.engine.async_llm", "vllm.v1.engine.exceptions"):
        monkeypatch.setitem(sys.modules, module, vllm)
    monkeypatch.setattr(vllm_engine, "encode_prompt", lambda *_: ([1], 8))
    assert draw_candidate(vllm_engine.VllmGenerator("model")).finish_reason == "abort"
    assert engine.generate.call_count == 3


class StalledUpstream(MockUpstream):
    """Holds its reply until the model list has been requested `probe_count` times."""

    def __init__(self, probe_count, lists_models):
        self.remaining_probes, self.lists_models = probe_count, lists_models
        self.is_generating, self.released = False, asyncio.Event()
        super().__init__()

    async def _models(self, request):
        if self.is_generating:
            self.remaining_probes -= 1
            if not self.lists_models:
                await self.released.wait()
            if self.remaining_probes == 0:
                self.released.set()
        return await super()._models(request)

    async def _chat(self, request):
        self.is_generating = True
        await self.released.wait()
        return await super()._chat(request)


@pytest.fixture
def connect_stalled(monkeypatch):
    monkeypatch.setattr(liveness, "SILENCE_TIMEOUT_SECONDS", 0.02)
    with ExitStack() as stack:

        def start_upstream(probe_count, lists_models=True):
            upstream = StalledUpstream(probe_count, lists_models)
            stack.callback(upstream.stop)
            return stack.enter_context(generator_context(upstream.url))

        yield start_upstream


def test_a_batch_job_waits_for_a_slow_server_that_lists_its_models(connect_stalled):
    assert draw_candidate(connect_stalled(probe_count=3)).completion == "q"


def test_a_batch_job_fails_when_the_server_is_unresponsive(connect_stalled, monkeypatch):
    generator = connect_stalled(probe_count=3, lists_models=False)
    monkeypatch.setattr(server, "MODEL_LIST_TIMEOUT_SECONDS", 0.05)
    with pytest.raises(GeneratorError, match="does not list its models"):
        draw_candidate(generator)


def test_a_batch_job_fails_when_a_responsive_server_never_replies(connect_stalled, monkeypatch):
    monkeypatch.setattr(liveness, "REPLY_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(GeneratorError, match="although it is responsive"):
        draw_candidate(connect_stalled(probe_count=-1))
