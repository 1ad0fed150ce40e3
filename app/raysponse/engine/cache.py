"""The cache's bookkeeping: who holds which block or recurrent state, and which prefix each full block stands for."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from raysponse.engine.interface import Capacity, PlacedMedium


def tenant_hash(tenant: str) -> bytes:
    """The parent of a tenant's first blocks, so that no two tenants share any."""
    return hashlib.sha256(b"tenant:" + tenant.encode()).digest()


def block_hash(parent: bytes, tokens: Sequence[int], media: bytes) -> bytes:
    """Covers all that comes before the block too. It is cryptographic, so no prompt can pass for another."""
    return hashlib.sha256(parent + array("I", tokens).tobytes() + media).digest()


class Placement:
    """One sequence's place in the cache. It reads `tokens` as they grow."""

    def __init__(self, tokens: list[int], block_size: int, root_hash: bytes, media: Sequence[PlacedMedium]) -> None:
        self.block_table: list[int] = []
        self.computed = 0  # The positions whose keys and values are in those blocks.
        self._tokens = tokens
        self._block_size = block_size
        self._root_hash = root_hash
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


class BlockPool:
    """Reference counts for blocks. One that nobody holds keeps its content and its hash until it is the stalest."""

    def __init__(self, block_count: int) -> None:
        self._references = [0] * block_count
        self._free: OrderedDict[int, None] = OrderedDict.fromkeys(range(block_count))
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest cached prefix. Any thread may ask, for an answer that may not last."""
        found = []
        for digest in hashes:
            block = self._block_by_hash.get(digest)
            if block is None:
                break
            found.append(block)
        return found

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._references[block] += 1
            self._free.pop(block, None)

    def allocate(self) -> int:
        block = next(iter(self._free))
        evicted = self._hash_by_block.pop(block, None)
        if evicted:
            del self._block_by_hash[evicted]
        self.hold([block])
        return block

    def publish(self, block: int, digest: bytes) -> None:
        if digest not in self._block_by_hash:
            self._block_by_hash[digest] = block
            self._hash_by_block[block] = digest

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # A prefix is of use without its tail, so the tail goes stale first.
            self._references[block] -= 1
            if not self._references[block]:
                self._free[block] = None
                self._free.move_to_end(block, last=block in self._hash_by_block)


class CacheManager:
    """Hands out all that a sequence needs in order to run: blocks, and a recurrent state where the model has them.

    A sequence holds a state for exactly as long as it holds blocks.
    """

    def __init__(self, capacity: Capacity, pool: BlockPool) -> None:
        self._capacity = capacity
        self._pool = pool
        # A state can't be wound back to the end of a block, so a prefix's blocks are of no use without it.
        self._shares_blocks = capacity.shares_blocks and not capacity.state_count
        self._holders = 0

    @property
    def usage(self) -> float:
        """The share of the blocks that sequences hold."""
        return 1 - self._pool.free / self._capacity.block_count

    def shared_hashes(self, placement: Placement, start: int, end: int) -> list[bytes]:
        """The hashes by which others can find the blocks that become full between these two positions."""
        size = self._capacity.block_size
        if not self._shares_blocks or start // size == end // size:
            return []
        return placement.block_hashes(start, end)

    def cached_tokens(self, placement: Placement, end: int) -> int:
        """How many of the positions before `end` are cached. Any thread may ask, for an answer that may not last."""
        return len(self._pool.find(self.shared_hashes(placement, 0, end))) * self._capacity.block_size

    def adopt_prefix(self, placement: Placement, end: int, underway: set[bytes]) -> bool:
        """Gives a sequence that holds nothing the cached blocks before `end`.

        False, and nothing is given, if its next block is `underway`: waiting one step is cheaper than repeating it.
        """
        hashes = self.shared_hashes(placement, 0, end)
        found = self._pool.find(hashes)
        if len(found) < len(hashes) and hashes[len(found)] in underway:
            return False
        self._pool.hold(found)
        self._holders += bool(found)
        placement.block_table = found
        placement.computed = len(found) * self._capacity.block_size
        return True

    def reserve(self, placement: Placement, token_count: int) -> bool:
        """Makes room for this many tokens in all, if enough is free."""
        missing = -(-token_count // self._capacity.block_size) - len(placement.block_table)
        if missing <= 0:
            return True
        is_new = not placement.block_table
        lacks_state = is_new and 0 < self._capacity.state_count <= self._holders
        if lacks_state or missing > self._pool.free:
            return False
        self._holders += is_new
        placement.block_table += [self._pool.allocate() for _ in range(missing)]
        return True

    def advance(self, placement: Placement, computed: int) -> None:
        """Notes how far a sequence is computed, and lets others find the blocks that this has filled."""
        start = placement.computed
        placement.computed = computed
        first_block = start // self._capacity.block_size
        for index, digest in enumerate(self.shared_hashes(placement, start, computed), first_block):
            self._pool.publish(placement.block_table[index], digest)

    def free(self, placement: Placement) -> None:
        self._holders -= bool(placement.block_table)
        self._pool.release(placement.block_table)
        placement.block_table = []
        placement.computed = 0
