"""docs/tutorial.md, command by command, with a tiny backbone and mock servers."""

import random
import re
import shlex
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx2
import yaml

from expost import Policy
from expost.scorer.manifest import Manifest
from support import servers, tiny
from support.mock_judge import MockJudge, parse_case

PAGE = (Path(__file__).parent.parent / "docs" / "tutorial.md").read_text()
PROMPT_COUNT, CLIENT_COUNT = 200, 4


def generate_answer(body):
    """Return a right answer at temperature 0 for most prompts, and otherwise a random one."""
    is_easy = not body["temperature"] and not body["messages"][-1]["content"].endswith("7")
    return tiny.GOOD if is_easy else random.choice([tiny.GOOD, tiny.WRONG])


def judge_answer(body):
    case = parse_case(body)
    if case["conversation"][-1][1].endswith(" 13"):
        return "Hard to say"
    return 0.99 if case["answer"] == tiny.GOOD else 0.02


def send_requests(url, responses, is_stopped):
    body = {"messages": [{"role": "user", "content": "question 1 5"}]}
    with httpx2.Client(base_url=url, timeout=60) as client:
        while not is_stopped.wait(0.05):
            responses.append(client.post("/v1/chat/completions", json=body))


def test_tutorial(tmp_path, monkeypatch, cli, causal_backbone):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    random.seed(0)
    Path("policy.yaml").write_text(re.search(r"```yaml\n(.*?)```", PAGE, re.S)[1])
    Path("tiny.yaml").write_text(yaml.safe_dump(tiny.make_settings(causal_backbone, epochs=2)))
    for week, name in enumerate(["prompts.txt", "prompts-2.txt"], 1):
        Path(name).write_text("".join(f"question {week} {n}\n" for n in range(PROMPT_COUNT)))

    def run_command(line):
        command, _, output_path = line.partition(" > ")
        if not command.startswith("expost "):
            subprocess.run(line, shell=True, check=True)
            return
        options = ["--config", "tiny.yaml"] if " train " in command else []
        result = cli(*shlex.split(command)[1:], *options)
        assert result.code == 0, (line, result.out, result.err)
        if output_path:
            Path(output_path).write_text(result.out)

    with ExitStack() as stack:
        page = PAGE
        for port, respond in ((8000, generate_answer), (8001, judge_answer)):
            server = MockJudge(respond)
            stack.callback(server.stop)
            page = page.replace(f"http://localhost:{port}/v1", server.url)
        launch, retrain, roll_out = map(str.splitlines, re.findall(r"```sh\n(.*?)```", page, re.S))
        assert len(launch) <= 5 and all(line.startswith("expost ") for line in launch)
        for line in launch[:-1]:
            run_command(line)
        assert Policy.load("tuned.yaml").certificate.label_source == "judge"

        port = servers.find_free_port()
        command = [sys.executable, "-m", *shlex.split(launch[-1]), "--port", port]
        stack.enter_context(servers.run_server(command, port, tmp_path / "service.log"))
        for line in retrain:
            run_command(line)
        versions = [Manifest.read(name).fingerprint for name in ("scorer", "scorer-2")]

        responses, is_stopped = [], threading.Event()
        executor = stack.enter_context(ThreadPoolExecutor(CLIENT_COUNT))
        stack.callback(is_stopped.set)
        arguments = f"http://127.0.0.1:{port}", responses, is_stopped
        clients = [executor.submit(send_requests, *arguments) for _ in range(CLIENT_COUNT)]
        servers.wait_until(lambda: len(responses) > 10)
        for line in roll_out:
            run_command(line)
        servers.wait_until(lambda: all(versions[1] in item.text for item in responses[-10:]), 120)

    assert [client.exception() for client in clients] == [None] * CLIENT_COUNT
    assert {response.status_code for response in responses} == {200}
    answers = [response.json() for response in responses]
    assert {answer["choices"][0]["message"]["content"] for answer in answers} == {tiny.GOOD}
    assert {answer["expost"]["scorer_version"] for answer in answers} == set(versions)
    assert all(answer["expost"]["certified"] for answer in answers)
