"""Rows that exceed `max_length`: what is kept, what is reported and how it is scored."""

import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import expost
from expost import Scorer
from expost.data.records import Row
from expost.scorer.inference import model_runner
from expost.scorer.manifest import DEFAULT_BASE_RATE, Manifest
from expost.scorer.model import attention, context_length
from expost.scorer.template import build_causal_template
from expost.scorer.tokenization import Renderer
from support import tiny
from support.tiny import GOOD, WRONG

LONG_PROMPT = "so " * 400 + "question"
TOKENIZER = tiny.make_chat_tokenizer()
RENDERER = Renderer(TOKENIZER.backend_tokenizer, build_causal_template(TOKENIZER), 256)


@pytest.fixture(scope="module")
def scorer(causal_scorer_directory):
    return Scorer.load(causal_scorer_directory, "float32")


def render_turns(turns):
    prompt = [{"role": role, "content": content} for role, content in turns]
    (rendered,) = RENDERER.render([(prompt, GOOD)])
    return rendered.windows[0].ids


QUESTION = "well " * 60 + "MIDDLE" + " well" * 70


@pytest.mark.parametrize(
    ("turns", "expected_parts"),
    [
        ([("system", "A" + " so" * 900 + " Z"), ("user", QUESTION)], [QUESTION, "A", "Z"]),
        ([("system", "so " * 900), ("user", QUESTION), ("tool", "RESULT")], [QUESTION, "RESULT"]),
        ([("user", "ASK"), ("assistant", "CALL"), ("tool", "so " * 900 + "END")], ["ASK", "END"]),
        ([("user", "so " * 900), ("user", "ASK"), *[("tool", "so " * 20)] * 40], ["ASK"]),
        ([("system", "RULES"), ("user", "A" + " so" * 900 + " Z")], ["RULES", "A", "Z"]),
    ],
)
def test_shortening_keeps_the_last_user_turn(turns, expected_parts):
    text = TOKENIZER.decode(render_turns(turns))
    for part in expected_parts:
        assert part in text


ROLES = st.sampled_from(["system", "user", "assistant", "tool"])


@given(st.lists(st.tuples(ROLES, st.integers(0, 300)), min_size=1, max_size=6))
def test_any_shortened_prompt_fits(turn_lengths):
    turns = [(role, "so " * length) for role, length in turn_lengths]
    assert len(render_turns(turns)) <= RENDERER.max_length


def test_truncation_is_reported_from_one_rendering(scorer, monkeypatch):
    monkeypatch.setattr(scorer.renderer, "render", Mock(wraps=scorer.renderer.render))
    candidates = [("question", GOOD), (LONG_PROMPT, GOOD), ("question", "so " * 400)]
    assert scorer.score_candidates(candidates).truncated.tolist() == [False, True, True]
    assert scorer.renderer.render.call_count == 1
    assert scorer.score_candidates([]).scores.shape == (0, 2)


def test_every_score_of_a_shortened_prompt_is_scaled_by_the_base_rate(scorer):
    base_rates = np.array([head.base_rate for head in scorer.manifest.criteria.values()])
    np.testing.assert_allclose(base_rates, [0.5, 0.6], atol=0.15)
    manifest = scorer.manifest.update_heads("base_rate", dict.fromkeys(scorer.criteria, 1.0))
    unscaled = Scorer(manifest, scorer.renderer, scorer.engine)

    def score_all_ways(model, prompt):
        rows = [Row(prompt, GOOD), Row(prompt, WRONG)]
        finals, prefix_scores = model.score_prefixes(rows, every=1)
        prefixes = model.score_many([(prompt, "right")], [scorer.create_cache()], [False])
        return np.concatenate([model.score_rows(rows), finals.scores, *prefix_scores, prefixes])

    for prompt, factor in [(LONG_PROMPT, base_rates), ("question", 1)]:
        expected = score_all_ways(unscaled, prompt) * factor
        np.testing.assert_allclose(score_all_ways(scorer, prompt), expected, atol=1e-6)


