"""Spot checks, the withdrawal of a certificate and the webhook, over HTTP on two replicas."""

import base64
import hashlib
import hmac
import json
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from expost.decision_log.store import DecisionLog
from support.certificates import make_certified_policy
from support.mock_upstream import MockUpstream
from support.servers import wait_until
from support.serving import KEYS, serve

SIGNING_KEY = b"a signing key for tests"
ENVIRONMENT = KEYS | {"EXPOST_WEBHOOK_SECRET": f"whsec_{base64.b64encode(SIGNING_KEY).decode()}"}


class WebhookHandler(BaseHTTPRequestHandler):
    """Records each request with the server's `status`, and answers with that status."""

    def do_POST(self):
        body, status = self.rfile.read(int(self.headers["content-length"])), self.server.status
        self.server.attempts.append((status, self.path, dict(self.headers), body))
        self.send_response(status)
        self.send_header("Location", "/redirected")
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def upstream():
    return MockUpstream()


@pytest.fixture
def receiver():
    with ThreadingHTTPServer(("127.0.0.1", 0), WebhookHandler) as server:
        server.attempts, server.status = [], 204
        server.url = f"http://127.0.0.1:{server.server_port}/hook?token=private"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def list_events(receiver):
    """Return the accepted events, after checking the signature of every attempt."""
    for _, _, headers, body in receiver.attempts:
        signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
        digest = hmac.new(SIGNING_KEY, signed, hashlib.sha256).digest()
        assert headers["webhook-signature"] == f"v1,{base64.b64encode(digest).decode()}"
    return [json.loads(body) for status, _, _, body in receiver.attempts if status == 204]


def test_bad_spot_checks_withdraw_the_certificate_everywhere(tmp_path, upstream, receiver):
    policy = make_certified_policy()
    shared = {"log": tmp_path / "log.db", "webhook": receiver.url, "environment": ENVIRONMENT}
    with (
        serve(tmp_path / "first", upstream.url, policy, spot_check=1.0, **shared) as first,
        serve(tmp_path / "second", upstream.url, policy, **shared) as second,
    ):
        caller_fields = {"user": "customer-7", "metadata": {"ticket": "42"}}
        answers = [first.post("0.9", **caller_fields).json() for _ in range(20)]
        assert all(answer["expost"]["certified"] for answer in answers)
        assert answers[0]["choices"][0]["message"]["content"] == "0.9"
        assert first.post("0.1").json()["expost"]["action"] == "refuse"
        assert second.post("0.9").json()["expost"]["certified"]
        wait_until(lambda: second.review().json()["total"] == 20)
        review = second.review().json()["data"][0]
        assert review.items() >= (caller_fields | {"kind": "spot_check"}).items()
        assert second.http.get("/v1/monitoring").json()["policies"][0]["risk"] is None

        for answer in answers[:10]:
            second.review(f"/{answer['id']}", approve=False).raise_for_status()
        for replica in (first, second):
            wait_until(lambda http=replica.http: get_metric(http, "live_risk") == "1.0")
            wait_until(
                lambda http=replica.http: '"bad_count":10' in http.get("/v1/monitoring").text
            )
            assert get_metric(replica.http, "review_backlog", "spot_check") == "10.0"
            status = replica.http.get("/v1/monitoring").json()
            assert [alarm["kind"] for alarm in status["alarms"]] == ["risk"]
            assert get_metric(replica.http, "alarm", '"risk"') == "1.0"
            assert "Alarm risk" in (replica.directory / "stderr").read_text()
            # Each answer must now meet the bound on its own.
            assert replica.post("0.9").json()["expost"]["action"] == "refuse"
            details = replica.post("0.96").json()["expost"]
            assert (details["action"], details["certified"]) == ("show", False)
            assert "withdrawn" in details["reason"]
            assert get_metric(replica.http, "uncertified_total") == "2.0"
        wait_until(lambda: len(list_events(receiver)) >= 10)
        wait_until(lambda: get_metric(first.http, "webhook_backlog") == "0.0")
    events = list_events(receiver)
    assert sorted(event["data"]["id"] for event in events) == sorted(
        answer["id"] for answer in answers[:10]
    )
    assert events[0]["type"] == "review.rejected"
    assert events[0]["data"].items() >= caller_fields.items()

    with serve(tmp_path / "restarted", upstream.url, policy, log=shared["log"]) as restarted:
        assert restarted.post("0.96").json()["expost"]["certified"] is False
        assert "withdrawn" in restarted.http.get("/v1/policies").text
    for record in DecisionLog(str(shared["log"])).iter_records():
        assert (record["prompt"] is not None) == record["spot_check"] and record["latency"] > 0


def get_metric(http, name, label=""):
    """Return the value of the first sample of `expost_NAME` whose line contains `label`."""
    for line in http.get("/metrics").text.splitlines():
        if line.startswith(f"expost_{name}") and label in line:
            return line.split()[-1]
    return None


def test_the_webhook_is_retried_across_a_restart(tmp_path, upstream, receiver, cli):
    settings = {"webhook": receiver.url, "environment": ENVIRONMENT}
    receiver.status = 307
    with serve(tmp_path, upstream.url, **settings) as service:
        body = {"input": "0.6", "user": "customer-7", "metadata": {"webhook": "ignored"}}
        decision_id = service.http.post("/v1/responses", json=body).json()["id"]
        assert cli("review", "approve", decision_id, "--log", tmp_path / "log.db").code == 0
        wait_until(lambda: len(receiver.attempts) >= 2)
        assert service.post("0.9", metadata={"key": "x" * 20_000}).status_code == 400
        service.process.send_signal(signal.SIGTERM)
        assert service.process.wait(20) == 0
    assert "private" not in (tmp_path / "stderr").read_text()
    receiver.status = 204
    with serve(tmp_path, upstream.url, **settings) as service:
        (event,) = wait_until(lambda: list_events(receiver))
        assert len({attempt[2]["webhook-id"] for attempt in receiver.attempts}) == 1
        assert event["type"] == "review.approved" and event["data"]["user"] == "customer-7"
        assert event["data"]["completion"] == "0.6"
        service.review(f"/{decision_id}/undo", reviewer="reviewer").raise_for_status()
        wait_until(lambda: len(list_events(receiver)) == 2)
    undone = list_events(receiver)[1]
    assert undone["type"] == "review.undone" and undone["data"]["completion"] is None
    assert {attempt[1] for attempt in receiver.attempts} == {"/hook?token=private"}


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--spot-check", "5", "spot_check"),
        ("--spot-check", "nan", "spot_check"),
        ("--webhook", "hooks.invalid/path", "https://"),
        ("--webhook", "http://127.0.0.1:port/", "webhook"),
        ("--webhook", "http://127.0.0.1/", "EXPOST_WEBHOOK_SECRET"),
    ],
)
def test_an_invalid_option_fails_before_anything_loads(cli, option, value, message):
    result = cli("serve", "--scorer", "absent", "--policy", "absent.yaml", option, value)
    assert result.code == 2 and message in result.err
