"""Verdicts, corrections and feedback as training data, and logged prompts."""

from collections.abc import Iterator

from expost.decision_log.records import Record
from expost.decision_log.reviews import get_criteria_in_use, get_kind, get_text_and_scores
from expost.decision_log.store import DecisionLog


def iter_training_rows(store: DecisionLog) -> Iterator[Record | None]:
    """Yield rows and pairs, and None for each verdict or feedback without text or a label."""
    table = store.get_table()
    has_labels = table.c.labels.is_not(None) | table.c.feedback.is_not(None)
    for record in store.iter_rows(table.select().where(has_labels).order_by(table.c.created)):
        rows = list(_build_training_rows(record)) if record["prompt"] is not None else []
        for row in rows:
            yield row | {"label_source": "human"}
        if not rows:
            yield None


def _build_training_rows(record: Record) -> Iterator[Record]:
    candidate = get_text_and_scores(record)
    if record["labels"]:
        selected_by = get_kind(record) if record["review"] else "feedback"
        yield candidate | record["labels"] | {"selected_by": selected_by}
    elif record["feedback"]:
        yield candidate | record["feedback"] | {"selected_by": "feedback"}
    if (correction := record["correction"]) is not None:
        prompt, origin = {"prompt": record["prompt"]}, {"selected_by": "correction"}
        labels = dict.fromkeys(get_criteria_in_use(record), 1.0)
        yield prompt | {"completion": correction} | labels | origin
        yield prompt | {"chosen": correction, "rejected": candidate["completion"]} | origin


def iter_prompts(store: DecisionLog) -> Iterator[Record | None]:
    """Yield each prompt that was logged under `--keep-text`, and None for every other decision.

    An escalation or a spot check always has its text, but these alone are no sample of traffic.
    So one counts only if the preceding decision without a review has its text too.
    """
    table = store.get_table()
    query = table.select().with_only_columns(table.c.prompt, table.c.review)
    query = query.order_by(table.c.created)
    first_unreviewed = list(store.iter_rows(query.where(table.c.review.is_(None)).limit(1)))
    keeps_text = all(record["prompt"] is not None for record in first_unreviewed)
    for record in store.iter_rows(query):
        if record["review"] is None:
            keeps_text = record["prompt"] is not None
        yield {"prompt": record["prompt"]} if keeps_text else None
