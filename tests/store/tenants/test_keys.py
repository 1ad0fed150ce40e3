import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import openai
import pytest
from starlette.testclient import TestClient
from typer.testing import CliRunner
from websockets.exceptions import ConnectionClosedError

from raysponse.api.app import create_app
from raysponse.core.errors import StartupError
from raysponse.deployments.cli.main import app
from raysponse.deployments.config.installation import Installation
from raysponse.deployments.config.schema import AppConfig
from raysponse.service.tenants import keyring, sync
from store.databases import sql
from support.scripted import wait_until


def client(server, key):
    return server.sdk.with_options(api_key=key)


def status(server, key=None, **headers):
    return server.http.get("/models", headers=headers | ({"authorization": f"Bearer {key}"} if key else {})).status_code


def test_a_new_key_works_at_once_on_every_ingress_and_only_its_digest_is_kept(shared):
    operator, one, other = shared
    key = operator("keys", "add", "new", "--label", "a laptop")
    assert [status(one, key), status(other, key), status(one, key + "0"), status(one)] == [200, 200, 401, 401]
    assert [status(one, "flag-key"), status(one, "unnamed-key")] == [200, 200]
    [listed] = [row for row in operator.rows("keys", "list") if row["tenant"] == "new"]
    assert (listed["key"], listed["label"], listed["revoked"]) == (f"rsp-...{key[-4:]}", "a laptop", None)
    assert listed["id"] in operator("keys", "list")
    assert key[4:-4] not in str(sql(operator.url, "SELECT * FROM api_keys"))


def test_a_tenant_rotates_its_key_and_keeps_its_data(shared):
    operator, one, other = shared
    old = operator("keys", "add", "rotating")
    made = client(one, old).responses.create(input="Hi")
    new = operator("keys", "add", "rotating")
    operator.revoke(old)
    wait_until(lambda: status(one, old) == status(other, old) == 401)
    assert client(other, new).responses.retrieve(made.id) == made
    with pytest.raises(openai.NotFoundError):
        client(other, operator("keys", "add", "stranger")).responses.retrieve(made.id)


@pytest.mark.parametrize("given", ["unnamed-key", "flag-key"])
def test_the_tenant_of_a_given_key_moves_to_a_stored_one(shared, given):
    operator, one, other = shared
    made = client(one, given).responses.create(input="Hi")
    tenant = "flagged" if given == "flag-key" else operator("keys", "whose", input=f"{given}\r\n")
    assert client(other, operator("keys", "add", tenant)).responses.retrieve(made.id) == made


def test_revoking_closes_the_keys_websockets_and_stops_their_replies(shared):
    operator, one, _ = shared
    revoked, kept = operator("keys", "add", "sockets"), operator("keys", "add", "sockets")
    one.say("x" * 3000, pause_s=0.01)
    with client(one, revoked).responses.connect() as closed, client(one, kept).responses.connect() as still_open:
        closed.response.create(input="Hi")
        assert closed.recv().type == "response.created"
        operator.revoke(revoked)
        with pytest.raises(ConnectionClosedError, match=r"1008.*no longer valid"):
            while True:
                assert closed.recv().type != "response.completed"
        wait_until(lambda: not one.service.replies.open_replies)
        one.say("Hello.")
        still_open.response.create(input="Hi")
        assert any(event.type == "response.completed" for event in still_open)


def test_the_first_key_closes_a_keyless_server_and_revoking_the_last_never_opens_it(alone):
    with alone() as (operator, server), server.sdk.responses.connect() as socket:
        made = server.sdk.responses.create(input="Hi")
        assert status(server, origin="https://pages.example") == 403
        key = operator("keys", "add", "default")
        assert client(server, key).responses.retrieve(made.id) == made
        assert [status(server), status(server, key, origin="https://pages.example")] == [401, 200]
        with pytest.raises(ConnectionClosedError, match="1008"):
            socket.recv()
        operator.revoke(key)
        wait_until(lambda: status(server, key) == 401)
        assert status(server) == 401
    with alone() as (operator, server):
        assert status(server) == 401
        operator("keys", "prune")
        assert [status(server, key), status(server)] == [401, 401]
    with alone() as (operator, server):
        assert status(server) == 200


def test_while_the_store_is_away_known_keys_work_for_a_time_and_nobody_else_gets_in(alone, tmp_path, monkeypatch):
    def rename(old, new):
        with closing(sqlite3.connect(tmp_path / "store.db")) as connection:
            connection.execute(f"ALTER TABLE {old} RENAME TO {new}")

    monkeypatch.setattr(sync, "PATIENCE_S", 0.2)
    with alone() as (operator, server):
        key = operator("keys", "add", "patient")
        wait_until(lambda: status(server, key) == 200)
        rename("api_keys", "away")
        assert [status(server, key), status(server), status(server, "rsp-unknown")] == [200, 401, 503]
        monkeypatch.setattr(keyring, "TRUSTED_S", 0)
        assert status(server, key) == 503
    with alone() as (operator, server):  # It has never read the keys, so it can't know that there are any.
        assert [status(server), status(server, key)] == [503, 503]
        monkeypatch.setattr(keyring, "TRUSTED_S", 300)
        rename("away", "api_keys")
        wait_until(lambda: status(server, key) == 200)


def test_a_server_that_needs_a_key_and_has_none_lets_nobody_in(api):
    api.create()
    assert TestClient(create_app(api.service, needs_key=True)).get("/v1/models").status_code == 401


def test_a_key_in_the_store_is_enough_to_listen_on_the_network(alone, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYSPONSE_DATA_DIR", str(tmp_path))
    installation = Installation.of(AppConfig(models=[{"model": "any"}]))
    with alone() as (operator, _):
        with pytest.raises(StartupError, match="with no API key"):
            installation.check_exposure("0.0.0.0")
        operator("keys", "add", "first")
    installation.check_exposure("0.0.0.0")
    assert installation.needs_key("0.0.0.0")


def test_a_command_that_reads_leaves_an_earlier_releases_store_as_it_is(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "formats/1.db", tmp_path / "store.db")
    url = f"sqlite:///{tmp_path}/store.db"
    tables = sql(url, "SELECT sql FROM sqlite_master")
    result = CliRunner().invoke(app, ["usage", "--store", url])
    assert (result.exit_code, "Start one first" in result.stderr) == (1, True)
    assert sql(url, "SELECT sql FROM sqlite_master") == tables


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["keys", "add", "two words"], "can't be a tenant's name"),
        (["keys", "revoke", "key_000"], "There is no key"),
        (["keys", "revoke", "rsp-secret"], "starts with key_"),
        (["tenants", "limit", "a"], "Give --requests"),
        (["tenants", "erase", "nobody", "--yes"], "There is no tenant nobody"),
    ],
)
def test_a_wrong_command_says_why(shared, arguments, complaint):
    result = shared[0].run(*arguments)
    assert (result.exit_code, complaint in result.stderr, "secret" in result.output) == (1, True, False)
