"""The CPU time of `expost label` against a mock judge, beside a script on the official client."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

QUESTION = "Is the answer correct?"


async def label_with_client(path, url):
    """Ask for the same verdicts, 16 at a time, with no cache, validation or report."""
    from openai import AsyncOpenAI

    slots = asyncio.Semaphore(16)

    async def request_verdict(client, line):
        async with slots:
            reply = await client.chat.completions.create(
                model="mock",
                messages=[{"role": "user", "content": f"{line}\n{QUESTION}"}],
                max_tokens=16,
                logprobs=True,
                top_logprobs=20,
            )
        return json.loads(line) | {"correct": reply.choices[0].message.content == "Yes"}

    async with AsyncOpenAI(base_url=url, api_key="unused") as client:
        lines = Path(path).read_text().splitlines()
        for row in await asyncio.gather(*(request_verdict(client, line) for line in lines)):
            print(json.dumps(row))


def measure_cpu_seconds(*arguments):
    start = os.times()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    end = os.times()
    return end.children_user + end.children_system - start.children_user - start.children_system


def main():
    from common import choose_size

    from support import tiny
    from support.mock_judge import MockJudge

    judge = MockJudge(lambda body: 0.8)
    for row_count in choose_size([20, 4000], [20]):
        rows = [{"prompt": f"question {n}", "completion": "word " * 100} for n in range(row_count)]
        with tempfile.TemporaryDirectory() as directory:
            path = tiny.write_jsonl(Path(directory) / "pool.jsonl", rows)
            command = ["-m", "expost", "label", path, "--judge", judge.url, "--cache", directory]
            command += ["--criterion", f"correct={QUESTION}"]
            runs = {"label": command, "again": command, "client": [__file__, path, judge.url]}
            results = [f"{name} {measure_cpu_seconds(*run):.1f} s" for name, run in runs.items()]
        print(f"{row_count:,} rows:", ", ".join(results))
    judge.stop()


if __name__ == "__main__":
    if sys.argv[1:]:
        asyncio.run(label_with_client(*sys.argv[1:]))
    else:
        main()
