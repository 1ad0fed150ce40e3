"""Format 2: rows name the app that wrote them, and encrypted items name their key.

New columns may be NULL, so that a replica of format 1 can go on writing during a rolling update.
"""

import json
import re
import time

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Text, text

revision = "2"
down_revision = "1"


def upgrade() -> None:
    _add_apps()
    _add_encryption_keys()
    op.create_table(
        "commits",
        Column("id", Text, primary_key=True),
        Column("created_at", BigInteger, nullable=False),
    )
    upgrades = op.create_table(
        "upgrades",
        Column("format", Text, primary_key=True),
        Column("upgraded_at", BigInteger, nullable=False),
    )
    op.bulk_insert(upgrades, [{"format": revision, "upgraded_at": int(time.time())}])


def _add_apps() -> None:
    op.create_table(
        "apps",
        Column("id", Text, primary_key=True),
        Column("name", Text, nullable=False),
        Column("installation_id", Text, nullable=False),
        Column("retention_days", Double),
        Column("started_at", Double, nullable=False),
        Column("seen_at", Double, nullable=False),
    )
    op.create_table(
        "conversation_writers",
        Column("conversation_id", Text, primary_key=True),
        Column("app_id", Text, primary_key=True),
    )
    op.add_column("responses", Column("app_id", Text))
    op.add_column("conversations", Column("app_id", Text))
    op.create_index("ix_responses_app", "responses", ["app_id", "created_at"])
    op.create_index("ix_conversations_app", "conversations", ["app_id", "updated_at"])


def _add_encryption_keys() -> None:
    keys = op.create_table(
        "encryption_keys",
        Column("id", Text, primary_key=True),
        Column("app_name", Text, primary_key=True),
    )
    op.add_column("items", Column("key_id", Text))
    sealed = _sealed_items()
    if sealed:
        mark = text("UPDATE items SET key_id = :key_id WHERE owner_id = :owner_id AND position = :position")
        op.get_bind().execute(mark, sealed)
        op.bulk_insert(keys, [{"id": id, "app_name": ""} for id in {item["key_id"] for item in sealed}])
    has_key = text("key_id IS NOT NULL")
    op.create_index("ix_items_key_id", "items", ["key_id"], sqlite_where=has_key, postgresql_where=has_key)


def _sealed_items() -> list[dict[str, object]]:
    """The encrypted items that this server made, and the compactions, without which a history can't go on."""
    db = op.get_bind()
    candidates = text("SELECT owner_id, position, part FROM items WHERE body LIKE :pattern")
    body = text("SELECT body FROM items WHERE owner_id = :owner_id AND position = :position")
    sealed = []
    for row in db.execute(candidates, {"pattern": '%"encrypted_content":"rs1.%'}).all():
        place = {"owner_id": row.owner_id, "position": row.position}
        item = json.loads(db.execute(body, place).scalar_one())  # One at a time, since they may be large.
        token = re.match(r"rs1\.([0-9a-f]{8})\.", str(item.get("encrypted_content")))
        if token and (row.part == "output" or item.get("type") == "compaction"):
            sealed.append(place | {"key_id": token[1]})
    return sealed
