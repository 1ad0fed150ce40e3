"""PostgreSQL URLs as hosting services print them, against a real server with TLS and a real PgBouncer."""

import asyncio
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from sqlalchemy import literal, select

from raysponse.core.errors import StartupError
from raysponse.store.migrate import migrate
from raysponse.store.url import parse_url
from store.databases import postgres_cluster, sql, using
from store.pooler import PGBOUNCER, USER, pgbouncer
from support.cluster import free_port
from support.scripted import scripted_server, wait_until

SESSION = "SELECT ssl, current_setting('application_name') FROM pg_stat_ssl WHERE pid = pg_backend_pid()"


@pytest.fixture(scope="module")
def folder():
    """Holds two certificates for 127.0.0.1, each its own authority."""
    with tempfile.TemporaryDirectory() as name:
        if USER:
            shutil.chown(name, USER)
        for owner in ("server", "stranger"):
            request = f"req -x509 -newkey ed25519 -nodes -subj /CN={owner} -addext subjectAltName=IP:127.0.0.1"
            command = ["openssl", *request.split(), "-keyout", f"{owner}.key", "-out", f"{owner}.pem"]
            subprocess.run(command, cwd=name, user=USER, check=True, capture_output=True)
        yield Path(name)


@pytest.fixture(scope="module")
def server(postgres, folder):
    """A server of its own, since TLS would slow the other tests. `postgres` skips these where there is none."""
    with postgres_cluster() as cluster:
        url = f"{cluster.url}/postgres"
        settings = {"ssl_cert_file": folder / "server.pem", "ssl_key_file": folder / "server.key", "ssl": "on"}
        sql(url, *(f"ALTER SYSTEM SET {name} = '{value}'" for name, value in settings.items()))
        sql(url, "SELECT pg_reload_conf()")
        wait_until(lambda: sql(url, SESSION) == [(True, "")])
        yield url


@pytest.fixture
def pooler(server):
    if not PGBOUNCER:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("PgBouncer is not installed.")
    with pgbouncer(server, sessions=2) as url:
        yield url


@pytest.mark.parametrize(
    ("query", "session"),
    [
        ("sslmode=verify-full&sslrootcert=server.pem", (True, "")),  # RDS
        ("sslmode=require&channel_binding=require&connect_timeout=15", (True, "")),  # Neon
        ("sslmode=require&supa=base-pooler.x&pgbouncer=true&connection_limit=1", (True, "")),  # Supabase
        ("sslrootcert=system", (True, "")),
        ("sslmode=verify-full", (True, "")),
        ("ssl=require", (True, "")),
        ("sslmode=disable&application_name=our%20app%26co", (False, "our app&co")),
        ("options=-c%20application_name%3Dopted&target_session_attrs=read-write\n", (True, "opted")),
    ],
)
def test_parameters_are_honoured(server, folder, monkeypatch, query, session):
    monkeypatch.setenv("SSL_CERT_FILE", str(folder / "server.pem"))
    monkeypatch.chdir(folder)
    url = parse_url(f"{server}?{query}").render_as_string(hide_password=False)  # As the launcher hands it on.
    monkeypatch.chdir("/")
    assert sql(url, SESSION) == [session]


@pytest.mark.parametrize(
    "query",
    ["sslmode=require&channel_binding=require", "sslrootcert=system", "sslmode=verify-ca&sslrootcert=stranger.pem"],
)
def test_a_server_that_is_not_trusted_is_refused(server, folder, monkeypatch, query):
    monkeypatch.setenv("SSL_CERT_FILE", str(folder / "stranger.pem"))
    monkeypatch.chdir(folder)
    with pytest.raises(StartupError, match="certificate verify failed"):
        using(f"{server}?{query}", migrate)


def test_a_missing_certificate_is_named(server):
    with pytest.raises(StartupError, match=r"sslrootcert.*/no/bundle\.pem"):
        using(f"{server}?sslmode=verify-full&sslrootcert=/no/bundle.pem", migrate)


def test_the_next_server_is_tried(server):
    url = parse_url(server)
    query = f"host=127.0.0.1,127.0.0.1&port={free_port()},{url.port}&dbname=postgres"
    assert sql(f"postgres://{url.username}:{url.password}@/?{query}", "SELECT current_database()") == [("postgres",)]


def test_connect_timeout_ends_the_wait_for_a_silent_server():
    async def connect(database):
        with pytest.raises(TimeoutError):
            await database.engine.connect()

    with socket.create_server(("127.0.0.1", 0)) as silent:
        began = time.monotonic()
        using(f"postgresql://me@127.0.0.1:{silent.getsockname()[1]}/name?connect_timeout=1", connect)
    assert time.monotonic() - began < 9  # The default is ten.


def test_the_store_works_through_a_pooler_that_shares_sessions(pooler, tmp_path):
    async def echo(db, number):
        return await db.scalar(select(literal(number)))

    async def crowd(database):
        return await asyncio.gather(*(database.write(echo, number) for number in range(40)))

    with scripted_server(tmp_path, pooler) as api:
        assert using(pooler, crowd) == list(range(40))
        api.say("Hello.")
        conversation = api.sdk.conversations.create(items=[{"role": "user", "content": word} for word in "ab"])
        response = api.sdk.responses.create(input="Hi", conversation=conversation.id)
        assert api.sdk.responses.retrieve(response.id).output_text == "Hello."
        assert len(api.sdk.conversations.items.list(conversation.id).data) == 4


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("secret@host/name?sslmod=require", "parameter sslmod,"),
        ("secret@host/name?sslmode=yes", "sslmode must be one of"),
        ("secret@host/name?gssencmode=require", "gssencmode must be one of"),
        ("secret@host/name?sslmode=require&sslmode=disable", "sslmode more than once"),
        ("secret@host/name?connect_timeout=soon", "connect_timeout must be"),
        ("secret@host/name?sslmode=disable&channel_binding=require", "needs TLS"),
        ("my@secret@host/name", "%40"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(rest, message):
    with pytest.raises(StartupError, match=message) as refused:
        parse_url(f"postgresql://me:{rest}")
    assert "secret" not in str(refused.value)
