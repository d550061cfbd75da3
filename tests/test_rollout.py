"""Replacing the scorer of a running service, and the shadow scorer."""

import asyncio
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from expost import Scorer
from expost.generator import Sampling
from expost.serving.assessment import assess_completions
from expost.serving.service import Service
from expost.serving.settings import ServiceSettings
from expost.utils.files import write_text
from support import tiny
from support.certificates import make_certified_policy
from support.mock_upstream import MockUpstream
from support.servers import wait_until
from support.serving import serve

SCORES = {"first": 0.91, "second": 0.92, "third": 0.93, "fourth": 0.94}


@pytest.fixture(scope="module")
def upstream():
    return MockUpstream()


def write_scorer(directory, fingerprint, **attributes):
    values = {"fingerprint": fingerprint, "score": SCORES[fingerprint]} | attributes
    write_text(directory / "expost.json", json.dumps(values))


def get_status(service):
    return service.http.get("/v1/policies").json()["data"][0]


def read_stderr(service):
    return (service.directory / "stderr").read_text()


@contextmanager
def generate_load(service):
    """Send requests from four threads, and yield the list of their responses."""
    responses, is_stopped = [], threading.Event()

    def send_requests():
        while not is_stopped.is_set():
            responses.append(service.post("sleep=60ms"))

    with ThreadPoolExecutor() as executor:
        futures = [executor.submit(send_requests) for _ in range(4)]
        try:
            yield responses
        finally:
            is_stopped.set()
    for future in futures:
        future.result()


def test_a_scorer_and_its_policy_switch_together_in_either_order(tmp_path, upstream):
    scorer_directory, policy_path = tmp_path / "scorer", tmp_path / "policy.yaml"
    write_scorer(scorer_directory, "first")
    with (
        serve(tmp_path, upstream.url, make_certified_policy("first")) as service,
        generate_load(service) as responses,
    ):
        write_scorer(scorer_directory, "second")
        wait_until(lambda: "expost tune" in (get_status(service)["error"] or ""))
        assert get_status(service)["scorer_version"] == "first"
        assert service.http.get("/v1/monitoring").json()["alarms"][0]["kind"] == "rollout"
        # The old pair still takes edits while it waits.
        write_text(policy_path, make_certified_policy("first", messages={"refuse": "No."}))
        wait_until(lambda: read_stderr(service).count("with the scorer first") == 2)
        write_text(policy_path, make_certified_policy("second"))
        wait_until(lambda: "The scorer first is closed" in read_stderr(service))

        write_text(policy_path, make_certified_policy("third"))
        wait_until(lambda: "together with its scorer" in (get_status(service)["error"] or ""))
        write_text(scorer_directory / "expost.json", "{")
        wait_until(lambda: get_status(service)["scorer_error"])
        assert "expost_invalid_scorers 1.0" in service.http.get("/metrics").text
        assert get_status(service)["scorer_version"] == "second"
        assert service.http.get("/ready").status_code == 200
        write_scorer(scorer_directory, "third")
        wait_until(lambda: responses[-1].json()["expost"]["scorer_version"] == "third")
        assert not any(get_status(service)[key] for key in ("error", "scorer_error"))
    decisions = [response.raise_for_status().json()["expost"] for response in responses]
    assert {details["scorer_version"] for details in decisions} == {"first", "second", "third"}
    for details in decisions:
        assert details["certified"] and details["probability"] == SCORES[details["scorer_version"]]


def test_an_untuned_policy_follows_any_scorer_that_fits(tmp_path, upstream):
    write_scorer(tmp_path / "scorer", "first")
    with (
        serve(tmp_path, upstream.url, "{floors: {label: 0.5}, max_samples: 1}") as service,
        ThreadPoolExecutor() as executor,
    ):
        slow_request = executor.submit(service.post, "sleep=3000ms")
        wait_until(lambda: upstream.running)
        write_scorer(tmp_path / "scorer", "second", has_distribution_check=False)
        wait_until(lambda: get_status(service)["scorer_version"] == "second")
        assert "first is closed" not in read_stderr(service) or slow_request.done()
        assert "second has no check for unfamiliar input" in read_stderr(service)
        write_scorer(tmp_path / "scorer", "third", criteria=["other"])
        wait_until(lambda: "no criterion 'label'" in (get_status(service)["error"] or ""))
        assert service.post("0.5").json()["expost"]["scores"] == {"label": 0.92}
        write_scorer(tmp_path / "scorer", "fourth")
        wait_until(lambda: "third is closed" in read_stderr(service))
        assert slow_request.result().json()["expost"]["scores"] == {"label": 0.91}
        wait_until(lambda: read_stderr(service).count("is closed") == 3)
        assert service.post("0.5").json()["expost"]["scores"] == {"label": 0.94}


def test_a_shadow_scorer_is_logged_and_never_acts(tmp_path, upstream, cli):
    write_scorer(tmp_path / "shadow", "second", score=0.01, criteria=["safe", "true"])
    with serve(tmp_path, upstream.url, shadow_scorer=tmp_path / "shadow") as service:
        details = service.post("0.99", temperature=1).json()["expost"]
        assert details["action"] == "show"
        (row,) = wait_until(lambda: cli("shadow", "--log", tmp_path / "log.db").rows)
        assert (row["id"], row["shadow_scorer_version"]) == (details["id"], "second")
        assert row["scores"] == [{"label": 0.99}] * 4
        assert row["shadow_scores"] == [{"safe": 0.01, "true": 0.01}] * 4
        write_scorer(tmp_path / "shadow", "third", score=7)
        wait_until(lambda: "second is closed" in read_stderr(service))
        assert service.post("0.99").json()["expost"]["action"] == "show"
        wait_until(lambda: 'result="failed"} 1.0' in service.http.get("/metrics").text)
        assert service.http.get("/ready").status_code == 200


def test_a_real_scorer_is_replaced_unless_it_is_broken(
    tmp_path, causal_scorer_directory, encoder_scorer_directory
):
    directory, expected_scores = tmp_path / "scorer", {}
    for source in (causal_scorer_directory, encoder_scorer_directory):
        with Scorer.load(source) as scorer:
            expected_scores[scorer.fingerprint] = scorer.score("question 1", [tiny.GOOD])[0]
    old_version, new_version = expected_scores
    shutil.copytree(causal_scorer_directory, directory)
    (tmp_path / "policy.yaml").write_text("max_samples: 1")
    settings = ServiceSettings(
        scorer=directory, policies={"main": tmp_path / "policy.yaml"}, log=str(tmp_path / "log.db")
    )
    service = Service(settings, Scorer.load, None, Sampling())
    policy = service.policies["main"]

    async def score_until(condition):
        async with asyncio.timeout(60):
            while True:
                is_last, version = condition(), policy.deployment.scorer.version
                (entry,) = await assess_completions(service, "question 1", [tiny.GOOD], "main")
                assert entry["scores"] == pytest.approx(expected_scores[version], abs=1e-4)
                if is_last:
                    return version
                await asyncio.sleep(0.03)

    async def run_rollout():
        async with service.run_background_tasks():
            # Written in place, as `cp` does, under the model that is serving.
            weights_path = directory / "model.safetensors"
            weights = weights_path.read_bytes()
            weights_path.write_bytes(weights[: len(weights) // 2].ljust(len(weights), b"\0"))
            assert await score_until(lambda: service.scorers.error) == old_version
            shutil.rmtree(directory)
            shutil.copytree(encoder_scorer_directory, directory)
            await score_until(lambda: policy.deployment.scorer.version == new_version)
            assert service.scorers.error is None

    asyncio.run(run_rollout())
