"""A plain function as a generator."""

import threading

import pytest

from expost import Policy, Router, Sampling, open_generator
from expost.errors import GeneratorError, InputError
from expost.generator import Candidate
from expost.utils.concurrency import run_sync
from support.fakes import NumberScorer


def draw_candidates(function, n=1, **settings):
    return run_sync(open_generator(function).sample("q", n, Sampling(**settings)))


def test_router_retries_with_the_settings_that_the_function_names():
    async def generate(prompt, temperature):
        return "0.9" if temperature else "0.1"

    policy = Policy(good_enough=0.8, max_samples=4, wave=1)
    decision = Router(NumberScorer(), policy, open_generator(generate)).route("q")
    assert [drawn.candidate.completion for drawn in decision.drawn] == ["0.1", "0.9"]


def test_synchronous_calls_overlap_and_get_distinct_seeds():
    barrier = threading.Barrier(3, timeout=10)

    def generate(prompt, **settings):
        barrier.wait()
        return f"{prompt} {settings['seed']}"

    candidates = draw_candidates(generate, 3, seed=5)
    assert [candidate.completion for candidate in candidates] == ["q 5", "q 6", "q 7"]


def test_message_loses_unscored_fields_and_candidate_keeps_its_token_count():
    (message,) = draw_candidates(lambda prompt: {"content": "a", "debug": "unscored"})
    assert message == Candidate("a", None, "stop")
    assert draw_candidates(lambda prompt: Candidate("a", 7)) == [Candidate("a", 7, "stop")]


def test_faults_are_reported_without_the_text_of_the_exception():
    def fail(prompt):
        raise ValueError("unscored")

    with pytest.raises(GeneratorError, match=r"raised ValueError in fail, line \d+\.$"):
        draw_candidates(fail)
    with pytest.raises(GeneratorError, match="returned NoneType"):
        draw_candidates(lambda prompt: None)
    with pytest.raises(InputError, match="must take a prompt"):
        open_generator(lambda prompt, client: "a")
    with pytest.raises(InputError, match="no parameter 'stop'"):
        draw_candidates(lambda prompt: "a", extra={"stop": ["."]})


def test_command_line_names_a_function_in_a_file(tmp_path, cli):
    (tmp_path / "model.py").write_text("def shout(prompt): return prompt.upper()")
    (tmp_path / "prompts.txt").write_text("hello")
    (row,) = cli(
        "sample", tmp_path / "prompts.txt", "--generator", f"{tmp_path}/model.py:shout"
    ).rows
    assert row["completion"] == "HELLO" and row["generator"].startswith("shout ")
