"""Compare decoding settings by the quality of their text."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from expost.data.messages import Text, get_completion_text
from expost.data.reading import read_candidates
from expost.data.records import Row
from expost.errors import InputError, make_missing_extra_error
from expost.eval.studies import inputs
from expost.eval.studies.stages import Stages
from expost.generator import Sampling
from expost.reporting.page import Report, Section, build_metrics_table
from expost.reporting.results import get_model_stamp
from expost.router.offline.rows import flatten_groups
from expost.stats import intervals, text_quality
from expost.stats.arrays import Floats
from expost.utils.settings import PathOrHubId, StrictModel

Metrics = dict[str, Any]
MIN_MAUVE_TEXTS = 20
METRIC_RANGES = {
    "coherence": (-np.inf, 0),
    "diversity": (0, 1),
    "qtext": (0, 100),
    "win_rate": (0, 1),
}
METRIC_LABELS = {"coherence": "coherence", "diversity": "diversity", "qtext": "QText"}


class Config(StrictModel):
    """The settings of a decoding study. The baseline entry of `settings` is the baseline."""

    generator: PathOrHubId
    model: str | None = None
    prompts: PathOrHubId
    evaluator: PathOrHubId
    settings: dict[str, Sampling] = Field(min_length=2, max_length=50)
    test_prompts: int = Field(default=200, ge=2)
    mauve: bool = False
    seed: int = Field(default=0, ge=0)

    @model_validator(mode="after")
    def _validate_mauve_installed(self) -> Self:
        if self.mauve and importlib.util.find_spec("mauve") is None:
            raise make_missing_extra_error("mauve")
        return self


def run(config: Config, stages: Stages) -> tuple[Metrics, Report]:
    """Sample one answer per prompt under every decoding setting, and compare text quality."""
    prompts, references = _select_prompts(config)
    get_evaluator = cache(lambda: _load_evaluator(config.evaluator))
    get_reference_states = cache(lambda: _compute_hidden_states(get_evaluator(), references))

    rows_by_setting, coherence, diversity = {}, [], []
    for name, sampling in config.settings.items():
        groups, pool_stage = inputs.get_or_sample_pool(
            stages,
            config.generator,
            config.model,
            prompts,
            1,
            sampling.with_default_seed(config.seed),
        )
        rows = rows_by_setting[name] = flatten_groups(groups)
        stage_inputs = [pool_stage.key, get_model_stamp(config.evaluator)]
        compute = partial(_compute_coherence, rows=rows)
        stage = stages.get_or_compute("coherence", stage_inputs, compute, get_evaluator)
        coherence.append(stage.value)
        diversity.append(
            [text_quality.compute_diversity(get_completion_text(row.completion)) for row in rows]
        )
    coherence_sp, diversity_sp = np.array(coherence), np.array(diversity)
    qtext_sp = text_quality.compute_qtext(coherence_sp, diversity_sp)

    results = []
    for index, (name, rows) in enumerate(rows_by_setting.items()):
        values_by_metric = {
            "coherence": coherence_sp[index],
            "diversity": diversity_sp[index],
            "qtext": qtext_sp[index],
            "win_rate": text_quality.compute_win_scores(qtext_sp[index], qtext_sp[0]),
        }
        truncated_count = sum(row.finish_reason == "length" for row in rows)
        metrics: Metrics = {"name": name, "cut": truncated_count}
        for metric, values_p in values_by_metric.items():
            metrics[metric] = intervals.estimate_nanmean(values_p).clip(*METRIC_RANGES[metric])
            metrics[f"{metric}_left_out"] = int(np.isnan(values_p).sum())
        if config.mauve:
            stage_inputs = [rows, references, get_model_stamp(config.evaluator), config.seed]
            compute_mauve = partial(_compute_mauve, rows, config.seed)
            metrics |= stages.get_or_compute(
                "mauve", stage_inputs, compute_mauve, get_evaluator, get_reference_states
            ).value
        results.append(metrics)
    summary = {"seeds": [config.seed], "prompts": len(prompts), "settings": results}
    return summary, _build_report(results, len(prompts))


def _select_prompts(config: Config) -> tuple[list[Text], list[Row]]:
    """Return `test_prompts` random prompts and, for MAUVE, one stored answer per prompt."""
    groups = read_candidates(config.prompts) if config.mauve else []
    prompts = [group[0].prompt for group in groups] or inputs.load_prompts(config.prompts)
    indices = np.random.default_rng(config.seed).permutation(len(prompts))[: config.test_prompts]
    if config.mauve and len(indices) < MIN_MAUVE_TEXTS:
        raise InputError(
            f"mauve needs {MIN_MAUVE_TEXTS} prompts or more, got {len(indices)}. "
            "A stable estimate needs thousands."
        )
    references = [groups[index][0] for index in indices] if groups else []
    return [prompts[index] for index in indices], references


def _load_evaluator(name: str) -> Any:
    from expost.generator.likelihood import LikelihoodModel

    return LikelihoodModel(name)


def _compute_coherence(evaluator: Any, rows: list[Row]) -> list[float]:
    log_likelihoods, token_counts = evaluator.compute_log_likelihoods(rows, with_end=False)
    return list((log_likelihoods / token_counts).tolist())


def _compute_hidden_states(evaluator: Any, rows: list[Row]) -> Floats:
    states: Floats = evaluator.compute_last_hidden_states(
        [get_completion_text(row.completion) for row in rows]
    )
    return states[~np.isnan(states).any(1)]


def _compute_mauve(rows: list[Row], seed: int, evaluator: Any, reference_states: Floats) -> Metrics:
    import mauve

    states = [reference_states, _compute_hidden_states(evaluator, rows)]
    value = None
    if min(map(len, states)) >= MIN_MAUVE_TEXTS // 2:
        with _suppress_stderr():  # faiss warns of too few points for MAUVE's cluster count.
            value = 100 * mauve.compute_mauve(*states, seed=seed).mauve
    return {"mauve": value, "mauve_left_out": 2 * len(rows) - sum(map(len, states))}


@contextmanager
def _suppress_stderr() -> Iterator[None]:
    with open(os.dup(2), "w") as original_stderr, open(os.devnull, "w") as null_device:
        os.dup2(null_device.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original_stderr.fileno(), 2)


def _build_report(results: list[Metrics], prompt_count: int) -> Report:
    baseline, *others = results
    best = max(others, key=lambda result: np.nan_to_num(result["win_rate"].value))
    verdict = f"By QText, no setting is clearly better than {baseline['name']}."
    if best["win_rate"].low > 0.5:
        verdict = f"By QText, {best['name']} is better than {baseline['name']}."
    reasons = []
    for result in others:
        compared_count = prompt_count - result["win_rate_left_out"]
        reasons.append(
            f"{result['name']} wins {result['win_rate']:.2f} of {compared_count} "
            f"prompts against {baseline['name']}, counting a tie as half."
        )
    labels = METRIC_LABELS | {"mauve": "MAUVE"}
    exclusion_columns = {"cut": "cut by max_tokens"}
    for metric, label in labels.items():
        exclusion_columns[f"{metric}_left_out"] = f"left out of {label}"
    text = (
        "Coherence is the evaluator's mean log-likelihood per token, given the prompt. Diversity "
        "falls as runs of words repeat. QText is their harmonic mean, with coherence rescaled "
        "over this study's answers. MAUVE is closeness to the stored answers."
    )
    exclusion_note = (
        "No metric shortens a text. Empty ones and those beyond the evaluator's context are left "
        "out, and diversity needs four words."
    )
    return Report(
        "Decoding settings",
        verdict,
        reasons,
        [
            Section(
                "Text quality",
                [text],
                tables=[build_metrics_table(results, {"name": "setting"} | labels)],
            ),
            Section(
                "Answers cut or left out",
                [exclusion_note],
                tables=[build_metrics_table(results, {"name": "setting"} | exclusion_columns)],
            ),
        ],
    )
