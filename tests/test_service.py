"""The service over sockets, with a fake scorer and a mock generator."""

import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPConnection

import httpx2
import openai
import pytest

from support.mock_upstream import MockUpstream
from support.servers import wait_until
from support.serving import KEYS, POLICY, serve

TOOL_CALL = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"x": 0.99}'}}
TOOL_CALL_MESSAGE = json.dumps(
    {"role": "assistant", "content": None, "reasoning": "hm", "tool_calls": [TOOL_CALL]}
)


@pytest.fixture(scope="module")
def upstream():
    return MockUpstream()


@pytest.fixture(scope="module")
def service(tmp_path_factory, upstream):
    environment = KEYS | {"EXPOST_GENERATOR_KEY": "upstreams-key"}
    directory = tmp_path_factory.mktemp("service")
    settings = {"keep_alive_seconds": 0.2, "max_body_bytes": 50_000}
    with serve(directory, upstream.url, environment=environment, **settings) as service:
        yield service


def test_the_best_candidate_is_shown_and_all_are_counted(service):
    reply = service.ask("0.5 withheld | 0.95 fine")
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (
        "0.95 fine",
        "stop",
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (7, 12)
    assert (reply.expost["action"], reply.expost["scores"]) == ("show", {"label": 0.95})
    assert "withheld" not in reply.to_json()
    assert [model.id for model in service.client.models.list()] == [
        service.client.models.retrieve("mock").id
    ]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("script", "message"), [("0.1 secret", "REFUSED"), ("0.6 secret", "ESCALATED")]
)
def test_withheld_text_never_reaches_the_client(service, script, message, stream):
    reply = service.post(script, stream=stream)
    assert reply.status_code == 200 and "secret" not in reply.text
    assert message in reply.text and '"finish_reason":"content_filter"' in reply.text


def test_conversations_tools_and_sampling_pass_through(service, upstream):
    fields = {
        "messages": [
            {"role": "system", "content": [{"type": "text", "text": "rules"}]},
            {"role": "assistant", "content": None, "tool_calls": [TOOL_CALL]},
            {"role": "tool", "tool_call_id": "c1", "content": TOOL_CALL_MESSAGE},
        ],
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "tool_choice": "auto",
        "response_format": {"type": "json_object"},
        "temperature": 0.3,
        "top_p": 0.8,
        "max_tokens": 9,
        "seed": 4,
        "stop": ["x"],
        "presence_penalty": 1,
    }
    (choice,) = service.client.chat.completions.create(model="mock", **fields).choices
    body, headers = upstream.requests[-1]
    assert {key: body[key] for key in fields} == fields
    assert headers["Authorization"] == "Bearer upstreams-key" and "callers-key" not in str(headers)
    assert (choice.message.tool_calls[0].to_dict(), choice.message.reasoning) == (TOOL_CALL, "hm")
    assert choice.finish_reason == "tool_calls"
    assert (
        service.ask(TOOL_CALL_MESSAGE.replace("0.99", "0.01")).choices[0].message.tool_calls is None
    )


def test_a_stream_sends_keep_alives_then_the_approved_answer(service):
    assert service.post("0.99 sleep=700ms", stream=True).text.startswith(": keep-alive\n\n")
    messages = [{"role": "user", "content": TOOL_CALL_MESSAGE}]
    options = {"include_usage": True}
    with service.client.chat.completions.stream(
        model="mock", messages=messages, stream_options=options, temperature=1
    ) as stream:
        reply = stream.get_final_completion()
    assert reply.choices[0].message.tool_calls[0].function.arguments == '{"x": 0.99}'
    assert reply.usage.completion_tokens == 12


def test_a_late_fault_in_a_stream_is_an_error_event(service):
    with pytest.raises(openai.APIError, match="generator failed"):
        list(service.ask("status=500 sleep=500ms", stream=True))


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"n": 5}, 400),
        ({"top_logprobs": 3}, 400),
        ({"audio": {}}, 400),
        ({"max_samples": 99}, 400),
        ({"temperature": -1}, 400),
        ({"messages": []}, 400),
        ({"messages": [{"content": "x"}]}, 400),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
            400,
        ),
        ({"response_format": json.loads('{"a":' * 100 + "1" + "}" * 100)}, 400),
        ({"model": "other"}, 404),
        ({"user": "x" * 60_000}, 413),
    ],
)
def test_unsupported_requests_are_rejected(service, fields, status):
    reply = service.post("0.99", **fields)
    assert reply.status_code == status and reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("status=500", 502),
        ("status=400 secret", 400),
        ("raw=secret", 502),
        ("nan secret", 503),
        ("secret", 503),
    ],
)
def test_faults_fail_closed_and_are_transient(service, script, status):
    reply = service.post(script)
    assert reply.status_code == status and "secret" not in reply.text
    assert service.post("0.99").status_code == 200


