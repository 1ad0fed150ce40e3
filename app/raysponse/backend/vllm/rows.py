"""Our sampler over the rows of vLLM's batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from raysponse.backend.sampling.candidates import beside
from raysponse.backend.sampling.sampler import Draws
from raysponse.backend.vllm.request import job_in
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


class Slots:
    """The rows of vLLM's second model runner, which keeps each request's tokens in a slot on the device."""

    def __init__(self, constraints: ConstraintFactory) -> None:
        self._constraints = constraints
        self._extra_args: dict[int, Mapping[str, Any] | None] = {}
        self._started: dict[int, tuple[Row, list[int]]] = {}  # Each with the output that it follows.

    def add(self, slot: int, extra_args: Mapping[str, Any] | None) -> None:
        """A request enters the batch, or comes back after a preemption. vLLM's own have no `extra_args`."""
        self._extra_args[slot] = extra_args
        self._started.pop(slot, None)

    def rows(
        self,
        slots: Sequence[int],
        lengths: Sequence[int],
        prefill_lengths: Sequence[int],
        tokens: torch.Tensor,
        last_tokens: Sequence[int],
    ) -> dict[int, Row]:
        """The rows that draw in this step, by their place in the batch. `prefill_lengths` and `tokens` go by slot."""
        rows = {}
        for place, (slot, length) in enumerate(zip(slots, lengths, strict=True)):
            extra_args = self._extra_args.get(slot)
            if not extra_args or length < prefill_lengths[slot]:  # vLLM drops what a prompt's earlier chunks draw.
                continue
            if slot in self._started:
                self._started[slot][1].append(last_tokens[place])
            else:
                output: list[int] = []
                job = job_in(extra_args, tokens[slot, :length].tolist())
                self._started[slot] = Row(job, output, self._constraints), output
            rows[place] = self._started[slot][0]
        return rows


def decide(logits: torch.Tensor, rows: Mapping[int, Row]) -> torch.Tensor:
    """Leaves each of these rows one possible token. A draw follows from the seed, so all workers of a model agree."""
    if rows:
        index = beside(logits, list(rows))
        spans = [row.span(key) for key, row in rows.items()]
        tokens = Draws(logits[index], spans).tokens_of(list(rows))
        logits.index_fill_(0, index, -torch.inf)
        logits[index, tokens] = 0
    return logits
