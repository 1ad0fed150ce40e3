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
    """One request in a worker's batch. It follows `output`, which vLLM extends.

    A grammar that fails is dropped: the replica meets the same failure, and ends the request.
    """

    def __init__(self, job: Job, output: list[int], constraints: ConstraintFactory) -> None:
        self._job = job
        self._output = output
        self._tokens = [*job.prompt, *job.resumed]
        self._seen = 0  # Of the output.
        self._constraint: Constraint | None
        try:
            self._constraint = constraints.start(job)
        except ApiError:
            self._constraint = None

    def span(self, key: int) -> Span:
        """The span that draws its next token."""
        for token in self._output[self._seen :]:
            self._add(token)
        self._seen = len(self._output)
        end = len(self._tokens)
        mask = self._constraint.mask if self._constraint else None
        return Span(key, self._job, self._tokens, end - 1, end, (), mask)

    def _add(self, token: int) -> None:
        self._tokens.append(token)
        if self._constraint:
            try:
                self._constraint.add(token)
            except ApiError:
                self._constraint = None


def decide(logits: torch.Tensor, rows: Mapping[int, Row]) -> torch.Tensor:
    """Leaves each of these rows one possible token. A draw follows from the seed, so all workers of a model agree."""
    if rows:
        index = beside(logits, list(rows))
        spans = [row.span(key) for key, row in rows.items()]
        tokens = Draws(logits[index], spans).tokens_of(list(rows))
        logits.index_fill_(0, index, -torch.inf)
        logits[index, tokens] = 0
    return logits
