"""Who holds which page, and which prefix each full one stands for."""

from collections import OrderedDict
from collections.abc import Callable, Sequence


class PagePool:
    """Reference counts for pages. One that nobody holds keeps its content and its hash until it is the stalest."""

    def __init__(self, count: int, on_evict: Callable[[int, bytes], None] | None = None) -> None:
        self._on_evict = on_evict
        self._references = [0] * count
        self._free: OrderedDict[int, None] = OrderedDict.fromkeys(range(count))
        self._page_by_hash: dict[bytes, int] = {}
        self._hash_by_page: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def find(self, digest: bytes) -> int | None:
        """Any thread may ask, for an answer that may not last."""
        return self._page_by_hash.get(digest)

    def is_held(self, digest: bytes) -> bool:
        page = self.find(digest)
        return page is not None and self._references[page] > 0

    def hold(self, page: int) -> None:
        self._references[page] += 1
        self._free.pop(page, None)

    def allocate(self) -> int:
        page = next(iter(self._free))
        evicted = self._hash_by_page.pop(page, None)
        if evicted:
            del self._page_by_hash[evicted]
            if self._on_evict:
                self._on_evict(page, evicted)
        self.hold(page)
        return page

    def publish(self, page: int, digest: bytes) -> None:
        """Of two pages with one hash, the one that is held keeps it, since it will last longer."""
        if not self.is_held(digest):
            self.forget(digest)
            self._page_by_hash[digest] = page
            self._hash_by_page[page] = digest

    def forget(self, digest: bytes) -> None:
        """Makes its page the next to be used again, unless it is held."""
        page = self.find(digest)
        if page is not None and page in self._free:
            del self._page_by_hash[digest]
            del self._hash_by_page[page]
            self._free.move_to_end(page, last=False)

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # A prefix is of use without its tail, so the tail goes stale first.
            self._references[page] -= 1
            if not self._references[page]:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._hash_by_page)
