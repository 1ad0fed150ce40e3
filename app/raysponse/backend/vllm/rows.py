"""Our sampler over the rows of vLLM's batch."""

from collections.abc import Mapping

import torch

from raysponse.backend.sampling.candidates import beside
from raysponse.backend.sampling.sampler import Draws
from raysponse.core.errors import ApiError
from raysponse.core.job import Job
from raysponse.engine.constraints import Constraint, ConstraintFactory
from raysponse.engine.interface import Span


class Row:
    """Follows `output`, which vLLM extends. A grammar that fails is dropped: the replica meets the same failure."""

    def __init__(self, job: Job, output: list[int], guides: ConstraintFactory) -> None:
        self._job, self._output = job, output
        self._tokens, self._seen = [*job.prompt, *job.resumed], 0
        self._guide: Constraint | None
        try:
            self._guide = guides.start(job)
        except ApiError:
            self._guide = None

    def span(self, key: int) -> Span:
        new, self._seen = self._output[self._seen :], len(self._output)
        self._tokens += new
        try:
            for token in new:
                if self._guide:
                    self._guide.add(token)
        except ApiError:
            self._guide = None
        end = len(self._tokens)
        return Span(key, self._job, self._tokens, end - 1, end, (), self._guide.mask if self._guide else None)


def decide(logits: torch.Tensor, rows: Mapping[int, Row]) -> torch.Tensor:
    """Leaves each of these rows one possible token. A draw follows from the seed, so all workers of a model agree."""
    if rows:
        index = beside(logits, list(rows))
        tokens = Draws(logits[index], [row.span(key) for key, row in rows.items()]).tokens_of(list(rows))
        logits.index_fill_(0, index, -torch.inf)
        logits[index, tokens] = 0
    return logits
