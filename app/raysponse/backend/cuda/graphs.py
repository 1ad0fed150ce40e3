"""Decode steps as replayed graphs, which read fixed buffers and come in a few batch sizes."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from raysponse.backend.paged.attention import BLOCK_TOKENS, Attend, staged
from raysponse.engine.interface import Capacity, Span

_SIZES = [1, 2, 4, *range(8, 64, 8), *range(64, 513, 32)]


class Graphing(NamedTuple):
    capture: Callable[[Callable[[], None]], Callable[[], None]]  # From work to what replays it.
    # From tiles, each (row, position, position + 1, start of its table), and the block tables, end to end.
    attention: Callable[[torch.Tensor, torch.Tensor], Attend]


class DecodeGraphs:
    """Each token is a row of its own, so a step that checks guesses is a decode too.

    `run` takes [tokens, positions, slots] and attention, and returns a row of logits for each token. The cache must
    have one block beyond the capacity, where padding rows write.
    """

    def __init__(
        self,
        run: Callable[[torch.Tensor, Attend], torch.Tensor],
        graphing: Graphing,
        capacity: Capacity,
        max_sequences: int,
        device: torch.device,
    ) -> None:
        most_rows = max(max_sequences, capacity.free_rows)  # Guesses take rows too.
        self.sizes = _SIZES[: bisect_left(_SIZES, most_rows) + 1]
        self._rows, self._spare_block = self.sizes[-1], capacity.block_count
        table_room = 1 + self._rows * (capacity.context_tokens // BLOCK_TOKENS + 2)
        # One buffer, so that a step is one copy.
        self._inputs = torch.zeros(7 * self._rows + table_room, dtype=torch.int32, device=device)
        tiles, batch, tables = self._inputs.split([4 * self._rows, 3 * self._rows, table_room])
        tiles, batch = tiles.view(-1, 4), batch.view(3, -1)
        self._tokens = batch[0]
        self._fill([])

        def forward(size: int) -> torch.Tensor:
            return run(batch[:, :size].long(), graphing.attention(tiles[:size], tables))

        def step(size: int) -> None:
            logits[:size].copy_(forward(size))

        self._logits = logits = torch.empty_like(forward(self._rows))
        # The largest goes first, so that the others fit in the memory that it frees.
        self._replays = {size: graphing.capture(partial(step, size)) for size in reversed(self.sizes)}

    def fits(self, spans: Sequence[Span]) -> bool:
        is_decode = all(span.end - span.start == span.logit_count for span in spans)
        return is_decode and sum(span.logit_count for span in spans) <= self._rows

    def logits(self, spans: Sequence[Span], carried: tuple[torch.Tensor, torch.Tensor] | None = None) -> torch.Tensor:
        """`carried` holds rows and their tokens, both on the device."""
        self._fill(spans)
        if carried:
            self._tokens.index_copy_(0, carried[0], carried[1].int())
        count = sum(span.logit_count for span in spans)
        self._replays[self.sizes[bisect_left(self.sizes, count)]]()
        return self._logits[:count].to(torch.float32, copy=True)

    def _fill(self, spans: Sequence[Span]) -> None:
        """The copy queues behind the running step, from pinned memory of its own, so the host may be steps ahead."""
        numbers = self._pack(spans)
        self._inputs[: len(numbers)].copy_(staged(numbers, self._inputs.device), non_blocking=True)

    def _pack(self, spans: Sequence[Span]) -> NDArray[np.int32]:
        tables, real = [self._spare_block], []
        for span in spans:
            real += [(span.tokens[position], position, len(tables)) for position in range(span.start, span.end)]
            tables += span.blocks[: (span.end - 1) // BLOCK_TOKENS + 1]
        rows = np.zeros((self._rows, 3), np.int32)  # Padding is token 0, at the start of the spare block.
        rows[: len(real)] = np.reshape(real, (-1, 3))
        (tokens, positions, starts), blocks = rows.T, np.array(tables, np.int32)
        slots = blocks[starts + positions // BLOCK_TOKENS] * BLOCK_TOKENS + positions % BLOCK_TOKENS
        tiles = np.stack([np.arange(self._rows), positions, positions + 1, starts], axis=1)
        return np.concatenate([tiles.ravel(), tokens, positions, slots, blocks], dtype=np.int32)
