"""Checks for distribution mismatch between the data's completions and the generator's."""

import random
from typing import Any

import numpy as np

from expost.data.messages import get_completion_text
from expost.data.records import Row, get_rows
from expost.errors import InputError
from expost.eval.audit.checks import MIN_PROMPTS, Check, format_examples, is_significantly_different
from expost.eval.audit.judgements import Judgement
from expost.generator import Sampling, generator_context, is_url
from expost.generator.pool import sample_pool
from expost.stats import intervals, metrics
from expost.stats.arrays import Floats
from expost.utils.progress import track_progress

MAX_PROMPTS = 100
# Minimum effect sizes of the three tests.
MIN_NATS = 1.0
MIN_NATS_PER_TOKEN = 0.2
MIN_AUC_GAP = 0.1
FOLD_COUNT = 5


def check_mismatch(
    judgements: list[Judgement],
    generator: str,
    model: str | None,
    source_model: str | None,
    sampling: Sampling,
) -> Check:
    """Measure the mismatch on one random completion for each of up to `MAX_PROMPTS` prompts.

    With `source_model`, the metric is the log-likelihood ratio between the two models. Otherwise it
    is a proxy that compares the data with new samples from `generator`. Each test also returns one
    outlier score per row, which selects the examples.

    Raises:
        InputError: If there are too few prompts, `sampling` is greedy, or `source_model` is
            combined with a server.
    """
    rng = random.Random(0)
    by_prompt = {
        judgement.cluster_id: judgement for judgement in rng.sample(judgements, len(judgements))
    }
    if len(by_prompt) < MIN_PROMPTS:
        raise InputError(
            f"--generator needs at least {MIN_PROMPTS} prompts in the data; found {len(by_prompt)}."
        )
    selected = rng.sample(list(by_prompt.values()), min(len(by_prompt), MAX_PROMPTS))
    rows = [rng.choice(get_rows(judgement.item)) for judgement in selected]
    is_server = is_url(generator)
    if sampling.is_greedy:
        raise InputError("mismatch compares distributions, so it needs a temperature above 0.")
    if source_model and is_server:
        raise InputError("--source-model needs likelihoods: give the generator's model, not a URL.")
    if source_model:
        check, outlier_scores = _compare_model_likelihoods(rows, generator, source_model, sampling)
    else:
        samples = _sample_completions(rows, generator, model, sampling)
        if is_server:
            check, outlier_scores = _run_two_sample_test(rows, samples)
        else:
            check, outlier_scores = _compare_sample_likelihoods(rows, samples, generator, sampling)
    check.examples = format_examples(selected[index] for index in np.argsort(-outlier_scores))
    skipped_count = int(np.isnan(outlier_scores).sum())
    check.details |= {
        "prompts_used": len(selected) - skipped_count,
        "too_long": skipped_count,
        "prompts": len(by_prompt),
    }
    return check


def _sample_completions(
    rows: list[Row], generator_spec: str, model: str | None, sampling: Sampling
) -> list[Row]:
    with generator_context(generator_spec, model) as generator:
        pool = sample_pool(generator, [row.prompt for row in rows], 1, sampling)
        return [Row(**record) for (record,) in track_progress(pool, "Sampling", len(rows))]


def _load_likelihood_model(generator_spec: str, sampling: Sampling) -> Any:
    from expost.generator.likelihood import LikelihoodModel

    return LikelihoodModel(generator_spec.removeprefix("vllm:"), sampling.temperature)


def _compare_model_likelihoods(
    rows: list[Row], generator: str, source_model: str, sampling: Sampling
) -> tuple[Check, Floats]:
    """Estimate the log-likelihood ratio of `rows` between `source_model` and `generator`."""
    source_log_likelihoods, _ = _load_likelihood_model(
        source_model, sampling
    ).compute_log_likelihoods(rows)
    generator_log_likelihoods, token_counts = _load_likelihood_model(
        generator, sampling
    ).compute_log_likelihoods(rows)
    log_ratios = source_log_likelihoods - generator_log_likelihoods
    estimate = intervals.estimate_nanmean(log_ratios)
    details = {
        "per_token": intervals.estimate_nanmean(log_ratios / token_counts),
        "largest": np.nanmax(np.abs(log_ratios), initial=0),
        "largest_per_token": np.nanmax(np.abs(log_ratios / token_counts), initial=0),
    }
    description = "log-likelihood ratio of an answer, source model to generator, in nats"
    is_fault = is_significantly_different(estimate, 0, MIN_NATS)
    return Check("mismatch", description, estimate, is_fault, details=details), log_ratios


def _compare_sample_likelihoods(
    rows: list[Row], samples: list[Row], generator: str, sampling: Sampling
) -> tuple[Check, Floats]:
    """Compare the per-token log-likelihoods of `samples` and `rows` under `generator`."""
    likelihood = _load_likelihood_model(generator, sampling)
    data_log_likelihoods, data_token_counts = likelihood.compute_log_likelihoods(rows)
    sample_log_likelihoods, sample_token_counts = likelihood.compute_log_likelihoods(samples)
    gaps = sample_log_likelihoods / sample_token_counts - data_log_likelihoods / data_token_counts
    estimate = intervals.estimate_nanmean(gaps)
    sequence_gap = intervals.estimate_nanmean(sample_log_likelihoods - data_log_likelihoods)
    details = {"per_sequence": sequence_gap, "is_proxy": True} | _count_truncated(samples)
    description = (
        "proxy: nats per token by which the generator's own answers are likelier than the data's"
    )
    is_fault = is_significantly_different(estimate, 0, MIN_NATS_PER_TOKEN)
    return Check("mismatch", description, estimate, is_fault, details=details), gaps


def _run_two_sample_test(rows: list[Row], samples: list[Row]) -> tuple[Check, Floats]:
    """Run a classifier two-sample test, for servers, which return no likelihoods."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import PredefinedSplit, cross_val_predict

    texts = [f"^{get_completion_text(row.completion)}$" for row in rows + samples]
    vectorizer = TfidfVectorizer(analyzer="char", ngram_range=(1, 3), lowercase=False)
    vectors = vectorizer.fit_transform(texts)
    is_data = np.repeat([1.0, 0.0], len(rows))
    prompt_ids = np.tile(np.arange(len(rows)), 2)
    folds = PredefinedSplit(prompt_ids % FOLD_COUNT)
    logits = cross_val_predict(
        LogisticRegression(alpha=0.1), vectors, is_data, cv=folds, method="decision_function"
    )
    estimate = intervals.compute_bootstrap_interval(
        lambda indices: metrics.compute_auc(logits[indices], is_data[indices]), prompt_ids, (0, 1)
    )
    is_fault = estimate.value > 0.5 and is_significantly_different(estimate, 0.5, MIN_AUC_GAP)
    description = (
        "proxy: AUC of a text classifier that tells the data's answers from the generator's"
    )
    details = {"is_proxy": True} | _count_truncated(samples)
    return Check("mismatch", description, estimate, is_fault, details=details), logits[: len(rows)]


def _count_truncated(samples: list[Row]) -> dict[str, int]:
    return {"samples_cut_by_max_tokens": sum(row.finish_reason == "length" for row in samples)}
