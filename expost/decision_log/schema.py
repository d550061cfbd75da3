"""The decision log's tables. Every change here needs a revision in `migrations/versions`."""

import sqlalchemy as sa

# Equals the newest revision's id.
FORMAT_VERSION = 2

# Also the type of users' text, since PostgreSQL's text type can't hold a NUL.
NULLABLE_JSON = sa.JSON(none_as_null=True)

metadata = sa.MetaData()
# One row. Every release reads it before anything else, so this table never changes.
log_format = sa.Table("expost_format", metadata, sa.Column("version", sa.Integer, primary_key=True))
decisions = sa.Table(
    "expost_decisions",
    metadata,
    sa.Column("id", sa.String(64), primary_key=True),
    sa.Column("created", sa.Double, nullable=False, index=True),
    sa.Column("caller", sa.Text, nullable=False),
    sa.Column("policy", sa.Text, nullable=False),
    sa.Column("policy_version", sa.Text, nullable=False),
    sa.Column("scorer_version", sa.Text, nullable=False),
    sa.Column("action", sa.Text, nullable=False),
    sa.Column("observed", sa.Boolean, nullable=False),
    sa.Column("probability", sa.Double),
    sa.Column("reason", sa.Text, nullable=False),
    # Every candidate's scores and tokens, and what else replay needs. It holds no text.
    sa.Column("search", sa.JSON, nullable=False),
    sa.Column("prompt", NULLABLE_JSON),
    sa.Column("completions", NULLABLE_JSON),
    # pending, approved, rejected or corrected; null unless it is an escalation or a spot check.
    sa.Column("review", sa.Text),
    # The reviewer's labels, or the caller's feedback if `review` is null.
    sa.Column("labels", NULLABLE_JSON),
    # The request's fields of these names.
    sa.Column("user", NULLABLE_JSON),
    sa.Column("metadata", NULLABLE_JSON),
    # In seconds.
    sa.Column("latency", sa.Double),
    # Generated for all candidates together.
    sa.Column("tokens", sa.Integer),
    sa.Column("certified", sa.Boolean),
    sa.Column("out_of_distribution", sa.Boolean),
    # The model that generated the chosen candidate.
    sa.Column("model", sa.Text),
    sa.Column("spot_check", sa.Boolean, nullable=False, server_default=sa.false()),
    # The caller's labels for a spot check, which must not mix with the reviewer's.
    sa.Column("feedback", NULLABLE_JSON),
    # Who gave the verdict, and when. Version 1 stored neither: it has null, and `created`.
    sa.Column("reviewer", sa.Text),
    sa.Column("reviewed", sa.Double),
    # For the end user.
    sa.Column("message", NULLABLE_JSON),
    sa.Column("correction", NULLABLE_JSON),
    # Every verdict, undo and note, oldest first.
    sa.Column("review_history", NULLABLE_JSON),
    # The console session that has the review open, and until when.
    sa.Column("claim", NULLABLE_JSON),
    sa.Column("claim_expires", sa.Double),
)
sa.Index(
    "ix_expost_decisions_versions",
    *decisions.c["policy_version", "scorer_version", "created"],
)
# Covers the overview's aggregates, so that they read no table row.
sa.Index(
    "ix_expost_decisions_traffic",
    *decisions.c["action", "created", "policy", "tokens", "latency", "out_of_distribution"],
)
sa.Index(
    "ix_expost_decisions_queue",
    *decisions.c["review", "spot_check", "created"],
    sqlite_where=decisions.c.review.is_not(None),
    postgresql_where=decisions.c.review.is_not(None),
)
sa.Index(
    "ix_expost_decisions_reviewed",
    *decisions.c["reviewed", "spot_check", "created"],
    sqlite_where=decisions.c.reviewed.is_not(None),
    postgresql_where=decisions.c.reviewed.is_not(None),
)

# Holds no text, and outlives retention: a confidence sequence needs every outcome.
spot_checks = sa.Table(
    "expost_spot_checks",
    metadata,
    sa.Column("decision_id", sa.String(64), primary_key=True),
    sa.Column("created", sa.Double, nullable=False, index=True),
    sa.Column("policy", sa.Text, nullable=False),
    sa.Column("policy_version", sa.Text, nullable=False),
    sa.Column("scorer_version", sa.Text, nullable=False),
    sa.Column("probability", sa.Double),
    # Null until it is reviewed.
    sa.Column("is_bad", sa.Boolean),
    sa.Column("updated", sa.Double, nullable=False, index=True),
    sa.Index("ix_expost_spot_checks_versions", "policy_version", "scorer_version", "created"),
)
# One row per verdict or undo that the webhook has yet to receive.
outbox = sa.Table(
    "expost_outbox",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("decision_id", sa.String(64), nullable=False),
    sa.Column("created", sa.Double, nullable=False),
    sa.Column("due", sa.Double, nullable=False, index=True),
    sa.Column("attempts", sa.Integer, nullable=False),
    # Otherwise SQLite reuses the id of a delivered row.
    sqlite_autoincrement=True,
)
alarms = sa.Table(
    "expost_alarms",
    metadata,
    sa.Column("kind", sa.Text, primary_key=True),
    sa.Column("policy_version", sa.Text, primary_key=True),
    sa.Column("scorer_version", sa.Text, primary_key=True),
    sa.Column("policy", sa.Text),
    sa.Column("message", sa.Text),
    sa.Column("raised", sa.Double, nullable=False),
    sa.Column("cleared", sa.Double),
)
shadow_scores = sa.Table(
    "expost_shadow_scores",
    metadata,
    sa.Column("decision_id", sa.String(64), primary_key=True),
    sa.Column("created", sa.Double, nullable=False, index=True),
    sa.Column("scorer_version", sa.Text, nullable=False),
    sa.Column("scores", sa.JSON, nullable=False),
)
# The console's sessions. `id` is a keyed digest of the cookie, so a copy of the log opens none.
sessions = sa.Table(
    "expost_sessions",
    metadata,
    sa.Column("id", sa.String(64), primary_key=True),
    sa.Column("reviewer", sa.Text, nullable=False),
    sa.Column("expires", sa.Double, nullable=False),
)


def read_format_version(connection: sa.Connection) -> int | None:
    """Return the stored format version, or None if the database has no decision log."""
    if not sa.inspect(connection).has_table(log_format.name):
        return None
    return connection.scalar(sa.select(log_format.c.version))


def acquire_write_lock(connection: sa.Connection) -> None:
    """Block other callers of this function until the transaction ends."""
    connection.execute(log_format.update().values(version=log_format.c.version))
