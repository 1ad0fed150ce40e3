"""A trial at load: does each graph give the eager step's logits?"""

from collections.abc import Callable, Sequence

import torch

from raysponse.backend.cuda.graphs import DecodeGraphs
from raysponse.core.job import Job
from raysponse.engine.interface import Span

_PROMPTS = [3, 4, 5], [6, 7, 8, 9, 10, 11]
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.1}


def replay_disagreement(
    graphs: DecodeGraphs, eager: Callable[[Sequence[Span]], torch.Tensor], dtype: torch.dtype
) -> str | None:
    """Uses blocks 0 and 1, so call it before the engine hands those out."""
    job = Job([], 1)
    eager([Span(key, job, prompt, 0, len(prompt), [key]) for key, prompt in enumerate(_PROMPTS)])
    count = 1  # The fewest rows that take each graph, and so the most padding.
    for token, size in enumerate(graphs.sizes):
        pair = [Span(key, job, [*own, token], len(own), len(own) + 1, [key]) for key, own in enumerate(_PROMPTS)]
        spans = (pair * count)[:count]
        actual, expected = graphs.logits(spans), eager(spans)  # In this order, the replay must store its own keys.
        # The median, since rounding can send a token to another expert. NaN fails too.
        typical = ((actual - expected).std(-1) / expected.std(-1)).quantile(0.5).item()
        if not typical <= _TOLERANCE[dtype]:
            return f"a replay for {size} rows was {typical:.1%} off the eager step"
        count = size + 1
    return None
