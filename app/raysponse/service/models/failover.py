"""Keeps a job running when its replica dies."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from dataclasses import replace

from raysponse.core.errors import ApiError, ReplicaLost, server_error, unavailable
from raysponse.core.job import Accepted, Chunk, Failed, Heartbeat, Job
from raysponse.service.models.served_model import NoMatchingReplica, ServedModel

SILENCE_S = 10.0  # A replica speaks every second. A machine that vanishes closes no connection.
BUSY_RETRY_S = 0.25
MAX_ATTEMPTS = 3
RECOVERY_TOKENS = 32  # After this many new tokens, a job's lost replicas no longer count against it.


class FailoverStream:
    """Streams a job's chunks, and sends the job to another replica if its own dies.

    A job may itself be what kills replicas, so its last attempt runs in quarantine, one such job at a time.
    """

    def __init__(
        self, model: ServedModel, job: Job, on_failover: Callable[[], None], may_refuse: Callable[[], bool]
    ) -> None:
        """`may_refuse` says whether a full queue is still the client's to hear of. After that, the job waits."""
        self._model = model
        self._job = job
        self._on_failover = on_failover
        self._may_refuse = may_refuse
        self._tokens = list(job.resumed)
        self._mu = job.mu
        self._revision = job.revision
        self._is_accepted = False
        self._losses = 0
        self._tokens_at_loss = 0
        self._in_quarantine = False
        self._deadline = time.monotonic() + model.replica_wait_s

    async def messages(self) -> AsyncGenerator[Accepted | Chunk, None]:
        """As from one replica that never dies: `Accepted`, and chunks up to one with a finish."""
        try:
            while True:
                try:
                    async with aclosing(self._attempt()) as attempt:
                        async for delivered in attempt:
                            yield delivered
                    return
                except ReplicaLost:
                    await self._note_loss()
                except TimeoutError:
                    pass  # There is no replica yet.
                except NoMatchingReplica:
                    await asyncio.sleep(BUSY_RETRY_S)
                except ApiError as error:
                    if error.status != 429 or self._may_refuse():
                        raise
                    await asyncio.sleep(BUSY_RETRY_S)
                if time.monotonic() > self._deadline:
                    message = f"No replica of the model was ready within {self._model.replica_wait_s:g} s."
                    raise server_error(message) if self._is_accepted else unavailable(message)
        finally:
            self._leave_quarantine()

    async def _attempt(self) -> AsyncGenerator[Accepted | Chunk, None]:
        revision = self._revision if self._tokens else ""  # Any weights will do until there is output to continue.
        job = replace(self._job, resumed=tuple(self._tokens), mu=self._mu, revision=revision)
        async with aclosing(self._model.generate(job)) as messages:
            async with asyncio.timeout(min(SILENCE_S, self._deadline - time.monotonic())):
                message = await anext(messages)
            while True:
                match message:
                    case Accepted():
                        self._revision = message.revision
                        if not self._is_accepted:
                            self._is_accepted = True
                            yield message
                    case Chunk():
                        self._note_progress(message)
                        yield message
                        if message.finish:
                            return
                    case Failed():
                        raise message.error
                    case Heartbeat():
                        pass
                try:
                    async with asyncio.timeout(SILENCE_S):
                        message = await anext(messages)
                except TimeoutError:
                    raise ReplicaLost from None

    def _note_progress(self, chunk: Chunk) -> None:
        if chunk.pieces:
            self._tokens += (piece.token for piece in chunk.pieces if piece.token is not None)
            self._mu = chunk.pieces[-1].mu
        if len(self._tokens) >= self._tokens_at_loss + RECOVERY_TOKENS:
            self._losses = 0
            self._leave_quarantine()

    async def _note_loss(self) -> None:
        self._losses += 1
        self._tokens_at_loss = len(self._tokens)
        if self._losses == MAX_ATTEMPTS:
            message = f"{MAX_ATTEMPTS} replicas in a row were lost while they ran this request."
            raise server_error(message, should_retry=False)
        self._on_failover()
        self._deadline = time.monotonic() + self._model.replica_wait_s
        if self._losses == MAX_ATTEMPTS - 1:
            with suppress(TimeoutError):  # The deadline then ends the job.
                async with asyncio.timeout(self._model.replica_wait_s):
                    await self._model.quarantine.acquire()
                    self._in_quarantine = True

    def _leave_quarantine(self) -> None:
        if self._in_quarantine:
            self._in_quarantine = False
            self._model.quarantine.release()
