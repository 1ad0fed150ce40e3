"""Decode steps as replayed graphs, which read fixed buffers and come in a few batch sizes."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from raysponse.backend.model.trial import TOLERANCE, typical_error
from raysponse.backend.paged.attention import BLOCK_SIZE, Attend, staged
from raysponse.core.job import Job
from raysponse.engine.interface import Capacity, Span

_SIZES = [1, 2, 4, *range(8, 64, 8), *range(64, 513, 32)]
_TRIAL_PROMPTS = ([3, 4, 5], [6, 7, 8, 9, 10, 11])

Capture = Callable[[Callable[[], None]], Callable[[], None]]  # From work to what replays it.


class Graphing(NamedTuple):
    capture: Capture
    # From tiles, each (row, position, position + 1, start of its table), and the block tables, end to end.
    attention: Callable[[torch.Tensor, torch.Tensor], Attend]


class DecodeGraphs:
    """A graph for each batch size. Each token is a row of its own, so a step that verifies drafts is a decode too.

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
        most_rows = max(max_sequences, capacity.free_rows)  # Draft tokens take rows too.
        self.sizes = _SIZES[: bisect_left(_SIZES, most_rows) + 1]
        self._rows = self.sizes[-1]
        self._spare_block = capacity.block_count
        tables_length = 1 + self._rows * (capacity.context_tokens // BLOCK_SIZE + 2)
        # One buffer, so that a step is one copy.
        self._inputs = torch.zeros(7 * self._rows + tables_length, dtype=torch.int32, device=device)
        tiles, batch, tables = self._inputs.split([4 * self._rows, 3 * self._rows, tables_length])
        tiles = tiles.view(-1, 4)
        batch = batch.view(3, -1)
        self._tokens = batch[0]
        self._fill([])

        def forward(size: int) -> torch.Tensor:
            return run(batch[:, :size].long(), graphing.attention(tiles[:size], tables))

        def step(size: int) -> None:
            logits[:size].copy_(forward(size))

        logits = torch.empty_like(forward(self._rows))
        self._logits = logits
        # The largest goes first, so that the others fit in the memory that it frees.
        self._replays = {size: graphing.capture(partial(step, size)) for size in reversed(self.sizes)}

    def fits(self, spans: Sequence[Span]) -> bool:
        """Whether a graph can run this step. A medium's rows come from hooks, which a replay doesn't call."""
        if any(span.end - span.start != span.logit_count for span in spans):
            return False
        if any(placed.end > span.start for span in spans for placed in span.media):
            return False
        return sum(span.logit_count for span in spans) <= self._rows

    def logits(self, spans: Sequence[Span], carried: tuple[torch.Tensor, torch.Tensor] | None = None) -> torch.Tensor:
        """Replays the smallest graph that holds the step. `carried` holds rows and their tokens, both on the device."""
        self._fill(spans)
        if carried:
            rows, drawn = carried
            self._tokens.index_copy_(0, rows, drawn.int())
        count = sum(span.logit_count for span in spans)
        size = self.sizes[bisect_left(self.sizes, count)]
        self._replays[size]()
        return self._logits[:count].to(torch.float32, copy=True)

    def _fill(self, spans: Sequence[Span]) -> None:
        """The copy queues behind the running step, from pinned memory of its own, so the host may be steps ahead."""
        numbers = self._pack(spans)
        self._inputs[: len(numbers)].copy_(staged(numbers, self._inputs.device), non_blocking=True)

    def _pack(self, spans: Sequence[Span]) -> NDArray[np.int32]:
        tables = [self._spare_block]
        real_rows = []
        for span in spans:
            real_rows += [(span.tokens[position], position, len(tables)) for position in range(span.start, span.end)]
            tables += span.blocks[: (span.end - 1) // BLOCK_SIZE + 1]
        rows = np.zeros((self._rows, 3), np.int32)  # Padding is token 0, at the start of the spare block.
        rows[: len(real_rows)] = np.reshape(real_rows, (-1, 3))
        tokens, positions, table_starts = rows.T
        blocks = np.array(tables, np.int32)
        slots = blocks[table_starts + positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
        tiles = np.stack([np.arange(self._rows), positions, positions + 1, table_starts], axis=1)
        return np.concatenate([tiles.ravel(), tokens, positions, slots, blocks], dtype=np.int32)


def replay_disagreement(
    graphs: DecodeGraphs, eager: Callable[[Sequence[Span]], torch.Tensor], dtype: torch.dtype
) -> str | None:
    """A trial of each graph against the eager step. It uses blocks 0 and 1, so call it before the engine does."""
    job = Job([], 1)
    eager([Span(key, job, prompt, 0, len(prompt), [key]) for key, prompt in enumerate(_TRIAL_PROMPTS)])
    count = 1  # The fewest rows that take each graph, and so the most padding.
    for token, size in enumerate(graphs.sizes):
        decodes = [
            Span(key, job, [*prompt, token], len(prompt), len(prompt) + 1, [key])
            for key, prompt in enumerate(_TRIAL_PROMPTS)
        ]
        spans = (decodes * count)[:count]
        replayed = graphs.logits(spans)  # First, so that it must store its own keys.
        error = typical_error(replayed, eager(spans))
        if not error <= TOLERANCE[dtype]:
            return f"a replay for {size} rows was {error:.1%} off the eager step"
        count = size + 1
    return None
