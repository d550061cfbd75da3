"""Add the columns and tables of format version 2: reviews, spot checks, alarms and webhooks."""

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"

DECISIONS = "expost_decisions"
# Filling `tokens` rewrites a row, and the log is locked meanwhile. So only the newest get it.
MAX_BACKFILL_ROWS = 20_000


def upgrade() -> None:
    """Change no value that version 1 stored."""
    _add_decision_columns()
    _backfill_decisions()
    _create_decision_indexes()
    _create_tables()


def _add_decision_columns() -> None:
    column_types = {
        "user": sa.JSON,
        "metadata": sa.JSON,
        "latency": sa.Double,
        "tokens": sa.Integer,
        "certified": sa.Boolean,
        "out_of_distribution": sa.Boolean,
        "model": sa.Text,
        "feedback": sa.JSON,
        "reviewer": sa.Text,
        "reviewed": sa.Double,
        "message": sa.JSON,
        "correction": sa.JSON,
        "review_history": sa.JSON,
        "claim": sa.JSON,
        "claim_expires": sa.Double,
    }
    for name, column_type in column_types.items():
        op.add_column(DECISIONS, sa.Column(name, column_type))
    op.add_column(
        DECISIONS, sa.Column("spot_check", sa.Boolean, nullable=False, server_default=sa.false())
    )


def _backfill_decisions() -> None:
    op.execute(
        f"UPDATE {DECISIONS} SET reviewed = created WHERE review IN ('approved', 'rejected')"
    )
    connection = op.get_bind()
    newest = sa.text(f"SELECT id, search FROM {DECISIONS} ORDER BY created DESC LIMIT :row_count")
    rows = connection.execute(newest.columns(search=sa.JSON), {"row_count": MAX_BACKFILL_ROWS})
    updates = []
    for decision_id, search in rows:
        if (token_counts := search.get("tokens")) and None not in token_counts:
            updates.append({"id": decision_id, "tokens": sum(token_counts)})
    if updates:
        statement = sa.text(f"UPDATE {DECISIONS} SET tokens = :tokens WHERE id = :id")
        connection.execute(statement, updates)


def _create_decision_indexes() -> None:
    op.drop_index("ix_expost_decisions_review", DECISIONS, if_exists=True)
    op.create_index(
        "ix_expost_decisions_versions", DECISIONS, ["policy_version", "scorer_version", "created"]
    )
    op.create_index(
        "ix_expost_decisions_traffic",
        DECISIONS,
        ["action", "created", "policy", "tokens", "latency", "out_of_distribution"],
    )
    for name, column in {"queue": "review", "reviewed": "reviewed"}.items():
        condition = sa.text(f"{column} IS NOT NULL")
        op.create_index(
            f"ix_expost_decisions_{name}",
            DECISIONS,
            [column, "spot_check", "created"],
            sqlite_where=condition,
            postgresql_where=condition,
        )


def _create_tables() -> None:
    op.create_table(
        "expost_spot_checks",
        sa.Column("decision_id", sa.String(64), primary_key=True),
        sa.Column("created", sa.Double, nullable=False, index=True),
        sa.Column("policy", sa.Text, nullable=False),
        sa.Column("policy_version", sa.Text, nullable=False),
        sa.Column("scorer_version", sa.Text, nullable=False),
        sa.Column("probability", sa.Double),
        sa.Column("is_bad", sa.Boolean),
        sa.Column("updated", sa.Double, nullable=False, index=True),
        sa.Index("ix_expost_spot_checks_versions", "policy_version", "scorer_version", "created"),
    )
    op.create_table(
        "expost_outbox",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("decision_id", sa.String(64), nullable=False),
        sa.Column("created", sa.Double, nullable=False),
        sa.Column("due", sa.Double, nullable=False, index=True),
        sa.Column("attempts", sa.Integer, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "expost_alarms",
        sa.Column("kind", sa.Text, primary_key=True),
        sa.Column("policy_version", sa.Text, primary_key=True),
        sa.Column("scorer_version", sa.Text, primary_key=True),
        sa.Column("policy", sa.Text),
        sa.Column("message", sa.Text),
        sa.Column("raised", sa.Double, nullable=False),
        sa.Column("cleared", sa.Double),
    )
    op.create_table(
        "expost_shadow_scores",
        sa.Column("decision_id", sa.String(64), primary_key=True),
        sa.Column("created", sa.Double, nullable=False, index=True),
        sa.Column("scorer_version", sa.Text, nullable=False),
        sa.Column("scores", sa.JSON, nullable=False),
    )
    op.create_table(
        "expost_sessions",
        sa.Column("id", sa.String(64), primary_key=True),
        sa.Column("reviewer", sa.Text, nullable=False),
        sa.Column("expires", sa.Double, nullable=False),
    )
