"""Format 3: a run holds what another ingress needs to go on with it."""

from alembic import op
from sqlalchemy import Column, Integer, Text

revision = "3"
down_revision = "2"


def upgrade() -> None:
    op.add_column("runs", Column("app_name", Text))
    op.add_column("runs", Column("epoch", Integer))
    op.add_column("runs", Column("request", Text))
    op.add_column("runs", Column("model", Text))
    op.add_column("runs", Column("key_id", Text))
    op.add_column("runs", Column("failure", Text))
    op.add_column("events", Column("journal", Text))
    op.create_index("ix_runs_alive_until", "runs", ["alive_until"])
