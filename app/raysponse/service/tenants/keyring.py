"""An ingress's copy of the API keys in the store."""

import asyncio
import math
import time
from collections.abc import Sequence
from contextlib import suppress

from raysponse.core.errors import unavailable
from raysponse.core.tenants import digest_of
from raysponse.service.tenants.sync import SyncLoop
from raysponse.store.database import Database
from raysponse.store.tenants import keys

TRUSTED_S = 300.0  # An ingress that is cut off from the store can't learn that a key was revoked.


class Keyring:
    def __init__(self, database: Database) -> None:
        self.has_had_keys = False  # Once true it stays so, whatever becomes of the store.
        self.sync = SyncLoop(self._refresh)
        self._database = database
        self._tenants: dict[str, str] = {}  # By the digest of each key that is not revoked.
        self._version: object = None
        self._read_at = -math.inf
        self._changed = asyncio.Event()

    async def look_up(self, presented: Sequence[str]) -> None:
        """Brings the copy up to date if one of these keys may be newer than it. If it can't, it raises a 503."""
        may_be_new = any(key.startswith(keys.PREFIX) and self.tenant_of(digest_of(key)) is None for key in presented)
        if (may_be_new or self._version is None) and not await self.sync.catch_up():
            raise unavailable("The store can't be reached, so the API key can't be checked.")

    def tenant_of(self, digest: str) -> str | None:
        is_trusted = time.monotonic() - self._read_at < TRUSTED_S
        return self._tenants.get(digest) if is_trusted else None

    async def wait_for_change(self) -> None:
        """It also returns when the copy grows too old to trust."""
        left_s = self._read_at + TRUSTED_S - time.monotonic()
        with suppress(TimeoutError):
            async with asyncio.timeout(left_s if left_s > 0 else None):
                await self._changed.wait()

    async def _refresh(self) -> None:
        version = await self._database.read(keys.version)
        if version != self._version:
            records = await self._database.read(keys.every)
            self._tenants = {record.digest: record.tenant for record in records if not record.revoked_at}
            self.has_had_keys |= bool(records)
            self._version = version
            self._changed.set()
            self._changed = asyncio.Event()
        self._read_at = time.monotonic()
