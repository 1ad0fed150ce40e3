from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import inspect

from raysponse.core.errors import StartupError
from raysponse.store import runs
from raysponse.store.migrate import SCRIPTS, migrate
from raysponse.store.schema import FORMAT_TABLE, metadata
from raysponse.store.url import parse_url
from store.databases import row_counts, sql, using


def test_replicas_that_start_together_migrate_once(new_store):
    url = new_store()
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(using, [url] * 6, [migrate] * 6))
    assert len(sql(url, f"SELECT * FROM {FORMAT_TABLE}")) == 1 and row_counts(url) == {}
    if url.startswith("sqlite"):
        assert sql(url, "PRAGMA journal_mode") == [("wal",)]


def test_the_migrations_build_the_schema(url):
    def compare(connection):
        context = MigrationContext.configure(connection, opts={"version_table": FORMAT_TABLE})
        assert compare_metadata(context, metadata) == []
        for name, table in metadata.tables.items():  # Alembic doesn't compare these.
            assert (
                inspect(connection).get_pk_constraint(name)["constrained_columns"] == table.primary_key.columns.keys()
            )

    async def check(database):
        async with database.engine.connect() as connection:
            await connection.run_sync(compare)

    using(url, check)


def test_format_1_migrates_to_the_newest_and_its_rows_name_no_app(new_store):
    def make_format_1(connection):
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(SCRIPTS))
        command.upgrade(config, "1")

    async def create(database):
        async with database.engine.begin() as connection:
            await connection.run_sync(make_format_1)

    url = new_store()
    if url.startswith("sqlite"):
        Path(parse_url(url).database).parent.mkdir()
    using(url, create)
    sealed = '{"id":"a","type":"reasoning","encrypted_content":"rs1.%s.AAAA"}'
    sql(
        url,
        "INSERT INTO responses (id, tenant, created_at, body) VALUES ('r', '', 1, '{}')",
        f"INSERT INTO items VALUES ('r', 0, '', 'a', 'input', '{sealed % 'aaaaaaaa'}')",
        f"INSERT INTO items VALUES ('r', 1, '', 'a', 'output', '{sealed % 'bbbbbbbb'}')",
        "INSERT INTO runs (id, tenant, created_at, alive_until, cancel_requested) VALUES ('r', '', 1, 2, false)",
    )
    using(url, migrate)
    assert sql(url, f"SELECT version_num FROM {FORMAT_TABLE}") == [(ScriptDirectory(SCRIPTS).get_current_head(),)]
    taken = using(url, lambda database: database.write(runs.take_over, "r", 2, 6))
    assert taken == runs.TakenRun(runs.Owner("r", 2), "", None, None, False, [])
    assert sql(url, "SELECT id, app_id FROM responses") == [("r", None)]
    assert sql(url, "SELECT id, app_name FROM encryption_keys") == [("bbbbbbbb", "")]


def test_a_newer_format_is_refused_untouched(new_store):
    def contents():
        if url.startswith("sqlite"):
            return Path(parse_url(url).database).read_bytes()
        return sql(url, f"SELECT relname, version_num FROM pg_class, {FORMAT_TABLE} ORDER BY 1")

    url = new_store()
    using(url, migrate)
    sql(url, f"UPDATE {FORMAT_TABLE} SET version_num = '999'", "DROP TABLE events")
    before = contents()
    with pytest.raises(StartupError, match="999, is from a newer release"):
        using(url, migrate)
    assert contents() == before


def test_a_file_that_is_no_database_is_refused_untouched(tmp_path):
    path = tmp_path / "notes"
    path.write_text("Not a database.")
    with pytest.raises(StartupError, match="can't be opened"):
        using(f"sqlite:///{path}", migrate)
    assert path.read_text() == "Not a database."


@pytest.mark.parametrize("text", ["store.db", "mysql://me:secret@localhost/name", "sqlite://", "sqlite:///:memory:"])
def test_other_urls_are_refused(text):
    with pytest.raises(StartupError, match="sqlite:///PATH") as refused:
        parse_url(text)
    assert "secret" not in str(refused.value)
