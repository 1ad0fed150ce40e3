"""A throwaway PostgreSQL cluster, and looking into a store from outside."""

import asyncio
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from glob import glob
from pathlib import Path

from raysponse.store.database import App, Database
from raysponse.store.url import parse_url

INITDB = shutil.which("initdb") or max(glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
TABLES = ("responses", "conversations", "items", "runs", "events")


class PostgresCluster:
    def __init__(self, folder):
        self._folder = folder
        self._user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        password = secrets.token_hex()
        self.url = f"postgresql://tests:{password}@127.0.0.1:{self._port}"  # Less a database's name.
        Path(folder, "password").write_text(password)
        if self._user:
            shutil.chown(folder, self._user)
        login = ("-U", "tests", "-A", "password", "--pwfile=password")
        self._run("initdb", "--no-sync", "--no-locale", "-E", "UTF8", *login)

    def start(self):
        self._run("pg_ctl", "start", "-l", "log", "-o", f"-h 127.0.0.1 -p {self._port} -k ''")

    def stop(self):
        """As in a crash."""
        self._run("pg_ctl", "stop", "-m", "immediate")

    def _run(self, program, *arguments):
        command = [Path(INITDB).resolve().with_name(program), "-D", "data", *arguments]
        subprocess.run(command, cwd=self._folder, user=self._user, check=True, stdout=subprocess.DEVNULL)


@contextmanager
def postgres_cluster():
    with tempfile.TemporaryDirectory() as folder:
        cluster = PostgresCluster(folder)
        cluster.start()
        try:
            yield cluster
        finally:
            cluster.stop()


def using(url, work, app=None):
    """The result of `await work(database)`, over connections of its own."""

    async def run():
        database = Database(parse_url(url), app or App())
        try:
            return await work(database)
        finally:
            await database.engine.dispose()

    return asyncio.run(run())


def sql(url, *statements):
    """The last statement's rows."""

    async def run(database):
        async with database.engine.connect() as connection:
            await connection.execution_options(isolation_level="AUTOCOMMIT")
            for statement in statements:
                result = await connection.exec_driver_sql(statement)
            return [tuple(row) for row in result] if result.returns_rows else None

    return using(url, run)


def row_counts(url):
    """Of the tables that have rows."""
    rows = sql(url, " UNION ".join(f"SELECT '{table}', count(*) FROM {table}" for table in TABLES))
    return {table: count for table, count in rows if count}
