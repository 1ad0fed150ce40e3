"""The model's own log probabilities, for the rows that ask."""

from collections.abc import Sequence

import torch

from raysponse.backend.sampling.candidates import beside, to_host
from raysponse.core.job import Logprobs

IMPOSSIBLE = -9999.0  # JSON has no infinity, and this is OpenAI's stand-in.


class TokenScores:
    """The logprob of one token in each row, with the row's best alternatives.

    `top_counts` says how many alternatives each of the first rows wants, or None for a row that wants nothing. The
    rows are copied at once, since sampling overwrites logits before the tokens are known.
    """

    def __init__(self, logits: torch.Tensor, top_counts: Sequence[int | None]) -> None:
        self._counts = {row: count for row, count in enumerate(top_counts) if count is not None}
        if self._counts:
            self._rows = beside(logits, list(self._counts))
            self._logprobs = logits[self._rows].log_softmax(1).clamp_(min=IMPOSSIBLE)

    def score(self, tokens: torch.Tensor) -> None:
        """Takes a token for each row. Call it once."""
        if not self._counts:
            return
        own = self._logprobs.gather(1, tokens[self._rows, None])[:, 0]
        top_count = min(max(self._counts.values()), self._logprobs.shape[1])
        top = self._logprobs.topk(top_count)
        self._scores = [to_host(part) for part in (own, top.indices, top.values)]
        del self._logprobs  # It is as large as the logits.

    def logprobs(self) -> dict[int, Logprobs]:
        """By row, once the device has done what `score` asked."""
        if not self._counts:
            return {}
        own, top_tokens, top_values = (part.tolist() for part in self._scores)
        logprobs = {}
        for index, (row, count) in enumerate(self._counts.items()):
            top = tuple(zip(top_tokens[index], top_values[index], strict=True))
            logprobs[row] = Logprobs(own[index], top[:count])
        return logprobs
