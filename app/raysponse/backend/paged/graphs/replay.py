"""Steps as replayed graphs, which read fixed buffers and come in a few sizes.

Attention reads its tiles from the device, so one graph holds a whole step, even one with chunks of prompts.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from raysponse.backend.model.staging import staged
from raysponse.backend.paged.attention import BLOCK_SIZE, TILE_TOKENS, Attend, tiles_of
from raysponse.backend.paged.batch import FlatBatch, integers, pool_sizes
from raysponse.backend.paged.graphs.tables import BlockTables
from raysponse.backend.paged.step import StateGroup
from raysponse.engine.interface import Capacity

_DECODE_SIZES = [1, 2, 4, *range(8, 64, 8), *range(64, 513, 32)]
# Beyond these, a step takes a GPU about as long as the host needs to launch it eagerly.
MIXED_SIZES = (32, 64, 128, 192, 256, 320, 384, 512, 640, 768, 1024)
_SHORT_TILES = 8  # Room for the last tiles of chunks, which aren't full.
_COLUMNS = 6  # For each row: state, place in the block tables, token, position, and a slot in each pool.

Capture = Callable[[Callable[[], None]], Callable[[], None]]  # From work to what replays it.
# From [tokens, positions, *slots], each pool's attention, states and the rows that need logits (0 for all), to those.
Run = Callable[[Tensor, list[Attend], list[StateGroup], Tensor | int], Tensor]


class Graphing(NamedTuple):
    capture: Capture
    # From the tiles of decodes, those of prompts, and the block tables. A tile is as `tiles_of` gives it, or zeros.
    attention: Callable[[Tensor, Tensor, Tensor], Attend]
    mixed_sizes: Sequence[int] = MIXED_SIZES


class Shape(NamedTuple):
    """The most that a graph holds. With no prompt tiles it is for decodes: each row is a tile, and gets logits."""

    rows: int
    prompt_tiles: int
    decodes: int  # Also the most rows that get logits.

    def __str__(self) -> str:
        return f"{self.rows} {'mixed rows' if self.prompt_tiles else 'rows'}"

    @property
    def length(self) -> int:
        return _COLUMNS * self.rows + 5 * self.decodes + 4 * self.prompt_tiles

    def split(self, numbers: Any) -> tuple[Any, Any, Any, Any]:
        """Views a step's inputs, on the host or the device, as columns, decode tiles, prompt tiles and logit rows."""
        tiles_start = _COLUMNS * self.rows
        tiles_end = self.length - self.decodes
        columns = numbers[:tiles_start].reshape(_COLUMNS, self.rows)
        tiles = numbers[tiles_start:tiles_end].reshape(-1, 4)
        return columns, tiles[: self.decodes], tiles[self.decodes :], numbers[tiles_end : self.length]


