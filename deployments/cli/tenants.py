"""`raysponse keys`, `tenants` and `usage`. They work on the store, so they need no server, and reach all that run."""

import asyncio
import os
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, date, datetime
from functools import partial
from pathlib import Path
from typing import Annotated, NoReturn, TypeVar

import typer
from pydantic_core import to_json
from rich.console import Console
from rich.table import Table
from sqlalchemy import URL

from raysponse.core.errors import ApiError, StartupError
from raysponse.core.tenants import digest_of, tenant_id, tenant_name, unnamed_tenant_id
from raysponse.core.wire import JsonDict
from raysponse.service.tenants.sync import PERIOD_S
from raysponse.store.database import Database
from raysponse.store.failures import describe
from raysponse.store.migrate import migrate, require_todays_format
from raysponse.store.retrieval.blobs import BLOB_ERRORS
from raysponse.store.tenants import holdings, keys, limits, usage
from raysponse.store.tenants.limits import EVERY_TENANT, Limit
from raysponse.store.url import parse_url

from ..config.environment import STORE_VARIABLE, data_folder
from . import serve_file

T = TypeVar("T")

SPREAD_S = 1.5 * PERIOD_S  # By then every ingress has read a change.
MAX_NAME_CHARACTERS = 128
LARGEST_LIMIT = 10**15
DAY = ["%Y-%m-%d"]

Store = Annotated[str | None, typer.Option(help="The servers' store.", show_default="as for `raysponse serve`")]
Config = Annotated[Path | None, typer.Option(help="A Serve config that names the store.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print a JSON object a line.")]
Tenant = Annotated[str, typer.Argument(help="A tenant's name.")]

keys_app = typer.Typer(no_args_is_help=True, help="Add, list and revoke API keys while servers run.")
tenants_app = typer.Typer(no_args_is_help=True, help="Limit tenants, and list or erase what they have stored.")
_say = partial(typer.echo, err=True)


@keys_app.command("add", epilog="Example: export OPENAI_API_KEY=$(raysponse keys add research)")
def add_key(
    tenant: Tenant,
    label: Annotated[str, typer.Option(help="What the key is for.")] = "",
    store: Store = None,
    config: Config = None,
) -> None:
    """Make a key for a tenant, new or not, and print it. From then on every server of the store needs a key."""
    id = _tenant_id(tenant)
    key = keys.new_key()
    url = _store_url(store, config)
    record = _on_store(url, lambda database: database.write(keys.add, id, key, label), may_create=True)
    _say(f"Added {record.id} for {tenant} to {_describe(url)}. The key is not kept, so this is its only copy.")
    typer.echo(key)


@keys_app.command("list")
def list_keys(as_json: AsJson = False, store: Store = None, config: Config = None) -> None:
    """List the keys in the store. Those given by --api-key or RAYSPONSE_API_KEY are not among them."""
    records = _on_store(_store_url(store, config), lambda database: database.read(keys.every))
    rows = [
        {
            "id": record.id,
            "tenant": tenant_name(record.tenant),
            "key": f"{keys.PREFIX}...{record.ending}",
            "created": _time(record.created_at),
            "revoked": record.revoked_at and _time(record.revoked_at),
            "label": record.label,
        }
        for record in records
    ]
    _print(rows, as_json, "There are no keys in the store.")


@keys_app.command("revoke")
def revoke_key(
    id: Annotated[str, typer.Argument(help="A key's id, from `keys list`.")], store: Store = None, config: Config = None
) -> None:
    """Revoke a key, and close the WebSockets that were opened with it. Its tenant's data stays."""
    if not id.startswith("key_"):  # It may be the key itself, so it is not repeated.
        _fail("A key's id starts with key_. `raysponse keys whose` finds it from the key.")
    record = _on_store(_store_url(store, config), lambda database: database.write(keys.revoke, id))
    time.sleep(SPREAD_S)
    _say(f"Revoked {id} of {tenant_name(record.tenant)}.")


