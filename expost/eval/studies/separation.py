"""Compare training with costs (a class-weighted loss) to thresholding a proper-loss scorer."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from expost.errors import InputError
from expost.eval.studies.inputs import ScorerRecipe
from expost.eval.studies.separation_report import build_separation_report
from expost.eval.studies.stages import Stages
from expost.reporting.page import Report
from expost.scorer.splits import Splits, get_labelled_rows
from expost.scorer.training.config import ClassWeights, WeightedTrainConfig
from expost.scorer.training.train import read_splits
from expost.stats import information, intervals, metrics
from expost.stats.arrays import Floats, Ints, logit, sigmoid
from expost.stats.calibration import fit_calibrator
from expost.stats.intervals import Estimate
from expost.utils.settings import PathOrHubId

LOSSES = ("log", "brier", "weighted")
THRESHOLDS = np.linspace(0.05, 0.95, 19).round(2)
STOP_LOSS_LEVELS = np.linspace(0.1, 0.9, 9).round(1)


class Config(ScorerRecipe):
    """The settings of a separation study, which trains one scorer per loss and seed."""

    test: PathOrHubId | None = None
    class_weights: ClassWeights = ClassWeights(passing=0.25, failing=1)
    seeds: list[int] = Field(default=[0, 1, 2], min_length=2, max_length=100)

    @model_validator(mode="after")
    def _validate_seeds(self) -> Self:
        if len(set(self.seeds)) < len(self.seeds) or min(self.seeds) < 0:
            raise ValueError(f"seeds must be distinct non-negative integers, got {self.seeds}")
        return self


@dataclass
class HeldOutScores:
    """Every scorer's output on the test rows.

    Attributes:
        calibrated: Calibrated scores by loss, of shape [seed, row].
        weighted_raw: Uncalibrated scores of the class-weighted loss, of shape [seed, row].
        labels: The label of every row.
        prompt_indices: The prompt of every row, by which intervals are clustered.
    """

    calibrated: dict[str, Floats]
    weighted_raw: Floats
    labels: Floats
    prompt_indices: Ints

    def estimate_mean(self, per_row_sr: Floats, test_count: int = 1) -> Estimate:
        """Estimate the mean over prompts and seeds, as one of `test_count` simultaneous tests."""
        seed_mean = intervals.estimate_clustered_mean(per_row_sr.mean(0), self.prompt_indices)
        return intervals.add_seed_variance(per_row_sr.mean(1), seed_mean, test_count)

    def estimate_statistic(self, statistic: Callable[[int, Ints], float]) -> Estimate:
        """Estimate `statistic(seed_index, row_indices)`, bootstrapping over prompts."""
        seeds, all_indices = range(len(self.weighted_raw)), np.arange(len(self.labels))
        seed_mean = intervals.compute_bootstrap_interval(
            lambda rows: float(np.mean([statistic(seed, rows) for seed in seeds])),
            self.prompt_indices,
        )
        per_seed = np.array([statistic(seed, all_indices) for seed in seeds])
        return intervals.add_seed_variance(per_seed, seed_mean)


def run(config: Config, stages: Stages) -> tuple[dict[str, Any], Report]:
    """Train a scorer for every loss and seed, and compare them on the test rows."""
    scores = _train_and_score(config, stages)
    results = {"seeds": config.seeds} | analyse_scores(scores, config.class_weights)
    return results, build_separation_report(results)


def _train_and_score(config: Config, stages: Stages) -> HeldOutScores:
    splits = read_splits(config.load_records(), config.training, config.test)
    if len(splits.criteria) > 1 or splits.meaning != "acceptability" or not splits.test:
        raise InputError(
            "this study needs labelled rows, test rows and one criterion. Choose it with "
            f"`training: {{criteria: [{splits.criteria[0]}]}}`."
        )
    from expost.scorer.calibration.rows import build_label_matrix, get_prompt_indices

    calibration_rows = get_labelled_rows(splits.calibration, splits.criteria, splits.meaning)
    test_rows = get_labelled_rows(splits.test, splits.criteria, splits.meaning)
    calibration_labels = build_label_matrix(calibration_rows, splits.criteria)[:, 0]
    test_labels = build_label_matrix(test_rows, splits.criteria)[:, 0]
    calibrated: dict[str, list[Floats]] = {loss: [] for loss in LOSSES}
    weighted_raw = []
    for seed in config.seeds:
        for loss in LOSSES:
            logits = _get_or_compute_logits(
                config, stages, splits, calibration_rows + test_rows, loss, seed
            )
            calibration_logits, test_logits = np.split(logits, [len(calibration_rows)])
            calibrator = fit_calibrator(
                calibration_logits, calibration_labels, get_prompt_indices(calibration_rows)
            )
            calibrated[loss].append(calibrator(test_logits))
            if loss == "weighted":
                weighted_raw.append(sigmoid(test_logits))
    stacked = {loss: np.array(runs) for loss, runs in calibrated.items()}
    return HeldOutScores(
        stacked, np.array(weighted_raw), test_labels, get_prompt_indices(test_rows)
    )


def _get_or_compute_logits(
    config: Config, stages: Stages, splits: Splits, rows: list[Any], loss: str, seed: int
) -> Floats:
    """Train with `loss` and `seed`, and return the raw logits of `rows`."""
    # Early stopping is disabled, so that every run trains for the same number of steps.
    overrides: dict[str, Any] = {"seed": seed, "patience": config.training.epochs}
    if loss == "weighted":
        overrides["class_weights"] = config.class_weights
    overrides |= {"loss": "brier" if loss == "brier" else "log", "contrast_weight": 0}
    training = WeightedTrainConfig(**config.training.model_dump() | overrides)
    inputs = [splits, training]

    def train_and_score() -> list[float]:
        from expost.scorer.scorer import Scorer
        from expost.scorer.training.job import run_job

        directory = stages.get_path("scorer", inputs)
        run_job(replace(splits, test=[]), directory, training)
        logits = Scorer.load(directory, training.dtype).score_rows(rows, raw=True)
        shutil.rmtree(directory)
        return list(logits[:, 0].tolist())

    return np.array(stages.get_or_compute(f"{loss}-{seed}", inputs, train_and_score).value)


def analyse_scores(scores: HeldOutScores, weights: ClassWeights) -> dict[str, Any]:
    """Compare the losses by realised cost, convex order and information."""
    threshold = weights.failing / (weights.passing + weights.failing)
    curvature_ratios = information.compute_curvature_ratio(
        np.array([0.0, 1.0]), weights.passing, weights.failing
    )
    # Convex order requires equal means, but a small calibration set leaves them slightly unequal.
    centred = {}
    for loss, runs in scores.calibrated.items():
        centred[loss] = np.array(
            [_shift_to_mean(scores_r, scores.labels.mean()) for scores_r in runs]
        )
    return {
        "test_rows": len(scores.labels),
        "threshold": threshold,
        "curvature": {
            "low": curvature_ratios.min(),
            "high": curvature_ratios.max(),
            "holds": bool(curvature_ratios.max() <= 1),
        },
        "scorers": [
            _compute_scorer_metrics(scores, loss, centred[loss], threshold) for loss in LOSSES
        ],
        "cost": _compute_costs(scores, threshold),
        "convex_order": [
            _compare_convex_order(scores, centred, other_loss) for other_loss in LOSSES[1:]
        ],
        "attention": _compute_attention_reversal(scores, centred, threshold),
    }


def _shift_to_mean(scores_r: Floats, mean: float) -> Floats:
    """Add the constant to the logits of `scores_r` that makes their mean score `mean`."""
    from scipy.optimize import brentq

    target = np.clip(mean, 1e-6, 1 - 1e-6)
    logits = logit(scores_r)
    offset = brentq(lambda offset: sigmoid(logits + offset).mean() - target, -50, 50)
    return sigmoid(logits + offset)


def _compute_scorer_metrics(
    scores: HeldOutScores, loss: str, centred_sr: Floats, threshold: float
) -> dict[str, Any]:
    def estimate_metric(metric: Callable[[Floats, Floats], float]) -> Estimate:
        return scores.estimate_statistic(
            lambda seed, rows: metric(scores.calibrated[loss][seed, rows], scores.labels[rows])
        )

    value = scores.estimate_statistic(
        lambda seed, rows: information.compute_value_of_information(
            centred_sr[seed, rows], threshold
        )
    )
    mutual = scores.estimate_statistic(
        lambda seed, rows: information.compute_mutual_information(centred_sr[seed, rows])
    )
    return {
        "loss": loss,
        "auc": estimate_metric(metrics.compute_auc),
        "log_loss": estimate_metric(metrics.compute_log_loss),
        "value_of_information": value,
        "mutual_information": mutual,
        "ignored_above": information.compute_attention_price(value.value, mutual.value),
    }


def _compute_costs(scores: HeldOutScores, weights_threshold: float) -> list[dict[str, Any]]:
    """Return one row per threshold, then one (`threshold=None`) averaged over `THRESHOLDS`."""
    loss_by_rule = {
        "brier": "brier",
        "weighted, recalibrated": "weighted",
        "weighted, at 0.5": None,
    }
    rows = []
    for threshold in [*sorted({*THRESHOLDS.tolist(), weights_threshold}), None]:
        grid = THRESHOLDS if threshold is None else np.array([threshold])

        def compute_cost(loss: str | None, grid: Floats = grid) -> Floats:
            scores_sr = scores.calibrated[loss] if loss else scores.weighted_raw
            is_shown_srt = scores_sr[..., None] >= (grid if loss else 0.5)
            return information.compute_realised_cost(
                is_shown_srt, scores.labels[:, None], grid
            ).mean(-1)  # type: ignore[arg-type]

        log_sr = compute_cost("log")
        extra = {
            name: scores.estimate_mean(compute_cost(loss) - log_sr)
            for name, loss in loss_by_rule.items()
        }
        rows.append({"threshold": threshold, "log": scores.estimate_mean(log_sr), "extra": extra})
    return rows


def _compare_convex_order(
    scores: HeldOutScores, centred: dict[str, Floats], other_loss: str
) -> dict[str, Any]:
    log_srk = np.array(
        [information.compute_stop_loss(scores_r, STOP_LOSS_LEVELS) for scores_r in centred["log"]]
    )
    other_srk = np.array(
        [
            information.compute_stop_loss(scores_r, STOP_LOSS_LEVELS)
            for scores_r in centred[other_loss]
        ]
    )
    gaps = [
        scores.estimate_mean(gap_sr, len(STOP_LOSS_LEVELS))
        for gap_sr in (log_srk - other_srk).transpose(2, 0, 1)
    ]
    levels = [
        {"k": level, "gap": gap} for level, gap in zip(STOP_LOSS_LEVELS.tolist(), gaps, strict=True)
    ]
    return {
        "against": other_loss,
        "verdict": information.classify_convex_order(gaps),
        "levels": levels,
    }


def _compute_attention_reversal(
    scores: HeldOutScores, centred: dict[str, Floats], threshold: float
) -> dict[str, Any]:
    def estimate_decrease(metric: Callable[[Floats], float]) -> Estimate:
        log_sr, weighted_sr = centred["log"], centred["weighted"]
        return scores.estimate_statistic(
            lambda seed, rows: metric(log_sr[seed, rows]) - metric(weighted_sr[seed, rows])
        )

    value = estimate_decrease(
        lambda scores_r: information.compute_value_of_information(scores_r, threshold)
    )
    mutual = estimate_decrease(information.compute_mutual_information)
    return {
        "value_lost": value,
        "information_lost": mutual,
        "reversal_price": information.compute_attention_price(value.value, mutual.value),
        # The ratio is undetermined if the interval of either term contains 0.
        "is_determined": all(estimate.low > 0 or estimate.high < 0 for estimate in (value, mutual)),
    }
