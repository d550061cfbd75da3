"""Start the real service, as a process, around the fake scorer."""

import json
import os
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen

import httpx2
import openai

from support.servers import find_free_port, run_server

POLICY = """
costs: {bad: 10, refuse: 2, escalate: 0.8, sample: 0.02}
max_samples: 4
wave: 4
messages: {refuse: REFUSED, escalate: ESCALATED}
"""
ROOT = Path(__file__).parent.parent
# The client tests run in an environment without expost.
SERVICE_PYTHON = os.environ.get("EXPOST_PYTHON", sys.executable)
KEYS = {"EXPOST_API_KEY": "callers-key", "EXPOST_REVIEW_KEY": "reviewers-key"}


@dataclass
class RunningService:
    """A service process and its clients. A `script` is a prompt for `MockUpstream`."""

    url: str
    directory: Path
    process: Popen
    http: httpx2.Client
    client: openai.OpenAI

    def ask(self, script, **fields):
        messages = [{"role": "user", "content": script}]
        return self.client.chat.completions.create(model="mock", messages=messages, **fields)

    def post(self, script, headers=None, **fields):
        body = {"messages": [{"role": "user", "content": script}]} | fields
        return self.http.post("/v1/chat/completions", json=body, headers=headers)

    def review(self, path="", **verdict):
        headers = {"Authorization": "Bearer reviewers-key"}
        method = "POST" if verdict else "GET"
        return self.http.request(
            method, f"/v1/reviews{path}", json=verdict or None, headers=headers
        )


@contextmanager
def serve(directory, upstream_url, policy=POLICY, environment=KEYS, **settings):
    """Run the service with its files in `directory`. `settings` are `ServiceSettings` fields."""
    directory.mkdir(exist_ok=True)
    (directory / "policy.yaml").write_text(policy)
    port = find_free_port()
    defaults = {
        "scorer": directory / "scorer",
        "policies": {"main": directory / "policy.yaml"},
        "log": directory / "log.db",
        "port": port,
    }
    command = [
        SERVICE_PYTHON,
        "-m",
        "support.fake_service",
        upstream_url or "",
        json.dumps(defaults | settings, default=str),
    ]
    url = f"http://127.0.0.1:{port}"
    with (
        run_server(
            command, port, directory / "stderr", **{"PYTHONPATH": str(ROOT)} | environment
        ) as process,
        httpx2.Client(
            base_url=url, headers={"Authorization": "Bearer callers-key"}, timeout=30
        ) as http,
        openai.OpenAI(base_url=f"{url}/v1", api_key="callers-key", max_retries=0) as client,
    ):
        yield RunningService(url, directory, process, http, client)
