"""`expost train`: from stored labels and pairs to a calibrated scorer directory."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from expost.data.reading import Source, as_sources, format_source_names, read_labelled
from expost.data.splits import compute_prompt_digest
from expost.errors import InputError
from expost.scorer.manifest import FILE_NAME, read_inherited_prompts
from expost.scorer.splits import (
    Splits,
    find_training_only_prompts,
    get_labelled_rows,
    select_held_out_items,
    split_data,
)
from expost.scorer.training.config import TrainConfig
from expost.utils.files import check_replaceable

if TYPE_CHECKING:
    from expost.scorer.calibration.report import Summary

log = logging.getLogger(__name__)

MAX_TOTAL_SHARE = 0.9


def train(
    data: Source | Sequence[str | Path],
    out: str | Path,
    config: TrainConfig | None = None,
    test: Source | None = None,
    *,
    distribution_check: bool = True,
) -> Summary | None:
    """Train a scorer, calibrate it, and save it.

    Args:
        data: Labelled rows or pairs: records, a file, or several files.
        out: The scorer directory to write.
        config: The training settings.
        test: The test rows. By default, `config.test_share` of the prompts is held out.
        distribution_check: Whether the scorer flags and caps input that is unlike `data`.

    Returns:
        The metrics of each criterion on the test rows. Under `accelerate launch`, only the main
        process saves, and the others return None.

    Raises:
        InputError: If the data is unusable, `out` holds something else, or memory runs out.
        ScorerError: If training diverges.
    """
    config, out = config or TrainConfig(), Path(out)
    check_replaceable(out, FILE_NAME)
    splits = read_splits(data, config, test)
    splits.has_distribution_check = distribution_check
    # Imported only now, so that bad data is reported without the wait for torch.
    from expost.scorer.training.job import run_job

    return run_job(splits, out, config)


def read_splits(
    data: Source | Sequence[str | Path], config: TrainConfig, test: Source | None
) -> Splits:
    """Read `data` and split it by prompt. If `test` is given, it is the test part."""
    sources = as_sources(data)
    labelled = read_labelled(sources, config.criteria, config.columns)
    test_share = config.test_share if test is None else 0
    if config.calibration_share + test_share > MAX_TOTAL_SHARE:
        raise InputError(
            f"calibration_share={config.calibration_share} and test_share={test_share} leave too "
            f"little to train on. Their sum may be at most {MAX_TOTAL_SHARE}."
        )
    inherited_prompts = read_inherited_prompts(config.backbone)
    splits = split_data(
        labelled,
        config.calibration_share,
        test_share,
        config.seed,
        format_source_names(sources),
        inherited_prompts,
    )
    if test is not None:
        test_data = read_labelled([test], config.criteria, config.columns)
        if not get_labelled_rows(test_data.items, splits.criteria, splits.meaning):
            raise InputError(
                f"{format_source_names([test])} must be labelled as the training data is."
            )
        training_only = find_training_only_prompts(splits.train, inherited_prompts)
        splits.test = select_held_out_items(
            test_data.items, training_only, "are left out of the test"
        )
        if not get_labelled_rows(splits.test, splits.criteria, splits.meaning):
            raise InputError(
                f"{format_source_names([test])}: no test rows remain. A test needs random rows "
                "(selected_by is empty, random or spot_check) with prompts that the model has not "
                "seen."
            )
        seen = splits.seen_prompts()
        if shared_count := sum(compute_prompt_digest(item.prompt) in seen for item in splits.test):
            log.warning("%d test rows have a prompt that also occurs in training.", shared_count)
    unlabelled_count = sum(not row.labels for row in labelled.rows)
    log.info(
        "Criteria: %s. %d rows or pairs train, %d calibrate and %d test%s.",
        ", ".join(splits.criteria),
        *map(len, (splits.train, splits.calibration, splits.test)),
        f"; {unlabelled_count} rows have no label and are left out" if unlabelled_count else "",
    )
    return splits
