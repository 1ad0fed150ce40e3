"""One plan's chunks, as deltas. A reply has one generation, or more where it compacts or calls MCP tools."""

import asyncio
from collections.abc import AsyncGenerator

from raysponse.core.deltas import Append, Delta, Open
from raysponse.core.job import Chunk, Finish, Piece
from raysponse.service.models.parser_client import ParserClient
from raysponse.service.output.builder import Cut, Usage
from raysponse.service.output.logprob_alignment import LogprobLedger
from raysponse.service.planning.plan import Plan

Chunks = AsyncGenerator[Chunk, None]


class Cutter:
    """Ends a reply where it stands, as the length limit would."""

    def __init__(self) -> None:
        self.reason: Cut | None = None
        self._wait: asyncio.Timeout | None = None

    def cut(self, reason: Cut) -> None:
        if not self.reason and self._wait:
            self._wait.reschedule(0)
        self.reason = self.reason or reason

    async def next(self, chunks: Chunks) -> Chunk | None:
        if not self.reason:
            try:
                async with asyncio.timeout(None) as self._wait:
                    return await anext(chunks)
            except TimeoutError:
                if not self.reason:
                    raise
            finally:
                self._wait = None
        return None


class Generation:
    def __init__(self, plan: Plan, parser: ParserClient, cutter: Cutter, ledger: LogprobLedger | None = None) -> None:
        self.plan, self.usage = plan, Usage(len(plan.job.prompt))
        self.finish: Finish | None = None
        self._parser, self._cutter, self._ledger, self._state = parser, cutter, ledger, plan.start_parser()

    def count_input(self, chunk: Chunk) -> None:
        self.usage.cached_tokens = min(chunk.cached_tokens, self.usage.input_tokens)

    async def deltas(self, chunks: Chunks) -> AsyncGenerator[list[Delta], None]:
        """A list for each chunk. `finish` is set before the last."""
        prefill = [Piece(self.plan.prompt.prefill)] if self.plan.prompt.prefill else []
        while not self.finish:
            chunk = await self._cutter.next(chunks) or Chunk(cached_tokens=self.usage.cached_tokens, finish="length")
            pieces, prefill = prefill + chunk.pieces, []
            self._state, deltas = await self._parser.advance(self._state, pieces, chunk.finish)
            if self._ledger:
                self._ledger.add(pieces)
            self.count_input(chunk)
            self.usage.output_tokens += len(chunk.pieces)
            self.usage.reasoning_tokens, self.finish = self._state.reasoning_tokens, chunk.finish
            yield deltas

    async def text(self, chunks: Chunks) -> str:
        """The message alone, of an answer that the client doesn't see."""
        text, is_message = "", False
        for delta in [delta async for deltas in self.deltas(chunks) for delta in deltas]:
            if isinstance(delta, Open):
                is_message = delta.kind == "message"
            elif isinstance(delta, Append) and is_message:
                text += delta.text
        return text.strip()
