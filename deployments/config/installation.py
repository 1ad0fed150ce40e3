"""What every ingress replica must agree on. It is settled once, where the application is built.

It travels as an argument of the replicas, which the Ray dashboard doesn't show, as it does configs and environments.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass

from sqlalchemy import URL

from raysponse.api.transport.auth import tenants_by_digest
from raysponse.formats.registry import REGISTRY, Entry
from raysponse.store.database import parse_url

from .environment import API_KEY_VARIABLE, ENCRYPTION_KEY_VARIABLE, STORE_VARIABLE, data_folder, kept_key, listed
from .schema import AppConfig


@dataclass(frozen=True, repr=False)
class Installation:
    store: URL
    tenants: dict[str, str]
    encryption_keys: list[str]
    plugins: list[Entry]
    has_own_key: bool  # False where it was made on this machine, and is lost with it.

    @classmethod
    def of(cls, config: AppConfig) -> "Installation":
        config.check()
        store = os.environ.get(STORE_VARIABLE) or config.store or f"sqlite:///{data_folder() / 'store.db'}"
        tenants = tenants_by_digest(listed(os.environ.get(API_KEY_VARIABLE, "")))
        key = config.encryption_key or os.environ.get(ENCRYPTION_KEY_VARIABLE)
        return cls(parse_url(store), tenants, listed(key or kept_key()), REGISTRY.called, bool(key))

    def warnings(self, host: str) -> Iterator[str]:
        if not self.tenants and host not in ("localhost", "::1") and not host.startswith("127."):
            yield f"The API listens on {host} with no API key: anyone who reaches it can use it and its store."
        if not self.has_own_key and self.store.get_backend_name() != "sqlite":
            yield f"Set {ENCRYPTION_KEY_VARIABLE}: the store outlives this machine, and the key made here does not."
