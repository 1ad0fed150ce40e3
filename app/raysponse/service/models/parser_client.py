"""Calls to the parser deployment. A remote call is costly, so one carries all that is waiting, from all streams."""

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
from raysponse.formats.parser.format import State

Work = tuple[State, list[Piece], Finish | None]
Parsed = tuple[State, list[Delta]]
ParseBatch = Callable[[list[Work]], Awaitable[list[Parsed | ApiError]]]

SLOW_CALL_S = 0.05  # The next call doesn't wait for a slow one, and so can use another replica.
MAX_CALLS = 8
SILENCE_S = 10.0
MAX_ATTEMPTS = 3


async def parse_batch(batch: list[Work]) -> list[Parsed | ApiError]:
    """What a parser replica does."""
    return [_parse(work) for work in batch]


def _parse(work: Work) -> Parsed | ApiError:
    state, pieces, finish = work
    try:
        return state, state.feed(pieces, finish)
    except Exception as error:  # One stream's fault must spare the others in the call.
        log_failure("The parser failed", error)
        return server_error("The model's output could not be parsed.", should_retry=False)


class _Request(NamedTuple):
    work: Work
    result: asyncio.Future[Parsed | ApiError]
    span: trace.Span


class ParserClient:
    """Batches the streams' requests, and sends them again if a parser replica dies."""

    def __init__(self, remote: ParseBatch, wait_s: float, on_failover: Callable[[], None]) -> None:
        self._remote = remote
        self._wait_s = wait_s
        self._on_failover = on_failover
        self._waiting: list[_Request] = []
        self._batcher: asyncio.Task[None] | None = None
        self._calls = asyncio.Semaphore(MAX_CALLS)
        self._quarantine = asyncio.Lock()

    async def advance(self, state: State, pieces: list[Piece], finish: Finish | None) -> Parsed:
        if not state.extracts:
            return state, state.feed(pieces, finish)
        request = _Request((state, pieces, finish), asyncio.Future(), trace.get_current_span())
        self._waiting.append(request)
        if not self._batcher or self._batcher.done():
            self._batcher = detach(self._send_batches())
        result = await request.result
        if isinstance(result, ApiError):
            raise result
        return result

    async def _send_batches(self) -> None:
        while self._waiting:
            await self._calls.acquire()
            call = detach(self._send(self._waiting))
            self._waiting = []
            call.add_done_callback(lambda _: self._calls.release())
            await asyncio.wait([call], timeout=SLOW_CALL_S)

    async def _send(self, batch: list[_Request], losses: int = 0) -> None:
        """A batch that fails is taken apart, and a last attempt runs by itself, so a request at fault fails alone."""
        deadline = time.monotonic() + self._wait_s
        while not all(request.result.done() for request in batch):  # Their clients may have left.
            try:
                async with self._quarantine if losses == MAX_ATTEMPTS - 1 else nullcontext():
                    _resolve(batch, await self._call(batch))
                return
            except ReplicaLost:
                self._on_failover()
                losses += 1
                gives_up = losses == MAX_ATTEMPTS
            except TimeoutError:  # There is no replica yet, or its machine has vanished.
                gives_up = time.monotonic() > deadline
            except Exception as error:
                log_failure("A call to the parser failed", error)
                gives_up = True
            if len(batch) > 1:
                await asyncio.gather(*(self._send([request], losses) for request in batch))
            elif gives_up:
                message = "No parser replica could read this reply."
                _resolve(batch, [unavailable(message, should_retry=losses < MAX_ATTEMPTS)])

    async def _call(self, batch: list[_Request]) -> list[Parsed | ApiError]:
        # A call has one parent, so it joins the trace of the first stream that has one.
        span = next((request.span for request in batch if request.span.is_recording()), trace.INVALID_SPAN)
        with trace.use_span(span, record_exception=False, set_status_on_exception=False):
            async with asyncio.timeout(min(SILENCE_S, self._wait_s)):
                return await self._remote([request.work for request in batch])


def _resolve(batch: list[_Request], results: list[Parsed | ApiError]) -> None:
    for request, result in zip(batch, results, strict=True):
        if not request.result.done():  # Its client may have left.
            request.result.set_result(result)
