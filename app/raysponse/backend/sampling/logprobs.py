"""The model's own log probabilities, for the rows that ask."""

from collections.abc import Sequence

import torch

from raysponse.backend.sampling.candidates import beside, to_host
from raysponse.core.job import Logprobs
from raysponse.engine.interface import Span

_IMPOSSIBLE = -9999.0  # JSON has no infinity, and this is OpenAI's stand-in.


class Distributions:
    """A copy, taken before sampling overwrites the logits."""

    def __init__(self, logits: torch.Tensor, spans: Sequence[Span]) -> None:
        asked = [span.job.top_logprobs for span in spans]
        self._counts = {row: count for row, count in enumerate(asked) if count is not None}
        if self._counts:
            self._rows = beside(logits, list(self._counts))
            self._logprobs = logits[self._rows].log_softmax(1).clamp_(min=_IMPOSSIBLE)

    def score(self, tokens: torch.Tensor) -> None:
        if self._counts:
            owns = self._logprobs.gather(1, tokens[self._rows, None])[:, 0]
            best = self._logprobs.topk(min(max(self._counts.values()), self._logprobs.shape[1]))
            self._scores = [to_host(part) for part in (owns, best.indices, best.values)]

    def logprobs(self) -> dict[int, Logprobs]:
        """Once the device has done what `score` asked."""
        if not self._counts:
            return {}
        rows = zip(self._counts.items(), *(part.tolist() for part in self._scores), strict=True)
        return {
            row: Logprobs(own, tuple(zip(top, values, strict=True))[:count]) for (row, count), own, top, values in rows
        }
