"""Where pages go beyond the device: to host memory when they are evicted, and to a folder as they are computed."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from raysponse.core.logs import log_failure
from raysponse.engine.cache.pool import PagePool
from raysponse.engine.interface import PageContent, PageKind, Pages

PageKey = tuple[PageKind, bytes]  # With its hash.

BATCH_BYTES = 64 << 20  # Moved at a time, which takes as much again on the device.
MAX_BACKLOG_BYTES = 2 << 30  # On their way out. Pages beyond this are not kept, since the model must not wait.
SAVE_BATCH_PAGES = 64


class Folder(Protocol):
    """Pages on disk. Any thread may call it, and it raises nothing: what it can't keep or read is a miss."""

    def touch(self, key: PageKey) -> bool:
        """Whether it has the page, which then counts as just used."""

    def get(self, key: PageKey) -> PageContent | None: ...

    def put(self, key: PageKey, content: PageContent) -> None: ...


class HostPages:
    """Pages in host memory, up to a size. The oldest leave first. Any thread may call it."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.used_bytes = 0
        self._lock = threading.Lock()
        self._contents: OrderedDict[PageKey, PageContent] = OrderedDict()

    def __contains__(self, key: PageKey) -> bool:
        return key in self._contents

    def get(self, key: PageKey) -> PageContent | None:
        return self._contents.get(key)

    def put(self, key: PageKey, content: PageContent) -> None:
        with self._lock:
            if key in self._contents:
                return
            self._contents[key] = content
            self.used_bytes += len(content)
            while self.used_bytes > self.limit_bytes:
                _, oldest = self._contents.popitem(last=False)
                self.used_bytes -= len(oldest)

    def discard(self, key: PageKey) -> None:
        with self._lock:
            self.used_bytes -= len(self._contents.pop(key, b""))


class Tiers:
    """Moves pages between a runner and the tiers below it. The engine's thread starts copies, and waits for none."""

    def __init__(self, pages: Mapping[PageKind, Pages], host_bytes: int, folder: Folder | None = None) -> None:
        self.host = HostPages(host_bytes)
        self.folder = folder
        self._pages = pages
        self._evicted: dict[PageKey, int] = {}  # With the index of each, which the next step may overwrite.
        self._unsaved: dict[PageKey, PagePool] = {}
        self._backlog_lock = threading.Lock()
        self._backlog_bytes = 0
        self._copier = ThreadPoolExecutor(1, "cache-copier")
        self._writer = ThreadPoolExecutor(1, "cache-writer")

    def evicted(self, kind: PageKind, index: int, digest: bytes) -> None:
        self._evicted[kind, digest] = index

    def save(self, key: PageKey, pool: PagePool) -> None:
        """Has a page that is published in this pool written to the folder soon."""
        self._unsaved[key] = pool

    def flush(self, everything: bool) -> None:
        """Starts copies of the evicted pages, and of the unsaved ones if they are many or `everything` is asked."""
        if not (self._evicted or self._unsaved):
            return
        leaving = self._evicted
        self._evicted = {}
        saving = {key: index for key, index in leaving.items() if self._unsaved.pop(key, None)}
        if everything or len(self._unsaved) >= SAVE_BATCH_PAGES:
            found = {key: pool.find(key[1]) for key, pool in self._unsaved.items()}
            saving |= {key: index for key, index in found.items() if index is not None}
            self._unsaved = {}
        self._export(leaving, self._copier, self.host.put)
        if self.folder:
            self._export(saving, self._writer, self.folder.put)

    def load(self, keys: Sequence[PageKey]) -> None:
        """Reads pages from the folder into host memory, up to the first that is damaged or has no room."""
        assert self.folder
        room = self.host.limit_bytes
        for key in keys:
            room -= self._pages[key[0]].page_bytes
            content = self.folder.get(key) if room >= 0 else None
            if content is None:
                return
            self.host.put(key, content)

    def restore(self, kind: PageKind, indices: Mapping[bytes, int], contents: Sequence[PageContent]) -> None:
        """Writes pages back to the device, where they are kept from now on."""
        for digest in indices:
            self.host.discard((kind, digest))
        self.flush(everything=False)
        targets = list(indices.values())
        for batch in self._batches(kind, len(targets)):
            self._pages[kind].write(targets[batch], contents[batch])

    def wait(self) -> None:
        """Until the copies that have been started are done."""
        for worker in (self._copier, self._writer):
            worker.submit(lambda: None).result()

    def _export(
        self, indices: Mapping[PageKey, int], worker: ThreadPoolExecutor, put: Callable[[PageKey, PageContent], None]
    ) -> None:
        for kind, pages in self._pages.items():
            keys = [key for key in indices if key[0] is kind]
            for batch in self._batches(kind, len(keys)):
                if self._backlog_bytes > MAX_BACKLOG_BYTES:
                    return
                size = len(keys[batch]) * pages.page_bytes
                contents = pages.read([indices[key] for key in keys[batch]])
                self._add_backlog(size)
                worker.submit(self._deliver, keys[batch], contents, put, size)

    def _deliver(
        self,
        keys: list[PageKey],
        contents: Callable[[], list[PageContent]],
        put: Callable[[PageKey, PageContent], None],
        size: int,
    ) -> None:
        try:
            for key, content in zip(keys, contents(), strict=True):
                put(key, content)
        except Exception as error:
            log_failure("Cache pages could not be kept", error)
        finally:
            self._add_backlog(-size)

    def _add_backlog(self, size: int) -> None:
        with self._backlog_lock:
            self._backlog_bytes += size

    def _batches(self, kind: PageKind, count: int) -> list[slice]:
        length = max(1, BATCH_BYTES // self._pages[kind].page_bytes)
        return [slice(start, start + length) for start in range(0, count, length)]
