"""The service's own cost, with an instant generator and scorer.

The peer is its_hub's proxy, choosing among the same number of candidates by a regex vote. Each
proxy has one core; the load and the mock generator share the other.
"""

import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import httpx2
import psutil
from common import WORK_DIRECTORY, choose_size, format_median_range

from expost.cli.output import print_table
from support.mock_upstream import MockUpstream
from support.servers import find_free_port, run_server
from support.serving import serve

ROUND_COUNT, REQUEST_COUNT, LONE_REQUEST_COUNT = choose_size((3, 1500, 400), (1, 64, 4))
HEADERS = {"Authorization": "Bearer callers-key"}
# With a temperature, the router draws a whole wave, and not one greedy candidate first.
BODY = {"model": "mock", "messages": [{"role": "user", "content": "0.999"}], "temperature": 1.0}
COLUMNS = [
    "candidates",
    "expost req/s",
    "its_hub req/s",
    "ratio",
    "expost ms added",
    "its_hub ms added",
]


async def send_requests(url, request_count, concurrency):
    """Return the requests per second, and the median latency in seconds."""
    latencies, remaining = [], iter(range(request_count))

    async def run_client(session):
        for _ in remaining:
            start_time = time.perf_counter()
            async with session.post(f"{url}/chat/completions", json=BODY) as reply:
                text = await reply.text()
            latencies.append(time.perf_counter() - start_time)
            assert reply.status == 200, text

    start_time = time.perf_counter()
    async with aiohttp.ClientSession(headers=HEADERS) as session:
        await asyncio.gather(*(run_client(session) for _ in range(concurrency)))
    return request_count / (time.perf_counter() - start_time), statistics.median(latencies)


def install_peer():
    """Install its_hub in an environment of its own, once, and return its executable."""
    environment = WORK_DIRECTORY / "its-env"
    executable = environment / "bin" / "its-iaas"
    if not executable.exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        packages = ["its_hub[iaas]==1.2.0", "uvloop", "httptools"]
        subprocess.run([environment / "bin" / "pip", "install", "-q", *packages], check=True)
    return executable


def compare_proxies(directory, upstream, candidate_count):
    """Return one row of the table."""
    port = find_free_port()
    policy = (
        f"costs: {{bad: 10, refuse: 2, sample: 0.02}}\nmax_samples: 16\nwave: {candidate_count}"
    )
    peer_command = [install_peer(), "--host", "127.0.0.1", "--port", port, "--log-level", "WARNING"]
    peer_settings = {
        "endpoint": upstream.url,
        "api_key": "none",
        "model": "mock",
        "budget": candidate_count,
        "alg": "self-consistency",
        "regex_patterns": [r"(\d\.\d+)"],
    }
    with (
        serve(directory, upstream.url, policy) as service,
        run_server(peer_command, port, directory / "peer", "/v1/models") as peer,
    ):
        httpx2.post(f"http://127.0.0.1:{port}/configure", json=peer_settings).raise_for_status()
        for process in (service.process, peer):
            for thread in psutil.Process(process.pid).threads():
                os.sched_setaffinity(thread.id, {1})
        urls = [f"{service.url}/v1", f"http://127.0.0.1:{port}/v1"]
        rate_pairs = []
        for _ in range(ROUND_COUNT):
            rate_pairs.append(
                [asyncio.run(send_requests(url, REQUEST_COUNT, 64))[0] for url in urls]
            )
        direct_latency, *latencies = (
            asyncio.run(send_requests(url, LONE_REQUEST_COUNT, 1))[1]
            for url in [upstream.url, *urls]
        )
    return [
        str(candidate_count),
        *(format_median_range(rates, 0) for rates in zip(*rate_pairs, strict=True)),
        format_median_range([rate / peer_rate for rate, peer_rate in rate_pairs]),
        *(f"{1000 * (latency - direct_latency):.2f}" for latency in latencies),
    ]


if __name__ == "__main__":
    os.sched_setaffinity(0, {0})
    upstream = MockUpstream()
    upstream.records = False
    with tempfile.TemporaryDirectory() as directory:
        rows = [compare_proxies(Path(directory) / str(count), upstream, count) for count in (1, 4)]
    print_table(COLUMNS, rows)
