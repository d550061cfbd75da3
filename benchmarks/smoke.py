"""Run `expost train`, `serve` or `rlhf` briefly on this device, with a random model built here."""

import argparse
import json
import shutil
import subprocess
import sys

import openai
import yaml
from common import WORK_DIRECTORY

from support import servers, tiny

DIRECTORY = WORK_DIRECTORY / "smoke"
MODEL, SCORER = DIRECTORY / "model", DIRECTORY / "scorer"
EXPOST = [sys.executable, "-m", "expost"]


def write_yaml(name, content):
    path = DIRECTORY / name
    path.write_text(yaml.safe_dump(content))
    return path


def check_train():
    tiny.save_causal_model(MODEL)
    data = tiny.write_jsonl(DIRECTORY / "rows.jsonl", tiny.make_labelled_rows(150))
    config = write_yaml("train.yaml", tiny.make_settings(MODEL, dtype="auto"))
    subprocess.run([*EXPOST, "train", data, "--config", config, "--out", SCORER], check=True)
    for name, result in json.loads((SCORER / "summary.json").read_text())["criteria"].items():
        auc = result["metrics"]["auc"]["value"]
        assert auc > 0.95, f"criterion {name!r} has AUC {auc}; expected above 0.95"


def check_serve():
    policy = write_yaml("policy.yaml", {"max_samples": 4, "wave": 2, "cancel_below": 0.05})
    port = servers.find_free_port()
    command = [*EXPOST, "serve", "--scorer", SCORER, "--generator", MODEL, "--policy", policy]
    command += ["--port", port, "--log", DIRECTORY / "log.db"]
    with (
        servers.run_server(command, port, DIRECTORY / "serve.log"),
        openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused") as client,
    ):
        request = {
            "model": client.models.list().data[0].id,
            "messages": [{"role": "user", "content": "question"}],
            "max_tokens": 24,
        }
        try:
            reply = client.chat.completions.create(**request)
            chunks = list(client.chat.completions.create(**request, stream=True))
        finally:
            print((DIRECTORY / "serve.log").read_text())
    print(reply.expost)
    assert reply.expost["action"] == "show" and chunks, "expected a shown answer and a stream"


def check_rlhf():
    output_directory = DIRECTORY / "generator"
    # A finished run would be reused instead of repeated.
    shutil.rmtree(output_directory, ignore_errors=True)
    prompts = [{"prompt": f"question {index}"} for index in range(16)]
    command = [*EXPOST, "rlhf", tiny.write_jsonl(DIRECTORY / "prompts.jsonl", prompts)]
    command += ["--generator", MODEL, "--scorer", SCORER, "--out", output_directory]
    subprocess.run([*command, "--steps", "4", "--max-tokens", "8"], check=True)
    assert (output_directory / "config.json").exists(), "expected a saved generator"


if __name__ == "__main__":
    checks = {"train": check_train, "serve": check_serve, "rlhf": check_rlhf}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=checks)
    command_name = parser.parse_args().command
    DIRECTORY.mkdir(exist_ok=True)
    if command_name != "train" and not SCORER.exists():
        check_train()
    checks[command_name]()
