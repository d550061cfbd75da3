"""Reads labelled rows and pairs into the one record type that all checks use."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from expost.data.columns import normalize_name
from expost.data.messages import get_completion_text, get_turns
from expost.data.reading import (
    ColumnMap,
    Source,
    as_sources,
    read_labelled_entries,
    require_candidates,
)
from expost.data.records import Pair, Row, get_rows
from expost.data.splits import get_prompt_key

SPLIT_ALIASES = {"train": "train", "test": "test"} | dict.fromkeys(
    ["validation", "valid", "val", "dev", "eval"], "validation"
)


@dataclass(slots=True)
class Judgement:
    """A labelled row or pair, with the metadata that the checks need.

    Attributes:
        source_location: The file and line of the record.
        item: The row or pair.
        prompt_id: Shared by identical prompts.
        cluster_id: Shared by prompts that differ only in case or whitespace.
        texts: The completion of a row, or the chosen and rejected completions of a pair.
        rater: The value of the rater column, if any.
        split: The value of the split column, or else the split implied by the source.
    """

    source_location: str
    item: Row | Pair
    prompt_id: int
    cluster_id: int
    texts: tuple[str, ...]
    rater: str | None
    split: str | None


def read_judgements(
    data: Source | Sequence[str | Path],
    test: Source | None,
    criteria: Sequence[str] | None,
    columns: ColumnMap,
) -> list[Judgement]:
    """Read `data` and `test`. If `test` is given, the split of `data` defaults to "train"."""
    sources = [(source, _infer_split(source)) for source in as_sources(data)]
    if test is not None:
        sources = [*((source, "train") for source, _ in sources), (test, "test")]

    ids_by_prompt: dict[object, tuple[int, int]] = {}
    cluster_ids: dict[str, int] = {}
    judgements = []
    for entry in read_labelled_entries(
        [source for source, _ in sources], criteria, columns
    ).entries:
        item = require_candidates(entry)
        prompt_turns = get_turns(item.prompt)
        if prompt_turns not in ids_by_prompt:
            cluster_id = cluster_ids.setdefault(get_prompt_key(item.prompt), len(cluster_ids))
            ids_by_prompt[prompt_turns] = len(ids_by_prompt), cluster_id
        source, source_split = sources[entry.source_index]
        is_unnamed_test = source is test and not isinstance(source, str | Path)
        metadata = {name: value.casefold() for name, value in entry.metadata.items()}
        judgements.append(
            Judgement(
                f"test {entry.source_location}" if is_unnamed_test else entry.source_location,
                item,
                *ids_by_prompt[prompt_turns],
                texts=tuple(get_completion_text(row.completion) for row in get_rows(item)),
                rater=metadata.get("rater"),
                split=metadata.get("split", source_split),
            )
        )
    return judgements


def _infer_split(source: Source) -> str | None:
    """Return the split that the file name of `source` mentions last, if any."""
    words = normalize_name(Path(source).name).split("_") if isinstance(source, str | Path) else []
    return next((SPLIT_ALIASES[word] for word in reversed(words) if word in SPLIT_ALIASES), None)
