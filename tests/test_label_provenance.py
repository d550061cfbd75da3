"""All labels train, and only people's calibrate and test where there are both kinds."""

import json

import numpy as np
import pytest

import expost
from expost.errors import InputError
from expost.scorer.manifest import Manifest
from expost.scorer.training.config import TrainConfig
from expost.scorer.training.train import read_splits
from support import tiny


def set_source(rows, label_source):
    return [row | {"label_source": label_source} for row in rows]


def get_prompts(items):
    return {item.prompt for item in items}


@pytest.mark.parametrize("human_source", ["human", None])
def test_only_human_labels_are_held_out_and_no_prompt_leaks(human_source):
    judged = set_source(tiny.make_labelled_rows(200), "judge")
    splits = read_splits(judged + set_source(judged[:160], human_source), TrainConfig(), None)
    held_out = splits.calibration + splits.test
    assert {row.label_source for row in held_out} == {human_source}
    assert len(get_prompts(splits.calibration)) == len(get_prompts(splits.test)) == 14
    assert get_prompts(held_out).isdisjoint(get_prompts(splits.train))
    assert sum(row.label_source == "judge" for row in splits.train) == 4 * (200 - 28)


def test_a_criterion_without_human_labels_calibrates_on_the_judges():
    judged = set_source(tiny.make_labelled_rows(60), "judge")
    human = [row | {"polite": None} for row in set_source(judged, "human")]
    splits = read_splits(judged + human, TrainConfig(), None)
    kinds = {(row.label_source, *row.labels) for row in splits.calibration + splits.test}
    assert kinds == {("human", "true"), ("judge", "polite")}


def test_reviewed_escalations_do_not_displace_a_judges_random_rows():
    reviewed = [row | {"selected_by": "escalation"} for row in tiny.make_labelled_rows(9, seed=1)]
    data = set_source(tiny.make_labelled_rows(30), "judge") + set_source(reviewed, "human")
    splits = read_splits(data, TrainConfig(), None)
    assert {row.label_source for row in splits.calibration} == {"judge"}


def test_too_few_human_labels_are_an_error():
    data = set_source(tiny.make_labelled_rows(50), "judge") + tiny.make_labelled_rows(4, seed=1)
    with pytest.raises(InputError, match=r"label_source is human.*4 labelled prompts"):
        read_splits(data, TrainConfig(), None)


def test_corrections_do_not_change_which_spot_checks_are_held_out():
    spot_checks, corrections = [], []
    for index in range(100):
        shown = {"prompt": f"question {index}", "selected_by": "spot_check"}
        spot_checks.append(shown | {"completion": tiny.WRONG, "label": index % 4 > 0})
        if not spot_checks[-1]["label"]:
            corrected = shown | {"selected_by": "correction"}
            corrections.append(corrected | {"completion": tiny.GOOD, "label": True})
            corrections.append(corrected | {"chosen": tiny.GOOD, "rejected": tiny.WRONG})
    config = TrainConfig(calibration_share=0.4)
    plain = read_splits(spot_checks, config, None)
    splits = read_splits(spot_checks + corrections, config, None)
    assert (splits.calibration, splits.test) == (plain.calibration, plain.test)
    assert get_prompts(splits.calibration + splits.test).isdisjoint(get_prompts(splits.train))
    assert len(splits.train) > len(plain.train)


def test_calibrate_records_the_source_and_reports_agreement(cli, causal_scorer_directory, tmp_path):
    human = set_source(tiny.make_labelled_rows(40, seed=1, per_prompt=1), "human")
    judged = [
        row | {"label_source": "judge", "true": 0.9 if row["true"] == (index >= 10) else 0.2}
        for index, row in enumerate(human)
    ]
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", judged + human)
    result = cli("calibrate", causal_scorer_directory, data, "--out", tmp_path / "out")
    assert "people's labels" in result.out and "0.750" in result.out
    assert Manifest.read(tmp_path / "out").label_source == "human"
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())["criteria"]
    rates = {name: summary[name]["judge_agreement"]["rate"]["value"] for name in summary}
    assert rates == {"true": 0.75, "polite": 1}


def test_soft_judge_labels_are_learned_as_probabilities(causal_backbone, tmp_path):
    rows = [
        row | {"true": 0.8 if row["true"] else 0.3, "label_source": "judge"}
        for row in tiny.make_labelled_rows(80)
    ]
    tiny.train(rows, tmp_path / "out", causal_backbone, criteria=["true"])
    scorer = expost.Scorer.load(tmp_path / "out", "float32")
    assert scorer.label_source == "judge"
    scores = scorer.score_many([("question 1 1", tiny.GOOD), ("question 1 1", tiny.WRONG)])
    np.testing.assert_allclose(scores[:, 0], [0.8, 0.3], atol=0.05)
