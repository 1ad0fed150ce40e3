"""A job that outlives its replica. It is sent again with the tokens that were delivered, and goes on from there."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from dataclasses import replace

from raysponse.core.errors import ApiError, ReplicaLost, unavailable
from raysponse.core.job import Accepted, Chunk, Failed, Job, ReplicaMessage
from raysponse.service.models.served_model import ServedModel

SILENCE_S = 10.0  # A replica speaks every second. A machine that vanishes closes no connection.
PATIENCE_S = 2.0  # With no replica for this long, a streamed request is admitted without one.
FULL_RETRY_S = 0.25
# A job is struck for each replica that dies under it, and cleared by this many tokens without another death.
MAX_STRIKES, CLEARING_TOKENS = 3, 32


class FailoverStream:
    """Before its last chance a job waits until no other suspect runs, so one that kills replicas falls alone."""

    def __init__(
        self, model: ServedModel, job: Job, on_failover: Callable[[], None], *, streams: bool, admitted: bool
    ) -> None:
        """A job that is `admitted` already waits out a full queue, and its first chunk need not be empty."""
        self._model, self._job, self._on_failover, self._streams = model, job, on_failover, streams
        self._tokens: list[int] = []
        self._mu: float | None = None
        self._revision, self._cached_tokens, self.prompt_tokens = "", 0, 0
        self._strikes = self._struck_at = 0
        self._is_admitted, self._is_heard, self._is_on_probation = admitted, False, False
        self._deadline = time.monotonic() + model.replica_wait_s

    async def chunks(self) -> AsyncGenerator[Chunk, None]:
        """As from one replica: an empty chunk first, and a finish last. Each has the prompt's length, once known."""
        try:
            while True:
                self._is_heard = False
                try:
                    async with aclosing(self._model.generate(self._resumed())) as messages:
                        while True:
                            chunk = await self._next(messages)
                            if chunk.pieces or chunk.finish or not self._is_admitted:
                                self._is_admitted = True
                                yield chunk
                            if chunk.finish:
                                return
                except ReplicaLost:
                    await self._strike()
                except TimeoutError:
                    if self._streams and not self._is_admitted:
                        self._is_admitted = True
                        yield Chunk()
                except ApiError as error:
                    if error.status != 429 or not self._is_admitted:
                        raise
                    await asyncio.sleep(FULL_RETRY_S)
                if time.monotonic() > self._deadline:
                    raise unavailable(f"No replica of the model was ready within {self._model.replica_wait_s:g} s.")
        finally:
            self._end_probation()

    def _resumed(self) -> Job:
        if not self._tokens:
            return self._job
        return replace(self._job, resumed=tuple(self._tokens), mu=self._mu, revision=self._revision)

    async def _next(self, messages: AsyncGenerator[ReplicaMessage, None]) -> Chunk:
        chunk = None
        while not chunk:
            try:
                async with asyncio.timeout(self._silence_s()):
                    message = await anext(messages)
            except TimeoutError:
                if self._is_heard:
                    raise ReplicaLost from None
                raise
            self._is_heard = True
            match message:
                case Accepted():
                    self._revision = message.revision
                    self.prompt_tokens = message.prompt_tokens
                    chunk = Chunk()
                case Chunk():
                    chunk = message
                case Failed():
                    raise message.error
        return self._note(chunk)

    def _silence_s(self) -> float:
        if self._is_heard:
            return SILENCE_S
        is_awaited = self._streams and not self._is_admitted
        return min(PATIENCE_S if is_awaited else SILENCE_S, self._deadline - time.monotonic())

    def _note(self, chunk: Chunk) -> Chunk:
        if self._tokens:  # A later replica's count says nothing of what the prompt cost.
            chunk.cached_tokens = self._cached_tokens
        self._cached_tokens = chunk.cached_tokens
        if chunk.pieces:
            self._tokens += (piece.token for piece in chunk.pieces if piece.token is not None)
            self._mu = chunk.pieces[-1].mu
        if len(self._tokens) >= self._struck_at + CLEARING_TOKENS:
            self._strikes = 0
            self._end_probation()
        return chunk

    async def _strike(self) -> None:
        self._strikes, self._struck_at = self._strikes + 1, len(self._tokens)
        if self._strikes == MAX_STRIKES:
            raise unavailable(f"{MAX_STRIKES} replicas in a row were lost while they ran this request.")
        self._on_failover()
        self._deadline = time.monotonic() + self._model.replica_wait_s
        if self._strikes == MAX_STRIKES - 1:
            with suppress(TimeoutError):  # The deadline then ends it.
                async with asyncio.timeout(self._model.replica_wait_s):
                    self._is_on_probation = await self._model.probation.acquire()

    def _end_probation(self) -> None:
        if self._is_on_probation:
            self._is_on_probation = False
            self._model.probation.release()
