"""Gold labels for sampled answers: from the user's function, or from a judge model."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

import numpy as np

from expost.data.columns import normalize_name
from expost.data.records import Row
from expost.errors import InputError
from expost.eval.studies.shift.config import GoldConfig
from expost.eval.studies.stages import Stages
from expost.generator import generator_context
from expost.labeling.judge import label_with_judge
from expost.reporting.results import get_model_stamp
from expost.stats.arrays import Floats
from expost.utils.functions import compute_source_digest, load_function
from expost.utils.progress import track_progress


def get_gold_labels(
    gold: GoldConfig, criteria: Sequence[str], rows: Sequence[Row], pool_key: str, stages: Stages
) -> Floats:
    """Label `rows` with `gold.function` or `gold.judge`, cached under `pool_key`.

    Returns:
        Labels from 0 to 1, of shape [row, criterion].

    Raises:
        InputError: If the function raises an exception or returns an invalid label.
        GeneratorError: If the judge replies with neither yes nor no.
    """
    if spec := gold.function:
        function = load_function(spec)
        inputs = [pool_key, spec.rpartition(":")[2], compute_source_digest(function), criteria]
        stage = stages.get_or_compute(
            "gold", inputs, lambda: _label_with_function(function, spec, criteria, rows)
        )
        return np.array(stage.value)
    with ExitStack() as stack:
        get_judge = cache(
            lambda: stack.enter_context(generator_context(str(gold.judge), gold.model))
        )

        def get_verdicts(question: str) -> list[float]:
            inputs = [pool_key, get_model_stamp(str(gold.judge)), gold.model, question]
            return stages.get_or_compute(
                "gold", inputs, lambda judge: label_with_judge(judge, question, rows), get_judge
            ).value

        return np.array([get_verdicts(gold.questions[name]) for name in criteria]).T


def _label_with_function(
    function: Any, name: str, criteria: Sequence[str], rows: Sequence[Row]
) -> list[Any]:
    takes_finished = "finished" in inspect.signature(function).parameters
    labels = []
    for row in track_progress(rows, "Labelling", len(rows)):
        kwargs = {"finished": row.finish_reason != "length"} if takes_finished else {}
        try:
            result = function(row.prompt, row.completion, **kwargs)
        except Exception as error:
            raise InputError(f"{name} failed on {row.completion!r:.60}: {error!r}") from None
        if isinstance(result, Mapping):
            result = {normalize_name(str(key)): value for key, value in result.items()}
        elif len(criteria) == 1:
            result = {criteria[0]: result}
        values = [
            result.get(criterion) if isinstance(result, dict) else None for criterion in criteria
        ]
        if not all(_is_valid_label(value) for value in values):
            raise InputError(
                f"{name} returned {result!r:.80}. It must map {', '.join(criteria)} to true, false "
                "or a number from 0 to 1."
            )
        labels.append([float(value) for value in values])  # type: ignore[arg-type]
    return labels


def _is_valid_label(value: Any) -> bool:
    return isinstance(value, int | float | np.generic) and 0 <= float(value) <= 1
