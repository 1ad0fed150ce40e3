"""The hand-over of one job's chunks to its reader, on the reader's event loop."""

import asyncio
from collections.abc import AsyncGenerator, Sized

from raysponse.core.job import Chunk

# A chunk costs milliseconds of CPU on its way through Ray, so the more streams there are, the more each one merges.
LINGER_PER_STREAM_S = 0.015
MIN_LINGER_S = 0.05
MAX_LINGER_S = 0.25


class Mailbox:
    """Holds what a job has written and its reader has not taken.

    Chunks merge while the reader is behind, so a slow reader costs one chunk and never slows the batch.
    """

    def __init__(self) -> None:
        self._chunk: Chunk | None = None
        self._error: Exception | None = None
        self._filled = asyncio.Event()
        self._due = asyncio.Event()
        self.has_ended = False  # Whether the job's finish or its failure has been put.

    def put(self, output: Chunk | Exception) -> None:
        if isinstance(output, Exception):
            self._error = output
            self._filled.set()
        elif self._chunk:
            self._chunk.absorb(output)
        else:
            self._chunk = output
            self._filled.set()
        if isinstance(output, Exception) or output.finish:
            self.has_ended = True
            self._due.set()

    async def stream(self, streams: Sized) -> AsyncGenerator[Chunk, None]:
        """The chunks up to the finish, or a failure raised after them. `streams` are all that the engine serves."""
        has_text = False  # The first words leave at once.
        while True:
            if has_text:
                await self._linger(min(max(MIN_LINGER_S, LINGER_PER_STREAM_S * len(streams)), MAX_LINGER_S))
            chunk = await self._take()
            yield chunk
            if chunk.finish:
                return
            has_text = has_text or any(piece.text.strip() for piece in chunk.pieces)

    async def _linger(self, seconds: float) -> None:
        """Lets tokens gather, unless the job ends sooner."""
        if self.has_ended:
            return
        self._due.clear()
        timer = asyncio.get_running_loop().call_later(seconds, self._due.set)
        try:
            await self._due.wait()
        finally:
            timer.cancel()

    async def _take(self) -> Chunk:
        await self._filled.wait()
        chunk = self._chunk
        self._chunk = None
        if not self._error:
            self._filled.clear()
        elif not chunk:
            raise self._error
        assert chunk
        return chunk
