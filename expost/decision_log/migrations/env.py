"""Alembic's entry point, which it executes for each command of `upgrade_schema`."""

from alembic import context

context.configure(
    connection=context.config.attributes["connection"],
    # The database may be shared with another application that uses Alembic.
    version_table="expost_alembic_version",
)
context.run_migrations()
