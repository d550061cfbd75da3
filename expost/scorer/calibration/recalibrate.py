"""Refit the calibrators of a saved scorer, leaving its weights as they are."""

import shutil
from pathlib import Path

from expost.errors import InputError
from expost.scorer.calibration import fit, report
from expost.scorer.calibration.finish import finish_scorer
from expost.scorer.calibration.rows import select_full_context_rows
from expost.scorer.manifest import (
    DISTRIBUTION_FILE_NAME,
    FILE_NAME,
    OWN_FILES,
)
from expost.scorer.model.backbone import is_packing_exact, load_trained_model
from expost.scorer.model.context_length import resolve_max_length
from expost.scorer.scorer import Scorer
from expost.scorer.splits import Splits, get_labelled_rows
from expost.scorer.storage import open_model
from expost.utils.files import create_atomic_directory


def recalibrate(
    source: Path, splits: Splits, out: Path, dtype: str, max_length: int | None
) -> report.Summary:
    """Refit the calibrators of the scorer in `source` on `splits.train`, and save it to `out`.

    Raises:
        InputError: If the labels don't match the scorer's criteria.
    """
    scorer = _load_with_max_length(source, dtype, max_length)
    stored_heads = scorer.manifest.criteria
    rows = get_labelled_rows(splits.train, splits.criteria, "acceptability")
    if len(stored_heads) == len(splits.criteria) == 1:
        heads = dict(zip(splits.criteria, stored_heads.values(), strict=True))
    else:
        heads = stored_heads
        unknown = [name for name in splits.criteria if name not in stored_heads]
        unlabelled = [name for name in stored_heads if name not in splits.criteria]
        if unknown or (unlabelled and scorer.meaning != "acceptability"):
            raise InputError(
                f"the labels are for {', '.join(splits.criteria)}, but the scorer's criteria are "
                f"{', '.join(stored_heads)}. Label those, "
                "or rename a column with --criteria NAME:COLUMN."
            )
    update = {"criteria": heads, "meaning": "acceptability"}
    scorer.manifest = scorer.manifest.model_copy(update=update)
    fit.set_base_rates(scorer, rows)
    rows = select_full_context_rows(scorer, rows, "calibration")
    fit.calibrate_heads(scorer, rows, scorer.score_rows(rows, raw=True))
    if scorer.manifest.has_prefix_calibrators:
        fit.calibrate_prefixes(scorer, rows)
    with create_atomic_directory(out, OWN_FILES) as directory:
        ignored = shutil.ignore_patterns("reliability.png", FILE_NAME, DISTRIBUTION_FILE_NAME)
        shutil.copytree(source, directory, ignore=ignored, dirs_exist_ok=True)
        return finish_scorer(scorer, rows, splits, directory)


def _load_with_max_length(source: Path, dtype: str, max_length: int | None) -> Scorer:
    """Load a scorer at `max_length`, else at its training config's, else at the default."""
    scorer = Scorer.load(source, dtype)
    manifest = scorer.manifest
    if manifest.chat_server:
        update = {"max_length": max_length or manifest.max_length}
        return open_model(source, manifest.model_copy(update=update), dtype)
    model, tokenizer = load_trained_model(source, "auto")
    requested_length = max_length or (manifest.training or {}).get("max_length")
    length = resolve_max_length(model, tokenizer, requested_length)
    if length == manifest.max_length:
        return scorer
    packed = manifest.packed and is_packing_exact(model, manifest.template, length)
    del scorer, model
    manifest = manifest.model_copy(update={"max_length": length, "packed": packed})
    return open_model(source, manifest, dtype)
