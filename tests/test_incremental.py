"""Incremental streaming sends only text that was scored and passed."""

import asyncio
import random

import pytest
import regex
from hypothesis import given
from hypothesis import strategies as st

from expost import Policy, Router, Sampling
from expost.data.records import Row
from expost.errors import GeneratorError
from expost.generator import Candidate, Generator
from expost.router.offline.evaluate import run_on_pool, summarise_release
from expost.router.offline.scoring import build_pool, check_rows, score_pool_rows
from expost.router.offline.simulate import decide_pool
from expost.router.offline.tune import tune_policy
from expost.router.policy.compiled import CompiledPolicy
from expost.router.policy.rules import Rule
from expost.router.prefixes import PrefixCursor
from expost.utils.concurrency import iterate_sync
from support.fakes import NumberScorer, ScriptedGenerator

POLICY = Policy(costs={"bad": 10, "refuse": 2, "sample": 0.05}, stream="incremental", max_samples=3)
PADDING = " a b c d e f g"


class SnapshotGenerator(Generator):
    """Streams the given states of one candidate. An exception among them is raised."""

    model = "snapshots"

    def __init__(self, *snapshots):
        self.snapshots = snapshots

    async def stream(self, prompt, sampling):

        for snapshot in self.snapshots:
            await asyncio.sleep(0.02)
            if isinstance(snapshot, Exception):
                raise snapshot
            yield snapshot


def stream(generator, policy=POLICY, sampling=None):
    router = Router(NumberScorer(), policy, generator, sampling)
    *pieces, decision = iterate_sync(router.search("p", can_release=True))
    return pieces, decision


def join(pieces, field="content"):
    return "".join(piece.text for piece in pieces if piece.field == field)


@given(st.text(" \n" + "ab字\ufffd", max_size=200), st.integers(1, 7))
def test_prefixes_are_independent_of_chunking(text, chunk_size):
    cursor = PrefixCursor()
    ends = [*range(0, len(text), chunk_size), len(text)]
    assert [p for end in ends for p in cursor.advance(text[:end])] == PrefixCursor().advance(text)


def test_a_passing_candidate_is_released_before_it_finishes():
    generator = ScriptedGenerator("0.999 a b c hang")
    events = iterate_sync(Router(NumberScorer(), POLICY, generator).search("p", can_release=True))
    assert next(events).text == "0.999 a b"


def test_a_weak_candidate_is_never_sent():
    pieces, decision = stream(ScriptedGenerator("0.1 secret" + PADDING, "0.999" + PADDING))
    assert len(pieces) > 2 and join(pieces) == decision.completion == "0.999" + PADDING
    assert (decision.samples, decision.retracted) == (2, False)


def test_text_is_held_while_its_prefix_fails():
    text = "0.999 a b 0.2 c d e f g 0.99 h i j"
    pieces, decision = stream(ScriptedGenerator(text))
    assert [piece.text for piece in pieces] == ["0.999 a b", " 0.2 c d e f g 0.99 h i", " j"]
    assert decision.action == "show"


def test_a_failing_answer_is_retracted_and_its_rest_withheld():
    pieces, decision = stream(ScriptedGenerator("0.1 0.999 a 0.1 secret" + PADDING, "0.999"))
    assert join(pieces) == "0.1 0.999 a"
    assert (decision.action, decision.retracted, decision.samples) == ("refuse", True, 1)


@pytest.mark.parametrize("ending", [GeneratorError("down"), Candidate("other 0.999", 2, "stop")])
def test_a_fault_after_release_is_a_retraction(ending):
    pieces, decision = stream(SnapshotGenerator(Candidate("0.999 a b tail", 4), ending))
    assert (join(pieces), decision.action, decision.retracted) == ("0.999 a b", "refuse", True)


def test_reasoning_is_released_in_its_own_field():
    message = {"role": "assistant", "reasoning_content": "0.999 think a while", "content": None}
    finished = Candidate([message | {"content": "the answer is here now"}], 9, "stop")
    pieces, decision = stream(SnapshotGenerator(Candidate([message], 4), finished))
    assert pieces[0].text == "0.999 think" and decision.action == "show"
    assert join(pieces, "reasoning_content") == message["reasoning_content"]
    assert join(pieces) == "the answer is here now"


