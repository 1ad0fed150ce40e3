"""An encoder's engine: it batches rows of like length, across jobs."""

import asyncio
import math
import time
from bisect import bisect_left, bisect_right
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import numpy as np

from raysponse.core.encoding import Encoded, EncodeJob, EncoderInfo, Floats, Row
from raysponse.core.errors import ReplicaLost, server_error
from raysponse.core.logs import log_failure
from raysponse.core.tasks import detach

MAX_FAILURES_IN_A_ROW = 8  # After some CUDA errors every pass fails, until the process is replaced.
# A row joins a batch if its padding is below either of these. A pass of its own would cost more.
PADDING_TOKENS = 12
PADDING_SHARE = 0.08


class EncoderRunner(Protocol):
    info: EncoderInfo
    step_tokens: int  # The most in one pass, padding included, unless one row has more.
    may_pad: bool  # If not, each pass has one row.

    def forward(self, rows: Sequence[Row]) -> Floats: ...


class _Task:
    """A job in the queue."""

    def __init__(self, job: EncodeJob, dimensions: int) -> None:
        self.job = job
        self.waiting = sorted(range(len(job.rows)), key=self.length)  # Indices of rows.
        self.outputs = np.empty((len(job.rows), dimensions), np.float32)
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def length(self, index: int) -> int:
        return len(self.job.rows[index].tokens)

    def take(self, shortest: float, longest: int, count: int) -> list[int]:
        """Removes up to `count` waiting rows whose lengths are in the range, the longest first."""
        end = bisect_right(self.waiting, longest, key=self.length)
        start = max(bisect_left(self.waiting, shortest, key=self.length), end - count)
        taken = self.waiting[start:end]
        del self.waiting[start:end]
        return taken


class Batcher:
    """Runs many jobs over one runner. Call it on one event loop.

    Tenants take turns to lead a pass, as do the jobs of each, so a query doesn't wait for a bulk job to end. The
    leader's longest row sets the pass's length, and rows of any job that are nearly as long fill it. A batch's
    rows run only while no others wait.
    """

    def __init__(self, runner: EncoderRunner) -> None:
        self.info = runner.info
        self._runner = runner
        self._thread = ThreadPoolExecutor(1, "encoder")
        self._queues: dict[str, list[_Task]] = {}  # By tenant. The first tenant's first job leads next.
        self._worker: asyncio.Task[None] | None = None
        self._pass_began = math.inf
        self._failures_in_a_row = 0

    @property
    def jobs(self) -> int:
        return len(self._tasks())

    @property
    def backlog_steps(self) -> float:
        tokens = sum(task.length(index) for task in self._tasks() for index in task.waiting)
        return tokens / self._runner.step_tokens

    def is_healthy(self, stuck_after_s: float) -> bool:
        is_stuck = time.monotonic() - self._pass_began > stuck_after_s
        return not is_stuck and self._failures_in_a_row < MAX_FAILURES_IN_A_ROW

    async def encode(self, job: EncodeJob) -> AsyncGenerator[Encoded | EncoderInfo, None]:
        """Yields one message. Closing it ends the work."""
        if job.fingerprint != self.info.fingerprint:
            yield self.info
            return
        task = _Task(job, self.info.dimensions)
        self._queues.setdefault(job.tenant, []).insert(0, task)
        if not self._worker or self._worker.done():
            self._worker = detach(self._work())
        await task.done  # Leaving cancels it.
        yield Encoded(task.outputs)

    def _tasks(self) -> list[_Task]:
        return [task for queue in self._queues.values() for task in queue]

    async def _work(self) -> None:
        while self._remove_finished():
            await self._run(self._next_batch())

    def _remove_finished(self) -> bool:
        """Whether any job is left."""
        for task in self._tasks():
            if not task.waiting and not task.done.done():
                task.done.set_result(None)
        queues = {tenant: [task for task in queue if not task.done.done()] for tenant, queue in self._queues.items()}
        self._queues = {tenant: queue for tenant, queue in queues.items() if queue}
        return bool(self._queues)

    def _next_batch(self) -> list[tuple[_Task, int]]:
        tasks = [task for task in self._tasks() if not task.job.is_batch] or self._tasks()
        leader = tasks[0]
        longest = leader.length(leader.waiting[-1])
        shortest = longest - max(PADDING_TOKENS, longest * PADDING_SHARE)
        size = max(1, self._runner.step_tokens // longest) if self._runner.may_pad else 1
        batch: list[tuple[_Task, int]] = []
        for task in tasks:
            batch += [(task, index) for index in task.take(shortest, longest, size - len(batch))]

        queue = self._queues.pop(leader.job.tenant)
        self._queues[leader.job.tenant] = [*(task for task in queue if task is not leader), leader]
        return batch

    async def _run(self, batch: list[tuple[_Task, int]]) -> None:
        try:
            outputs = await self._forward([task.job.rows[index] for task, index in batch])
        except Exception as error:
            log_failure("An encoder's pass failed", error)
            await self._recover(batch)
            return
        self._failures_in_a_row = 0
        for (task, index), output in zip(batch, outputs, strict=True):
            task.outputs[index] = output

    async def _recover(self, batch: list[tuple[_Task, int]]) -> None:
        """Runs each job's rows alone, so that only the job that is to blame fails."""
        first, *others = dict.fromkeys(task for task, _ in batch)
        if others:
            for task in (first, *others):
                await self._run([entry for entry in batch if entry[0] is task])
            return
        self._failures_in_a_row += 1
        may_be_our_fault = self._failures_in_a_row > 1
        if not first.done.done():
            first.done.set_exception(ReplicaLost() if may_be_our_fault else server_error("The model failed."))

    async def _forward(self, rows: list[Row]) -> Floats:
        self._pass_began = time.monotonic()
        try:
            outputs = await asyncio.wrap_future(self._thread.submit(self._runner.forward, rows))
        finally:
            self._pass_began = math.inf
        if not np.isfinite(outputs).all():
            raise FloatingPointError("The model's output is not finite.")
        return outputs