@pytest.mark.parametrize("pass_rate", [None, 0.1])
def test_a_scorer_without_base_rates_keeps_its_fingerprint(tmp_path, pass_rate):
    directory = shutil.copytree(Path(__file__).with_name("stored") / "scorer", tmp_path / "scorer")
    manifest = Manifest.read(directory)
    if pass_rate:
        criteria = {name: {"pass_rate": pass_rate} for name in manifest.criteria}
        (directory / "summary.json").write_text(json.dumps({"criteria": criteria}))
    stored = Scorer.load(directory, "float32")
    assert stored.fingerprint == manifest.fingerprint
    head = next(iter(manifest.criteria.values()))
    unscaled = head.calibrator(stored.compute_logits([(LONG_PROMPT, GOOD)])[:, 0])
    expected = unscaled * (pass_rate or DEFAULT_BASE_RATE)
    np.testing.assert_allclose(stored.score_many([(LONG_PROMPT, GOOD)])[:, 0], expected)


def test_shortened_rows_do_not_change_the_calibrators(tmp_path, causal_scorer_directory):
    rows = tiny.make_labelled_rows(30, seed=7)
    long_rows = []
    for row in tiny.make_labelled_rows(30, seed=8):
        long_rows.append(row | {"prompt": LONG_PROMPT + row["prompt"], "true": not row["true"]})
    heads = []
    for name, data in {"short": rows, "mixed": rows + long_rows}.items():
        expost.calibrate(
            causal_scorer_directory, data, tmp_path / name, test_share=0, dtype="float32"
        )
        heads.append(Manifest.read(tmp_path / name).criteria["true"])
    assert heads[0].calibrator == heads[1].calibrator
    assert heads[0].prefix_calibrator == heads[1].prefix_calibrator


def test_score_prints_truncated_under_calibrates_max_length(tmp_path, cli, causal_scorer_directory):
    data = tiny.write_jsonl(tmp_path / "labelled.jsonl", tiny.make_labelled_rows(30, seed=7))
    result = cli(
        "calibrate", causal_scorer_directory, data, "--out", tmp_path / "out", "--max-length", 48
    )
    assert result.code == 0, result.err
    records = [
        {"prompt": "question", "completion": GOOD},
        {"prompt": "question", "chosen": "so " * 60, "rejected": GOOD},
        {"prompt": "question", "completion": GOOD},
        {"prompt": "so " * 60, "completion": GOOD},
    ]
    rows = cli("score", tmp_path / "out", tiny.write_jsonl(tmp_path / "rows.jsonl", records)).rows
    assert [row["truncated"] for row in rows] == [False, True, False, True]


@pytest.mark.parametrize(("memory_bytes", "expected"), [(2**36, 8192), (2**29, 4096), (1, 2048)])
def test_max_length_defaults_to_the_context_length_as_memory_allows(
    tmp_path, monkeypatch, memory_bytes, expected
):
    monkeypatch.setattr(context_length, "get_total_memory", lambda device: memory_bytes)
    head = "AutoModelForSequenceClassification"
    model = tiny.save_causal_model(tmp_path / "model", head=head, max_position_embeddings=8192)
    rows = tiny.make_labelled_rows(12)
    tiny.train(rows, tmp_path / "trained", model, epochs=1, test_share=0)
    expost.calibrate(model, rows, tmp_path / "calibrated", test_share=0)
    for name in ("trained", "calibrated"):
        assert Manifest.read(tmp_path / name).max_length == expected


def test_max_length_is_lowered_only_for_rows_too_long_to_train_on(tmp_path, monkeypatch):
    monkeypatch.setattr(context_length, "estimate_activation_bytes", lambda *_: 2**50)
    model = tiny.save_causal_model(tmp_path / "model", max_position_embeddings=4096)
    rows = tiny.make_labelled_rows(12)
    long_row = rows[0] | {"prompt": "so " * 2100}
    for data, expected in [(rows, 4096), ([*rows, long_row], 2048)]:
        tiny.train(data, tmp_path / "out", model, epochs=1, test_share=0)
        assert Manifest.read(tmp_path / "out").max_length == expected


@pytest.mark.parametrize("use_cache", [False, True])
def test_a_long_row_is_read_in_chunks_with_the_same_result(scorer, monkeypatch, use_cache):
    candidates = [("question " * 150, text) for text in (GOOD, WRONG, "well so " * 30)]
    expected = scorer.compute_logits(candidates)
    create_kernel = Mock(wraps=attention.create_kernel)
    monkeypatch.setattr(attention, "create_kernel", create_kernel)
    monkeypatch.setattr(model_runner, "BATCH_TOKENS", {"cpu": 16})
    caches = [scorer.create_cache()] * len(candidates) if use_cache else None
    np.testing.assert_allclose(scorer.compute_logits(candidates, caches), expected, atol=1e-4)
    assert max(len(mask) for call in create_kernel.call_args_list for mask in call.args[0]) == 16