@keys_app.command("whose")
def identify_key(store: Store = None, config: Config = None) -> None:
    """Read a key from standard input and print its tenant, also that of a key given to a server without a name."""
    key = (typer.prompt("Key", hide_input=True, err=True) if sys.stdin.isatty() else sys.stdin.read()).strip()
    if not key:
        _fail("Standard input has no key.")
    records = _on_store(_store_url(store, config), lambda database: database.read(keys.every))
    record = next((record for record in records if record.digest == digest_of(key)), None)
    _say(f"It is {record.id}." if record else "It is not in the store. Given to a server without a name, it is of:")
    typer.echo(tenant_name(record.tenant if record else unnamed_tenant_id(key)))


@keys_app.command("prune")
def prune_keys(store: Store = None, config: Config = None) -> None:
    """Forget revoked keys. With no key left, a server that is started afterwards may run without any."""
    count = _on_store(_store_url(store, config), lambda database: database.write(keys.forget_revoked))
    _say(f"Revoked keys forgotten: {count}.")


@tenants_app.command("list")
def list_tenants(as_json: AsJson = False, store: Store = None, config: Config = None) -> None:
    """List the tenants, with their limits and how much each has stored."""

    async def read(database: Database) -> list[JsonDict]:
        counts = await database.read(holdings.counts)
        own_limits = await database.read(limits.every)
        active_keys = Counter(record.tenant for record in await database.read(keys.every) if not record.revoked_at)
        rows = []
        for tenant in sorted(counts, key=tenant_name):
            limit = own_limits.get(tenant) or own_limits.get(EVERY_TENANT) or Limit()
            row: JsonDict = {"tenant": tenant_name(tenant), "keys": active_keys[tenant]}
            row |= {"requests_per_minute": limit.requests, "tokens_per_minute": limit.tokens}
            rows.append(row | {table.name: counts[tenant][table.name] for table in holdings.OBJECTS})
        return rows

    _print(_on_store(_store_url(store, config), read), as_json, "The store knows of no tenant.")


@tenants_app.command("limit", epilog="Example: raysponse tenants limit research --requests 600 --tokens 200000")
def limit_tenant(
    tenant: Annotated[str, typer.Argument(help="A tenant's name, or '*' for each that has no limits of its own.")],
    requests: Annotated[int | None, typer.Option(min=1, max=LARGEST_LIMIT, help="Requests a minute.")] = None,
    tokens: Annotated[int | None, typer.Option(min=1, max=LARGEST_LIMIT, help="Tokens a minute, in and out.")] = None,
    unlimited: Annotated[bool, typer.Option("--unlimited", help="Exempt it from the limits of '*'.")] = False,
    reset: Annotated[bool, typer.Option("--reset", help="Remove its own limits.")] = False,
    store: Store = None,
    config: Config = None,
) -> None:
    """Set a tenant's limits. They replace those it had, so one that is left out is lifted."""
    if bool(requests or tokens) + unlimited + reset != 1:
        _fail("Give --requests, --tokens or both; or else --unlimited or --reset.")
    id = tenant if tenant == EVERY_TENANT else _tenant_id(tenant)
    limit = None if reset else Limit(requests, tokens)
    url = _store_url(store, config)
    if id != EVERY_TENANT and id not in _on_store(url, lambda database: database.read(holdings.counts)):
        # Not refused, since a tenant of --api-key is unknown until its first request.
        _say(f"Warning: there is no tenant {tenant} in {_describe(url)} yet. Check the name.")
    _on_store(url, lambda database: database.write(limits.put, id, limit))
    time.sleep(SPREAD_S)
    amounts = f"may use {requests or 'unlimited'} requests and {tokens or 'unlimited'} tokens a minute"
    _say(f"{tenant} {'has no limits of its own' if reset else amounts}.")


@tenants_app.command("show")
def show_tenant(tenant: Tenant, as_json: AsJson = False, store: Store = None, config: Config = None) -> None:
    """List all that a tenant has stored."""
    id = _tenant_id(tenant)
    found = _on_store(_store_url(store, config), lambda database: database.read(holdings.objects, id))
    rows = [{"kind": one.kind, "id": one.id, "created": _time(one.created_at)} for one in found]
    _print(rows, as_json, f"{tenant} has stored nothing.")


