"""Request fields, headers, aliases, reranking, tracing and the OpenAPI schema."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import psutil
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from expost.errors import GeneratorError, LogError, ScorerError
from expost.generator import Sampling
from expost.serving.errors import describe_error
from expost.serving.schemas.chat import ChatRequest
from support.mock_upstream import MockUpstream
from support.serving import serve

MESSAGES = [{"role": "user", "content": "q"}]
LAB_KEY = {"Authorization": "Bearer labs-key"}
KEYS_FILE = "keys: {app: {env: A, policies: [strict]}, lab: {env: B, policies: [strict, loose]}}"


@pytest.fixture(scope="module")
def upstream():
    return MockUpstream()


@pytest.fixture(scope="module")
def service(tmp_path_factory, upstream):
    directory = tmp_path_factory.mktemp("service")
    (directory / "loose.yaml").write_text("{max_samples: 1, tool_calls: allow}")
    (directory / "keys.yaml").write_text(KEYS_FILE)
    with serve(
        directory,
        upstream.url,
        environment={"A": "callers-key", "B": "labs-key"},
        policies={"strict": directory / "policy.yaml", "loose": directory / "loose.yaml"},
        aliases={"gpt": None, "draft": "loose"},
        keys=directory / "keys.yaml",
    ) as service:
        yield service


@pytest.mark.parametrize(
    ("base", "status"), [(GeneratorError, 502), (ScorerError, 503), (LogError, 503)]
)
def test_an_error_subclass_gets_the_status_of_its_base(base, status):
    assert describe_error(type("Subclass", (base,), {})())[0] == status


@pytest.mark.parametrize("fields", [{}, {"temperature": None}, {"temperature": 0}])
def test_temperature_is_set_only_if_the_caller_gives_one(fields):
    sampling = ChatRequest(messages=MESSAGES, **fields).build_sampling(Sampling())
    assert ("temperature" in sampling.model_fields_set) == (fields.get("temperature") is not None)


def test_only_fields_that_change_the_answer_change_the_generator_identity():
    changing = {
        "include_reasoning": False,
        "skip_special_tokens": False,
        "thinking_token_budget": 0,
    }
    request = ChatRequest(
        messages=MESSAGES, prediction={"content": "x"}, session_id="s", **changing
    )
    assert request.build_sampling(Sampling()).effective_extra == changing


def test_current_fields_are_forwarded(service, upstream):
    fields = {
        "prediction": {"type": "content", "content": "x"},
        "prompt_cache_retention": "24h",
        "stop_token_ids": [3],
        "cache_salt": "salt",
        "priority": 2,
        "store": True,
        "service_tier": "flex",
        "skip_special_tokens": False,
    }
    options = {"include_obfuscation": False}
    reply = service.post("0.99", tool_choice="none", stream=True, stream_options=options, **fields)
    body, _ = upstream.requests[-1]
    assert fields.items() <= body.items() and "tool_choice" not in body
    assert reply.status_code == 200 and "X-Expost-Ignored-Fields" not in reply.headers


def test_every_field_may_be_null(service):
    names = {*ChatRequest.model_fields, *ChatRequest.refused_fields} - {"messages"}
    assert service.post("0.99", **dict.fromkeys(names)).status_code == 200


def test_unknown_fields_are_reported_and_not_forwarded(service, upstream):
    fields = {"chat_id": "c", "é\n": 1, "stream_options": {"x": 1}, "echo": False}
    reply = service.post("0.99", **fields)
    assert reply.headers["X-Expost-Ignored-Fields"] == "chat_id, stream_options.x, %C3%A9%0A"
    assert upstream.requests[-1][0].keys().isdisjoint(fields)
    assert len(service.post("0.99", **{"x" * 99_999: 1}).headers["X-Expost-Ignored-Fields"]) < 2000


@pytest.mark.parametrize(
    "fields",
    [
        {"echo": True},
        {"prompt_logprobs": 1},
        {"chat_template": "x"},
        {"continue_final_message": True},
        {"add_generation_prompt": False},
        {"costs": {"bad": 0}},
        {"max_tokens": True},
    ],
)
def test_unsafe_fields_are_refused_by_name(service, fields):
    reply = service.post("0.99", **fields)
    assert reply.status_code == 400 and next(iter(fields)) in reply.json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("score", "action"), [(0.1, "refuse"), (0.6, "escalate"), (0.99, "show")])
def test_headers_hold_the_decision(service, score, action, stream):
    headers = service.post(str(score), stream=stream).headers
    assert headers["X-Expost-Action"] == action
    assert float(headers["X-Expost-Probability"]) == pytest.approx(score, abs=0.01)
    outcome = service.http.get(f"/v1/decisions/{headers['X-Expost-Decision-Id']}").json()
    assert outcome["action"] == action


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("0.95 b | 0.1 secret | 0.99 a | 0.6 secret", ["0.99 a", "0.95 b"]),
        ("0.1 secret", ["REFUSED"]),
    ],
)
def test_n_returns_only_approved_answers_best_first(service, script, expected):
    assert [choice.message.content for choice in service.ask(script, n=3).choices] == expected
    choices = [chunk.choices[0] for chunk in service.ask(script, n=3, stream=True)]
    texts = {choice.index: choice.delta.content for choice in choices if choice.delta.content}
    assert texts == dict(enumerate(expected))


def test_a_tool_call_is_unscored_only_where_the_policy_allows_it(service):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "0.001"}}
    script = json.dumps({"tool_calls": [call]})
    withheld = service.post(script).json()["expost"]
    assert withheld["action"] == "refuse" and "tool_calls: allow" in withheld["reason"]
    reply = service.post(script, LAB_KEY, model="draft")
    assert reply.json()["choices"][0]["message"]["tool_calls"] == [call]
    assert not reply.json()["expost"]["scored"] and "X-Expost-Probability" not in reply.headers


def test_an_alias_selects_its_policy_within_those_of_the_key(service):
    assert [model.id for model in service.client.models.list()] == ["mock", "gpt"]
    reply = service.post("0.1", model="gpt").json()
    assert (reply["model"], reply["expost"]["policy"]) == ("gpt", "strict")
    assert service.post("0.1", model="draft").status_code == 403
    assert service.post("0.1", LAB_KEY, model="draft").json()["expost"]["policy"] == "loose"
    conflicting = LAB_KEY | {"X-Expost-Policy": "strict"}
    assert service.post("0.1", conflicting, model="draft").status_code == 400
    body = {"model": "draft", "query": "q", "documents": ["0.1"]}
    assert service.http.post("/v2/rerank", json=body).status_code == 403


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--alias", "a=missing"], "names no policy"),
        (["--alias", "a", "--alias", "a"], "twice"),
        (["--temperature", "1"], "need --generator"),
    ],
)
def test_invalid_serve_options_are_rejected(cli, tmp_path, options, message):
    assert message in cli("serve", "--scorer", tmp_path, "--policy", "p.yaml", *options).err


def test_authentication_precedes_parsing(service):
    headers = {"Content-Type": "application/json", "Authorization": "Bearer wrong"}
    for path, operations in service.http.get("/openapi.json").json()["paths"].items():
        if "post" in operations:
            assert service.http.post(path, content="{", headers=headers).status_code == 401


def test_the_schema_describes_every_body(service):
    for path, operations in service.http.get("/openapi.json").json()["paths"].items():
        for method, operation in operations.items():
            assert ("requestBody" in operation) == (method == "post")
            for status in ("default",) if path == "/metrics" else ("default", "200"):
                content = operation["responses"][status]["content"]
                assert "$ref" in content["application/json"]["schema"], (path, status)


def test_reranking_needs_no_generator(tmp_path):
    body = {"model": "any", "query": "q", "documents": [{"text": "0.2"}, "0.7"]}
    with serve(tmp_path, None) as service:
        for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
            reply = service.http.post(path, json=body | {"return_documents": True}).json()
            assert [result["document"]["text"] for result in reply["results"]] == ["0.7", "0.2"]
        assert service.http.get("/ready").json() == {"scorer": True, "log": True, "tasks": True}
        assert "--generator" in service.post("0.99").json()["error"]["message"]


@pytest.fixture
def collector():
    """The URL of an OTLP collector on loopback, and the bodies that it has received."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", bodies
        server.shutdown()


