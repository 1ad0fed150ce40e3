"""Shares the cores between torch's threads and the kernels' own."""

from collections.abc import Sequence

import torch

from raysponse.backend.model.forward import Carried, Forward
from raysponse.backend.model.pages import Storage
from raysponse.engine.interface import Capacity, MediaStep, Span

# On one thread, attending to this many positions for each unit of the model's width reads about as many bytes as the
# layer's matrices hold. It is an estimate.
_POSITIONS_PER_WIDTH = 4


class ThreadedForward:
    """A Forward that gives torch all the threads only in steps whose attention would outlast the kernels' work.

    After each operation OpenMP's idle threads spin, on the cores that the kernels' threads need.
    """

    def __init__(self, inner: Forward, width: int, threads: int, *, text_is_fused: bool = False) -> None:
        self._text_is_fused = text_is_fused
        self._inner = inner
        self._threads = threads
        self._fewest_positions = _POSITIONS_PER_WIDTH * width // threads

    @property
    def capacity(self) -> Capacity:
        return self._inner.capacity

    @property
    def media(self) -> MediaStep | None:
        return self._inner.media

    def logits(self, spans: Sequence[Span], carried: Carried | None = None) -> torch.Tensor:
        positions = sum(span.end for span in spans if span.media or not self._text_is_fused)
        if positions < self._fewest_positions:
            return self._inner.logits(spans, carried)
        outer_threads = torch.get_num_threads()
        torch.set_num_threads(self._threads)
        try:
            return self._inner.logits(spans, carried)
        finally:
            torch.set_num_threads(outer_threads)

    def storage(self) -> Storage:
        return self._inner.storage()

    def release(self, key: int) -> None:
        self._inner.release(key)
