"""The way to the parser deployment. A remote call is dear, so one carries all that is waiting, from all streams."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import NamedTuple

from opentelemetry import trace

from raysponse.core.deltas import Delta
from raysponse.core.errors import ApiError, ReplicaLost, server_error, unavailable
from raysponse.core.job import Finish, Piece
from raysponse.core.logs import log_failure
from raysponse.core.tasks import detach
from raysponse.formats.parser.custom import State

Work = tuple[State, list[Piece], Finish | None]
Parsed = tuple[State, list[Delta]]
ParseBatch = Callable[[list[Work]], Awaitable[list[Parsed | ApiError]]]

SLOW_CALL_S, MAX_CALLS = 0.05, 8  # The next call doesn't wait for a slow one, and so can use another replica.
SILENCE_S, MAX_STRIKES = 10.0, 3


async def parse_batch(batch: list[Work]) -> list[Parsed | ApiError]:
    return [_parse(work) for work in batch]


def _parse(work: Work) -> Parsed | ApiError:
    state, pieces, finish = work
    try:
        return state, state.feed(pieces, finish)
    except Exception as error:  # One stream's fault must spare the others in the call.
        log_failure("The parser failed", error)
        return server_error("The model's output could not be parsed.")


class _Order(NamedTuple):
    work: Work
    result: asyncio.Future[Parsed | ApiError]
    span: trace.Span


class ParserClient:
    def __init__(self, remote: ParseBatch, wait_s: float, on_failover: Callable[[], None]) -> None:
        self._remote, self._wait_s, self._on_failover = remote, wait_s, on_failover
        self._waiting: list[_Order] = []
        self._courier: asyncio.Task[None] | None = None
        self._calls, self._probation = asyncio.Semaphore(MAX_CALLS), asyncio.Lock()

    async def advance(self, state: State, pieces: list[Piece], finish: Finish | None) -> Parsed:
        if not state.extracts:
            return state, state.feed(pieces, finish)
        order = _Order((state, pieces, finish), asyncio.Future(), trace.get_current_span())
        self._waiting.append(order)
        if not self._courier or self._courier.done():
            self._courier = detach(self._carry())
        if isinstance(result := await order.result, ApiError):
            raise result
        return result

    async def _carry(self) -> None:
        while self._waiting:
            await self._calls.acquire()
            batch, self._waiting = self._waiting, []
            call = detach(self._deliver(batch))
            call.add_done_callback(lambda _: self._calls.release())
            await asyncio.wait([call], timeout=SLOW_CALL_S)

    async def _deliver(self, batch: list[_Order], strikes: int = 0) -> None:
        """A batch that fails is taken apart, and a last try runs by itself, so an order at fault falls alone."""
        deadline = time.monotonic() + self._wait_s
        while not all(order.result.done() for order in batch):  # Their clients may have left.
            try:
                async with self._probation if strikes == MAX_STRIKES - 1 else nullcontext():
                    return _settle(batch, await self._call(batch))
            except ReplicaLost:
                self._on_failover()
                strikes += 1
                is_hopeless = strikes == MAX_STRIKES
            except TimeoutError:  # There is no replica yet, or its machine has vanished.
                is_hopeless = time.monotonic() > deadline
            except Exception as error:
                log_failure("A call to the parser failed", error)
                is_hopeless = True
            if len(batch) > 1:
                await asyncio.gather(*(self._deliver([order], strikes) for order in batch))
            elif is_hopeless:
                _settle(batch, [unavailable("No parser replica could read this reply.")])

    async def _call(self, batch: list[_Order]) -> list[Parsed | ApiError]:
        # A call has one parent, so it joins the trace of the first stream that has one.
        span = next((order.span for order in batch if order.span.is_recording()), trace.INVALID_SPAN)
        with trace.use_span(span, record_exception=False, set_status_on_exception=False):
            async with asyncio.timeout(min(SILENCE_S, self._wait_s)):
                return await self._remote([order.work for order in batch])


def _settle(batch: list[_Order], results: list[Parsed | ApiError]) -> None:
    for order, result in zip(batch, results, strict=True):
        if not order.result.done():  # Its client may have left.
            order.result.set_result(result)
