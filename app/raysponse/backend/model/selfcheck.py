"""A trial at load: does a path give the model's own logits? It catches what no config or argument shows."""

from __future__ import annotations

import random

import torch
import transformers

from raysponse.backend.model.forward import Forward
from raysponse.core.job import Job
from raysponse.engine.interface import Span

_LENGTH = 10  # Within one block.
_STEPS = [(0, 3), (3, 7), (7, 8), (8, 9), (9, 10)]  # A prompt in two chunks, then decodes.
_PROMPT_LENGTH = 7
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.1}


def disagreement(forward: Forward, model: transformers.PreTrainedModel) -> str | None:
    """Runs two sequences side by side, in blocks 0 and 1, so call it before the engine hands those out."""
    vocabulary = range(model.config.get_text_config(decoder=True).vocab_size)
    sequences = [random.Random(seed).choices(vocabulary, k=_LENGTH) for seed in range(2)]
    own = model(input_ids=torch.tensor(sequences, device=model.device), use_cache=False).logits
    expected = own[:, _PROMPT_LENGTH - 1 :].float()
    try:
        actual = torch.stack(_run(forward, sequences), dim=1)
        errors = (actual - expected).std(-1) / expected.std(-1)
    except Exception as error:
        return f"a trial failed with {error!r}"
    # The median, since rounding can send a token to another expert. NaN fails too.
    if not (typical := errors.median().item()) <= _TOLERANCE[model.dtype]:
        return f"a trial's logits were {typical:.1%} off the model's own"
    return None


def _run(forward: Forward, sequences: list[list[int]]) -> list[torch.Tensor]:
    steps = []
    for start, end in _STEPS:
        spans = [
            Span(key, Job(tokens[:_PROMPT_LENGTH], _LENGTH), tokens[: max(end, _PROMPT_LENGTH)], start, end, [key])
            for key, tokens in enumerate(sequences)
        ]
        steps.append(forward.logits(spans))
    for key in range(len(sequences)):
        forward.release(key)
    return [logits for logits in steps if len(logits)]
