"""convert."""

import itertools
import logging
from typing import Annotated

from typer import Argument

from expost.cli import options
from expost.cli.output import print_rows

log = logging.getLogger(__name__)

PRINT_BATCH_SIZE = 1000


def convert(
    data: Annotated[list[str], Argument(help=options.DATA_HELP)],
    criteria: options.Criteria = None,
    column: options.Column = None,
) -> None:
    """Print data as expost understands it, as JSONL, with a summary on stderr."""
    from expost.data.conversion import build_records, summarize
    from expost.data.reading import read_labelled_entries

    labelled = read_labelled_entries(
        data,
        options.parse_criteria(criteria),
        options.parse_column_map(column),
        require_labels=False,
    )
    for records in itertools.batched(build_records(labelled), PRINT_BATCH_SIZE, strict=False):
        print_rows(records)
    for line in summarize(labelled):
        log.info("%s", line)
