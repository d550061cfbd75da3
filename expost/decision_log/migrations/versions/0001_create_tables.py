"""Create the tables of format version 1."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    """Create the format and decision tables."""
    log_format = op.create_table(
        "expost_format", sa.Column("version", sa.Integer, primary_key=True)
    )
    op.bulk_insert(log_format, [{"version": 1}])
    op.create_table(
        "expost_decisions",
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
        sa.Column("search", sa.JSON, nullable=False),
        sa.Column("prompt", sa.JSON(none_as_null=True)),
        sa.Column("completions", sa.JSON(none_as_null=True)),
        sa.Column("review", sa.Text, index=True),
        sa.Column("labels", sa.JSON(none_as_null=True)),
    )
