"""Limits on requests and tokens a minute, which hold across ingresses.

Each limit is a token bucket in the store. An ingress draws from its own copy, and reports its draws in the background.
It may run only a little ahead of its reports, which bounds how far several ingresses together can pass a limit. What
they pass it by stays owed, so the rate over time is exact.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from raysponse.core.errors import ApiError
from raysponse.core.tenants import RateLimited
from raysponse.service.tenants.sync import SyncLoop
from raysponse.store.database import Database
from raysponse.store.tenants import limits
from raysponse.store.tenants.limits import EVERY_TENANT, RESOURCES, BucketId, Draw, Limit, Resource

MINUTE_S = 60
LEAD_S = 3.0  # How far an ingress may run ahead of its reports: a twentieth of a bucket.
ROUNDING_S = 0.001


@dataclass(frozen=True)
class Bucket:
    """A bucket at one moment. It holds a minute's worth, and fills at an even rate."""

    per_minute: int
    full_in_s: float

    @property
    def remaining(self) -> int:
        return max(0, math.floor(self.per_minute * (1 - (self.full_in_s - ROUNDING_S) / MINUTE_S)))

    def refill_s(self, amount: int) -> float:
        return amount * MINUTE_S / self.per_minute

    def wait_s(self, amount: int) -> float:
        """Until it holds this much."""
        return self.full_in_s + self.refill_s(amount) - MINUTE_S


class Limiter:
    def __init__(self, database: Database, on_refusal: Callable[[str, Resource], None]) -> None:
        self.sync = SyncLoop(self._exchange)
        self._database = database
        self._on_refusal = on_refusal
        self._limits: dict[str, Limit] | None = None
        self._full_at: dict[BucketId, float] = {}  # As last read, with this ingress's draws since.
        self._unreported: dict[BucketId, Draw] = {}
        self._reporting: dict[BucketId, Draw] = {}

    async def admit(self, tenant: str, resource: Resource, amount: int) -> None:
        """Takes this much from the tenant's bucket, or raises a 429."""
        if self._limits is None:
            await self.sync.catch_up()
        self._check(tenant, resource, amount)
        while self._lead_s((tenant, resource)) >= LEAD_S:
            has_caught_up = await self.sync.catch_up()
            self._check(tenant, resource, amount)
            if not has_caught_up:  # While the store is away, each ingress keeps the limit by itself.
                break
        self.charge(tenant, resource, amount)

    def charge(self, tenant: str, resource: Resource, amount: int) -> None:
        """Takes what has been used already, even from an empty bucket. A negative amount is given back."""
        bucket = self._bucket(tenant, resource)
        if not (bucket and amount):
            return
        id = tenant, resource
        taken = Draw(time.time(), bucket.refill_s(amount))
        self._apply(id, taken)
        earlier = self._unreported.get(id, Draw(taken.since, 0))
        self._unreported[id] = Draw(earlier.since, earlier.refill_s + taken.refill_s)
        if self._unreported[id].refill_s >= LEAD_S / 2:
            self.sync.hurry()

    def buckets(self, tenant: str) -> dict[Resource, Bucket]:
        """Of the resources in which the tenant is limited."""
        found = {resource: self._bucket(tenant, resource) for resource in RESOURCES}
        return {resource: bucket for resource, bucket in found.items() if bucket}

    def _bucket(self, tenant: str, resource: Resource) -> Bucket | None:
        if not self._limits:
            return None
        limit = self._limits.get(tenant) or self._limits.get(EVERY_TENANT) or Limit()
        per_minute = getattr(limit, resource)
        if per_minute is None:
            return None
        return Bucket(per_minute, max(0.0, self._full_at.get((tenant, resource), 0) - time.time()))

    def _check(self, tenant: str, resource: Resource, amount: int) -> None:
        bucket = self._bucket(tenant, resource)
        if not bucket or bucket.wait_s(amount) <= ROUNDING_S:
            return
        self._on_refusal(tenant, resource)
        limit = f"your limit of {bucket.per_minute} {resource} a minute"
        if amount > bucket.per_minute:
            message = f"Request too large: it has {amount} input tokens, which is more than {limit}."
            raise ApiError(message, code="rate_limit_exceeded", status=429, should_retry=False)
        wait_s = bucket.wait_s(amount)
        raise RateLimited(f"You have reached {limit}. Please try again in {wait_s:.3f}s.", wait_s)

    def _lead_s(self, id: BucketId) -> float:
        return sum(draws[id].refill_s for draws in (self._unreported, self._reporting) if id in draws)

    def _apply(self, id: BucketId, taken: Draw) -> None:
        self._full_at[id] = max(self._full_at.get(id, 0), taken.since) + taken.refill_s

    async def _exchange(self) -> None:
        """Reports this ingress's draws, and learns of the others' and of new limits."""
        self._reporting, self._unreported = self._unreported, {}
        try:
            if self._reporting:
                await self._database.write(limits.draw, self._reporting)
            self._limits = await self._database.read(limits.every)
            self._full_at = await self._database.read(limits.full_times) if self._limits else {}
        finally:
            self._reporting = {}
        for id, taken in self._unreported.items():
            self._apply(id, taken)
