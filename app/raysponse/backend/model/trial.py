"""The trial at load, which asks whether a path gives the model's own logits. It catches what no config shows."""

from __future__ import annotations

import math
import random

import torch
import transformers

from raysponse.backend.model.forward import Forward
from raysponse.core.errors import StartupError
from raysponse.core.job import Job
from raysponse.engine.interface import Span

TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.1}
TRIAL_STEP_TOKENS = 8  # The most that one of its steps holds.
_LENGTH = 10
_PROMPT_LENGTH = 7
_STEPS = [(0, 3), (3, 7), (7, 8), (8, 9), (9, 10)]  # A prompt in two chunks, then decodes.


class Trial:
    """Two short sequences, with the logits that transformers' model gives for them.

    A model whose own logits are not finite is refused, since no path could serve it.
    """

    @torch.inference_mode()
    def __init__(self, model: transformers.PreTrainedModel, device: torch.device | None = None) -> None:
        vocabulary = range(model.config.get_text_config(decoder=True).vocab_size)
        self._sequences = [random.Random(seed).choices(vocabulary, k=_LENGTH) for seed in range(2)]
        tokens = torch.tensor(self._sequences, device=device or model.device)
        logits = model(input_ids=tokens, use_cache=False).logits
        if not logits.isfinite().all():
            cause = "it overflows float16, so set another dtype" if model.dtype == torch.float16 else "it is damaged"
            raise StartupError(f"The model's logits are NaN or infinite on a trial prompt: most likely {cause}.")
        self._expected = logits[:, _PROMPT_LENGTH - 1 :].float()

    @torch.inference_mode()
    def disagreement(self, forward: Forward, tolerance: float) -> str | None:
        """How a path fails, if it does. It uses the first blocks, so call it before the engine hands those out."""
        try:
            error = typical_error(self._run(forward), self._expected)
        except Exception as failure:
            return f"a trial failed with {failure!r}"
        if error <= tolerance:
            return None
        return f"a trial's logits were {error:.1%} off the model's own"

    def _run(self, forward: Forward) -> torch.Tensor:
        """Runs the sequences side by side, and returns [sequence, position, token]."""
        block_count = math.ceil(_LENGTH / forward.capacity.block_size)
        steps = []
        for start, end in _STEPS:
            spans = []
            for key, tokens in enumerate(self._sequences):
                job = Job(tokens[:_PROMPT_LENGTH], _LENGTH)
                blocks = list(range(key * block_count, (key + 1) * block_count))
                spans.append(Span(key, job, tokens[: max(end, _PROMPT_LENGTH)], start, end, blocks, state=key))
            steps.append(forward.logits(spans))
        for key in range(len(self._sequences)):
            forward.release(key)
        return torch.stack([logits for logits in steps if len(logits)], dim=1)


def typical_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The median row's error, as a share of its logits' spread. It is NaN if any logit is not finite.

    It is the median because rounding can send a token to another expert.
    """
    spread = expected.std(-1).clamp(min=torch.finfo(torch.float32).eps)
    errors = (actual - expected).std(-1) / spread
    return errors.quantile(0.5).item()
