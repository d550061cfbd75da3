"""Make a scorer of a classifier, guard or chat model, by regressing criteria on its outputs."""

import logging
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from expost.data.records import Row
from expost.errors import InputError
from expost.scorer.calibration import fit, report
from expost.scorer.calibration.finish import finish_scorer
from expost.scorer.calibration.rows import build_label_matrix, select_full_context_rows
from expost.scorer.generative import server
from expost.scorer.generative.conversion import convert_generative_model
from expost.scorer.manifest import (
    OWN_FILES,
    Head,
    Manifest,
    Readout,
)
from expost.scorer.model.backbone import is_generative, is_packing_exact, load_trained_model
from expost.scorer.model.context_length import resolve_max_length
from expost.scorer.model.scorer_model import is_causal
from expost.scorer.outputs import reduce_outputs
from expost.scorer.scorer import Scorer
from expost.scorer.splits import Splits, get_labelled_rows
from expost.scorer.storage import open_model, write_model
from expost.scorer.template import Template, build_chat_template, build_encoder_template
from expost.stats.arrays import Floats, sigmoid
from expost.stats.logistic import fit_logistic
from expost.stats.metrics import compute_log_loss
from expost.utils.files import create_atomic_directory
from expost.utils.progress import track_progress

log = logging.getLogger(__name__)

PROGRESS_CHUNK_CANDIDATES = 128


def wrap_model(
    name: str,
    splits: Splits,
    out: Path,
    questions: list[str],
    reads_prompt: bool | None,
    dtype: str,
    max_length: int | None,
) -> report.Summary:
    """Fit a Hugging Face model's outputs to `splits.train`, and save a scorer to `out`.

    The other arguments are those of `calibrate`.
    """
    if is_generative(name):
        check_reads_prompt(reads_prompt)
        model, tokenizer, template = convert_generative_model(name, questions)
        templates = [template]
    else:
        model, tokenizer = load_trained_model(name, "auto")
        if questions:
            raise InputError(f"--question is for a chat model, and {name} is a classifier.")
        templates = _list_candidate_templates(model, tokenizer, reads_prompt)
    length = resolve_max_length(model, tokenizer, max_length)
    packed = is_causal(model) and is_packing_exact(model, templates[0], length)
    manifests = [_make_manifest(name, splits, template, length, packed) for template in templates]
    with create_atomic_directory(out, OWN_FILES) as directory:
        write_model(model, tokenizer, directory)
        del model
        return _fit_and_save(manifests, splits, directory, dtype)


def wrap_chat_server(
    url: str,
    model: str | None,
    splits: Splits,
    out: Path,
    questions: list[str],
    max_length: int | None,
) -> report.Summary:
    """Like `wrap_model`, for the guard or chat model `model` on the chat server at `url`."""
    chat_server = server.inspect_server(url, model, questions)
    template, length = (
        server.build_server_template(questions),
        max_length or server.DEFAULT_MAX_BYTES,
    )
    manifest = _make_manifest(chat_server.model, splits, template, length, packed=False)
    manifest = manifest.model_copy(update={"chat_server": chat_server})
    with create_atomic_directory(out, OWN_FILES) as directory:
        return _fit_and_save([manifest], splits, directory, "auto")


def check_reads_prompt(reads_prompt: bool | None) -> None:
    """Raise `InputError` if `reads_prompt` is false, which a generative model doesn't support."""
    if reads_prompt is False:
        raise InputError(
            "--completion-only is for classifiers. A generative model reads the prompt."
        )


def _make_manifest(
    name: str, splits: Splits, template: Template, max_length: int, packed: bool
) -> Manifest:
    return Manifest(
        backbone=name,
        meaning="acceptability",
        criteria={criterion: Head() for criterion in splits.criteria},
        template=template,
        max_length=max_length,
        packed=packed,
    )


def _fit_and_save(
    manifests: list[Manifest], splits: Splits, directory: Path, dtype: str
) -> report.Summary:
    """Calibrate the model in `directory` under each of `manifests`, and save the best fit."""
    rows = get_labelled_rows(splits.train, splits.criteria, "acceptability")
    fits = []
    for manifest in manifests:
        # Opened as it will be served, since the template also sets the token types.
        scorer = open_model(directory, manifest, dtype)
        fit.set_base_rates(scorer, rows)
        selected_rows = select_full_context_rows(scorer, rows, "calibration")
        loss, logits = _fit_readouts(scorer, selected_rows)
        fits.append((loss, logits, selected_rows, scorer))
    _, logits, rows, scorer = min(fits, key=lambda result: result[0])
    reads_prompt = scorer.manifest.template.reads_prompt
    log.info("The model reads %s.", "prompt and candidate" if reads_prompt else "the candidate")
    fit.calibrate_heads(scorer, rows, logits)
    return finish_scorer(scorer, rows, splits, directory)


def _list_candidate_templates(
    model: Any, tokenizer: Any, reads_prompt: bool | None
) -> list[Template]:
    """Return the templates to try, since a model doesn't record whether it takes the prompt."""
    dialogue = build_chat_template(tokenizer) or build_encoder_template(tokenizer)
    if reads_prompt or (reads_prompt is None and is_causal(model)):
        return [dialogue]
    completion_only = build_encoder_template(tokenizer, reads_prompt=False)
    return [dialogue, completion_only] if reads_prompt is None else [completion_only]


def _fit_readouts(scorer: Scorer, rows: list[Row]) -> tuple[float, Floats]:
    """Regress each criterion on the model's outputs. Returns the log loss and the raw logits."""
    rendered = scorer.renderer.render([(row.prompt, row.completion) for row in rows])
    chunks = list(batched(rendered, PROGRESS_CHUNK_CANDIDATES, strict=False))
    outputs = np.concatenate(
        [scorer.compute_outputs(list(chunk)) for chunk in track_progress(chunks, "Scoring chunks")]
    )
    window_counts = np.array([len(candidate.windows) for candidate in rendered])
    means = (
        np.add.reduceat(outputs, window_counts.cumsum() - window_counts) / window_counts[:, None]
    )
    output_mean, output_std = means.mean(0), means.std(0) + 1e-6
    features = np.column_stack([(means - output_mean) / output_std, np.ones(len(rows))])
    labels = build_label_matrix(rows, scorer.criteria)
    readouts, loss = {}, 0.0
    for name, column in zip(scorer.criteria, labels.T, strict=True):
        has_label = ~np.isnan(column)
        fitted = fit_logistic(features[has_label], column[has_label], np.zeros(features.shape[1]))
        loss += compute_log_loss(sigmoid(features[has_label] @ fitted), column[has_label])
        weights = fitted[:-1] / output_std
        readouts[name] = Readout(weights=weights.tolist(), bias=fitted[-1] - weights @ output_mean)
    scorer.manifest = scorer.manifest.update_heads("readout", readouts)
    return loss, reduce_outputs(scorer.manifest, outputs, rendered)
