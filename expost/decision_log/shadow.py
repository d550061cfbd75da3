"""The scores that a shadow scorer gave to logged candidates."""

from collections.abc import Iterator, Sequence

import sqlalchemy as sa

from expost.decision_log.records import Record
from expost.decision_log.schema import FORMAT_VERSION, decisions, shadow_scores
from expost.decision_log.store import DecisionLog


def insert_shadow_scores(store: DecisionLog, rows: Sequence[Record]) -> None:
    """Insert `rows` in one transaction."""
    with store.transaction() as connection:
        connection.execute(shadow_scores.insert(), rows)


def iter_shadow_scores(store: DecisionLog) -> Iterator[Record]:
    """Yield, oldest first, each decision that has shadow scores, with both scorers' scores."""
    if store.format_version != FORMAT_VERSION:
        return
    query = sa.select(
        *decisions.c["id", "created", "policy", "action", "scorer_version", "search"],
        shadow_scores.c.scorer_version.label("shadow_scorer_version"),
        shadow_scores.c.scores.label("shadow_scores"),
    )
    query = query.join_from(shadow_scores, decisions, shadow_scores.c.decision_id == decisions.c.id)
    for row in store.iter_rows(query.order_by(shadow_scores.c.created)):
        search = row.pop("search")
        scores = [dict(zip(search["criteria"], values, strict=True)) for values in search["scores"]]
        yield row | {"choice": search["choice"], "scores": scores}
