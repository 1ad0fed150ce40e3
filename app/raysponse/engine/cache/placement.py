"""One sequence's place in the cache, and the hashes that name its prefixes."""

import hashlib
from array import array
from collections.abc import Sequence

from raysponse.core.job import Job
from raysponse.engine.interface import PlacedMedium


def tenant_hash(tenant: str) -> bytes:
    """The parent of a tenant's first blocks, so that no two tenants share any."""
    return hashlib.sha256(b"tenant:" + tenant.encode()).digest()


def block_hash(parent: bytes, tokens: Sequence[int], media: bytes) -> bytes:
    """Covers all that comes before the block too. It is cryptographic, so no prompt can pass for another."""
    return hashlib.sha256(parent + array("I", tokens).tobytes() + media).digest()


class Placement:
    """The pages that a sequence holds. It reads `tokens` as they grow, and only the CacheManager changes it."""

    def __init__(self, job: Job, tokens: list[int], block_size: int, media: Sequence[PlacedMedium]) -> None:
        self.block_table: list[int] = []
        self.computed = 0  # The positions whose keys and values are in those blocks.
        self.reserved = 0  # The positions that it has room for.
        self.window_table: list[int] = []
        self.window_start = 0  # The entries before this one have been given back.
        self.state = 0
        self.snapshot_stops: list[int] = []  # The positions in the prompt at which its state is to be kept, ascending.
        self.new_snapshots: list[tuple[int, int]] = []  # The position and slot of each one that a running step takes.
        self.output_snapshot: bytes | None = None  # The hash of the latest that it took while decoding.
        self.blocks_in_folder = 0  # How many of its first blocks are known to be on disk.
        self.is_stored = job.is_stored
        self.is_shared = all(placed.is_batched for placed in media)  # An unbatched sequence leaves its pages empty.
        self._tokens = tokens
        self._block_size = block_size
        self._root_hash = tenant_hash(job.tenant)
        self._media = media
        self._hashes: list[bytes] = []

    def block_hashes(self, start: int, end: int) -> list[bytes]:
        """The hashes of the blocks that become full between these two positions."""
        size = self._block_size
        for index in range(len(self._hashes), end // size):
            parent = self._hashes[-1] if self._hashes else self._root_hash
            tokens = self._tokens[index * size : (index + 1) * size]
            self._hashes.append(block_hash(parent, tokens, self._media_starting_in(index)))
        return self._hashes[start // size : end // size]

    def _media_starting_in(self, index: int) -> bytes:
        """All media are spelled with the same tokens, so their digests must be part of the hash."""
        starting = [placed for placed in self._media if placed.start // self._block_size == index]
        return b"".join(placed.start.to_bytes(4) + placed.medium.digest for placed in starting)
