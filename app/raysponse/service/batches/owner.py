"""Takes a batch from wherever its last owner left it to its end: validate, answer, write the files, clean up."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from functools import partial

from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.core.errors import ApiError
from raysponse.core.logs import logger
from raysponse.core.tasks import FairPool
from raysponse.core.tenants import tenant_name
from raysponse.core.wire import JsonDict
from raysponse.service.batches.answers import Answerer, result_line
from raysponse.service.batches.input_file import InputReader, problem
from raysponse.service.retrieval.files import File, Files
from raysponse.store import batches
from raysponse.store.batches import ACTIVE, ENDED, Answer, Batch, Line
from raysponse.store.database import Database
from raysponse.store.retrieval import files

ALIVE_S = 10.0
HEARTBEAT_S = 1.0
MAX_EPOCH = 32  # A batch may itself be what kills its ingresses.
LINES_PER_READ = 32
LINES_PER_WRITE = 500
UNANSWERED = {
    "cancelled": "The batch was cancelled before this request was answered.",
    "expired": "This request could not be executed before the completion window expired.",
    "failed": "The batch failed before this request was answered.",
}

Change = Callable[[AsyncConnection, Batch], Awaitable[None]]


class BatchOwner:
    """Each step can be done again, and each write fails once another ingress has the batch.

    So a line may be computed twice, if its ingress dies before it saves the answer, but only one answer is ever kept.
    """

    def __init__(
        self, batch: Batch, database: Database, stored_files: Files, pool: FairPool, answerer: Answerer
    ) -> None:
        self.batch = batch  # As this owner last saw it.
        self._database = database
        self._files = stored_files
        self._pool = pool
        self._answerer = answerer
        self._unsaved: list[Answer] = []
        self._writing = asyncio.Lock()  # So that `batch` never goes back in time.

    async def run(self) -> None:
        if self._may_work():
            await self._while_alive(self._work(), self._may_work)
        await self._while_alive(self._finish(), lambda: True)
        await self._write(_release)
        counts = Counter(self.batch.counts)
        line = "%s %s completed=%d failed=%d tenant=%s"
        tenant = tenant_name(self.batch.tenant)
        logger.info(line, self.batch.id, self.batch.status, counts["completed"], counts["failed"], tenant)

    async def hand_back(self) -> None:
        """Saves what has been answered, and lets the next ingress take the batch at once."""

        async def lapse(db: AsyncConnection, batch: Batch) -> None:
            batch.alive_until = 0

        await self._write(lapse)

    def _may_work(self) -> bool:
        batch = self.batch
        return batch.status in ACTIVE and time.time() < batch.expires_at and batch.epoch <= MAX_EPOCH

    async def _while_alive(self, work: Awaitable[None], may_go_on: Callable[[], bool]) -> None:
        """Keeps the lease while the work runs. Each heartbeat saves the new answers, and learns of a cancellation."""
        working = asyncio.ensure_future(work)
        try:
            while may_go_on():
                await asyncio.wait([working], timeout=HEARTBEAT_S)
                if working.done():
                    return working.result()
                await self._write()
        finally:
            working.cancel()
            await asyncio.gather(working, return_exceptions=True)

    async def _write(self, change: Change | None = None) -> None:
        """One transaction, which also saves the new answers."""

        async def write(db: AsyncConnection, answers: list[Answer]) -> Batch:
            batch = await batches.hold(db, self.batch.id, self.batch.epoch, ALIVE_S)
            await batches.add_answers(db, batch, answers)
            if change:
                await change(db, batch)
            if answers or change:
                await batches.save(db, batch)
            return batch

        async with self._writing:
            answers = list(self._unsaved)
            self.batch = await self._database.write(write, answers)
            del self._unsaved[: len(answers)]

    async def _work(self) -> None:
        if self.batch.status == "validating":
            await self._validate()
        if self.batch.status == "in_progress":
            await self._answerer.answer_all(self.batch, self._unsaved.append)
            await self._write(_begin_finalizing)

    async def _validate(self) -> None:
        """Copies the lines to the store, so the input file may be deleted afterwards."""
        await self._remove_lines()  # An earlier owner may have copied some.
        reader = InputReader(self.batch.endpoint, self._answerer.endpoints.parse)
        try:
            await self._copy_lines(reader)
        except ApiError as error:
            if error.status not in (404, 500):
                raise
            reader.problems = [problem("invalid_file", f"The input file can't be read. {error.message}")]

        async def conclude(db: AsyncConnection, batch: Batch) -> None:
            if batch.status != "validating":
                return
            if reader.problems:
                batch.errors = reader.problems
                batch.move_to("failed")
            else:
                batch.model = reader.model
                batch.count(Counter(total=reader.total))
                batch.move_to("in_progress")

        await self._write(conclude)

    async def _copy_lines(self, reader: InputReader) -> None:
        tenant = self.batch.tenant

        async def copy(lines: list[Line]) -> None:
            if not reader.problems:
                for start in range(0, len(lines), LINES_PER_WRITE):
                    await self._write(partial(_add_lines, lines[start : start + LINES_PER_WRITE]))

        file = await self._files.get(tenant, self.batch.input_file_id)
        async with aclosing(self._files.blocks(file)) as blocks:
            async for block in blocks:
                await copy(await self._pool.run(tenant, reader.feed, block))
                if reader.has_given_up:
                    return
        await copy(await self._pool.run(tenant, reader.finish))

    async def _finish(self) -> None:
        if self.batch.status not in ENDED:
            await self._publish()
        await self._remove_lines()

    async def _publish(self) -> None:
        """The files appear together with the last status, or not at all."""
        await self._write(batches.cancel_runs)
        status = self._last_status()
        counts = Counter(self.batch.counts)
        failed = counts["total"] - counts["completed"]
        output = await self._stage("output", self._results(None)) if counts["completed"] else None
        unanswered = {"code": f"batch_{status}", "message": UNANSWERED.get(status)}
        errors = await self._stage("error", self._results(unanswered)) if failed else None

        async def end(db: AsyncConnection, batch: Batch) -> None:
            for file in filter(None, (output, errors)):
                await files.publish(db, file)
            batch.output_file_id = output.id if output else None
            batch.error_file_id = errors.id if errors else None
            batch.counts["failed"] = failed
            if status == "failed":
                batch.errors = [problem("server_error", f"The batch lost its server {MAX_EPOCH} times.")]
            batch.move_to(status)

        await self._write(end)

    def _last_status(self) -> str:
        if self.batch.status == "finalizing":
            return "completed"
        if self.batch.status == "cancelling":
            return "cancelled"
        return "failed" if self.batch.epoch > MAX_EPOCH else "expired"

    async def _stage(self, kind: str, blocks: AsyncIterator[bytes]) -> File:
        batch = self.batch
        name = f"{batch.id}_{kind}.jsonl"
        return await self._files.stage(batch.tenant, name, "batch_output", blocks, batch.output_lifetime_s)

    async def _results(self, unanswered: JsonDict | None) -> AsyncIterator[bytes]:
        """The output file; or, given the error of a line that has no answer, the error file."""
        after = 0
        while rows := await self._database.read(
            batches.results, self.batch.id, bool(unanswered), after, LINES_PER_READ
        ):
            yield b"".join(row.answer or result_line(row.custom_id, None, unanswered) for row in rows)
            after = rows[-1].number

    async def _remove_lines(self) -> None:
        async def remove(db: AsyncConnection) -> int:
            await batches.hold(db, self.batch.id, self.batch.epoch, ALIVE_S)
            return await batches.remove_lines(db, self.batch.id, LINES_PER_WRITE)

        while await self._database.write(remove):
            pass


async def _add_lines(lines: list[Line], db: AsyncConnection, batch: Batch) -> None:
    await batches.add_lines(db, batch.id, lines)


async def _begin_finalizing(db: AsyncConnection, batch: Batch) -> None:
    if batch.status == "in_progress":
        batch.move_to("finalizing")


async def _release(db: AsyncConnection, batch: Batch) -> None:
    batch.alive_until = None
