"""Turn a model's outputs into raw logits, and those into scores."""

import numpy as np

from expost.errors import InputError
from expost.scorer.manifest import Manifest
from expost.scorer.result import ScoreResult
from expost.scorer.tokenization import RenderedCandidate
from expost.stats.arrays import Bools, Floats


def reduce_outputs(
    manifest: Manifest, outputs: Floats, rendered: list[RenderedCandidate]
) -> Floats:
    """Return logits with shape [candidate, criterion]: the minimum over its windows."""
    readouts = [head.readout for head in manifest.criteria.values() if head.readout]
    if readouts:
        columns = [outputs @ readout.weights + readout.bias for readout in readouts]
        outputs = np.column_stack(columns)
    first_windows = np.cumsum([0] + [len(candidate.windows) for candidate in rendered[:-1]])
    return np.minimum.reduceat(outputs, first_windows)


def calibrate_outputs(
    manifest: Manifest, outputs: Floats, rendered: list[RenderedCandidate], is_flagged: Bools
) -> ScoreResult:
    """Return the scores of `rendered`, capped where the prompt was cut or `is_flagged` is true.

    Raises:
        InputError: If a candidate is unfinished and there is no prefix calibrator.
    """
    logits = reduce_outputs(manifest, outputs, rendered)
    is_prefix = np.array([not candidate.windows[0].is_finished for candidate in rendered])
    is_capped = is_flagged | np.array([candidate.prompt_cut for candidate in rendered])
    positions = np.array([candidate.position for candidate in rendered])
    scores = np.empty_like(logits)
    for index, head in enumerate(manifest.criteria.values()):
        scores[:, index] = head.calibrator(logits[:, index])
        if is_prefix.any():
            if head.prefix_calibrator is None:
                raise InputError("this scorer can't score unfinished candidates.")
            scores[is_prefix, index] = head.prefix_calibrator(
                logits[is_prefix, index], positions[is_prefix]
            )
        # A product keeps the ranking, where clipping at the base rate would create ties.
        scores[is_capped, index] *= head.max_capped_score
    truncated = np.array([candidate.truncated for candidate in rendered])
    return ScoreResult(scores, truncated, is_flagged)
