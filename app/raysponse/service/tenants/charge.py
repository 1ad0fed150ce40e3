"""What one reply costs its tenant."""

from dataclasses import replace

from raysponse.core.request.turn import Turn
from raysponse.service.output.events import Usage
from raysponse.service.tenants.meter import Meter


class Charge:
    """Its prompt is taken from the tenant's limit before it starts, and its output as it is written.

    Of several replies to one request, only the first counts as a request, and a prompt counts once, as in the usage
    that the client is told. A batch's line has usage too, but no limit, since it takes only spare capacity.
    """

    def __init__(self, meter: Meter, turn: Turn, model: str) -> None:
        self._meter = meter
        self._turn = turn
        self._model = model
        self._requests = int(turn.choice == turn.prompt_index == 0)
        self._tokens = 0  # Taken so far.
        self._is_waived = False

    async def admit_request(self) -> None:
        if self._requests and not self._turn.is_batch:
            await self._meter.limiter.admit(self._turn.tenant, "requests", 1)

    async def admit_prompt(self, tokens: int) -> None:
        if not (self._turn.choice or self._turn.is_batch):
            await self._meter.limiter.admit(self._turn.tenant, "tokens", tokens)
            self._tokens = tokens

    def advance(self, so_far: Usage, *, is_replayed: bool = False) -> None:
        """What is replayed was taken by a run's earlier owner."""
        own = self._own(so_far)
        new = max(0, own.input_tokens + own.output_tokens - self._tokens)
        self._tokens += new
        if not (is_replayed or self._turn.is_batch):
            self._meter.limiter.charge(self._turn.tenant, "tokens", new)

    def refund(self) -> None:
        """For a reply that no model began."""
        self._meter.limiter.charge(self._turn.tenant, "tokens", -self._tokens)

    def waive(self) -> None:
        """For a run that goes to another ingress, which will record all of it."""
        self._is_waived = True

    def settle(self, used: Usage) -> None:
        self.advance(used)
        if not self._is_waived:
            self._meter.record(self._turn.tenant, self._model, self._own(used), self._requests)

    def _own(self, used: Usage) -> Usage:
        return replace(used, input_tokens=0, cached_tokens=0) if self._turn.choice else used
