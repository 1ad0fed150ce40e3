"""Block tables that stay on the device. Sent whole, those of 256 long sequences would take milliseconds a step."""

import numpy as np
import torch

from raysponse.backend.paged.attention import BLOCK_SIZE, upload
from raysponse.backend.paged.batch import FlatBatch, Integers, integers


class BlockTables:
    """For each pool, a table for each sequence, end to end in a row of `entries`. The first is for padding.

    A graph itself enters the blocks that its rows write to. So the host sends only those that a sequence has from the
    prefix cache or from eager steps. A block in which a span has started must keep its place until the key's release.
    """

    def __init__(self, pool_count: int, count: int, context_tokens: int, device: torch.device) -> None:
        self._width = context_tokens // BLOCK_SIZE + 2
        self.entries = torch.zeros(pool_count, (count + 1) * self._width, dtype=torch.int32, device=device)
        self._tables: dict[int, int] = {}  # By key.
        self._free = list(range(count, 0, -1))
        self._known = np.zeros(count + 1, np.int64)  # How many entries of each table are right for good.

    def prepare(self, batch: FlatBatch) -> Integers:
        """Where each span's table starts. Call it just before the replay that enters the spans' own blocks."""
        found = [self._tables.get(span.key, 0) for span in batch.spans]
        tables = integers(found if all(found) else self._assign(batch))
        needed = batch.starts // BLOCK_SIZE
        known = self._known[tables]
        places: list[int] = []
        blocks: list[list[int]] = [[] for _ in batch.tables]
        for index in np.flatnonzero(known < needed):
            start = tables[index] * self._width
            places += range(start + known[index], start + needed[index])
            for in_pool, pool_tables in zip(blocks, batch.tables, strict=True):
                in_pool += pool_tables[index][known[index] : needed[index]]
        if places:
            update = upload(np.array([places, *blocks]), self.entries.device)
            self.entries.index_copy_(1, update[0], update[1:].int())
        self._known[tables] = needed + 1  # Later blocks may hold only draft tokens, and be taken back.
        return tables * self._width

    def release(self, key: int) -> None:
        table = self._tables.pop(key, 0)
        if table:
            self._known[table] = 0
            self._free.append(table)

    def _assign(self, batch: FlatBatch) -> list[int]:
        keys = {span.key for span in batch.spans}
        new_keys = keys - self._tables.keys()
        if len(new_keys) > len(self._free):
            for key in self._tables.keys() - keys:
                self.release(key)
        for key in new_keys:
            self._tables[key] = self._free.pop()
        return [self._tables[span.key] for span in batch.spans]
