"""The store stalls, stops or fills up, and work is done once or refused clearly."""

import asyncio
import sqlite3
from contextlib import closing

import pytest
from sqlalchemy import event

from raysponse.core.errors import ApiError
from raysponse.store import conversations, runs
from raysponse.store.database import RECORD_COMMIT
from raysponse.store.migrate import migrate
from store.databases import postgres_cluster, row_counts, using

NOTE = {"id": "a", "text": "x" * 100_000}


def create(database):
    return asyncio.ensure_future(database.write(conversations.create, "", {}, [NOTE]))


def test_writes_wait_for_a_sqlite_lock_and_then_give_up(tmp_path):
    async def work(database):
        await migrate(database)
        with closing(sqlite3.connect(tmp_path / "store.db")) as other:
            other.execute("BEGIN IMMEDIATE")
            writes = [create(database) for _ in range(3)]
            assert (await asyncio.wait(writes, timeout=1.2))[0] == set()
            other.rollback()
            await asyncio.gather(*writes)

            other.execute("BEGIN IMMEDIATE")
            database.outage_s = 0.1
            failures = await asyncio.gather(create(database), create(database), return_exceptions=True)
            assert [failure.status for failure in failures] == [503, 503]

    url = f"sqlite:///{tmp_path}/store.db"
    using(url, work)
    assert row_counts(url) == {"conversations": 3, "items": 3}


@pytest.mark.usefixtures("postgres")
def test_work_rides_out_a_crash_of_postgres():
    async def work(database):
        await migrate(database)
        made = await create(database)
        assert await database.is_reachable()
        writes = [create(database) for _ in range(20)]
        await asyncio.to_thread(cluster.stop)
        writes.append(create(database))
        read = asyncio.ensure_future(database.read(conversations.get, "", made["id"]))
        assert not await database.is_reachable()
        await asyncio.to_thread(cluster.start)
        await asyncio.gather(*writes)
        assert await read == made

    with postgres_cluster() as cluster:
        using(f"{cluster.url}/postgres", work)
        assert row_counts(f"{cluster.url}/postgres") == {"conversations": 22, "items": 22}


@pytest.mark.parametrize("is_committed", [True, False])
def test_a_commit_that_gets_no_answer_is_made_once(postgres, monkeypatch, is_committed):
    async def work(database):
        await migrate(database)
        dialect = database.engine.dialect
        commit = dialect.do_commit

        def break_connection(connection):
            monkeypatch.setattr(dialect, "do_commit", commit)
            if is_committed:
                commit(connection)
            connection.terminate()
            raise ConnectionResetError

        monkeypatch.setattr(dialect, "do_commit", break_connection)
        made = await create(database)
        rows = await database.read(lambda db: db.exec_driver_sql("SELECT id FROM conversations"))
        assert rows.scalars().all() == [made["id"]]
        await database.write(conversations.remove, "", made["id"])

    using(f"{postgres}/postgres", work)


def test_a_commit_that_is_never_confirmed_is_not_to_be_retried(postgres, monkeypatch):
    def break_connection(connection):
        connection.terminate()
        raise ConnectionResetError

    async def work(database):
        await migrate(database)
        database.outage_s = 0
        monkeypatch.setattr(database.engine.dialect, "do_commit", break_connection)
        with pytest.raises(ApiError, match="not confirmed") as failure:
            await create(database)
        assert (failure.value.status, failure.value.should_retry) == (503, False)

    using(f"{postgres}/postgres", work)


def test_a_frozen_owner_holds_up_no_takeover_and_loses_its_locks(postgres):
    async def work(database):
        await migrate(database)
        await database.write(runs.begin, "", "run", runs.StoredRequest("", "app", "model", "key"), -1, None)
        lapsed_at = (await database.read(runs.lapsed, "app", ["model"], ["key"]))["run"]
        async with database.engine.connect() as frozen:
            await frozen.execute(RECORD_COMMIT, {"id": "frozen", "created_at": 0})
            names = "idle_in_transaction_session_timeout", "lock_timeout"
            assert [(await frozen.exec_driver_sql(f"SHOW {name}")).scalar() for name in names] == ["10s", "5s"]
            await runs.renew(frozen, [runs.Owner("run", 1)], 6)
            assert await asyncio.wait_for(database.write(runs.take_over, "run", lapsed_at, 6), 3) is None
        assert (await database.write(runs.take_over, "run", lapsed_at, 6)).owner == ("run", 2)

    using(f"{postgres}/postgres", work)


def test_a_full_disk_is_named_and_deleting_makes_room(tmp_path, caplog):
    async def work(database):
        await migrate(database)
        made = await create(database)
        await database.engine.dispose()
        event.listen(database.engine.sync_engine, "connect", forbid_growth)
        with pytest.raises(ApiError, match="disk is full"):
            await create(database)
        await database.write(conversations.remove, "", made["id"])
        assert (tmp_path / "store.db").stat().st_size == empty_size

    def forbid_growth(connection, _):
        connection.cursor().execute("PRAGMA max_page_count = 1")  # SQLite raises this to the present size.

    url = f"sqlite:///{tmp_path}/store.db"
    using(url, migrate)
    empty_size = (tmp_path / "store.db").stat().st_size
    using(url, work)
    assert "disk is full" in caplog.text
