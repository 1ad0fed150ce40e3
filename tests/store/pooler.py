"""A throwaway PgBouncer in transaction mode, which gives each transaction another session."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from raysponse.store.url import parse_url
from support.cluster import free_port
from support.scripted import wait_until

PGBOUNCER = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
USER = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.


def listens(host, port):
    with suppress(OSError), socket.create_connection((host, port), timeout=1):
        return True


@contextmanager
def pgbouncer(url, sessions, host="127.0.0.1"):
    """Yields the URL that leads through it."""
    direct = parse_url(url)
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        if USER:
            shutil.chown(folder, USER)
        Path(folder, "users").write_text(f'"{direct.username}" "{direct.password}"\n')
        Path(folder, "pooler.ini").write_text(
            f"[databases]\n* = host={direct.host} port={direct.port}\n"
            f"[pgbouncer]\nlisten_addr = {host}\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = scram-sha-256\nauth_file = users\n"
            f"pool_mode = transaction\ndefault_pool_size = {sessions}\nserver_round_robin = 1\n"
        )
        with subprocess.Popen([PGBOUNCER, "--quiet", "pooler.ini"], cwd=folder, user=USER) as process:
            try:
                wait_until(lambda: listens(host, port))
                yield direct.set(drivername="postgresql", host=host, port=port).render_as_string(hide_password=False)
            finally:
                process.kill()
