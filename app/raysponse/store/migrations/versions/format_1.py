"""Format 1."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, Text

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "responses",
        Column("id", Text, primary_key=True),
        Column("tenant", Text, nullable=False),
        Column("created_at", BigInteger, nullable=False, index=True),
        Column("parent_id", Text, index=True),
        Column("conversation_id", Text),
        Column("conversation_end", Integer),
        Column("body", Text),
    )
    op.create_table(
        "conversations",
        Column("id", Text, primary_key=True),
        Column("tenant", Text, nullable=False),
        Column("created_at", BigInteger, nullable=False),
        Column("updated_at", BigInteger, nullable=False, index=True),
        Column("metadata", Text, nullable=False),
        Column("next_position", Integer, nullable=False),
        Column("holder", Text),
        Column("held_until", Double, nullable=False),
    )
    op.create_table(
        "items",
        Column("owner_id", Text, primary_key=True),
        Column("position", Integer, primary_key=True),
        Column("tenant", Text, nullable=False),
        Column("item_id", Text, nullable=False, index=True),
        Column("part", Text, nullable=False),
        Column("body", Text, nullable=False),
    )
    op.create_table(
        "runs",
        Column("id", Text, primary_key=True),
        Column("tenant", Text, nullable=False),
        Column("created_at", BigInteger, nullable=False, index=True),
        Column("idempotency_key", Text),
        Column("request_digest", Text),
        Column("alive_until", Double),
        Column("cancel_requested", Boolean, nullable=False),
    )
    op.create_index("ix_runs_idempotency", "runs", ["tenant", "idempotency_key"], unique=True)
    op.create_table(
        "events",
        Column("run_id", Text, primary_key=True),
        Column("number", Integer, primary_key=True),
        Column("body", Text, nullable=False),
    )
