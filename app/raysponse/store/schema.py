"""The tables as they are today. A change here needs a migration, and a fixture of the format before it."""

import hashlib
from typing import Any

from pydantic_core import from_json, to_json
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    text,
)

FORMAT_TABLE = "raysponse_format"  # Alembic's usual one may be another program's.
LONGEST_KEY = 200
HAS_KEY = "key_id IS NOT NULL"


class Key(TypeDecorator[str]):
    """A name that a client may have chosen. PostgreSQL takes no NUL, and indexes nothing long."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: object) -> str | None:
        return None if value is None else key_of(value)


def key_of(name: str) -> str:
    """A name as it is stored."""
    if len(name) <= LONGEST_KEY and "\0" not in name:
        return name
    return f"sha256:{hashlib.sha256(name.encode()).hexdigest()}"


class Document(TypeDecorator[Any]):
    """JSON as text, which keeps key order, large numbers and NULs in both databases."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: object) -> str | None:
        return None if value is None else to_json(value).decode()

    def process_result_value(self, value: str | None, dialect: object) -> Any:
        return None if value is None else from_json(value)


metadata = MetaData()

responses = Table(
    "responses",
    metadata,
    Column("id", Key, primary_key=True),
    Column("tenant", Key, nullable=False),
    Column("created_at", BigInteger, nullable=False, index=True),
    Column("parent_id", Key, index=True),
    Column("conversation_id", Key),
    Column("conversation_end", Integer),  # The conversation's items before this position were its history.
    Column("body", Document),  # Less its output. NULL once deleted, while later responses still need its items.
    Column("app_id", Key),  # Its writer. NULL where that wrote format 1.
    Column("prompt_outline", Document),  # For the prompt cache's diagnostics. NULL until it has finished.
    Index("ix_responses_app", "app_id", "created_at"),
)
conversations = Table(
    "conversations",
    metadata,
    Column("id", Key, primary_key=True),
    Column("tenant", Key, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("updated_at", BigInteger, nullable=False, index=True),
    Column("metadata", Document, nullable=False),
    Column("next_position", Integer, nullable=False),
    Column("holder", Key),
    Column("held_until", Double, nullable=False),
    Column("app_id", Key),  # Its creator. NULL where that wrote format 1.
    Index("ix_conversations_app", "app_id", "updated_at"),
)
# The apps, other than its creator, that have added to a conversation.
conversation_writers = Table(
    "conversation_writers",
    metadata,
    Column("conversation_id", Key, primary_key=True),
    Column("app_id", Key, primary_key=True),
)
items = Table(
    "items",
    metadata,
    Column("owner_id", Key, primary_key=True),  # A response or a conversation.
    Column("position", Integer, primary_key=True),
    Column("tenant", Key, nullable=False),
    Column("item_id", Key, nullable=False, index=True),
    Column("part", Text, nullable=False),  # history, input or output; in a conversation, input.
    Column("body", Document, nullable=False),
    Column("key_id", Text),  # The key that its encrypted content names.
    Index("ix_items_key_id", "key_id", sqlite_where=text(HAS_KEY), postgresql_where=text(HAS_KEY)),
)
# One row for each start of an app on a Ray cluster.
apps = Table(
    "apps",
    metadata,
    Column("id", Key, primary_key=True),
    Column("name", Key, nullable=False),
    Column("installation_id", Key, nullable=False),
    Column("retention_days", Double),
    Column("started_at", Double, nullable=False),
    Column("seen_at", Double, nullable=False),
)
# The keys that apps have encrypted with. A client can't add to these, as it can to the items.
encryption_keys = Table(
    "encryption_keys",
    metadata,
    Column("id", Text, primary_key=True),
    Column("app_name", Key, primary_key=True),  # Empty for a key that was found in a store of format 1.
)
# PostgreSQL's recent transactions, to tell whether one was committed before its connection broke.
commits = Table(
    "commits",
    metadata,
    Column("id", Text, primary_key=True),
    Column("created_at", BigInteger, nullable=False),
)
upgrades = Table(
    "upgrades",
    metadata,
    Column("format", Text, primary_key=True),
    Column("upgraded_at", BigInteger, nullable=False),
)
runs = Table(
    "runs",
    metadata,
    Column("id", Key, primary_key=True),  # Its response's.
    Column("tenant", Key, nullable=False),
    Column("created_at", BigInteger, nullable=False, index=True),
    Column("idempotency_key", Key),
    Column("request_digest", Text),
    Column("alive_until", Double, index=True),  # NULL once it is over.
    Column("cancel_requested", Boolean, nullable=False),
    Column("app_name", Key),  # This and the rest are NULL in a run of an older format, which can't be resumed.
    Column("epoch", Integer),  # Counts its owners. Only the latest may write.
    Column("request", Text),  # Encrypted, since it may hold MCP tokens. NULL once it is over.
    Column("model", Key),
    Column("key_id", Text),  # The key that its request is encrypted with.
    Column("failure", Document),  # Its error's `status` and `should_retry`, which no event holds.
    Index("ix_runs_idempotency", "tenant", "idempotency_key", unique=True),
)
events = Table(
    "events",
    metadata,
    Column("run_id", Key, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("body", Document, nullable=False),  # For an unstored response, a string that holds it encrypted.
    Column("journal", Document),  # What the run's journal gained with this event. Encrypted if the body is.
)
# A revoked key keeps its row, so a store that has had keys never looks like one that needs none.
api_keys = Table(
    "api_keys",
    metadata,
    Column("id", Key, primary_key=True),
    Column("tenant", Key, nullable=False),
    Column("digest", Text, nullable=False),
    Column("ending", Text, nullable=False),  # Its last characters, by which its holder can tell it from others.
    Column("label", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("revoked_at", Double),
)
# What a tenant may use in a minute. NULL is no limit.
rate_limits = Table(
    "rate_limits",
    metadata,
    Column("tenant", Key, primary_key=True),  # `*` stands for each tenant that has no row.
    Column("requests", BigInteger),
    Column("tokens", BigInteger),
)
# What a limited tenant has used, as the times at which its token buckets will be full again.
rate_buckets = Table(
    "rate_buckets",
    metadata,
    Column("tenant", Key, primary_key=True),
    Column("requests_full_at", Double, nullable=False),
    Column("tokens_full_at", Double, nullable=False),
)
daily_usage = Table(
    "daily_usage",
    metadata,
    Column("tenant", Key, primary_key=True),
    Column("day", Text, primary_key=True),  # YYYY-MM-DD, in UTC.
    Column("model", Key, primary_key=True),
    Column("requests", BigInteger, nullable=False),
    Column("input_tokens", BigInteger, nullable=False),
    Column("cached_tokens", BigInteger, nullable=False),
    Column("output_tokens", BigInteger, nullable=False),
    Column("reasoning_tokens", BigInteger, nullable=False),
)
files = Table(
    "files",
    metadata,
    Column("id", Key, primary_key=True),
    Column("tenant", Key, nullable=False),
    Column("location", Text, nullable=False),  # Of its bytes: folder, database, or a bucket's URL.
    Column("created_at", BigInteger, nullable=False),
    Column("expires_at", BigInteger, index=True),
    Column("filename", Document),  # This and the rest are NULL until its bytes are written.
    Column("purpose", Key),
    Column("bytes", BigInteger),
    Index("ix_files_tenant", "tenant", "id"),
)
# The bytes of files whose location is the database.
file_blocks = Table(
    "file_blocks",
    metadata,
    Column("file_id", Key, primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)
vector_stores = Table(
    "vector_stores",
    metadata,
    Column("id", Key, primary_key=True),
    Column("tenant", Key, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("last_active_at", BigInteger, nullable=False),
    Column("lifetime_days", Integer),  # From its last activity.
    Column("name", Document),
    Column("description", Document),
    Column("metadata", Document, nullable=False),
    Column("embedder", Text, nullable=False),  # The name that it is served under.
    Column("fingerprint", Text),  # Of the embedder that made its vectors. NULL until there are some.
    Column("version", BigInteger, nullable=False),  # Counts the changes that a search can see.
    Index("ix_vector_stores_tenant", "tenant", "id"),
)
vector_store_batches = Table(
    "vector_store_batches",
    metadata,
    Column("id", Key, primary_key=True),
    Column("store_id", Key, nullable=False, index=True),
    Column("created_at", BigInteger, nullable=False),
    Column("is_cancelled", Boolean, nullable=False),
)
# Each is an entry: a file as it was attached to one vector store.
vector_store_files = Table(
    "vector_store_files",
    metadata,
    Column("id", Key, primary_key=True),
    Column("store_id", Key, nullable=False),
    Column("file_id", Key, nullable=False, index=True),
    Column("batch_id", Key, index=True),
    Column("created_at", BigInteger, nullable=False),
    Column("status", Text, nullable=False),  # One of the API's, or removed.
    Column("attributes", Document),
    Column("chunking", Document),
    Column("error", Document),
    Column("usage_bytes", BigInteger, nullable=False),
    Column("chunk_count", Integer, nullable=False),
    Column("epoch", Integer, nullable=False),  # Counts its indexers. Only the latest may write.
    Column("due_at", Double, index=True),  # When it next needs an indexer or housekeeping.
    Index("ix_vector_store_files_store", "store_id", "id"),
)
chunks = Table(
    "chunks",
    metadata,
    Column("entry_id", Key, primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("vector", LargeBinary, nullable=False),  # Little-endian float32, of length 1.
    Column("terms", LargeBinary, nullable=False),  # The CRC-32 of each of its words, little-endian.
    Column("text", Text, nullable=False),
)
batches = Table(
    "batches",
    metadata,
    Column("id", Key, primary_key=True),
    Column("tenant", Key, nullable=False),
    Column("app_name", Key, nullable=False),  # Only this app has its models.
    Column("endpoint", Text, nullable=False),
    Column("input_file_id", Key, nullable=False),
    Column("metadata", Document),
    Column("output_lifetime_s", Integer),
    Column("created_at", BigInteger, nullable=False),
    Column("expires_at", BigInteger, nullable=False),
    Column("status", Text, nullable=False),
    Column("status_times", Document, nullable=False),  # When it reached each status.
    Column("model", Document),
    Column("counts", Document, nullable=False),  # Of its lines, and of their tokens.
    Column("errors", Document),
    Column("output_file_id", Key),
    Column("error_file_id", Key),
    Column("epoch", Integer, nullable=False),  # Counts its owners. Only the latest may write.
    Column("alive_until", Double, index=True),  # NULL once it is over, and its lines are gone.
    Index("ix_batches_tenant", "tenant", "id"),
)
batch_lines = Table(
    "batch_lines",
    metadata,
    Column("batch_id", Key, primary_key=True),
    Column("number", Integer, primary_key=True),  # In the input file.
    Column("is_failed", Boolean),  # This and the answer are NULL until it is answered.
    Column("custom_id", Document, nullable=False),
    Column("answer", LargeBinary),  # Its line in the output or the error file.
    Column("body", LargeBinary, nullable=False),  # JSON.
)
