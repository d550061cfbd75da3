"""Prefix scores by position, and the held-out scores that a scorer stores."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import expost
from expost import Scorer
from expost.data.records import Row
from expost.errors import InputError
from expost.scorer import held_out
from expost.scorer.training.train import read_splits
from expost.stats.arrays import sigmoid
from expost.stats.calibration import PrefixCalibrator, fit_calibrator, fit_prefix_calibrator
from support import tiny

STORED_SCORER = Path(__file__).with_name("stored") / "scorer"


def test_prefix_calibrator_corrects_an_error_that_depends_on_position():
    rng = np.random.default_rng(0)
    positions, logits = rng.choice([0, 8, 128], 9000), rng.normal(0, 2, 9000)
    expected = sigmoid(np.where(positions == 0, 0.2 * logits - 1, logits + (positions == 128)))
    labels = (rng.random(9000) < expected).astype(float)
    calibrator = fit_prefix_calibrator(logits, positions, labels, np.arange(9000))
    assert np.abs(calibrator(logits, positions) - expected).mean() < 0.02
    assert np.abs(fit_calibrator(logits, labels, np.arange(9000))(logits) - expected).mean() > 0.1


def test_live_and_offline_prefix_scores_use_the_same_position(causal_scorer_directory):
    scorer = Scorer.load(causal_scorer_directory, "float32")
    calibrator = PrefixCalibrator(
        positions=(0, 3), position_slopes=(0, 0), position_intercepts=(0, np.log(4))
    )
    calibrators = dict.fromkeys(scorer.criteria, calibrator)
    scorer.manifest = scorer.manifest.update_heads("prefix_calibrator", calibrators)
    texts = ["right", "right thanks", "right thanks so"]
    live = scorer.score_many([("question", text) for text in texts], finished=[False] * 3)
    _, (offline,) = scorer.score_prefixes([Row("question", texts[-1])], 1)
    # The intercept is log(1 + position), so the odds are 1 + position.
    np.testing.assert_allclose(live[:, 0], [2 / 3, 3 / 4, 4 / 5])
    np.testing.assert_allclose(offline, live)


def test_summary_reports_prefix_metrics_by_position(causal_scorer_directory):
    summary = json.loads((causal_scorer_directory / "summary.json").read_text())["criteria"]
    ranges = {
        (item["min_tokens"], item["max_tokens"]): item for item in summary["polite"]["prefixes"]
    }
    assert list(ranges) == [(0, 0), (1, 1), (2, 3), (4, 7)]
    # The second word decides this criterion.
    assert ranges[1, 1]["auc"] < 0.75 and ranges[2, 3]["auc"] > 0.95
    assert ranges[2, 3]["calibration_error"] < 0.1


def test_training_stores_the_scores_of_calibration_prompts(causal_scorer_directory, labelled_file):
    scorer = Scorer.load(causal_scorer_directory, "float32")
    rows = read_splits(labelled_file, expost.TrainConfig(), None).calibration
    assert [group.shape for group in scorer.held_out_scores] == [(4, 2)] * (len(rows) // 4)
    np.testing.assert_allclose(
        np.concatenate(scorer.held_out_scores), scorer.score_rows(rows), atol=1e-4
    )


def test_calibrate_adds_held_out_scores_to_a_scorer_that_has_none(tmp_path):
    scorer = Scorer.load(STORED_SCORER, "float32")
    assert scorer.held_out_scores == []
    rows = tiny.make_labelled_rows(20, seed=5, per_prompt=3)
    expost.calibrate(STORED_SCORER, rows, tmp_path / "out", scorer.criteria, test_share=0)
    assert [len(group) for group in Scorer.load(tmp_path / "out").held_out_scores] == [3] * 20


def test_held_out_scores_are_limited_in_size():
    scores = np.tile(np.linspace(0, 1, 40), 600)[:, None]
    groups = held_out.group_scores(scores, np.repeat(np.arange(600), 40))
    assert len(groups) == 500
    np.testing.assert_allclose(groups[7], scores[:32], atol=1e-4)


@pytest.mark.parametrize("content", ["{", '{"prompts": [[[0.5]]]}', '{"prompts": [[[2, 0]]]}'])
def test_damaged_held_out_scores_are_reported(tmp_path, causal_scorer_directory, content):
    directory = shutil.copytree(causal_scorer_directory, tmp_path / "scorer")
    (directory / held_out.FILE_NAME).write_text(content)
    with pytest.raises(InputError, match=r"held_out_scores\.json is damaged"):
        Scorer.load(directory)
