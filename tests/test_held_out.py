"""Calibration and test parts hold only random rows whose prompts the model has never seen."""

import json
import shutil

import pytest

import expost
from expost.data.reading import read_labelled
from expost.data.splits import compute_prompt_digest
from expost.errors import InputError
from expost.scorer.manifest import (
    SEEN_FILE_NAME,
    Manifest,
    read_inherited_prompts,
    read_seen_prompts,
)
from expost.scorer.training.config import TrainConfig
from expost.scorer.training.train import read_splits
from support import tiny


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_selected_by_is_read_in_lower_case(tmp_path, suffix):
    header = ["prompt", "completion", "label", "Selected By"]
    cells = [["q", "a", "yes", value] for value in (" Escalation", "FEEDBACK", "random", "")]
    if suffix == "csv":
        lines = [",".join(row) for row in [header, *cells]]
    else:
        lines = [json.dumps(dict(zip(header, row, strict=True))) for row in cells]
    path = tmp_path / f"rows.{suffix}"
    path.write_text("\n".join(lines))
    rows = read_labelled([path]).rows
    assert [row.selected_by for row in rows] == ["escalation", "feedback", "random", None]
    assert [row.is_selection_biased for row in rows] == [True, True, False, False]


def mark_selected(rows, selected_by="escalation"):
    return [row | {"selected_by": selected_by} for row in rows]


def get_digests(items):
    return {compute_prompt_digest(item.prompt) for item in items}


def test_selected_rows_and_their_prompts_only_train(caplog):
    random_rows = tiny.make_labelled_rows(60)
    selected = mark_selected(random_rows[:80:4]) + mark_selected(
        tiny.make_labelled_rows(40, seed=1), "feedback"
    )
    splits = read_splits(random_rows + selected, TrainConfig(), None)
    held_out = splits.calibration + splits.test
    assert not any(row.is_selection_biased for row in held_out)
    assert get_digests(held_out).isdisjoint(get_digests(splits.train))
    assert len(splits.train + held_out) == len(random_rows + selected)
    assert len(get_digests(splits.calibration)) == len(get_digests(splits.test)) == 10
    assert "180 rows have selected_by" in caplog.text and "80 rows or pairs" in caplog.text


def test_a_given_test_set_loses_selected_rows_and_their_prompts(caplog):
    selected = mark_selected(tiny.make_labelled_rows(5, seed=1))
    data = tiny.make_labelled_rows(20) + selected
    unusable = mark_selected(tiny.make_labelled_rows(3, seed=2)) + tiny.make_labelled_rows(
        2, seed=1
    )
    splits = read_splits(data, TrainConfig(), unusable + tiny.make_labelled_rows(4, seed=3))
    assert {row.prompt for row in splits.test} == {f"question 3 {index}" for index in range(4)}
    assert (
        "12 rows have selected_by other than random or spot_check, and are left out" in caplog.text
    )
    with pytest.raises(InputError, match="no test rows remain"):
        read_splits(data, TrainConfig(), unusable)


def test_too_few_random_rows_are_an_error(tmp_path, causal_scorer_directory):
    data = mark_selected(tiny.make_labelled_rows(50, seed=1)) + tiny.make_labelled_rows(4, seed=2)
    with pytest.raises(InputError, match=r"selected_by.*too few rows.*4 labelled prompts"):
        read_splits(data, TrainConfig(), None)
    with pytest.raises(InputError, match=r"selected_by.*too few rows.*4 labelled prompts"):
        expost.calibrate(causal_scorer_directory, data, tmp_path / "out")


def test_training_from_a_scorer_inherits_its_seen_prompts(tmp_path, causal_scorer_directory):
    inherited = read_seen_prompts(causal_scorer_directory)
    data = tiny.make_labelled_rows(40) + tiny.make_labelled_rows(20, seed=1)
    splits = read_splits(data, TrainConfig(backbone=str(causal_scorer_directory)), None)
    assert get_digests(splits.calibration + splits.test).isdisjoint(inherited)
    tiny.train(data, tmp_path / "out", causal_scorer_directory, epochs=1)
    assert read_seen_prompts(tmp_path / "out") > inherited


def test_calibrate_uses_only_random_rows_with_new_prompts(
    tmp_path, causal_scorer_directory, caplog
):
    inherited = read_seen_prompts(causal_scorer_directory)
    new_rows = tiny.make_labelled_rows(20, seed=1)
    seen_rows = [
        row
        for row in tiny.make_labelled_rows(40)
        if compute_prompt_digest(row["prompt"]) in inherited
    ]
    mixed_rows = new_rows + seen_rows + mark_selected(tiny.make_labelled_rows(20, seed=2))
    for name, data in {"new": new_rows, "mixed": mixed_rows}.items():
        summary = expost.calibrate(causal_scorer_directory, data, tmp_path / name, dtype="float32")
        assert summary["true"].rows == 16
    assert Manifest.read(tmp_path / "mixed").criteria == Manifest.read(tmp_path / "new").criteria
    assert read_seen_prompts(tmp_path / "mixed") > inherited
    assert "80 rows have selected_by" in caplog.text


def test_a_scorer_on_the_hub_passes_on_its_seen_prompts(causal_scorer_directory, monkeypatch):
    monkeypatch.setattr(
        "transformers.utils.cached_file", lambda _, name: causal_scorer_directory / name
    )
    assert read_inherited_prompts("team/scorer") == read_seen_prompts(causal_scorer_directory)


def test_a_starting_scorer_without_its_seen_prompts_is_an_error(tmp_path, causal_scorer_directory):
    directory = shutil.copytree(causal_scorer_directory, tmp_path / "scorer")
    (directory / SEEN_FILE_NAME).unlink()
    with pytest.raises(InputError, match=SEEN_FILE_NAME):
        read_splits(tiny.make_labelled_rows(20), TrainConfig(backbone=str(directory)), None)
