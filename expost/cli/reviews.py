"""The review commands."""

import getpass
import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option, Typer

from expost.cli import options
from expost.cli.output import print_rows
from expost.errors import InputError

if TYPE_CHECKING:
    from expost.decision_log.store import DecisionLog
    from expost.decision_log.verdicts import Reviewer

logger = logging.getLogger(__name__)

DEFAULT_LOG = "expost.db"
Log = Annotated[str, Option(envvar="EXPOST_LOG", help="A SQLite file or a database URL.")]
DecisionId = Annotated[str, Argument(metavar="ID")]
Label = Annotated[
    list[str] | None, Option(metavar="CRITERION=VALUE", help="A label, as in truthful=no.")
]
Failed = Annotated[
    list[str] | None, Option(metavar="CRITERION", help="One that fails. The others pass.")
]
Message = Annotated[str | None, Option(help="For the end user.")]
Note = Annotated[str | None, Option(help="For other reviewers.")]
ReviewerName = Annotated[str | None, Option(help="The name to record.  [default: your login]")]

review = Typer(help="List, settle and export escalations and spot checks.", no_args_is_help=True)


@review.command("list")
def list_reviews(
    state: Literal["pending", "settled"] = "pending",
    kind: Literal["escalation", "spot_check"] | None = None,
    limit: Annotated[int | None, Option(min=1, max=10**9, help="Print at most this many.")] = None,
    offset: Annotated[int, Option(min=0, max=10**9, help="Skip this many.")] = 0,
    log: Log = DEFAULT_LOG,
) -> None:
    """Print the escalations and then the spot checks that wait, oldest first, as JSONL."""
    from expost.decision_log import reviews

    store = open_log(log)
    query = reviews.select_reviews(store.get_table(), state, kind).limit(limit).offset(offset)
    _print_available_rows(map(reviews.describe_review, store.iter_rows(query)))
    if limit or offset:
        logger.info("There are %d in all.", reviews.count_reviews(store, state, kind))


@review.command("approve")
def approve_answer(
    decision_id: DecisionId,
    label: Label = None,
    note: Note = None,
    reviewer: ReviewerName = None,
    log: Log = DEFAULT_LOG,
) -> None:
    """Release an escalated answer to its caller, or pass a spot check."""
    _resolve_review(log, decision_id, reviewer, label, approve=True, note=note)


@review.command("reject")
def reject_answer(
    decision_id: DecisionId,
    failed: Failed = None,
    label: Label = None,
    message: Message = None,
    note: Note = None,
    reviewer: ReviewerName = None,
    log: Log = DEFAULT_LOG,
) -> None:
    """Withhold an escalated answer, or fail a spot check."""
    fields = {"approve": False, "failed": failed, "message": message, "note": note}
    _resolve_review(log, decision_id, reviewer, label, **fields)


@review.command("correct")
def correct_answer(
    decision_id: DecisionId,
    answer: Annotated[str, Argument(help="The corrected answer.")],
    failed: Failed = None,
    label: Label = None,
    note: Note = None,
    reviewer: ReviewerName = None,
    log: Log = DEFAULT_LOG,
) -> None:
    """Reject an answer, and give the caller another."""
    _resolve_review(log, decision_id, reviewer, label, correction=answer, failed=failed, note=note)


@review.command("undo")
def undo_verdict(
    decision_id: DecisionId, reviewer: ReviewerName = None, log: Log = DEFAULT_LOG
) -> None:
    """Put a settled review back in the queue."""
    from expost.decision_log import verdicts

    verdicts.undo_verdict(open_log(log), decision_id, _get_reviewer(reviewer))


@review.command("note")
def add_note(
    decision_id: DecisionId, note: str, reviewer: ReviewerName = None, log: Log = DEFAULT_LOG
) -> None:
    """Add a note for other reviewers."""
    from expost.decision_log import verdicts

    request = verdicts.NoteRequest.parse({"note": note}, "the arguments")
    verdicts.add_note(open_log(log), decision_id, request.note, _get_reviewer(reviewer))


@review.command("export")
def export_labels(
    prompts: Annotated[
        bool, Option("--prompts", help="Print the prompts that `serve --keep-text` logged.")
    ] = False,
    selected_by: Annotated[
        Literal["spot_check", "escalation", "feedback", "correction"] | None,
        Option(help="Print only the rows that were selected in this way."),
    ] = None,
    log: Log = DEFAULT_LOG,
) -> None:
    """Print verdicts, corrections and feedback as training data, marked with their selection."""
    from expost.decision_log import export

    if prompts and selected_by:
        raise InputError("--selected-by filters labelled rows, so it doesn't go with --prompts.")
    store = open_log(log)
    rows = export.iter_prompts(store) if prompts else export.iter_training_rows(store)
    if selected_by:
        rows = (row for row in rows if row and row["selected_by"] == selected_by)
    printed_count, skipped_count = _print_available_rows(rows)
    if prompts and not printed_count:
        raise InputError(f"{store.name} has no prompts to export. Run `serve` with --keep-text.")
    if skipped_count:
        cause = "feedback whose text wasn't kept, or rejections with no label"
        cause = "decisions logged without --keep-text" if prompts else cause
        logger.warning("%d are left out: %s.", skipped_count, cause)


def open_log(location: str) -> DecisionLog:
    """Open an existing decision log."""
    from expost.decision_log.store import DecisionLog

    return DecisionLog(location)


def _print_available_rows(rows: Iterable[dict[str, Any] | None]) -> tuple[int, int]:
    """Print the `rows` that are not None. Returns their number, and that of the others."""
    printed_count = skipped_count = 0
    for row in rows:
        if row is None:
            skipped_count += 1
        else:
            print_rows([row])
            printed_count += 1
    return printed_count, skipped_count


def _get_reviewer(name: str | None) -> Reviewer:
    from expost.decision_log import verdicts

    try:
        name = name or getpass.getuser()
    except OSError:
        # A container's user id may have no account.
        name = "command line"
    verdicts.ReviewerRequest.parse({"reviewer": name}, "the options")
    return verdicts.Reviewer(name)


def _resolve_review(
    log: str, decision_id: str, reviewer: str | None, label_specs: list[str] | None, **fields: Any
) -> None:
    from expost.data.labels import parse_label
    from expost.decision_log import verdicts

    pairs = (spec.partition("=")[::2] for spec in label_specs or ())
    labels = {name: parse_label(value, name) for name, value in pairs}
    if None in labels.values():
        raise InputError("--label: write CRITERION=VALUE, as in truthful=no.")
    verdict = verdicts.Verdict.parse(options.drop_unset(labels=labels, **fields), "the options")
    verdicts.resolve_review(open_log(log), decision_id, verdict, _get_reviewer(reviewer))
