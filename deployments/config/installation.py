"""What every ingress replica must agree on: the store and the keys. It is settled once, when the application is built.

It travels as an argument of the replicas, which the Ray dashboard doesn't show, as it does configs and environments.
"""

import asyncio
import ipaddress
import os
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import ray
from sqlalchemy import URL

from raysponse.api.transport.auth import tenants_by_digest
from raysponse.core.errors import ApiError, StartupError
from raysponse.formats.registry import REGISTRY, Entry
from raysponse.store.apps import Audience
from raysponse.store.database import Database
from raysponse.store.tenants import keys
from raysponse.store.url import parse_url

from . import nodes
from .environment import (
    ALLOW_NO_API_KEY_VARIABLE,
    API_KEY_VARIABLE,
    ENCRYPTION_KEY_VARIABLE,
    INSTALLATION_ID_FILE,
    LOST_KEYS_VARIABLE,
    STORE_VARIABLE,
    split_list,
)
from .schema import AppConfig


@dataclass(frozen=True, repr=False)
class Installation:
    id: str
    hostname: str
    data_folder: Path
    store: URL
    tenants: dict[str, str]
    allows_no_api_key: bool
    encryption_keys: list[str]
    lost_key_ids: list[str]
    has_own_key: bool  # False where it was made on the head node, and is lost with it.
    plugins: list[Entry]
    unchecked_variables: dict[str, str] | None = None  # Those of a build that ran before there was a cluster.

    @classmethod
    def of(cls, config: AppConfig) -> Self:
        """From the head node's environment, wherever this runs."""
        config.check()
        makes_key = not config.encryption_key
        if ray.is_initialized():
            head = nodes.read_on_head(makes_key)
            nodes.check_agreement(head.variables, "the head node")
            return cls.from_settings(config, head)
        here = nodes.read_here(makes_key)  # As with `serve run MODULE:build`, which starts Ray afterwards.
        return replace(cls.from_settings(config, here), unchecked_variables=here.variables)

    @classmethod
    def from_settings(cls, config: AppConfig, settings: nodes.NodeSettings) -> Self:
        variables = settings.variables
        store = variables.get(STORE_VARIABLE) or config.store or f"sqlite:///{settings.data_folder / 'store.db'}"
        given_keys = config.encryption_key or variables.get(ENCRYPTION_KEY_VARIABLE)
        is_allowed_by_variable = variables.get(ALLOW_NO_API_KEY_VARIABLE, "").lower() in ("1", "true", "yes")
        return cls(
            id=settings.installation_id,
            hostname=settings.hostname,
            data_folder=settings.data_folder,
            store=parse_url(store),
            tenants=tenants_by_digest(split_list(variables.get(API_KEY_VARIABLE, ""))),
            allows_no_api_key=config.allow_no_api_key or is_allowed_by_variable,
            encryption_keys=split_list(given_keys or settings.kept_key),
            lost_key_ids=split_list(variables.get(LOST_KEYS_VARIABLE, "")),
            has_own_key=bool(given_keys),
            plugins=REGISTRY.called,
        )

    @property
    def has_sqlite_store(self) -> bool:
        return self.store.get_backend_name() == "sqlite"

    def audience(self, app: AppConfig) -> Audience:
        """The keyless tenant is always among its tenants, since the app may once have had no keys."""
        models = [name for model in app.models for name in (model.served_name, *model.adapters)]
        return Audience(models, ["", *self.tenants.values()])

    def needs_key(self, host: str | None) -> bool:
        """Whether the API at this address must refuse everyone rather than run without keys."""
        return not (self.allows_no_api_key or is_loopback(host))

    def check_exposure(self, host: str | None) -> None:
        """Stop the start if others could use the API at this address with no key, and the operator didn't say so."""
        if self.needs_key(host) and not self._may_have_keys():
            raise StartupError(
                f"The API would listen on {host} with no API key, open to anyone who reaches it: give --api-key or "
                f"{API_KEY_VARIABLE}, or run `raysponse keys add`, or listen on 127.0.0.1, or, if that is meant, give "
                f"--allow-no-api-key, `allow_no_api_key: true` in `args` or {ALLOW_NO_API_KEY_VARIABLE}=1."
            )

    def check_replica(self) -> None:
        """Stop an ingress replica that finds what the build could not see."""
        if self.unchecked_variables is not None:
            nodes.check_agreement(self.unchecked_variables, "the process that built the application")
        if not self.tenants and split_list(os.environ.get(API_KEY_VARIABLE, "")):  # Its node joined after the build.
            raise StartupError(f"{API_KEY_VARIABLE} is set on this node but not on the head node, where it is read.")
        if not self.encryption_keys:
            raise StartupError("The encryption key is empty.")
        # `ray_actor_options` under `deployments` replaces ours, which keep the ingress on the head node.
        if self.has_sqlite_store and not nodes.is_on_head() and not self._shares_heads_files():
            raise StartupError("A SQLite store is on the head node, and this ingress is not: use PostgreSQL.")

    def warnings(self, host: str | None) -> Iterator[str]:
        if self.allows_no_api_key and not (is_loopback(host) or self._may_have_keys()):
            yield f"The API listens on {host} with no API key: anyone who reaches it can use it and its store."
        if not self.has_own_key and not self.has_sqlite_store:
            yield f"Set {ENCRYPTION_KEY_VARIABLE}: the store outlives this machine, and the key made here does not."

    def _may_have_keys(self) -> bool:
        """True also where the store can't be asked from here. An ingress that `needs_key` stays closed anyway."""
        if self.tenants:
            return True
        if self.has_sqlite_store and not os.path.exists(str(self.store.database)):
            return socket.gethostname() != self.hostname
        with ThreadPoolExecutor(1) as thread:  # The caller's may have an event loop.
            return thread.submit(asyncio.run, _may_hold_keys(self.store)).result()

    def _shares_heads_files(self) -> bool:
        """As a second Ray node on the head's machine does."""
        with suppress(OSError):
            has_folder = (self.data_folder / INSTALLATION_ID_FILE).read_text() == self.id
            return has_folder and socket.gethostname() == self.hostname
        return False


async def _may_hold_keys(store: URL) -> bool:
    database = Database(store, outage_s=0)
    try:
        return await database.read(keys.exist)
    except ApiError:
        return True
    finally:
        await database.engine.dispose()


def is_loopback(host: str | None) -> bool:
    """Whether only this machine reaches an address. With None, Serve listens nowhere."""
    if host is None or host.lower() == "localhost":
        return True
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