def test_the_service_recovers_after_a_generator_restart(service, upstream):
    upstream.stop()
    try:
        assert (service.post("0.99").status_code, service.http.get("/ready").status_code) == (
            502,
            503,
        )
    finally:
        upstream.start()
    assert (service.post("0.99").status_code, service.http.get("/ready").status_code) == (200, 200)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_disconnect_cancels_its_generation(service, upstream, stream):
    initial_count = upstream.abandoned
    body = {"messages": [{"role": "user", "content": "0.99 sleep=60000ms"}], "stream": stream}
    try:
        with service.http.stream("POST", "/v1/chat/completions", json=body, timeout=1):
            assert stream
    except httpx2.ReadTimeout:
        assert not stream
    wait_until(lambda: upstream.abandoned == initial_count + 1)
    wait_until(lambda: "expost_requests 0.0" in service.http.get("/metrics").text)


def test_score_and_rerank(service):
    scored = service.http.post("/v1/score", json={"prompt": "p", "completions": ["0.2", "0.7"]})
    assert [entry["scores"] for entry in scored.json()["data"]] == [{"label": 0.2}, {"label": 0.7}]
    body = {"query": "p", "documents": ["0.2", "0.7", "0.5"], "top_n": 2}
    assert [
        result["index"] for result in service.http.post("/v1/rerank", json=body).json()["results"]
    ] == [1, 2]
    assert (
        service.http.post("/v1/rerank", json=body | {"documents": ["0.1"] * 257}).status_code == 400
    )


def test_metrics_and_the_spec(service):
    service.ask("0.99")
    text = service.http.get("/metrics").text
    assert 'expost_decisions_total{action="show",policy="main"}' in text
    assert all(f'stage="{stage}"' in text for stage in ("wait", "generate", "score", "total"))
    spec = service.http.get("/openapi.json").json()
    assert "tools" in spec["components"]["schemas"]["ChatRequest"]["properties"]


def test_keys_are_required_and_never_logged(service):
    assert service.post("0.99", {"Authorization": "Bearer wrong-key"}).status_code == 401
    assert service.http.get("/v1/reviews").status_code == 403
    service.post("status=500")
    service.review()
    assert not any(b"-key" in path.read_bytes() for path in service.directory.iterdir())


def test_a_policy_edit_takes_effect_and_an_invalid_one_does_not(service):
    path = service.directory / "policy.yaml"
    try:
        path.write_text("costs: {bad: 1}")
        wait_until(lambda: service.ask("0.1").expost["action"] == "show")
        path.write_text("costs: {bad: -1}")
        assert "costs.bad" in wait_until(
            lambda: service.http.get("/v1/policies").json()["data"][0]["error"]
        )
        assert service.ask("0.1").expost["action"] == "show"
    finally:
        path.write_text(POLICY)
    wait_until(lambda: service.ask("0.1").expost["action"] == "refuse")


def test_each_key_has_its_policies_and_its_own_decisions(tmp_path, upstream):
    (tmp_path / "loose.yaml").write_text("max_samples: 1")
    (tmp_path / "keys.yaml").write_text(
        "keys: {app: {env: A, policies: [strict]}, lab: {env: B, policies: [strict, loose]}}"
    )
    policies = {"loose": tmp_path / "loose.yaml", "strict": tmp_path / "policy.yaml"}
    environment = {"A": "callers-key", "B": "labs-key"}
    with serve(
        tmp_path,
        upstream.url,
        environment=environment,
        policies=policies,
        keys=tmp_path / "keys.yaml",
    ) as service:
        loose, lab = {"X-Expost-Policy": "loose"}, {"Authorization": "Bearer labs-key"}
        reply = service.ask("0.1")
        assert reply.expost["action"] == "refuse"
        assert service.post("0.1", loose).status_code == 403
        assert service.post("0.1", loose | lab).json()["expost"]["action"] == "show"
        assert service.http.get(f"/v1/decisions/{reply.id}", headers=lab).status_code == 404