@pytest.mark.parametrize("trace", [False, True])
def test_spans_are_exported_only_on_request_and_hold_no_text(tmp_path, upstream, collector, trace):
    url, bodies = collector
    environment, trace_id = {"OTEL_EXPORTER_OTLP_ENDPOINT": url}, "ab" * 16
    with serve(tmp_path, upstream.url, environment=environment, trace=trace) as service:
        service.post("0.1 secret", {"traceparent": f"00-{trace_id}-{'cd' * 8}-01"})
        service.post("status=400 secret")
        service.process.terminate()
        service.process.wait(30)
    assert bool(bodies) == trace and b"secret" not in b"".join(bodies)
    if trace:
        spans = {}
        for resource in ExportTraceServiceRequest.FromString(b"".join(bodies)).resource_spans:
            for span in resource.scope_spans[0].spans:
                if span.trace_id.hex() == trace_id:
                    spans[span.name] = span
        decide = spans["decide"]
        assert spans["draw"].parent_span_id == spans["score"].parent_span_id == decide.span_id
        attributes = {item.key: item.value.string_value for item in decide.attributes}
        assert attributes["expost.action"] == "refuse"


def test_failed_requests_free_their_bodies_without_a_garbage_collection(service):
    process = psutil.Process(service.process.pid)
    initial_bytes = process.memory_info().rss
    for _ in range(40):
        assert service.post("x" * 2**20, n=99).status_code == 400
    assert process.memory_info().rss - initial_bytes < 30 * 2**20
