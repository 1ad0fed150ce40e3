"""A forward pass and the sampler, as the engine's Runner."""

from collections.abc import Sequence
from typing import cast

import torch

from raysponse.backend.model.forward import CarryingForward, Forward
from raysponse.backend.sampling.sampler import Draws
from raysponse.engine.interface import Capacity, MediaStep, Pending, Sampled, Span


class ModelRunner:
    def __init__(self, forward: Forward, threads: int) -> None:
        self._forward, self._threads = forward, threads
        self.media: MediaStep | None = getattr(forward, "media", None)

    @property
    def capacity(self) -> Capacity:
        return self._forward.capacity

    def run(self, spans: Sequence[Span]) -> list[Sampled]:
        return self.start(spans).result()

    def start(self, spans: Sequence[Span], after: Pending | None = None) -> Pending:
        if torch.get_num_threads() != self._threads:  # OpenMP keeps this for each thread, so loading can't set it.
            torch.set_num_threads(self._threads)
        with torch.inference_mode():
            if isinstance(after, Draws):
                carried = list(range(len(spans))), after.tokens_of([span.key for span in spans])
                logits = cast(CarryingForward, self._forward).logits(spans, carried)
            else:
                logits = self._forward.logits(spans)
            return Draws(logits, [draw for span in spans for draw in span.draws()])

    def release(self, key: int) -> None:
        self._forward.release(key)