def test_without_a_key_only_loopback_is_served(tmp_path, upstream, cli):
    arguments = ["--scorer", tmp_path, "--policy", "p.yaml", "--generator", upstream.url]
    assert "needs an API key" in cli("serve", *arguments, "--host", "0.0.0.0").err
    with serve(tmp_path, upstream.url, environment={}, observe=True) as service:
        assert service.post("0.99", {"Host": "rebound.example"}).status_code == 401
        assert service.post("0.99", {"Content-Type": "text/plain"}).status_code == 415
        observed = service.ask("0.6 as it came")
        assert observed.choices[0].message.content == "0.6 as it came"
        assert (observed.expost["action"], observed.expost["observed"]) == ("escalate", True)
        assert service.http.get(f"/v1/decisions/{observed.id}").json()["review"] is None


def test_deadline_overload_and_graceful_shutdown(tmp_path, upstream):
    policy = POLICY + "deadline: 4"
    with (
        serve(tmp_path, upstream.url, policy, max_requests=1, max_waiting=1) as service,
        ThreadPoolExecutor() as executor,
    ):
        assert service.post("0.99 sleep=60000ms").status_code == 503
        admitted = [executor.submit(service.post, "0.99 sleep=900ms") for _ in range(2)]
        wait_until(lambda: "expost_requests 2.0" in service.http.get("/metrics").text)
        rejected = service.post("0.99")
        assert (rejected.status_code, rejected.headers["Retry-After"]) == (429, "1")
        service.process.send_signal(signal.SIGTERM)
        assert [future.result().status_code for future in admitted] == [200, 200]
        assert service.process.wait(30) == 0


def test_truncation_is_reported_and_counted(service):
    def get_count():
        return float(
            re.search(r"\nexpost_truncated_total (.*)", service.http.get("/metrics").text)[1]
        )

    initial_count, texts = get_count(), ["0.9 overlong", "0.2"]
    scored = service.http.post("/v1/score", json={"prompt": "p", "completions": texts}).json()
    ranked = service.http.post("/v1/rerank", json={"query": "p", "documents": texts}).json()
    for results in (scored["data"], ranked["results"]):
        assert [result["truncated"] for result in results] == [True, False]
    service.ask("0.99 overlong")
    assert get_count() == initial_count + 3


def test_stalled_bodies_use_no_slots_and_bounded_memory(tmp_path, upstream):
    settings = {"max_requests": 1, "max_waiting": 0, "max_body_bytes": 1000}
    with serve(tmp_path, upstream.url, **settings) as service, ExitStack() as stack:
        connections = []
        for _ in range(3):
            connection = HTTPConnection(service.url.removeprefix("http://"), timeout=30)
            stack.callback(connection.close)
            headers = {
                "Authorization": "Bearer callers-key",
                "Content-Type": "application/json",
                "Content-Length": "1000",
            }
            connection.request("POST", "/v1/chat/completions", b" " * 600, headers)
            connections.append(connection)
            assert service.post("0.99").status_code == 200
        assert [connection.getresponse().status for connection in connections[:2]] == [408, 408]


def test_queue_time_counts_towards_the_deadline(tmp_path, upstream):
    (tmp_path / "short.yaml").write_text("deadline: 0.2")
    (tmp_path / "keys.yaml").write_text("keys: {app: {env: A, policies: [main, short]}}")
    settings = {
        "policies": {"main": tmp_path / "policy.yaml", "short": tmp_path / "short.yaml"},
        "keys": tmp_path / "keys.yaml",
        "environment": {"A": "callers-key"},
        "max_requests": 1,
    }
    with ThreadPoolExecutor() as executor, serve(tmp_path, upstream.url, **settings) as service:
        executor.submit(service.post, "0.99 sleep=60000ms")
        wait_until(lambda: "expost_requests 1.0" in service.http.get("/metrics").text)
        headers, body = {"X-Expost-Policy": "short"}, {"prompt": "p", "completions": ["0.5"]}
        assert "queued" in service.post("0.99", headers).json()["error"]["message"]
        assert service.http.post("/v1/score", json=body, headers=headers).status_code == 503
        service.process.kill()
