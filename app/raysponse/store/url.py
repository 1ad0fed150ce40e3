"""A store's URL: what it may say, and how PostgreSQL's parameters reach the driver."""

import os
import ssl
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from raysponse.core.errors import StartupError

DRIVERS = {"sqlite": "sqlite+aiosqlite", "postgresql": "postgresql+asyncpg", "postgres": "postgresql+asyncpg"}
CONNECT_S = 10
SYSTEM_ROOTS = "system"  # As `sslrootcert`: the authorities that this machine trusts.

# libpq's parameters: https://www.postgresql.org/docs/current/libpq-connect.html#LIBPQ-PARAMKEYWORDS
ADDRESS = {"host", "port", "user", "password", "database"}  # SQLAlchemy reads these.
FILES = {"sslrootcert", "sslcert", "sslkey", "sslcrl", "passfile"}
PASSED_ON = FILES | {
    "application_name",
    "gsslib",
    "krbsrvname",
    "options",
    "service",
    "ssl_max_protocol_version",
    "ssl_min_protocol_version",
    "sslmode",
    "sslnegotiation",
    "sslpassword",
    "target_session_attrs",
}
CHOICES = {
    "channel_binding": ("disable", "prefer", "require"),
    "gssencmode": ("disable", "prefer"),
    "sslmode": ("disable", "allow", "prefer", "require", "verify-ca", "verify-full"),
}
ALIASES = {"ssl": "sslmode", "dbname": "database"}
# These tune other clients' sockets, pools and caches. Hosting services print them for every client.
IGNORED = {
    "client_encoding",
    "connection_limit",
    "keepalives",
    "keepalives_count",
    "keepalives_idle",
    "keepalives_interval",
    "pgbouncer",
    "pool_timeout",
    "prepared_statement_cache_size",
    "supa",
}
KNOWN = ADDRESS | PASSED_ON | CHOICES.keys() | {"connect_timeout"}


def parse_url(text: str) -> URL:
    """The URL, checked, and with its paths made absolute, since replicas run in other folders."""
    try:
        url = make_url(text.strip())
        url = url.set(drivername=DRIVERS[url.get_backend_name()])
    except (ArgumentError, KeyError, ValueError):
        raise StartupError("The store must be a URL like sqlite:///PATH or postgresql://USER@HOST/NAME.") from None
    if url.get_backend_name() != "sqlite":
        return _checked_postgres_url(url)
    if url.database in (None, "", ":memory:"):
        raise StartupError("A SQLite store needs a file: sqlite:///PATH.")
    return url.set(database=_absolute(str(url.database)))


def create_postgres_engine(url: URL, statement_s: float | None = None, **options: Any) -> AsyncEngine:
    """An engine that also works behind a pooler that gives each transaction another session."""
    parameters = {name: str(value) for name, value in url.query.items() if name in PASSED_ON}
    if _trusts_system_roots(parameters):
        parameters["sslrootcert"] = _system_roots()
    for name in FILES & parameters.keys():
        if not Path(parameters[name]).exists():  # OpenSSL's error would not say which file.
            raise StartupError(f"The {name} of the store's URL, {parameters[name]}, is not on this node.")
    arguments = {
        "dsn": f"postgresql://?{urlencode(parameters)}",  # asyncpg takes most of them in no other form.
        "timeout": int(str(url.query.get("connect_timeout", 0))) or CONNECT_S,
        "command_timeout": statement_s,
        "statement_cache_size": 0,  # Statements then have no names, which would belong to one session.
    }
    address = url.difference_update_query(url.query.keys() - ADDRESS)
    return create_async_engine(address, connect_args=arguments, **options)


def _checked_postgres_url(url: URL) -> URL:
    if "@" in (url.host or ""):  # The driver's error would show the rest of the password.
        raise StartupError("Write each @ in the password of the store's URL as %40.")
    query = {ALIASES.get(name, name): value for name, value in url.query.items() if name not in IGNORED}
    for name, value in query.items():
        _check_parameter(name, value)
    for name in FILES & query.keys():
        if query[name] != SYSTEM_ROOTS:
            query[name] = _absolute(str(query[name]))
    # asyncpg has no channel binding. Checking the server's certificate and name keeps out the same impostors.
    if query.get("channel_binding") == "require" or query.get("sslrootcert") == SYSTEM_ROOTS:
        if query.get("sslmode") == "disable":
            raise StartupError("The store's URL has sslmode=disable, but its channel_binding or sslrootcert needs TLS.")
        query["sslmode"] = "verify-full"
    return url.set(query=query)


def _check_parameter(name: str, value: str | tuple[str, ...]) -> None:
    if name not in KNOWN:
        raise StartupError(f"The store's URL has the parameter {name}, which is not supported.")
    if isinstance(value, tuple) and name != "host":
        raise StartupError(f"The store's URL has {name} more than once.")
    if name in CHOICES and value not in CHOICES[name]:
        raise StartupError(f"In the store's URL, {name} must be one of {', '.join(CHOICES[name])}.")
    if name == "connect_timeout" and not str(value).isdecimal():
        raise StartupError("In the store's URL, connect_timeout must be a whole number of seconds.")


def _trusts_system_roots(parameters: dict[str, str]) -> bool:
    """Also where the server's name is checked, and no authority is given in any of libpq's ways."""
    given = parameters.get("sslrootcert") or os.environ.get("PGSSLROOTCERT")
    if given:
        return given == SYSTEM_ROOTS and parameters.get("sslmode") == "verify-full"
    return parameters.get("sslmode") == "verify-full" and not Path("~/.postgresql/root.crt").expanduser().exists()


def _system_roots() -> str:
    file = ssl.get_default_verify_paths().cafile
    if not file:
        raise StartupError("This machine has no file of trusted authorities: give the store's URL an sslrootcert.")
    return file


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())
