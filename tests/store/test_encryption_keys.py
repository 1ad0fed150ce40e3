"""A start needs the keys of the encrypted items that the store holds, and no others."""

import shutil
from pathlib import Path

import pytest

from raysponse.core.errors import StartupError
from raysponse.store import apps, conversations
from raysponse.store.database import App
from raysponse.store.encryption import Cipher
from raysponse.store.migrate import migrate_with_keys
from store.databases import sql, using

CHAT = App("chat", "a cluster", "our folder")
SEARCH = App("search", "another cluster", "another folder")
AUDIENCE = apps.Audience(["capable"], [""])


def start(url, *secrets, lost=(), app=CHAT, audience=AUDIENCE):
    async def work(database):
        await migrate_with_keys(database, Cipher(secrets), lost, audience)
        await database.write(apps.register, app, None, Cipher(secrets).key_ids[0])

    using(url, work, app)


def store_sealed(url, secret):
    item = {"id": "a", "type": "compaction", "encrypted_content": Cipher([secret]).seal("Hm.", "compaction", "")}
    return using(url, lambda database: database.write(conversations.create, "", {}, [item]))["id"]


def test_a_key_is_needed_for_as_long_as_an_item_under_it_is_stored(url):
    start(url, "unused")
    start(url, "old")
    id = store_sealed(url, "old")
    store_sealed(url, "a client's own")
    (old_id,) = Cipher(["old"]).key_ids
    with pytest.raises(StartupError, match=f"RAYSPONSE_LOST_ENCRYPTION_KEYS={old_id}\\."):
        start(url, "new")
    start(url, "new", "old")
    start(url, "new", lost=[old_id])
    start(url, "another app's", app=SEARCH)
    with pytest.raises(StartupError, match=old_id):
        start(url, "new", app=App("renamed", "a later cluster", "our folder"))
    using(url, lambda database: database.write(conversations.remove, "", id))
    start(url, "new")


def format_1(folder):
    return f"sqlite:///{shutil.copy(Path(__file__).with_name('formats') / '1.db', folder)}"


def test_format_1_needs_the_key_of_its_sealed_items(tmp_path):
    url = format_1(tmp_path)
    with pytest.raises(StartupError, match="encryption key that this server lacks"):
        start(url, "new")
    start(url, "a key for tests")
    start(url, "another app's", app=SEARCH)
    with pytest.raises(StartupError, match="encryption key that this server lacks"):
        start(url, "new")


def test_format_1_s_key_is_not_asked_of_an_app_that_wrote_for_other_models(tmp_path):
    url = format_1(tmp_path)
    audience = apps.Audience(["other"], [""])
    with pytest.raises(StartupError, match="encryption key that this server lacks"):
        start(url, "another app's", app=SEARCH, audience=audience)
    sql(url, """INSERT INTO responses (id, tenant, created_at, body) VALUES ('a', '', 1, '{"model": "other"}')""")
    start(url, "another app's", app=SEARCH, audience=audience)
    assert sql(url, "SELECT name FROM apps") == [("search",)]


def test_two_apps_of_format_1_each_start_with_their_own_key(url):
    for secret in ("one", "two"):
        store_sealed(url, secret)
        sql(url, f"INSERT INTO encryption_keys VALUES ('{Cipher([secret]).key_ids[0]}', '')")
    with pytest.raises(StartupError, match="encryption key that this server lacks"):
        start(url, "new")
    start(url, "one")
    start(url, "two", app=SEARCH)
