from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import expost
from expost.data.records import Row
from expost.eval.studies import STUDY_KINDS, import_study, separation
from expost.generator.likelihood import LikelihoodModel
from expost.scorer.training.config import ClassWeights, WeightedTrainConfig
from expost.stats import information
from expost.stats.arrays import sigmoid
from expost.utils.settings import read_yaml
from support import tiny

CLASS_WEIGHTS = ClassWeights(passing=0.25, failing=1)


def test_bundled_study_configs_are_valid(monkeypatch):
    monkeypatch.setenv("EXPOST_DATA", "data")
    kinds = set()
    for path in (Path(__file__).parent.parent / "configs").glob("study-*.yaml"):
        data = read_yaml(path)
        kind = data.pop("kind", "shift")
        kinds.add(kind)
        import_study(kind).Config.parse(data, str(path))
    assert kinds == set(STUDY_KINDS)


def test_router_rejects_weighted_scorer_until_calibrated(tmp_path, causal_backbone, cli):
    rows = [{"prompt": f"question {n}", "completion": "so", "label": n % 2} for n in range(300)]
    config = WeightedTrainConfig(
        **tiny.make_settings(causal_backbone, epochs=1), class_weights=CLASS_WEIGHTS
    )
    expost.train(rows, tmp_path / "weighted", config)
    weighted = expost.Scorer.load(tmp_path / "weighted")
    assert weighted.score("question", ["so"])[0]["label"] == pytest.approx(0.2, abs=0.08)
    with pytest.raises(expost.ExpostError, match="expost calibrate"):
        expost.Router(weighted, expost.Policy())
    expost.calibrate(tmp_path / "weighted", rows, tmp_path / "calibrated")
    router = expost.Router(expost.Scorer.load(tmp_path / "calibrated"), expost.Policy())
    assert router.route("question", ["so"]).probability == pytest.approx(0.5, abs=0.1)
    with pytest.raises(expost.ExpostError, match="unknown key"):
        expost.TrainConfig.parse({"class_weights": CLASS_WEIGHTS}, "config")


def test_separation_detects_synthetic_contraction_but_not_noise():
    rng = np.random.default_rng(0)
    observed, hidden = rng.normal(0, 1.5, (2, 3000))
    full_posterior, partial_posterior = (
        sigmoid(observed + hidden),
        sigmoid(observed / np.sqrt(1 + np.pi * 1.5**2 / 8)),
    )
    runs = {"log": full_posterior, "brier": full_posterior, "weighted": partial_posterior}
    runs = {name: (q + rng.normal(0, 0.002, (3, 3000))).clip(0, 1) for name, q in runs.items()}
    raw = information.compute_weighted_prediction(runs["weighted"], 0.25, 1)
    scores = separation.HeldOutScores(
        runs, raw, (rng.random(3000) < full_posterior) * 1.0, np.arange(3000)
    )
    metrics = separation.analyse_scores(scores, CLASS_WEIGHTS)
    assert [entry["verdict"] for entry in metrics["convex_order"]] == ["can't tell", "dominates"]
    assert metrics["curvature"] == {"low": 0.25, "high": 1, "holds": True}
    assert metrics["attention"]["is_determined"] and metrics["attention"]["reversal_price"] > 0
    at_threshold = next(entry["extra"] for entry in metrics["cost"] if entry["threshold"] == 0.8)
    assert at_threshold["weighted, at 0.5"].value == pytest.approx(
        at_threshold["weighted, recalibrated"].value
    )
    overall = metrics["cost"][-1]["extra"]
    assert overall["weighted, at 0.5"].low > overall["weighted, recalibrated"].low > 0


def test_separation_study_trains_every_loss_and_seed(
    tmp_path, study, labelled_file, causal_backbone
):
    training = tiny.make_settings(causal_backbone, epochs=2, criteria=["true"])
    results = study(
        {"kind": "separation", "data": str(labelled_file), "training": training, "seeds": [0, 1]}
    )
    assert [entry["auc"] > 0.9 for entry in results["scorers"]] == [True] * 3
    assert len(list((tmp_path / "out" / "stages").iterdir())) == 6


def test_distortion_study_reports_distortion_only_under_mismatch(study):
    results = study({"kind": "distortion", "betas": [10]})
    assert results["setting"]["mismatched"] > 1.5 > 1.001 > results["setting"]["matched"]


def test_log_likelihoods_match_transformers_reference(causal_backbone):
    rows = [
        Row("question", "right thanks"),
        Row("well so question", "so well " * 14),
        Row("question", "so " * 300),
    ]
    log_likelihoods, token_counts = LikelihoodModel(str(causal_backbone)).compute_log_likelihoods(
        rows
    )
    model = AutoModelForCausalLM.from_pretrained(causal_backbone)
    tokenizer = AutoTokenizer.from_pretrained(causal_backbone)
    for row, log_likelihood, token_count in zip(
        rows[:2], log_likelihoods, token_counts, strict=False
    ):
        text = f"<|im_start|>user\n{row.prompt}<|im_end|>\n"
        text += f"<|im_start|>assistant\n{row.completion}<|im_end|>"
        ids = torch.tensor([tokenizer.encode(text)])
        log_probs = model(ids).logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None])
        assert log_likelihood == pytest.approx(
            log_probs[-int(token_count) :].sum().item(), abs=0.03
        )
    assert np.isnan(log_likelihoods[2])


def test_decoding_study_compares_settings(study, causal_backbone, labelled_file):
    settings = {"free": {"max_tokens": 60}, "same": {"max_tokens": 60}, "stub": {"max_tokens": 1}}
    settings["same"]["seed"] = 5
    settings["zero"] = {"max_tokens": 60, "seed": 0}
    settings["greedy"] = {"max_tokens": 60, "temperature": 0}
    models = dict.fromkeys(["generator", "evaluator"], str(causal_backbone))
    config = {"kind": "decoding", "prompts": str(labelled_file), "test_prompts": 24, "mauve": True}
    config["seed"] = 5
    results = study(config | models | {"settings": settings})
    by_name = {entry["name"]: entry for entry in results["settings"]}
    assert by_name["same"]["win_rate"] == 0.5 and 0 <= by_name["free"]["mauve"] < 50
    assert by_name["zero"]["coherence"] != by_name["free"]["coherence"]
    assert by_name["greedy"]["coherence"] > by_name["free"]["coherence"]
    assert by_name["stub"]["diversity_left_out"] == 24 and by_name["stub"]["cut"] > 20
