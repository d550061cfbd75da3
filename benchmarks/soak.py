"""Load every route, with streams, faults, disconnects and policy edits, and check for leaks.

Every candidate that must be withheld contains the word `secret`. The generator is a mock, and the
scorer reads its scores from the text. An argument sets the number of requests.
"""

import asyncio
import itertools
import json
import random
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import aiohttp
import psutil
from common import choose_size

from expost.cli.output import print_table
from expost.decision_log.store import DecisionLog
from support.mock_upstream import MockUpstream
from support.serving import POLICY, serve

CONCURRENCY = 64
EDIT_INTERVAL = 1000
CALLER = {"Authorization": "Bearer callers-key"}
REVIEWER = {"Authorization": "Bearer reviewers-key"}
WORDS = "a b c d e f g"
SECRET_CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '"secret"'}}
SCRIPT_WEIGHTS = {
    f"0.99 {WORDS} | 0.3 secret {WORDS}": 35,
    f"0.1 secret {WORDS}": 15,
    f"0.6 secret {WORDS}": 10,
    "0.99 sleep=50ms": 5,
    # The prefixes pass until the second pause, and the finished candidate fails.
    f"0.1 0.999 {WORDS} pause=50ms {WORDS} pause=50ms 0.2 secret {WORDS}": 8,
    f"0.999 {WORDS} pause=50ms disconnect": 3,
    json.dumps({"reasoning": "0.1 secret", "content": WORDS}): 3,
    json.dumps({"content": "0.1", "tool_calls": [SECRET_CALL]}): 3,
    "status=500 secret": 3,
    "status=400 secret": 3,
    "raw=secret": 3,
    "nan secret": 3,
    "0.99 sleep=9000ms": 0.3,
}
POLICIES = [
    POLICY + "deadline: 3\nstream: incremental\n...\n",
    "costs: {bad: -1}",
    POLICY + "deadline: 2\n...\n",
]
ROUTE_WEIGHTS = {
    "/v1/chat/completions": 35,
    "/v1/responses": 35,
    "/v1/score": 4,
    "/v1/rerank": 2,
    "/v2/rerank": 2,
    "/rerank": 2,
    "/v1/decisions/ID": 5,
    "/v1/feedback": 4,
    "/v1/reviews": 1,
    "/v1/reviews/ID": 2,
    **dict.fromkeys(["/v1/models", "/v1/models/mock", "/v1/policies", "/metrics"], 1),
    **dict.fromkeys(["/health", "/ready"], 1),
}
ANSWER_ROUTES = ("/v1/chat/completions", "/v1/responses")
STREAM_END = re.compile(r"^data: \[DONE\]|^event: response\.(completed|incomplete|failed)", re.M)


class Soak:
    """Sends random requests to `service`, and asserts on every reply."""

    def __init__(self, service):
        self.service, self.rng = service, random.Random(0)
        self.statuses = {route: Counter() for route in ROUTE_WEIGHTS}
        self.decision_ids, self.escalated_ids = ["none"], ["none"]
        self.megabytes = []
        self._policies = itertools.cycle(POLICIES[1:] + POLICIES[:1])

    async def run(self, request_count):
        remaining = iter(range(1, request_count + 1))

        async def run_client(session):
            for number in remaining:
                if number % EDIT_INTERVAL == 0:
                    (self.service.directory / "policy.yaml").write_text(next(self._policies))
                    process = psutil.Process(self.service.process.pid)
                    self.megabytes.append(process.memory_info().rss >> 20)
                await self._send_request(session, self._choose(ROUTE_WEIGHTS))

        async with aiohttp.ClientSession(self.service.url, headers=CALLER) as session:
            await asyncio.gather(*(run_client(session) for _ in range(CONCURRENCY)))

    def _choose(self, weights):
        return self.rng.choices(list(weights), list(weights.values()))[0]

    def _build_body(self, route):
        script, stream = self._choose(SCRIPT_WEIGHTS), self.rng.random() < 0.5
        match route:
            case "/v1/chat/completions":
                messages = [{"role": "user", "content": script}]
                return {"messages": messages, "stream": stream, "n": self.rng.choice([1, 1, 1, 2])}
            case "/v1/responses":
                return {"input": script, "stream": stream}
            case "/v1/score":
                return {"prompt": "p", "completions": ["0.5", script]}
            case "/v1/rerank" | "/v2/rerank" | "/rerank":
                return {"query": "p", "documents": [{"text": "0.5"}, script]}
            case "/v1/feedback":
                return {"id": self.rng.choice(self.decision_ids), "labels": {"label": True}}
            case "/v1/reviews/ID":
                return {"approve": False}
        return None

    async def _send_request(self, session, route):
        body, is_review = self._build_body(route), route.startswith("/v1/reviews")
        decision_id = self.rng.choice(self.escalated_ids if is_review else self.decision_ids)
        timeout = 0.02 if route in ANSWER_ROUTES and self.rng.random() < 0.02 else None
        try:
            async with (
                asyncio.timeout(timeout),
                session.request(
                    "POST" if body else "GET",
                    route.replace("ID", decision_id),
                    json=body,
                    headers=REVIEWER if is_review else None,
                ) as reply,
            ):
                text = await reply.text()
        except TimeoutError:
            self.statuses[route]["disconnected"] += 1
            return
        self.statuses[route][str(reply.status)] += 1
        assert reply.status != 500 and "Internal error" not in text, (route, body)
        # Only a reviewer's list may hold withheld text.
        assert route == "/v1/reviews" or "secret" not in f"{text} {reply.headers}", (route, body)
        if route in ANSWER_ROUTES and reply.status == 200:
            assert len(STREAM_END.findall(text)) == body["stream"], text
            assert '"expost":{' in text or '"error":{' in text, text
            self.decision_ids.append(reply.headers["X-Expost-Decision-Id"])
            if '"action":"escalate"' in text:
                self.escalated_ids.append(self.decision_ids[-1])


def main(request_count):
    upstream = MockUpstream()
    upstream.records = False
    with (
        tempfile.TemporaryDirectory() as directory,
        serve(Path(directory), upstream.url, POLICIES[0], max_escalations=request_count) as service,
    ):
        soak = Soak(service)
        asyncio.run(soak.run(request_count))
        metrics = service.http.get("/metrics").text
        service.process.kill()
        records = DecisionLog(str(service.directory / "log.db")).iter_records()
        logged_ids = {record["id"] for record in records}
        stderr = (service.directory / "stderr").read_text()
    assert "Traceback" not in stderr, stderr[stderr.index("Traceback") :][:3000]
    rows = [[route, str(dict(sorted(counts.items())))] for route, counts in soak.statuses.items()]
    print_table(["route", "replies by status"], rows)
    print(*re.findall(r"^expost_(?:releases_total|retractions_total|requests)\b.*", metrics, re.M))
    print(f"no leak; {stderr.count("The policy 'main' is now")} policy reloads")
    print(f"memory every {EDIT_INTERVAL:,} requests, MB: {soak.megabytes}")
    escalated_ids = set(soak.escalated_ids[1:])
    print(f"after kill -9: {len(escalated_ids & logged_ids)} of {len(escalated_ids)} escalations")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else choose_size(10_000, 1200))
