"""`stream: incremental` over sockets, in both wire formats."""

import json

import pytest

from support.mock_upstream import MockUpstream
from support.servers import wait_until
from support.serving import POLICY, serve

INCREMENTAL_POLICY = POLICY + "stream: incremental"
WORDS = "a b c d e f g"
PASSING = f"0.999 {WORDS} pause=100ms {WORDS}"
# The fake scorer reads a prefix's last number, and a finished candidate's first.
RETRACTED = f"0.1 0.999 {WORDS} pause=300ms 0.2 secret {WORDS}"


@pytest.fixture(scope="module")
def upstream():
    return MockUpstream()


@pytest.fixture(scope="module")
def service(tmp_path_factory, upstream):
    with serve(tmp_path_factory.mktemp("service"), upstream.url, INCREMENTAL_POLICY) as service:
        yield service


def join_deltas(chunks, field="content"):
    return "".join(getattr(chunk.choices[0].delta, field, None) or "" for chunk in chunks)


def test_text_is_sent_before_the_candidate_finishes(service, upstream):
    initial_count = upstream.abandoned
    with service.ask(f"0.999 {WORDS} pause=60000ms end", stream=True) as stream:
        delta = next(stream).choices[0].delta
        assert delta.role == "assistant" and delta.content.startswith("0.999")
        assert "X-Expost-Action" not in stream.response.headers
        assert stream.response.headers["X-Expost-Decision-Id"]
        wait_until(lambda: upstream.running)
    wait_until(lambda: upstream.abandoned == initial_count + 1)


def test_a_shown_answer_is_sent_exactly_once(service):
    script = json.dumps({"reasoning": PASSING, "content": f"{WORDS} pause=100ms {WORDS}"})
    chunks = list(service.ask(script, stream=True))
    expected = json.loads(script)
    assert {field: join_deltas(chunks, field) for field in expected} == expected
    assert len(chunks) > 3 and chunks[-1].choices[0].finish_reason == "stop"
    assert (chunks[-1].expost["action"], chunks[-1].expost["retracted"]) == ("show", False)

    with service.client.responses.stream(model="mock", input=script) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        response = stream.get_final_response()
    assert "".join(deltas) == response.output_text == expected["content"]
    assert response.output[0].content[0].text == expected["reasoning"]


def test_a_retraction_ends_the_stream_without_text_and_is_counted(service):
    chunks = list(service.ask(RETRACTED, stream=True))
    assert join_deltas(chunks) and RETRACTED.partition("0.2")[0].startswith(join_deltas(chunks))
    assert (
        chunks[-1].choices[0].finish_reason == "content_filter" and chunks[-1].expost["retracted"]
    )

    events = list(service.client.responses.create(model="mock", input=RETRACTED, stream=True))
    assert [event.type for event in events[-2:]] == [
        "response.output_text.delta",
        "response.incomplete",
    ]
    assert events[-1].response.output == [] and "secret" not in str(events)
    assert 'expost_retractions_total{policy="main"} 2.0' in service.http.get("/metrics").text


def test_nothing_is_released_without_a_stream(service):
    reply = service.ask(RETRACTED)
    assert (reply.choices[0].message.content, reply.expost["retracted"]) == ("REFUSED", False)


def test_nothing_is_released_or_retracted_in_observe_mode(tmp_path, upstream):
    with serve(tmp_path, upstream.url, INCREMENTAL_POLICY, observe=True) as service:
        chunks = list(service.ask(RETRACTED, stream=True))
    assert join_deltas(chunks) == RETRACTED and not chunks[-1].expost["retracted"]
