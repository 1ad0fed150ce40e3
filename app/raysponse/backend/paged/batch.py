"""A step's spans as arrays. It is on the path of every token, so each span is read once, and numpy does the rest."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from raysponse.backend.paged.attention import BLOCK_SIZE
from raysponse.engine.interface import Capacity, Span

Integers = NDArray[np.int64]


class FlatBatch:
    """The spans end to end, with a row for each token."""

    def __init__(self, spans: Sequence[Span], pool_count: int = 1, *, is_all_carried: bool = False) -> None:
        """With `is_all_carried`, every token is already on the device, and those here are zeros."""
        self.spans = spans
        self.starts = integers([span.start for span in spans])
        self.lengths = integers([span.end for span in spans]) - self.starts
        self.logit_counts = integers([span.logit_count for span in spans])
        self.row_ends = self.lengths.cumsum()
        self.row_count = int(self.row_ends[-1])
        has_media = any([span.media for span in spans])  # noqa: C419 (a list is quicker)
        self.computes_media = has_media and any(each.end > span.start for span in spans for each in span.media)

        self.positions = self.starts if self.row_count == len(spans) else _ranges(self.starts, self.lengths)
        self.tables = [[span.blocks for span in spans]]  # By pool, and then by span.
        if pool_count > 1:
            self.tables.append([span.window_blocks or span.blocks for span in spans])  # A trial has one for both.
        self.slots = np.array([self._slots(tables) for tables in self.tables])  # [pool, row]

        if is_all_carried:
            self.tokens = np.zeros(self.row_count, np.int64)
        elif self.row_count == len(spans) and not self.computes_media:  # Only a slice marks a medium's tokens.
            self.tokens = integers([span.tokens[span.start] for span in spans])
        else:
            self.tokens = integers([token for span in spans for token in span.tokens[span.start : span.end]])

    @property
    def logit_rows(self) -> Integers:
        return _ranges(self.row_ends - self.logit_counts, self.logit_counts)

    def spans_in(self, pool: int) -> Sequence[Span]:
        """The spans, with a pool's tables as their `blocks`."""
        if not pool:
            return self.spans
        return [replace(span, blocks=table) for span, table in zip(self.spans, self.tables[pool], strict=True)]

    def _slots(self, tables: list[Sequence[int]]) -> Integers:
        if self.row_count > len(tables):
            tables = [tables[index] for index in np.arange(len(tables)).repeat(self.lengths).tolist()]
        indices = (self.positions // BLOCK_SIZE).tolist()
        blocks = [table[index] for table, index in zip(tables, indices, strict=True)]
        return integers(blocks) * BLOCK_SIZE + self.positions % BLOCK_SIZE


def pool_sizes(capacity: Capacity) -> list[int]:
    """How many blocks there are, and then how many window blocks, if any."""
    return [capacity.block_count, capacity.window_block_count] if capacity.window_tokens else [capacity.block_count]


def integers(numbers: Sequence[int]) -> Integers:
    return np.fromiter(numbers, np.int64, len(numbers))


def _ranges(starts: Integers, lengths: Integers) -> Integers:
    """`range(start, start + length)` for each pair, end to end."""
    ends = lengths.cumsum()
    ranges: Integers = np.repeat(starts + lengths - ends, lengths) + np.arange(ends[-1])
    return ranges
