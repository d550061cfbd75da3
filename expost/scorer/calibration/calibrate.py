"""`expost calibrate`: fit a scorer, classifier, guard or chat model to absolute labels."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from expost.data.reading import ColumnMap, LabelledData, Source, format_source_names, read_labelled
from expost.data.splits import get_prompt_key
from expost.errors import InputError
from expost.generator.factory import is_url
from expost.scorer.manifest import FILE_NAME, Manifest, read_inherited_prompts
from expost.scorer.provenance import measure_judge_agreement
from expost.scorer.splits import (
    check_held_out_items,
    select_held_out_items,
    split_data,
)
from expost.utils.files import check_replaceable

if TYPE_CHECKING:
    from expost.scorer.calibration.report import Summary

log = logging.getLogger(__name__)

TEST_SHARE = 0.2


def calibrate(
    model: str | Path,
    data: Source,
    out: str | Path,
    criteria: Sequence[str] | None = None,
    columns: ColumnMap = None,
    *,
    question: str | Sequence[str] = (),
    server_model: str | None = None,
    reads_prompt: bool | None = None,
    test_share: float = TEST_SHARE,
    dtype: str = "auto",
    max_length: int | None = None,
    distribution_check: bool = True,
) -> Summary:
    """Calibrate `model` on labelled rows, and save the result as a scorer.

    Args:
        model: A scorer directory, a Hugging Face reward model, classifier, guard or chat
            model, or the URL of an OpenAI-compatible server that runs a guard or chat model.
        data: Labelled rows.
        out: The scorer directory to write.
        criteria: The label columns. By default they are detected.
        columns: The column of each field, where its name is not a standard one.
        question: For a chat model, one or more yes-or-no questions about the answer.
        server_model: Selects one of a server's models.
        reads_prompt: Whether an outside model takes the prompt. None chooses the better fit.
        test_share: The share of prompts that is held out for the summary.
        dtype: `auto`, `float32` or `bfloat16`.
        max_length: Tokens per sequence. By default the model's context length, as memory allows.
        distribution_check: Whether the scorer flags and caps input that is unlike `data`.

    Returns:
        The metrics of each criterion on the test rows.

    Raises:
        InputError: If the data holds pairs or too few usable rows, or the model can't be loaded.
    """
    out, source = Path(out), format_source_names([data])
    name, questions = str(model), [question] if isinstance(question, str) else list(question)
    is_scorer = not is_url(name) and (Path(name) / FILE_NAME).exists()
    _check_options(name, is_scorer, questions, server_model)
    check_replaceable(out, FILE_NAME)
    labelled = read_labelled([data], criteria, columns)
    if len(labelled.rows) < len(labelled.items):
        raise InputError(
            f"{source} holds pairs, which don't say what is acceptable. "
            "Calibrate on labelled rows, or pass pairs and rows together to `expost train`."
        )
    if unlabelled := sum(not row.labels for row in labelled.rows):
        log.info("%d rows have no label and are left out.", unlabelled)
    # Nothing trains here, so the rows that may only train have no use.
    inherited_prompts = set() if is_url(name) else read_inherited_prompts(model)
    usable = select_held_out_items(labelled.items, inherited_prompts, "are left out")
    if len(usable) < len(labelled.items):
        check_held_out_items(usable, labelled, source)
    splits = split_data(LabelledData(usable, labelled.criteria), 0, test_share, 0, source)
    splits.inherited_prompts = inherited_prompts
    splits.judge_agreements = measure_judge_agreement(labelled.rows)
    splits.has_distribution_check = distribution_check
    test_keys = {get_prompt_key(item.prompt) for item in splits.test}
    splits.reference_items = [
        item for item in labelled.items if get_prompt_key(item.prompt) not in test_keys
    ]
    if is_scorer:
        from expost.scorer.calibration.recalibrate import recalibrate

        return recalibrate(Path(name), splits, out, dtype, max_length)
    from expost.scorer.calibration import wrap

    if is_url(name):
        wrap.check_reads_prompt(reads_prompt)
        return wrap.wrap_chat_server(name, server_model, splits, out, questions, max_length)
    return wrap.wrap_model(name, splits, out, questions, reads_prompt, dtype, max_length)


def _check_options(
    name: str, is_scorer: bool, questions: list[str], server_model: str | None
) -> None:
    if not all(question.strip() for question in questions):
        raise InputError("--question is empty. Give a yes-or-no question about the answer.")
    if server_model and not is_url(name):
        raise InputError(f"--model chooses among a server's models, and {name} is no URL.")
    if is_scorer:
        Manifest.read(name)
        if questions:
            raise InputError(f"--question is for a chat model, and {name} is already a scorer.")
