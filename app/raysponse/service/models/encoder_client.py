"""The way to an encoder's replicas: it spreads rows over them, and sends a job again if its replica dies."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing

import numpy as np

from raysponse.core.encoding import Encoded, EncodeJob, EncoderInfo, EncoderMessage, Floats, Row
from raysponse.core.errors import ApiError, ReplicaLost, server_error, unavailable
from raysponse.core.job import Failed, Heartbeat
from raysponse.service.models.failover import BUSY_RETRY_S, MAX_ATTEMPTS, SILENCE_S

Encode = Callable[[EncodeJob], AsyncGenerator[EncoderMessage, None]]

JOB_TOKENS = 8192
JOBS_AT_ONCE = 4  # Of one request.


class EncoderReplaced(ApiError):
    """The replicas have another model than the rows were made for. Ask for the model again."""

    def __init__(self) -> None:
        super().__init__("The model was replaced while it read this input.", code="server_error", status=503)


class EncoderClient:
    def __init__(self, encode: Encode, replica_wait_s: float) -> None:
        self.info: EncoderInfo | None = None  # What a replica last reported.
        self.on_failover: Callable[[], None] = lambda: None
        self._encode = encode
        self._replica_wait_s = replica_wait_s

    async def describe(self) -> EncoderInfo:
        """The first call waits for a replica, and so wakes one."""
        if not self.info:
            await self._send(EncodeJob([]), may_refuse=True)
        assert self.info
        return self.info

    async def run(self, rows: Sequence[Row], tenant: str, info: EncoderInfo, is_batch: bool) -> Floats:
        """The rows' outputs, in their order."""
        outputs = np.empty((len(rows), info.dimensions), np.float32)
        slices = enumerate(_slices(rows))

        async def work() -> None:
            for number, indices in slices:
                job = EncodeJob([rows[index] for index in indices], tenant, info.fingerprint, is_batch)
                answer = await self._send(job, may_refuse=number == 0)  # Once work is under way, the rest waits.
                if isinstance(answer, EncoderInfo):
                    raise EncoderReplaced
                outputs[indices] = answer.outputs

        workers = [asyncio.ensure_future(work()) for _ in range(JOBS_AT_ONCE)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
        return outputs

    async def _send(self, job: EncodeJob, may_refuse: bool) -> Encoded | EncoderInfo:
        losses = 0
        deadline = time.monotonic() + self._replica_wait_s
        while time.monotonic() < deadline:
            try:
                return await self._attempt(job, min(SILENCE_S, deadline - time.monotonic()))
            except ReplicaLost:
                losses += 1
                if losses == MAX_ATTEMPTS:
                    message = f"{MAX_ATTEMPTS} replicas in a row were lost while they ran this request."
                    raise server_error(message, should_retry=False) from None
                self.on_failover()
                deadline = time.monotonic() + self._replica_wait_s
            except TimeoutError:
                pass  # There is no replica yet.
            except ApiError as error:
                if error.status != 429 or (may_refuse and not losses):
                    raise
                await asyncio.sleep(BUSY_RETRY_S)
        raise unavailable(f"No replica of the model was ready within {self._replica_wait_s:g} s.")

    async def _attempt(self, job: EncodeJob, wait_s: float) -> Encoded | EncoderInfo:
        async with aclosing(self._encode(job)) as messages:
            async with asyncio.timeout(wait_s):
                message = await anext(messages)
            while isinstance(message, Heartbeat):
                try:
                    async with asyncio.timeout(SILENCE_S):
                        message = await anext(messages)
                except TimeoutError:
                    raise ReplicaLost from None
        if isinstance(message, Failed):
            raise message.error
        if isinstance(message, EncoderInfo):
            self.info = message
        return message


def _slices(rows: Sequence[Row]) -> Iterator[list[int]]:
    """The rows' indices, a job's worth at a time. Rows of like length stay together, so that they need no padding."""
    indices: list[int] = []
    tokens = 0
    for index in sorted(range(len(rows)), key=lambda index: len(rows[index].tokens)):
        indices.append(index)
        tokens += len(rows[index].tokens)
        if tokens >= JOB_TOKENS:
            yield indices
            indices = []
            tokens = 0
    if indices:
        yield indices
