"""`/v1/responses`, through OpenAI's client."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from support.mock_upstream import MockUpstream
from support.serving import serve

FUNCTION = {"name": "f", "arguments": '{"x": 0.99}'}
TOOL_CALL = {"id": "c1", "type": "function", "function": FUNCTION}
TOOL_CALL_MESSAGE = {
    "role": "assistant",
    "content": "so",
    "reasoning": "hm",
    "tool_calls": [TOOL_CALL],
}
STREAM_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


class Answer(pydantic.BaseModel):
    confidence: float


@pytest.fixture(scope="module")
def upstream():
    return MockUpstream()


@pytest.fixture(scope="module")
def service(tmp_path_factory, upstream):
    with serve(tmp_path_factory.mktemp("service"), upstream.url, keep_alive_seconds=0.2) as service:
        yield service


def test_a_shown_answer_is_a_valid_response_and_is_logged(service):
    raw = service.client.responses.with_raw_response.create(model="mock", input="0.5 no | 0.95 yes")
    response = Response.model_validate_json(raw.text)
    assert (response.output_text, response.status) == ("0.95 yes", "completed")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (7, 12)
    assert raw.headers["X-Expost-Decision-Id"] == response.id == response.expost["id"]
    assert service.http.get(f"/v1/decisions/{response.id}").json()["action"] == "show"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("score", "message"), [(0.1, "REFUSED"), (0.6, "ESCALATED")])
def test_withheld_text_never_reaches_the_client(service, score, message, stream):
    reply = service.http.post("/v1/responses", json={"input": f"{score} secret", "stream": stream})
    assert "secret" not in reply.text and message in reply.text
    assert '"incomplete_details":{"reason":"content_filter"}' in reply.text


def test_a_conversation_with_tools_becomes_a_chat_request(service, upstream):
    parameters = {"type": "object"}
    settings = {
        "model": "mock",
        "instructions": "rules",
        "tools": [{"type": "function", "name": "f", "parameters": parameters, "strict": True}],
        "tool_choice": {"type": "function", "name": "f"},
        "reasoning": {"effort": "low"},
        "max_output_tokens": 9,
        "temperature": 0.3,
    }
    question = {"role": "user", "content": json.dumps(TOOL_CALL_MESSAGE)}
    first = service.client.responses.create(input=[question], **settings)
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call"]
    output = {"type": "function_call_output", "call_id": "c1", "output": "0.99 done"}
    second = service.client.responses.create(input=[question, *first.output, output], **settings)
    assert second.output_text == "0.99 done"
    expected = {
        "messages": [
            {"role": "system", "content": "rules"},
            question,
            TOOL_CALL_MESSAGE,
            {"role": "tool", "tool_call_id": "c1", "content": "0.99 done"},
        ],
        "tools": [
            {
                "type": "function",
                "function": {"name": "f", "parameters": parameters, "strict": True},
            }
        ],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "reasoning_effort": "low",
        "max_tokens": 9,
        "temperature": 0.3,
    }
    body, _ = upstream.requests[-1]
    assert {key: body[key] for key in expected} == expected


def test_structured_output(service, upstream):
    script = json.dumps({"role": "assistant", "content": '{"confidence": 0.99}'})
    response = service.client.responses.parse(model="mock", input=script, text_format=Answer)
    assert response.output_parsed == Answer(confidence=0.99)
    sent_format = upstream.requests[-1][0]["response_format"]
    assert sent_format["json_schema"]["schema"]["required"] == ["confidence"]


def test_stream_events_are_valid_and_add_up_to_the_response(service):
    script = json.dumps(TOOL_CALL_MESSAGE)
    with service.client.responses.stream(model="mock", input=script) as stream:
        deltas = [event.delta for event in stream if event.type.endswith(".delta")]
        response = stream.get_final_response()
    assert deltas == ["hm", "so", FUNCTION["arguments"]]
    assert (response.output_text, response.output[2].call_id) == ("so", "c1")
    lines = service.http.post("/v1/responses", json={"input": script, "stream": True}).iter_lines()
    events = [STREAM_EVENT.validate_json(line[6:]) for line in lines if line.startswith("data: ")]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")


def test_a_late_fault_in_a_stream_is_an_error_event(service):
    script = "status=500 sleep=500ms"
    with pytest.raises(openai.APIError, match="generator failed"):
        list(service.client.responses.create(model="mock", input=script, stream=True))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"previous_response_id": "resp_1"}, "stored state"),
        ({"conversation": "conv_1"}, "stored state"),
        ({"background": True}, "stored state"),
        ({"prompt": {"id": "p"}}, "stored state"),
        ({"input": [{"id": "msg_1"}]}, "stored state"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"input": [{"type": []}]}, "role"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"top_logprobs": 2}, "never scored"),
        ({"temperature": 3}, "temperature"),
        ({"n": 2}, "one answer"),
    ],
)
def test_unsupported_requests_are_rejected_with_the_cause(service, fields, message):
    reply = service.http.post("/v1/responses", json={"input": "0.99"} | fields)
    assert reply.status_code == 400 and message in reply.json()["error"]["message"]


def test_nothing_is_stored_and_ignored_fields_are_reported(service):
    fields = {"store": True, "reasoning": {"summary": "auto"}, "chat_id": 1, "top_p": 0.5}
    neutral_fields = {"background": False, "previous_response_id": None, "include": []}
    reply = service.http.post("/v1/responses", json={"input": "0.99"} | fields | neutral_fields)
    assert reply.headers["X-Expost-Ignored-Fields"] == "chat_id, reasoning.summary, store"
    assert reply.json()["store"] is False
    with pytest.raises(openai.BadRequestError, match="stored state"):
        service.client.responses.retrieve(reply.json()["id"])
