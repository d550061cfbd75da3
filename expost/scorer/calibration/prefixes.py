"""Raw logits of the prefixes of labelled rows, for calibration and for the test summary."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from expost.data.records import Row
from expost.scorer.outputs import reduce_outputs
from expost.scorer.scorer import PREFIX_CHUNK_CANDIDATES, Scorer
from expost.scorer.tokenization import RenderedCandidate
from expost.stats.arrays import Floats, Ints
from expost.utils.progress import track_progress

MAX_PREFIX_ROWS = 2000
# The step between positions is the position divided by this, and at least 1.
POSITION_STEP_DIVISOR = 8


class PrefixLogits(NamedTuple):
    """One entry per prefix. A position is the prefix's number of completion tokens."""

    logits: Floats  # [prefix, criterion]
    positions: Ints
    row_indices: Ints


def list_positions(token_count: int) -> list[int]:
    """Return the positions at which a completion of `token_count` tokens is cut.

    All completions share one grid. Cutting each at a random token instead would overweight short
    completions at each position, and length is often correlated with the label.
    """
    positions, position = [], 0
    while position <= token_count:
        positions.append(position)
        position += max(1, position // POSITION_STEP_DIVISOR)
    return positions


def compute_prefix_logits(scorer: Scorer, rows: Sequence[Row]) -> PrefixLogits:
    """Run the model on the prefixes of `rows`, or of `MAX_PREFIX_ROWS` evenly spaced ones."""
    selected = np.linspace(0, len(rows) - 1, min(len(rows), MAX_PREFIX_ROWS)).round().astype(int)
    chunks = list(itertools.batched(selected.tolist(), PREFIX_CHUNK_CANDIDATES, strict=False))
    logits, positions, row_indices = [np.empty((0, len(scorer.criteria)))], [], []
    for chunk in track_progress(chunks, "Scoring prefixes"):
        candidates = [(rows[index].prompt, rows[index].completion) for index in chunk]
        rendered = scorer.renderer.render(candidates, [False] * len(chunk))
        prefixes = []
        for row_index, candidate in zip(chunk, rendered, strict=True):
            window = candidate.windows[0]
            for position in list_positions(candidate.position):
                prefixes.append(
                    RenderedCandidate([window.get_prefix(window.start + position)], False)
                )
                positions.append(position)
                row_indices.append(row_index)
        logits.append(reduce_outputs(scorer.manifest, scorer.compute_outputs(prefixes), prefixes))
    return PrefixLogits(
        np.concatenate(logits), np.array(positions, dtype=int), np.array(row_indices, dtype=int)
    )