@tenants_app.command("erase")
def erase_tenant(
    tenant: Tenant,
    yes: Annotated[bool, typer.Option("--yes", help="Don't ask.")] = False,
    store: Store = None,
    config: Config = None,
) -> None:
    """Erase all that a tenant has stored, for good. Its keys, limits and usage stay."""
    id = _tenant_id(tenant)
    url = _store_url(store, config)
    counts = _on_store(url, lambda database: database.read(holdings.counts))
    if id not in counts:
        _fail(f"There is no tenant {tenant} in {_describe(url)}.")
    amounts = ", ".join(f"{kind}: {count}" for kind, count in counts[id].items()) or "nothing"
    if not yes:
        typer.confirm(f"Erase all that {tenant} has stored in {_describe(url)} ({amounts})?", abort=True, err=True)
    _on_store(url, partial(holdings.erase, tenant=id))
    _say(f"Erased all that {tenant} had stored ({amounts}).")


def show_usage(
    tenant: Annotated[str | None, typer.Argument(help="A tenant's name.", show_default="all")] = None,
    start: Annotated[datetime | None, typer.Option(formats=DAY, help="The first day, in UTC.")] = None,
    end: Annotated[datetime | None, typer.Option(formats=DAY, help="The last day.")] = None,
    as_json: AsJson = False,
    store: Store = None,
    config: Config = None,
) -> None:
    """Show requests and tokens by tenant, day and model."""
    id = None if tenant is None else _tenant_id(tenant)
    days = start.date() if start else date.min, end.date() if end else date.max
    if days[1] < days[0]:
        _fail("--end is before --start.")
    rows = _on_store(_store_url(store, config), lambda database: database.read(usage.between, id, *days))
    _print(rows, as_json, "There is no usage.")


def _tenant_id(name: str) -> str:
    if len(name) > MAX_NAME_CHARACTERS:
        _fail(f"A tenant's name has at most {MAX_NAME_CHARACTERS} characters.")
    try:
        return tenant_id(name)
    except ValueError as error:
        _fail(str(error))


def _store_url(store: str | None, config: Path | None) -> URL:
    """The store that `raysponse serve` would use with these flags."""
    try:
        configured = {args.get("store") for args in serve_file.our_args(serve_file.load(config))} if config else {None}
        if len(configured) != 1:
            raise StartupError(f"{config} doesn't name one store; give --store.")
        text = store or os.environ.get(STORE_VARIABLE) or configured.pop()
        return parse_url(text or f"sqlite:///{data_folder() / 'store.db'}")
    except StartupError as error:
        _fail(str(error))


def _on_store(url: URL, work: Callable[[Database], Awaitable[T]], *, may_create: bool = False) -> T:
    async def run() -> T:
        database = Database(url)
        try:
            if may_create:  # A first key may be needed before any server can start.
                await migrate(database)
            else:
                await require_todays_format(database)
            return await work(database)
        finally:
            await database.engine.dispose()

    if url.get_backend_name() == "sqlite" and not (may_create or os.path.exists(str(url.database))):
        _fail(f"There is no store at {url.database}. Give --store, --config or {STORE_VARIABLE}, as for the server.")
    try:
        return asyncio.run(run())
    except (ApiError, StartupError) as error:
        _fail(str(error))
    except BLOB_ERRORS as error:
        _fail(f"The storage for files failed: {describe(error).splitlines()[0]}.")


def _describe(url: URL) -> str:
    """Without its password."""
    return f"{url.host}/{url.database}" if url.host else str(url.database)


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _print(rows: Sequence[JsonDict], as_json: bool, if_none: str) -> None:
    if not rows:
        _say(if_none)
    elif as_json:
        for row in rows:
            typer.echo(to_json(row))
    else:
        table = Table(*rows[0], box=None, pad_edge=False)
        for row in rows:
            table.add_row(*("-" if value is None else str(value) for value in row.values()))
        Console(width=sys.maxsize, markup=False, highlight=False, emoji=False).print(table)  # No id may be cut.


def _fail(message: str) -> NoReturn:
    _say(f"Error: {message}")
    raise typer.Exit(1)