class StepGraphs:
    """A graph for each shape that could be captured. `failures` says why the others are missing.

    The cache must have one block in each pool and one state beyond the capacity, where padding rows write.
    """

    def __init__(
        self, run: Run, graphing: Graphing, capacity: Capacity, max_sequences: int, device: torch.device
    ) -> None:
        self._run = run
        self._graphing = graphing
        self._capacity = capacity
        self._pool_sizes = pool_sizes(capacity)
        self._slot_columns = slice(4, 4 + len(self._pool_sizes))
        most_rows = max(max_sequences, capacity.free_rows)  # Draft tokens take rows too.
        sizes = _DECODE_SIZES[: bisect_left(_DECODE_SIZES, most_rows) + 1]
        shapes = [Shape(size, 0, size) for size in sizes]
        if not capacity.state_count:  # How a recurrent layer takes a chunk depends on its length.
            count = bisect_left(graphing.mixed_sizes, min(capacity.step_tokens, capacity.context_tokens)) + 1
            for size in graphing.mixed_sizes[:count]:
                shapes.append(Shape(size, size // TILE_TOKENS + _SHORT_TILES, min(size, sizes[-1])))

        most_spans = max(shape.decodes + shape.prompt_tiles for shape in shapes)
        self._tables = BlockTables(len(self._pool_sizes), most_spans, capacity.context_tokens, device)
        self._inputs = torch.zeros(max(shape.length for shape in shapes), dtype=torch.int32, device=device)
        self._send(self._padding(shapes[0]))
        logits = self._forward(shapes[0])
        self._logits = logits.new_empty(sizes[-1], logits.shape[1])

        self.failures: dict[Shape, str] = {}
        self._replays: dict[Shape, Callable[[], None]] = {}
        for shape in sorted(shapes, reverse=True):  # So that the smaller fit in the memory that the largest frees.
            self._send(self._padding(shape))
            try:
                self._replays[shape] = graphing.capture(partial(self._step, shape))
            except Exception as error:
                self.failures[shape] = f"a capture for {shape} failed with {error!r}"
        self.shapes = sorted(self._replays)

    @property
    def sizes(self) -> list[int]:
        """Of the graphs for decodes."""
        return [shape.rows for shape in self.shapes if not shape.prompt_tiles]

    @property
    def mixed_sizes(self) -> list[int]:
        return [shape.rows for shape in self.shapes if shape.prompt_tiles]

    def drop(self, shape: Shape, reason: str) -> None:
        self.shapes.remove(shape)
        self.failures[shape] = reason

    def shape_for(self, batch: FlatBatch) -> Shape | None:
        """The smallest graph that holds a step. A medium's rows come from hooks, which a replay doesn't call."""
        if batch.computes_media:
            return None
        if self._capacity.state_count and (batch.row_count > len(batch.spans) or not batch.starts.all()):
            return None  # A new sequence's state must first be cleared.
        logit_count = int(batch.logit_counts.sum())
        decodes = batch.row_count
        prompt_tiles = 0
        if logit_count < batch.row_count:
            chunks = batch.lengths[_is_chunk(batch)]
            decodes -= int(chunks.sum())
            prompt_tiles = int((-(-chunks // TILE_TOKENS)).sum())
        for shape in self.shapes[bisect_left(self.shapes, (batch.row_count,)) :]:
            if max(decodes, logit_count) <= shape.decodes and prompt_tiles <= shape.prompt_tiles:
                return shape
        return None

    def logits(self, shape: Shape, batch: FlatBatch, carried: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """`carried` holds rows and their tokens, both on the device."""
        self._send(self._pack(shape, batch))
        if carried:
            rows, drawn = carried
            columns, *_ = shape.split(self._inputs)
            columns[2].index_copy_(0, rows, drawn.int())
        self._replays[shape]()
        return self._logits[: int(batch.logit_counts.sum())].to(torch.float32, copy=True)

    def release(self, key: int) -> None:
        self._tables.release(key)

    def _forward(self, shape: Shape) -> Tensor:
        columns, decode_tiles, prompt_tiles, logit_rows = shape.split(self._inputs)
        wide = columns.long()
        self._tables.entries.index_copy_(1, wide[1], columns[self._slot_columns] // BLOCK_SIZE)
        attends = [self._graphing.attention(decode_tiles, prompt_tiles, tables) for tables in self._tables.entries]
        state_groups = []
        if self._capacity.state_count:
            state_groups.append(StateGroup(decode_tiles[:, :1].long(), wide[0]))
        return self._run(wide[2:], attends, state_groups, logit_rows.long() if shape.prompt_tiles else 0)

    def _step(self, shape: Shape) -> None:
        self._logits[: shape.decodes].copy_(self._forward(shape))

    def _send(self, numbers: NDArray[np.int32]) -> None:
        """The copy queues behind the running step, from pinned memory of its own, so the host may be steps ahead."""
        self._inputs[: len(numbers)].copy_(staged(torch.from_numpy(numbers), self._inputs.device), non_blocking=True)

    def _padding(self, shape: Shape) -> NDArray[np.int32]:
        """A step of nothing but padding, which is token 0 at the start of the spare block."""
        numbers = np.zeros(shape.length, np.int32)
        columns, decode_tiles, _, _ = shape.split(numbers)
        columns[0] = self._capacity.state_count
        columns[self._slot_columns].T[:] = [size * BLOCK_SIZE for size in self._pool_sizes]
        if not shape.prompt_tiles:
            decode_tiles[:, 0] = np.arange(shape.rows)
            decode_tiles[:, 2] = 1
        return numbers

    def _pack(self, shape: Shape, batch: FlatBatch) -> NDArray[np.int32]:
        numbers = self._padding(shape)
        columns, decode_tiles, prompt_tiles, logit_rows = shape.split(numbers)
        count = batch.row_count
        span_tables = self._tables.prepare(batch)
        row_tables = span_tables.repeat(batch.lengths)
        columns[1:4, :count] = row_tables + batch.positions // BLOCK_SIZE, batch.tokens, batch.positions
        columns[self._slot_columns, :count] = batch.slots
        if self._capacity.state_count:
            columns[0, :count] = integers([span.state for span in batch.spans])

        tiles = np.array([np.arange(count), batch.positions, batch.positions + 1, row_tables]).T
        if shape.prompt_tiles:
            is_chunk = _is_chunk(batch)
            tiles = tiles[~is_chunk.repeat(batch.lengths)]
            first_rows = batch.row_ends - batch.lengths
            chunk_tiles = []
            for index in np.flatnonzero(is_chunk).tolist():
                chunk_tiles += tiles_of(batch.spans[index], first_rows[index], span_tables[index])
            prompt_tiles[: len(chunk_tiles)] = np.reshape(chunk_tiles, (-1, 4))
            wanted = batch.logit_rows
            logit_rows[: len(wanted)] = wanted
        decode_tiles[: len(tiles)] = tiles
        return numbers


def _is_chunk(batch: FlatBatch) -> NDArray[np.bool_]:
    """For each span. In the others every token is a decode, as draft tokens are."""
    return batch.lengths > batch.logit_counts
