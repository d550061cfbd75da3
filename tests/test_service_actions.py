"""The fallback generator, agreement without a scorer, clarify and unfamiliar input, over HTTP."""

import json
from unittest.mock import AsyncMock

import pytest
from aiohttp import web

from expost.decision_log.store import DecisionLog
from support.mock_upstream import MockUpstream
from support.servers import wait_until
from support.serving import KEYS, serve

FALLBACK_POLICY = "{costs: {bad: 10, refuse: 2, sample: 0.02, fallback: 0.05}, max_samples: 2}"
CLARIFY_POLICY = """
costs: {bad: 10, refuse: 4}
clarify: {criterion: clear, cost: 0.5}
weights: {label: 1}
max_samples: 1
messages: {clarify: "Which order?"}
"""


class StrongUpstream(MockUpstream):
    """Has another model name, and answers with `script` whatever the prompt."""

    script = "0.99 from the strong model"

    async def _models(self, request):
        return web.json_response({"data": [{"id": "strong", "owned_by": self.owner}]})

    async def _chat(self, request):
        body = await request.json() | {"messages": [{"role": "user", "content": self.script}]}
        request.json = AsyncMock(return_value=body)
        return await super()._chat(request)


def read_events(response):
    lines = [line for line in response.text.splitlines() if line.startswith("data: {")]
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def test_the_reply_log_and_metrics_name_the_model_that_answered(tmp_path):
    weak, strong = MockUpstream(), StrongUpstream()
    environment = KEYS | {"EXPOST_GENERATOR_KEY": "weak-key", "EXPOST_FALLBACK_KEY": "strong-key"}
    fallback = {"spec": strong.url, "timeout": 1}
    with serve(tmp_path, weak.url, FALLBACK_POLICY, environment, fallback=fallback) as service:
        good = service.post("0.999").json()
        assert good["model"] == good["expost"]["model"] == "mock" and not strong.requests

        response = service.post("0.1")
        body = response.json()
        assert body["choices"][0]["message"]["content"] == strong.script
        assert body["model"] == body["expost"]["model"] == "strong"
        assert response.headers["X-Expost-Model"] == "strong"
        usage = body["usage"]
        assert [entry["model"] for entry in usage["models"]] == ["mock", "strong"]
        assert usage["prompt_tokens"] == 14
        assert usage["completion_tokens"] == 3 * body["expost"]["samples"]
        assert strong.requests[0][1]["Authorization"] == "Bearer strong-key"
        assert weak.requests[0][1]["Authorization"] == "Bearer weak-key"
        assert {event["model"] for event in read_events(service.post("0.1", stream=True))} == {
            "strong"
        }
        reply = service.client.responses.create(model="mock", input="0.1")
        assert (reply.model, reply.output_text) == ("strong", strong.script)
        assert reply.usage.models[-1]["is_fallback"]

        strong.script = "sleep=30000ms 0.99"
        assert service.post("0.1").json()["expost"]["action"] == "refuse"
        strong.stop()
        assert service.post("0.1").json()["expost"]["action"] == "refuse"
        assert service.http.get("/ready").status_code == 200
        metrics = service.http.get("/metrics").text
        assert 'expost_answers_total{model="strong"} 3.0' in metrics
        assert 'expost_fallbacks_total{policy="main",result="failed"} 2.0' in metrics
        store = DecisionLog(str(tmp_path / "log.db"))
        wait_until(lambda: len(list(store.iter_records())) == 6)
        assert [record["model"] for record in store.iter_records()][:2] == ["mock", "strong"]


def test_agreement_is_served_without_a_scorer(tmp_path):
    policy = r"{agreement: {pattern: 'is (\S+)'}, costs: {bad: 10, refuse: 3}, max_samples: 12}"
    with serve(tmp_path, MockUpstream().url, policy, scorer=None, spot_check=1) as service:
        body = service.post("it is 7 | it is 42 | is 42.0 | is $42 | so is 42 | is 42").json()
        assert "42" in body["choices"][0]["message"]["content"]
        details = body["expost"]
        assert (details["scorer_version"], details["scores"]) == ("none", {})
        assert details["votes"] > 1
        scattered = " | ".join(f"it is {number}" for number in range(12))
        assert service.post(scattered).json()["expost"]["action"] == "refuse"
        reply = service.http.post("/v1/score", json={"prompt": "p", "completions": ["c"]})
        assert reply.status_code == 404 and "--scorer" in reply.text
        assert service.http.get("/ready").status_code == 200
        service.review(f"/{body['id']}", approve=True).raise_for_status()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "pass --scorer"),
        (["--generator", "model"], "needs `agreement`"),
        (["--scorer", "scorer", "--fallback-generator", "model"], "need --generator"),
    ],
)
def test_a_missing_component_is_named(tmp_path, cli, options, message):
    (tmp_path / "policy.yaml").write_text("max_samples: 2")
    result = cli("serve", "--policy", tmp_path / "policy.yaml", *options)
    assert result.code == 2 and message in result.err


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clarify")
    (directory / "scorer").mkdir()
    (directory / "scorer" / "expost.json").write_text('{"criteria": ["label", "clear"]}')
    with serve(directory, MockUpstream().url, CLARIFY_POLICY) as service:
        yield service


def test_a_follow_up_question_is_a_normal_completion(service):
    ambiguous = "0.3 0.05 withheld"
    response = service.post(ambiguous)
    (choice,) = response.json()["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Which order?", "stop")
    stream = service.post(ambiguous, stream=True)
    opening, closing = (event["choices"][0] for event in read_events(stream))
    assert (opening["delta"]["content"], closing["finish_reason"]) == ("Which order?", "stop")
    reply = service.client.responses.create(model="mock", input=ambiguous)
    assert (reply.status, reply.output_text) == ("completed", "Which order?")
    events = service.http.post("/v1/responses", json={"input": ambiguous, "stream": True})
    assert read_events(events)[-1]["type"] == "response.completed"
    for raw in (response, stream, events):
        assert raw.headers["X-Expost-Action"] == "clarify" and "withheld" not in raw.text
    assert service.post("0.99 0.99").headers["X-Expost-Action"] == "show"


def test_unfamiliar_input_is_marked_on_every_route(service):
    texts = ["0.9 0.9", "0.9 0.9 unfamiliar"]
    answers = [service.post(text).json() for text in texts]
    scores = service.http.post("/v1/score", json={"prompt": "p", "completions": texts}).json()
    ranks = service.http.post("/v1/rerank", json={"query": "p", "documents": texts}).json()
    for entries in ([answer["expost"] for answer in answers], scores["data"], ranks["results"]):
        assert [entry["out_of_distribution"] for entry in entries] == [False, True]
    assert "expost_out_of_distribution_total 3.0" in service.http.get("/metrics").text
    for _ in range(10):
        service.post(texts[1])
    (alarm,) = wait_until(lambda: service.http.get("/v1/monitoring").json()["alarms"])
    assert alarm["kind"] == "out_of_distribution"
