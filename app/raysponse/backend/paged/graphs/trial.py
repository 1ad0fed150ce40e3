"""A trial of each graph against the eager step."""

from collections.abc import Callable

from torch import Tensor

from raysponse.backend.model.trial import typical_error
from raysponse.backend.paged.attention import BLOCK_SIZE
from raysponse.backend.paged.batch import FlatBatch, pool_sizes
from raysponse.backend.paged.graphs.replay import Shape, StepGraphs
from raysponse.core.job import Job
from raysponse.engine.interface import Capacity, Span

_PROMPTS = ([3, 4, 5], [6, 7, 8, 9, 10, 11])
_SCORED = 4  # Rows enough for a median.
_JOB = Job([], 1)


def drop_wrong_graphs(
    graphs: StepGraphs, eager: Callable[[FlatBatch], Tensor], capacity: Capacity, tolerance: float
) -> None:
    """It uses the first blocks and states, so call it before the engine hands those out."""
    pool_count = len(pool_sizes(capacity))
    prompts = FlatBatch([_span(key, prompt, 0, [key]) for key, prompt in enumerate(_PROMPTS)], pool_count)
    eager(prompts)
    for token, shape in enumerate(list(graphs.shapes)):
        spans = _mixed_step(shape, token, capacity) if shape.prompt_tiles else _decode_step(shape, token)
        if capacity.state_count:  # A repeated span would advance its state again.
            spans = spans[: len(_PROMPTS)]
        step = FlatBatch(spans, pool_count)
        replayed = graphs.logits(shape, step)  # First, so that it must store its own keys.
        if capacity.state_count or shape.prompt_tiles:
            eager(prompts)  # Winds the states back, and spoils the chunk's keys.
        error = typical_error(replayed, eager(step))
        if capacity.state_count or shape.prompt_tiles:
            eager(prompts)
        if not error <= tolerance:
            graphs.drop(shape, f"a replay for {shape} was {error:.1%} off the eager step")
        for key in range(len(_PROMPTS)):
            graphs.release(key)


def _decode_step(shape: Shape, token: int) -> list[Span]:
    """Two decodes, over and over, and some padding."""
    decodes = [_span(key, [*prompt, token], len(prompt), [key]) for key, prompt in enumerate(_PROMPTS)]
    return (decodes * shape.rows)[: shape.rows // 2 + 1]


def _mixed_step(shape: Shape, token: int, capacity: Capacity) -> list[Span]:
    """A decode, a whole prompt, and some padding."""
    length = min(shape.rows * 3 // 4, (min(pool_sizes(capacity)) - 1) * BLOCK_SIZE, capacity.context_tokens)
    prompt = [(token + place) % 23 for place in range(length)]
    blocks = list(range(1, 1 + -(-length // BLOCK_SIZE)))
    scored = min(_SCORED, shape.decodes - 2)
    return [_decode_step(shape, token)[0], _span(1, prompt, 0, blocks, scored)]


def _span(key: int, tokens: list[int], start: int, blocks: list[int], scored: int = 0) -> Span:
    return Span(key, _JOB, tokens, start, len(tokens), blocks, scored=scored, state=key)
