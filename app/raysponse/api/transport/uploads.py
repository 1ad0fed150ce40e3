"""Limits on bodies that are still arriving. Each holds one of an ingress's request slots, and memory."""

import math
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import anyio

from raysponse.core.errors import ApiError

GRACE_S = 10.0  # Every body has this long, and more for each byte that arrives.
MIN_BYTES_PER_S = 16 << 10
MAX_SILENCE_S = 30.0
MAX_UPLOAD_S = 300.0
STALLED_AFTER_S = 1.0


@dataclass(frozen=True)
class Quota:
    """What uploads may hold. A burst of quick ones may pass `stalled_count`, since none of them has stalled."""

    stalled_count: int
    count: int
    size: int


TENANT_QUOTA = Quota(stalled_count=128, count=1024, size=256 << 20)
TOTAL_QUOTA = Quota(stalled_count=512, count=2048, size=512 << 20)


class Upload:
    """One body on its way in. Its cancel scope ends the wait for it, at its deadline or when it is evicted."""

    def __init__(self, tenant: str) -> None:
        self.tenant = tenant
        self.size = 0
        self._started = anyio.current_time()
        self._last_progress = self._started
        self.scope = anyio.CancelScope(deadline=self._started + GRACE_S)
        self.failure = "The body arrived too slowly."

    @property
    def is_stalled(self) -> bool:
        return anyio.current_time() - self._last_progress > STALLED_AFTER_S

    def grow(self, size: int) -> None:
        self.size += size
        self._last_progress = anyio.current_time()
        allowed_s = min(GRACE_S + self.size / MIN_BYTES_PER_S, MAX_UPLOAD_S)
        self.scope.deadline = min(self._started + allowed_s, self._last_progress + MAX_SILENCE_S)

    def complete(self) -> None:
        """All of it is here, so any further wait is not the client's fault."""
        self._last_progress = math.inf
        self.scope.deadline = math.inf


@dataclass
class UploadGroup:
    """A tenant's uploads, or everyone's. The one that has been silent for longest is first."""

    quota: Quota
    uploads: OrderedDict[Upload, None] = field(default_factory=OrderedDict)
    size: int = 0

    @property
    def stalest(self) -> Upload:
        return next(iter(self.uploads))

    @property
    def largest(self) -> Upload:
        return max(self.uploads, key=lambda upload: upload.size)


class Uploads:
    """All unfinished uploads. Past a quota an old one is evicted, so that a new and quick one always gets through."""

    def __init__(self) -> None:
        self._all = UploadGroup(TOTAL_QUOTA)
        self._tenants: dict[str, UploadGroup] = {}

    @contextmanager
    def track(self, tenant: str) -> Iterator[Upload]:
        """Counts an upload while the block runs. If it is too slow or is evicted, the block ends with a 408."""
        upload = Upload(tenant)
        self._make_room(tenant)
        own = self._tenants.setdefault(tenant, UploadGroup(TENANT_QUOTA))
        own.uploads[upload] = None
        self._all.uploads[upload] = None
        try:
            with upload.scope:
                yield upload
        finally:
            self._forget(upload)
        if upload.scope.cancelled_caught:
            raise ApiError(upload.failure, code="request_timeout", status=408)

    def advance(self, upload: Upload, size: int) -> None:
        """Counts bytes that have arrived."""
        if not size or upload not in self._all.uploads:
            return
        upload.grow(size)
        own = self._tenants[upload.tenant]
        for group in (own, self._all):
            group.size += size
            group.uploads.move_to_end(upload)
        while own.size > own.quota.size:
            self._evict(own.largest)
        while self._all.size > self._all.quota.size:
            heaviest = max(self._tenants.values(), key=lambda group: group.size)
            self._evict(heaviest.largest)

    def _make_room(self, tenant: str) -> None:
        own = self._tenants.get(tenant)
        while own and _is_crowded(own):
            self._evict(own.stalest)
        while _is_crowded(self._all):
            busiest = max(self._tenants.values(), key=lambda group: len(group.uploads))
            is_full = len(self._all.uploads) >= self._all.quota.count
            self._evict(busiest.stalest if is_full or busiest.stalest.is_stalled else self._all.stalest)

    def _evict(self, upload: Upload) -> None:
        upload.failure = "Too many bodies are arriving at once, and this one was dropped. Send it again."
        upload.scope.cancel()
        self._forget(upload)

    def _forget(self, upload: Upload) -> None:
        if upload not in self._all.uploads:
            return
        own = self._tenants[upload.tenant]
        for group in (own, self._all):
            group.size -= upload.size
            del group.uploads[upload]
        if not own.uploads:
            del self._tenants[upload.tenant]


def _is_crowded(group: UploadGroup) -> bool:
    count = len(group.uploads)
    return count >= group.quota.count or (count >= group.quota.stalled_count and group.stalest.is_stalled)
