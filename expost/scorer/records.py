"""Score stored records a chunk at a time, in constant memory."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from expost.data.reading import require_candidates
from expost.data.records import Entry, Pair, get_rows
from expost.scorer.scorer import CHUNK_CANDIDATES, Scorer


def score_entries(scorer: Scorer, entries: Iterable[Entry]) -> Iterator[list[dict[str, Any]]]:
    """Yield each record again with `scores`, `truncated` and `out_of_distribution`, in chunks.

    A pair's `scores` holds `chosen` and `rejected`, and each flag is true if it is for either.
    """
    for chunk in itertools.batched(entries, CHUNK_CANDIDATES, strict=False):
        rows = [row for entry in chunk for row in get_rows(require_candidates(entry))]
        result = scorer.score_candidates([(row.prompt, row.completion) for row in rows])
        scores = [dict(zip(scorer.criteria, row, strict=True)) for row in result.scores.tolist()]
        truncated, flagged = result.truncated.tolist(), result.out_of_distribution.tolist()
        records, start = [], 0
        for entry in chunk:
            is_pair = isinstance(entry.item, Pair)
            end = start + 1 + is_pair
            pair_scores = {"chosen": scores[start], "rejected": scores[end - 1]}
            fields = {
                "scores": pair_scores if is_pair else scores[start],
                "truncated": any(truncated[start:end]),
                "out_of_distribution": any(flagged[start:end]),
            }
            records.append(entry.record | fields)
            start = end
        yield records
