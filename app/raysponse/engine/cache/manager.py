"""Hands out the pages that a sequence needs in order to run, beginning with those of its longest cached prefix."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from raysponse.engine.cache.placement import Placement
from raysponse.engine.cache.pool import PagePool
from raysponse.engine.cache.tiers import PageKey, Tiers
from raysponse.engine.interface import Capacity, PageContent, PageKind, Pages

BLOCK = PageKind.BLOCK
WINDOW_BLOCK = PageKind.WINDOW_BLOCK
STATE = PageKind.STATE

# A recurrent state can't be wound back, so a prefix is reused only from where a snapshot of its state was taken.
SNAPSHOT_BLOCKS = 4  # The least that one must save, and how often one is taken while decoding.
PROMPT_SNAPSHOT_BLOCKS = 128  # How often one is taken in a long prompt.
PROMPT_TAIL_TOKENS = 8  # A prompt's last tokens open the reply, which the next turn's prompt may spell otherwise.


class Prefix(NamedTuple):
    """How much of a prompt is cached, in blocks."""

    usable: int
    matched: int  # This is more where blocks are at hand, but not the state or the window that goes with them.


class CacheManager:
    """Keeps the books of every kind of page. A page is named by the hash of the block in which it ends.

    A sequence holds a recurrent state for exactly as long as it holds blocks.
    """

    def __init__(self, capacity: Capacity, pages: Mapping[PageKind, Pages], tiers: Tiers | None = None) -> None:
        self._capacity = capacity
        self._block_size = capacity.block_size
        self._pages = pages
        self._tiers = tiers
        counts = {BLOCK: capacity.block_count, WINDOW_BLOCK: capacity.window_block_count, STATE: capacity.state_count}
        self._pools = {
            kind: PagePool(count, partial(tiers.evicted, kind) if tiers else None) for kind, count in counts.items()
        }
        self._blocks = self._pools[BLOCK]
        self._windows = self._pools[WINDOW_BLOCK]
        self._states = self._pools[STATE]

    @property
    def usage(self) -> float:
        """The share of the blocks that sequences hold."""
        return 1 - self._blocks.free / self._capacity.block_count

    def shared_hashes(self, placement: Placement, start: int, end: int) -> list[bytes]:
        """The hashes by which others can find the blocks that become full between these two positions."""
        size = self._block_size
        if start // size == end // size or not (self._capacity.shares_blocks and placement.is_shared):
            return []
        return placement.block_hashes(start, end)

    # Finding a prefix

    def cached_tokens(self, placement: Placement, end: int) -> int:
        """How many of the positions before `end` are cached. Any thread may ask, for an answer that may not last."""
        return self._find_prefix(self.shared_hashes(placement, 0, end), self._is_at_hand).usable * self._block_size

    def is_worth_waiting(self, placement: Placement, end: int, underway: set[bytes]) -> bool:
        """Whether the first block that it would compute is `underway`. Waiting a step is cheaper than repeating it."""
        if not underway:
            return False
        start = self.cached_tokens(placement, end)
        following = self.shared_hashes(placement, start, min(end, start + self._block_size))
        return not underway.isdisjoint(following)

    @property
    def has_folder(self) -> bool:
        return bool(self._tiers and self._tiers.folder)

    def fetch(self, placement: Placement, end: int) -> None:
        """Brings a prefix from the folder to host memory. This is slow, so call it off the engine's thread."""
        assert self._tiers and self._tiers.folder
        folder = self._tiers.folder
        hashes = self.shared_hashes(placement, 0, end)
        placement.blocks_in_folder = _count_leading(hashes, lambda digest: folder.touch((BLOCK, digest)))
        usable = self._find_prefix(hashes, lambda key: self._is_at_hand(key) or folder.touch(key)).usable
        self._tiers.load([key for key in self._keys_of(hashes[:usable]) if not self._is_at_hand(key)])

    def _is_at_hand(self, key: PageKey) -> bool:
        kind, digest = key
        return self._pools[kind].find(digest) is not None or bool(self._tiers and key in self._tiers.host)

    def _find_prefix(self, hashes: list[bytes], has: Callable[[PageKey], bool]) -> Prefix:
        matched = _count_leading(hashes, lambda digest: has((BLOCK, digest)))
        if not (self._capacity.state_count or self._capacity.window_tokens):
            return Prefix(matched, matched)
        usable = 0
        window_from = 0  # The window blocks from this one on are at hand.
        for count, digest in enumerate(hashes[:matched], 1):
            if self._capacity.window_tokens and not has((WINDOW_BLOCK, digest)):
                window_from = count
            has_window = window_from <= self._first_in_window(count * self._block_size)
            if has_window and (not self._capacity.state_count or has((STATE, digest))):
                usable = count
        return Prefix(usable, matched)

    def _keys_of(self, hashes: list[bytes]) -> list[PageKey]:
        """All that it takes to go on after these blocks."""
        keys = [(BLOCK, digest) for digest in hashes]
        if self._capacity.window_tokens:
            first = self._first_in_window(len(hashes) * self._block_size)
            keys += [(WINDOW_BLOCK, digest) for digest in hashes[first:]]
        if self._capacity.state_count and hashes:
            keys.append((STATE, hashes[-1]))
        return keys

    def _first_in_window(self, position: int) -> int:
        """The first block that a sliding layer sees from this position."""
        return max(0, position + 1 - self._capacity.window_tokens) // self._block_size

    # Taking pages

    def admit(self, placement: Placement, end: int, token_count: int) -> bool:
        """Gives a sequence that holds nothing its cached prefix before `end`, and room for this many tokens in all.

        False, and nothing is given, if too little is free.
        """
        hashes = self.shared_hashes(placement, 0, end)
        restored: dict[PageKey, PageContent] = {}  # Taken at once, since another thread may drop them from the host.
        prefix = self._find_prefix(hashes, partial(self._pin, restored))
        hashes = hashes[: prefix.usable]
        computed = prefix.usable * self._block_size
        window_start = self._first_in_window(computed) if self._capacity.window_tokens else 0
        window_hashes = hashes[window_start:] if self._capacity.window_tokens else []
        blocks_needed = self._block_count(token_count) - sum(map(self._blocks.is_held, hashes))
        windows_needed = self._window_count(computed, token_count) - window_start
        windows_needed -= sum(map(self._windows.is_held, window_hashes))
        lacks_state = self._capacity.state_count and not self._states.free
        if lacks_state or blocks_needed > self._blocks.free or windows_needed > self._windows.free:
            return False

        placement.computed = computed
        placement.block_table = self._adopt(BLOCK, hashes, restored)
        placement.window_table = [0] * window_start + self._adopt(WINDOW_BLOCK, window_hashes, restored)
        placement.window_start = window_start
        if self._capacity.state_count:
            placement.state = self._restore_state(hashes[-1] if hashes else None, restored)
            placement.snapshot_stops = self._snapshot_stops(prefix, token_count) if placement.is_shared else []
        if placement.blocks_in_folder < prefix.usable:  # A job that is not stored may have computed them.
            self._save(placement, self._keys_of(hashes)[placement.blocks_in_folder :])
        return self.reserve(placement, token_count)

    def reserve(self, placement: Placement, token_count: int) -> bool:
        """Makes room for this many tokens in all, if enough is free."""
        missing = -(-token_count // self._block_size) - len(placement.block_table)
        if missing > self._blocks.free:
            return False
        if self._capacity.window_tokens and not self._reserve_window(placement, token_count):
            return False
        if missing > 0:
            placement.block_table += [self._blocks.allocate() for _ in range(missing)]
        table = placement.window_table if self._capacity.window_tokens else placement.block_table
        placement.reserved = len(table) * self._block_size
        return True

    def _reserve_window(self, placement: Placement, token_count: int) -> bool:
        missing = self._window_count(placement.computed, token_count) - len(placement.window_table)
        if missing > self._windows.free:
            return False
        placement.window_table += [self._windows.allocate() for _ in range(missing)]
        return True

    def _block_count(self, token_count: int) -> int:
        return -(-token_count // self._block_size)

    def _window_count(self, computed: int, token_count: int) -> int:
        """How long a window table must be: it reaches only as far as the running step and the next one can."""
        if not self._capacity.window_tokens:
            return 0
        return self._block_count(min(token_count, computed + 2 * self._capacity.step_tokens))

    def _pin(self, restored: dict[PageKey, PageContent], key: PageKey) -> bool:
        """Whether a page is at hand. If it is only on the host, its content goes into `restored`."""
        kind, digest = key
        if self._pools[kind].find(digest) is not None:
            return True
        content = self._tiers.host.get(key) if self._tiers else None
        if content is not None:
            restored[key] = content
        return content is not None

    def _adopt(self, kind: PageKind, hashes: list[bytes], restored: dict[PageKey, PageContent]) -> list[int]:
        pool = self._pools[kind]
        pages = {digest: pool.find(digest) for digest in hashes}
        table = {digest: page for digest, page in pages.items() if page is not None}
        for page in table.values():
            pool.hold(page)
        new = {digest: pool.allocate() for digest in hashes if digest not in table}
        if new and self._tiers:
            self._tiers.restore(kind, new, [restored[kind, digest] for digest in new])
            for digest, page in new.items():
                pool.publish(page, digest)
        table |= new
        return [table[digest] for digest in hashes]

    # Recurrent states

    def _restore_state(self, digest: bytes | None, restored: dict[PageKey, PageContent]) -> int:
        """A slot of its own, which starts as the snapshot with this hash."""
        if digest is None:
            return self._states.allocate()
        [snapshot] = self._adopt(STATE, [digest], restored)
        self._states.release([snapshot])  # Now it is the last to be evicted.
        slot = self._states.allocate()
        self._copy_state(snapshot, slot)
        return slot

    def _snapshot_stops(self, prefix: Prefix, token_count: int) -> list[int]:
        """Where later prompts are likely to leave this one: where it left an earlier one, and near its end."""
        tail = (token_count - PROMPT_TAIL_TOKENS) // self._block_size
        regular = range(PROMPT_SNAPSHOT_BLOCKS, tail - SNAPSHOT_BLOCKS, PROMPT_SNAPSHOT_BLOCKS)
        counts = {prefix.matched, tail, *regular}
        return sorted(count * self._block_size for count in counts if count >= prefix.usable + SNAPSHOT_BLOCKS)

    def snapshot(self, placement: Placement, position: int, is_decoding: bool) -> None:
        """Keeps a copy of its state, if that is due. Call it right after starting a step that ends at `position`."""
        is_due = is_decoding and placement.is_shared and position % (SNAPSHOT_BLOCKS * self._block_size) == 0
        if (is_due or position in placement.snapshot_stops) and self._states.free:
            slot = self._states.allocate()
            self._copy_state(placement.state, slot)
            placement.new_snapshots.append((position, slot))

    def _copy_state(self, source: int, target: int) -> None:
        self.flush()
        if source != target:
            self._pages[STATE].copy(source, target)

    def _publish_snapshots(self, placement: Placement) -> None:
        while placement.new_snapshots and placement.new_snapshots[0][0] <= placement.computed:
            position, slot = placement.new_snapshots.pop(0)
            [digest] = placement.block_hashes(position - 1, position)
            self._states.publish(slot, digest)
            self._states.release([slot])
            if position in placement.snapshot_stops:
                self._save(placement, [(STATE, digest)])
                continue
            if placement.output_snapshot:
                self._states.forget(placement.output_snapshot)
            placement.output_snapshot = digest

    # Giving pages back

    def advance(self, placement: Placement, computed: int) -> None:
        """Notes how far a sequence is computed, and lets others find the pages that this has filled."""
        start = placement.computed
        placement.computed = computed
        size = self._block_size
        if start // size == computed // size:
            return
        for index, digest in enumerate(self.shared_hashes(placement, start, computed), start // size):
            self._blocks.publish(placement.block_table[index], digest)
            self._save(placement, [(BLOCK, digest)])
            if self._capacity.window_tokens:
                self._windows.publish(placement.window_table[index], digest)
                self._save(placement, [(WINDOW_BLOCK, digest)])
        self._publish_snapshots(placement)
        if self._capacity.window_tokens:
            first = self._first_in_window(computed // size * size)
            self._windows.release(placement.window_table[placement.window_start : first])
            placement.window_start = first

    def free(self, placement: Placement) -> None:
        if not placement.block_table:
            return
        self._blocks.release(placement.block_table)
        self._windows.release(placement.window_table[placement.window_start :])
        if self._capacity.state_count:
            self._states.release([placement.state, *(slot for _, slot in placement.new_snapshots)])
        if placement.output_snapshot:
            self._save(placement, [(STATE, placement.output_snapshot)])
        placement.block_table = []
        placement.window_table = []
        placement.new_snapshots = []
        placement.output_snapshot = None
        placement.computed = 0
        placement.reserved = 0

    # The tiers

    def flush(self, *, everything: bool = False) -> None:
        """Copies out the pages that were evicted. Call it before anything writes to them."""
        if self._tiers:
            self._tiers.flush(everything)

    def _save(self, placement: Placement, keys: Sequence[PageKey]) -> None:
        if not (placement.is_stored and self._tiers and self._tiers.folder):
            return
        for kind, digest in keys:
            self._tiers.save((kind, digest), self._pools[kind])


def _count_leading(hashes: list[bytes], test: Callable[[bytes], bool]) -> int:
    return next((index for index, digest in enumerate(hashes) if not test(digest)), len(hashes))
