"""Alembic migrations of the decision log.

To change the schema, add `versions/000N_NAME.py` with `revision = "N"` and the previous number as
`down_revision`. Then update the tables and `FORMAT_VERSION` in `schema.py`.
"""

from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from expost.decision_log import schema

SCRIPT_DIRECTORY = Path(__file__).parent


def upgrade_schema(connection: sa.Connection, stored_version: int | None) -> None:
    """Run the revisions after `stored_version`, inside the caller's transaction.

    Args:
        connection: Must hold the migration lock.
        stored_version: The log's format version, or None to create the log.
    """
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(SCRIPT_DIRECTORY).replace("%", "%%"))
    # `expost_format` is authoritative: release 0.1.0 wrote no Alembic version table.
    command.stamp(config, str(stored_version or "base"), purge=True)
    command.upgrade(config, str(schema.FORMAT_VERSION))
    connection.execute(schema.log_format.update().values(version=schema.FORMAT_VERSION))
