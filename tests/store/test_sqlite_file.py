"""What lies on the disk beside a running server."""

import asyncio
import shutil
import sqlite3
import stat
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from raysponse.store.database import Database
from raysponse.store.migrate import migrate
from store.databases import using
from support.scripted import scripted_server

FORMAT_1 = Path(__file__).with_name("formats") / "1.db"


def on_disk(folder, text):
    """The files that hold the text. Another process reads them, since closing one here would drop SQLite's locks."""
    files = sorted(file.name for file in folder.glob("store.db*"))
    return subprocess.run(["grep", "-l", text, *files], cwd=folder, capture_output=True, text=True).stdout.split()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("file")


@pytest.fixture(scope="module")
def server(folder):
    with scripted_server(folder) as running:
        yield running


def test_deleted_text_is_gone_when_the_delete_returns(server, folder):
    response = server.create(input="A-response. " * 200)
    conversation = server.sdk.conversations.create(items=[{"role": "user", "content": "An-item."}])
    (item,) = server.sdk.conversations.items.list(conversation.id)
    server.sdk.conversations.items.create(conversation.id, items=[{"role": "user", "content": "A-conversation."}])
    paths = {
        "A-response": f"/responses/{response['id']}",
        "An-item": f"/conversations/{conversation.id}/items/{item.id}",
        "A-conversation": f"/conversations/{conversation.id}",
    }
    for text, path in paths.items():
        assert on_disk(folder, text)
        server.http.delete(path).raise_for_status()
        assert on_disk(folder, text) == []


def test_text_that_a_reader_held_in_the_wal_goes_with_the_next_tidying(server, folder):
    id = server.create(input="Held-back.")["id"]
    with closing(sqlite3.connect(folder / "store.db")) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM items").fetchall()
        server.sdk.responses.delete(id)
    using(f"sqlite:///{folder}/store.db", Database.tidy)
    assert on_disk(folder, "Held-back") == []
    assert (folder / "store.db-wal").stat().st_size == 0


def test_deletes_share_a_checkpoint_and_one_that_finds_nothing_needs_none(server, monkeypatch):
    async def delete(ids):
        await asyncio.gather(*map(server.service.store("").delete_response, ids))

    ids = [server.create()["id"] for _ in range(5)]
    checkpoints = []
    empty_wal = server.service.database._empty_wal
    monkeypatch.setattr(server.service.database, "_empty_wal", lambda: checkpoints.append(1) or empty_wal())
    assert (server.http.delete("/responses/none").status_code, checkpoints) == (404, [])
    server.call(delete(ids))
    assert checkpoints == [1]


def test_new_files_are_private(server, folder):
    server.create()
    assert {stat.filemode(file.stat().st_mode) for file in folder.glob("store.db*")} == {"-rw-------"}


def test_an_older_store_is_made_private_and_loses_what_it_had_deleted(tmp_path):
    path = shutil.copy(FORMAT_1, tmp_path / "store.db")
    path.chmod(0o644)
    with closing(sqlite3.connect(path, isolation_level=None)) as older:
        older.execute("PRAGMA secure_delete = OFF")
        older.execute("INSERT INTO events VALUES ('run', 0, ?)", ["Long-gone. " * 20_000])
        older.execute("DELETE FROM events WHERE run_id = 'run'")
        assert on_disk(tmp_path, "Long-gone")
        using(f"sqlite:///{path}", migrate)
        assert on_disk(tmp_path, "Long-gone") == []
        assert {stat.filemode(file.stat().st_mode) for file in tmp_path.glob("store.db*")} == {"-rw-------"}
