"""Answers a batch's lines, a few at a time, and writes each answer as a line of the output or the error file."""

import asyncio
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from weakref import WeakValueDictionary

from pydantic_core import to_json

from raysponse.core.errors import ApiError, server_error
from raysponse.core.ids import new_id
from raysponse.core.logs import log_failure
from raysponse.core.wire import JsonDict
from raysponse.service.batches.endpoints import Endpoints, LineReply, LineRequest
from raysponse.store import batches
from raysponse.store.batches import Answer, Batch, Line
from raysponse.store.database import Database

LINES_AT_ONCE = 64  # For one model, from one ingress.
MAX_ATTEMPTS = 3  # At a line that the server fails on.
FIRST_PAUSE_S = 0.25
LONGEST_PAUSE_S = 8.0


class Answerer:
    """Shares an ingress's places for lines. Each model has its own, and tenants take turns at them."""

    def __init__(self, database: Database, endpoints: Endpoints) -> None:
        self.endpoints = endpoints
        self._database = database
        self._places: WeakValueDictionary[str | None, asyncio.Semaphore] = WeakValueDictionary()
        self._turns: WeakValueDictionary[tuple[str, str | None], asyncio.Lock] = WeakValueDictionary()

    async def answer_all(self, batch: Batch, deliver: Callable[[Answer], None]) -> None:
        """Of the lines that have no answer in the store."""
        places = self._places.setdefault(batch.model, asyncio.Semaphore(LINES_AT_ONCE))
        turn = self._turns.setdefault((batch.tenant, batch.model), asyncio.Lock())

        async def answer(number: int) -> None:
            line = await self._database.read(batches.line, batch.id, number)
            deliver(await self._answer(batch, line))

        numbers = await self._database.read(batches.unanswered, batch.id)
        try:
            async with asyncio.TaskGroup() as tasks:
                for number in numbers:
                    async with turn:  # So a tenant waits for one place at a time, however many batches it has.
                        await places.acquire()
                    tasks.create_task(answer(number)).add_done_callback(lambda _: places.release())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _answer(self, batch: Batch, line: Line) -> Answer:
        try:
            reply = await self._ask(
                LineRequest(batch.tenant, batch.endpoint, line.body, batches.run_key(batch.id, line.number))
            )
        except ApiError as error:
            response = _response(error.status, LineReply({"error": error.wire()}))
            return Answer(line.number, result_line(line.custom_id, response), Counter(failed=1))
        text = result_line(line.custom_id, _response(200, reply))
        return Answer(line.number, text, Counter(asdict(reply.usage) | {"completed": 1}))

    async def _ask(self, request: LineRequest) -> LineReply:
        """A model that is busy or away is waited for, until the batch expires."""
        failures = 0
        pause_s = FIRST_PAUSE_S
        while True:
            try:
                return await self.endpoints.answer(request)
            except ApiError as error:
                failures += error.status == 500
                if error.status not in (429, 500, 503) or not error.should_retry or failures == MAX_ATTEMPTS:
                    raise
            except Exception as error:
                log_failure("A line of a batch failed", error)
                raise server_error() from None
            await asyncio.sleep(pause_s * random.uniform(0.5, 1))
            pause_s = min(2 * pause_s, LONGEST_PAUSE_S)


def result_line(custom_id: str, response: JsonDict | None, error: JsonDict | None = None) -> bytes:
    result = {"id": new_id("batch_req"), "custom_id": custom_id, "response": response, "error": error}
    return to_json(result, inf_nan_mode="null", ensure_ascii=True) + b"\n"  # Python's splitlines() also cuts at U+2028.


def _response(status: int, reply: LineReply) -> JsonDict:
    headers = {"headers": {"x-raysponse-ignored": reply.ignored}} if reply.ignored else {}
    return {"status_code": status, "request_id": new_id("req"), "body": reply.body, **headers}
