"""Private files for decisions that the database did not accept before shutdown."""

import glob
import hashlib
import itertools
import json
import logging
import secrets
from collections.abc import Sequence
from pathlib import Path

from expost.decision_log.records import Record
from expost.decision_log.schema import decisions
from expost.decision_log.store import DecisionLog
from expost.errors import LogError, get_first_line
from expost.utils.files import open_atomic

log = logging.getLogger(__name__)

BATCH_RECORDS = 500


class SpillFiles:
    """The spill files of one decision log: JSONL, one record per line.

    Args:
        store: The log that the records belong to.
        directory: By default that of a SQLite log, or else the working directory.
    """

    def __init__(self, store: DecisionLog, directory: Path | None = None):
        self._store = store
        if store.is_sqlite:
            database_path = Path(store.name)
            default_directory, stem = database_path.parent, database_path.name
        else:
            digest = hashlib.sha256(store.name.encode()).hexdigest()[:12]
            default_directory, stem = Path(), f"expost-{digest}"
        self._directory, self._prefix = directory or default_directory, f"{stem}.spill-"

    def write(self, records: Sequence[Record]) -> None:
        """Write `records` to a new file.

        Raises:
            LogError: The file can't be written.
        """
        path = self._directory / f"{self._prefix}{secrets.token_hex(8)}.jsonl"
        try:
            with open_atomic(path, 0o600) as file:
                for record in records:
                    file.write(json.dumps(record) + "\n")
        except OSError as error:
            raise LogError(
                f"{len(records)} decisions are lost: the decision log is unavailable, "
                f"and {path} can't be written ({error.strerror})."
            ) from None
        log.warning("%d unlogged decisions are in %s for the next start.", len(records), path)

    def ingest(self) -> None:
        """Move the records of every spill file into the log. A file that fails is kept."""
        for path in sorted(self._directory.glob(f"{glob.escape(self._prefix)}*.jsonl")):
            try:
                with path.open(encoding="utf-8") as file:
                    for lines in itertools.batched(file, BATCH_RECORDS, strict=False):
                        self._store.append_missing([_parse_record(line) for line in lines])
                path.unlink(missing_ok=True)
            except (LogError, OSError, ValueError) as error:
                log.error("Can't ingest %s, so it is kept: %s", path, get_first_line(error))
            else:
                log.info("Ingested the decisions in %s.", path)


def _parse_record(line: str) -> Record:
    record = json.loads(line)
    if not isinstance(record, dict) or "id" not in record:
        raise ValueError("a line is not a decision record")
    if unknown_keys := record.keys() - set(decisions.columns.keys()):
        raise ValueError(f"a record has unknown columns: {', '.join(sorted(unknown_keys))}")
    return record