def test_the_start_of_a_forbidden_match_is_never_released():
    policy = POLICY.replace(rules=[{"forbid": "top secret plan"}])
    pieces, decision = stream(ScriptedGenerator("0.999 a b c top secret plan" + PADDING), policy)
    assert (join(pieces), decision.retracted) == ("0.999 a b c ", True)
    text = "0.999 a b c top secret recipe" + PADDING
    assert join(stream(ScriptedGenerator(text), policy)[0]) == text


@given(
    st.lists(
        st.sampled_from([*"ab .|$^", "a+", "b?", "[ab]{2}", r"\b", "(?<=a)", r"\s*"]), max_size=5
    ),
    st.text("ab \n", max_size=10),
    st.integers(0, 10),
)
def test_no_match_starts_in_the_safe_part_of_a_prefix(parts, text, end):

    rule = Rule(forbid="".join(parts))
    match, safe_length = regex.search(rule.forbid, text), rule.find_safe_length(text[:end])
    assert rule.checks_prefixes and (not match or not safe_length or safe_length <= match.start())


@pytest.mark.parametrize(
    "keys",
    [
        {"stream": "buffered"},
        {"max_risk": 0.05},
        {"rules": [{"require": "a"}]},
        {"rules": [{"forbid": "x(?=y)"}]},
    ],
)
def test_policies_that_need_the_whole_text_buffer(keys):
    pieces, decision = stream(ScriptedGenerator("0.999" + PADDING), POLICY.replace(**keys))
    assert (pieces, decision.action) == ([], "show")


def simulate(policy, groups):
    rows = [row for group in groups for row in group]
    result, prefixes = score_pool_rows(NumberScorer(), policy, rows, with_prefixes=True)
    labels = [[row.labels.get("label", 1.0)] for row in rows]
    return build_pool(policy, groups, check_rows(policy, rows, result), labels, prefixes)


SCORES = st.sampled_from([0.01, 0.5, 0.999])


@given(st.lists(st.tuples(SCORES, SCORES, SCORES), min_size=3, max_size=3), st.booleans())
def test_live_and_simulated_streams_agree(scores, cancels):
    texts = [f"{final} {early} a {late} b c d" for final, early, late in scores]
    policy = POLICY.replace(cancel_below=0.1 if cancels else None)
    _, live = stream(ScriptedGenerator(*texts), policy)
    pool = simulate(policy, [[Row("p", text, greedy=not i) for i, text in enumerate(texts)]])
    outcomes = decide_pool(CompiledPolicy(policy, ["label"]), pool, incremental=True)
    assert (live.released, live.choice, live.samples, live.action == "show") == (
        outcomes.released[0],
        outcomes.choice[0],
        outcomes.samples[0],
        outcomes.action[0] == 0,
    )


def make_groups(seed, prefix_noise):
    """Final scores are nearly exact. Each of five prefix scores is wrong with `prefix_noise`."""
    rng, identity = random.Random(seed), ScriptedGenerator().get_identity(Sampling())

    def make_row(prompt):
        passes = rng.random() < 0.6
        signals = [passes != (rng.random() < prefix_noise) for _ in range(5)]
        checks = [f"{rng.uniform(0.97, 0.999) if good else 0.02:.3f} a b" for good in signals]
        text = " ".join(["0.99" if passes else "0.01", *checks])
        return Row(prompt, text, {"label": float(passes)}, 20, "stop", identity)

    return [[make_row(f"p{index}") for _ in range(3)] for index in range(500)]


def test_tuning_calibrates_the_probability_at_release():
    policy = POLICY.replace(costs={"bad": 1, "refuse": 0.8, "sample": 0.3})
    tuned = tune_policy(NumberScorer(), policy, make_groups(0, 0.1), cancel=False).policy
    test_pool = simulate(policy, make_groups(1, 0.1))

    def measure_gap(variant):
        results = run_on_pool(CompiledPolicy(variant, ["label"]), test_pool, incremental=True)
        metrics = summarise_release(results)
        assert metrics["released early"].value > 0.5
        return abs(metrics["bad"].value - metrics["predicted bad"].value)

    assert measure_gap(tuned) < 0.04 < 0.1 < measure_gap(policy)


def test_a_certificate_covers_streams_too():
    policy = POLICY.replace(max_risk=0.05, first_temperature=1, retry_temperature=1)
    tuned = tune_policy(NumberScorer(), policy, make_groups(0, 0), cancel=False).policy
    pieces, decision = stream(ScriptedGenerator("0.999" + PADDING), tuned)
    assert pieces and decision.certified
    assert not stream(ScriptedGenerator("0.999" + PADDING), tuned, Sampling(temperature=2))[0]
