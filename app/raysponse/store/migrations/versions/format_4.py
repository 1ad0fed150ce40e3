"""Format 4: API keys, rate limits and usage, by tenant."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Text

revision = "4"
down_revision = "3"


def upgrade() -> None:
    op.create_table(
        "api_keys",
        Column("id", Text, primary_key=True),
        Column("tenant", Text, nullable=False),
        Column("digest", Text, nullable=False),
        Column("ending", Text, nullable=False),
        Column("label", Text, nullable=False),
        Column("created_at", Double, nullable=False),
        Column("revoked_at", Double),
    )
    op.create_table(
        "rate_limits",
        Column("tenant", Text, primary_key=True),
        Column("requests", BigInteger),
        Column("tokens", BigInteger),
    )
    op.create_table(
        "rate_buckets",
        Column("tenant", Text, primary_key=True),
        Column("requests_full_at", Double, nullable=False),
        Column("tokens_full_at", Double, nullable=False),
    )
    op.create_table(
        "daily_usage",
        Column("tenant", Text, primary_key=True),
        Column("day", Text, primary_key=True),
        Column("model", Text, primary_key=True),
        Column("requests", BigInteger, nullable=False),
        Column("input_tokens", BigInteger, nullable=False),
        Column("cached_tokens", BigInteger, nullable=False),
        Column("output_tokens", BigInteger, nullable=False),
        Column("reasoning_tokens", BigInteger, nullable=False),
    )
