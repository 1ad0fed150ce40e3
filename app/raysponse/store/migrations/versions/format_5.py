"""Format 5: files, vector stores, batches, and the outlines of prompts."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, LargeBinary, Text

revision = "5"
down_revision = "4"


def upgrade() -> None:
    _add_files()
    _add_vector_stores()
    _add_batches()
    op.add_column("responses", Column("prompt_outline", Text))


def _add_files() -> None:
    op.create_table(
        "files",
        Column("id", Text, primary_key=True),
        Column("tenant", Text, nullable=False),
        Column("location", Text, nullable=False),
        Column("created_at", BigInteger, nullable=False),
        Column("expires_at", BigInteger),
        Column("filename", Text),
        Column("purpose", Text),
        Column("bytes", BigInteger),
    )
    op.create_index("ix_files_tenant", "files", ["tenant", "id"])
    op.create_index("ix_files_expires_at", "files", ["expires_at"])
    op.create_table(
        "file_blocks",
        Column("file_id", Text, primary_key=True),
        Column("position", Integer, primary_key=True),
        Column("data", LargeBinary, nullable=False),
    )


def _add_vector_stores() -> None:
    op.create_table(
        "vector_stores",
        Column("id", Text, primary_key=True),
        Column("tenant", Text, nullable=False),
        Column("created_at", BigInteger, nullable=False),
        Column("last_active_at", BigInteger, nullable=False),
        Column("lifetime_days", Integer),
        Column("name", Text),
        Column("description", Text),
        Column("metadata", Text, nullable=False),
        Column("embedder", Text, nullable=False),
        Column("fingerprint", Text),
        Column("version", BigInteger, nullable=False),
    )
    op.create_index("ix_vector_stores_tenant", "vector_stores", ["tenant", "id"])
    op.create_table(
        "vector_store_batches",
        Column("id", Text, primary_key=True),
        Column("store_id", Text, nullable=False),
        Column("created_at", BigInteger, nullable=False),
        Column("is_cancelled", Boolean, nullable=False),
    )
    op.create_index("ix_vector_store_batches_store_id", "vector_store_batches", ["store_id"])
    op.create_table(
        "vector_store_files",
        Column("id", Text, primary_key=True),
        Column("store_id", Text, nullable=False),
        Column("file_id", Text, nullable=False),
        Column("batch_id", Text),
        Column("created_at", BigInteger, nullable=False),
        Column("status", Text, nullable=False),
        Column("attributes", Text),
        Column("chunking", Text),
        Column("error", Text),
        Column("usage_bytes", BigInteger, nullable=False),
        Column("chunk_count", Integer, nullable=False),
        Column("epoch", Integer, nullable=False),
        Column("due_at", Double),
    )
    op.create_index("ix_vector_store_files_store", "vector_store_files", ["store_id", "id"])
    for column in ("file_id", "batch_id", "due_at"):
        op.create_index(f"ix_vector_store_files_{column}", "vector_store_files", [column])
    op.create_table(
        "chunks",
        Column("entry_id", Text, primary_key=True),
        Column("position", Integer, primary_key=True),
        Column("vector", LargeBinary, nullable=False),
        Column("terms", LargeBinary, nullable=False),
        Column("text", Text, nullable=False),
    )


def _add_batches() -> None:
    op.create_table(
        "batches",
        Column("id", Text, primary_key=True),
        Column("tenant", Text, nullable=False),
        Column("app_name", Text, nullable=False),
        Column("endpoint", Text, nullable=False),
        Column("input_file_id", Text, nullable=False),
        Column("metadata", Text),
        Column("output_lifetime_s", Integer),
        Column("created_at", BigInteger, nullable=False),
        Column("expires_at", BigInteger, nullable=False),
        Column("status", Text, nullable=False),
        Column("status_times", Text, nullable=False),
        Column("model", Text),
        Column("counts", Text, nullable=False),
        Column("errors", Text),
        Column("output_file_id", Text),
        Column("error_file_id", Text),
        Column("epoch", Integer, nullable=False),
        Column("alive_until", Double, index=True),
    )
    op.create_index("ix_batches_tenant", "batches", ["tenant", "id"])
    op.create_table(
        "batch_lines",
        Column("batch_id", Text, primary_key=True),
        Column("number", Integer, primary_key=True),
        Column("is_failed", Boolean),
        Column("custom_id", Text, nullable=False),
        Column("answer", LargeBinary),
        Column("body", LargeBinary, nullable=False),
    )
