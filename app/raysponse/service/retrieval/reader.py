"""Runs a job of `media/documents.py` in a process of its own, under limits on time and memory."""

import asyncio
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import AsyncIterable
from contextlib import suppress
from typing import TypeVar
from weakref import WeakValueDictionary

from raysponse.core.errors import unavailable
from raysponse.core.logs import logger
from raysponse.media import documents
from raysponse.media.documents import BadDocument, Job

MEMORY_BYTES = 2 << 30
PROCESSES = 2  # Of one reader. A tenant has one at a time.
WAIT_FACTOR = 5  # The limit is on processor time. By the clock, a busy machine gets this many times as long.
CRASHES = (-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGBUS, -signal.SIGILL, -signal.SIGTRAP)
ENVIRONMENT = {"MALLOC_ARENA_MAX": "1", "OPENBLAS_NUM_THREADS": "1"}  # Each thread reserves address space.
INHERITED = ("PATH", "HOME", "LD_LIBRARY_PATH", "TMPDIR")  # The rest may hold the server's secrets.

T = TypeVar("T")


class DocumentReader:
    def __init__(self, cpu_s: int) -> None:
        self.cpu_s = cpu_s
        self._processes = asyncio.Semaphore(PROCESSES)
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def run(self, job: Job[T], document: bytes | AsyncIterable[bytes], tenant: str) -> T:
        """Raises BadDocument where the document is to blame."""
        async with self._turns.setdefault(tenant, asyncio.Lock()), self._processes:
            process = await _start()
            try:
                async with asyncio.timeout(WAIT_FACTOR * self.cpu_s):
                    answer = await self._exchange(process, job, document)
            except TimeoutError:
                raise unavailable("The server is too busy to read a document. Try again.") from None
            finally:
                with suppress(ProcessLookupError):
                    process.kill()
        if process.returncode == -signal.SIGXCPU:
            raise BadDocument(f"Reading it takes more than {self.cpu_s} seconds")
        if process.returncode in CRASHES:
            raise BadDocument("Reading it takes too much memory, or crashes the parser")
        if process.returncode:
            logger.error("The process that reads documents ended with the status %s.", process.returncode)
            raise unavailable("The process that reads documents was lost. Try again.")
        result: T | BadDocument = await asyncio.to_thread(pickle.loads, answer)
        if isinstance(result, BadDocument):
            raise result
        return result

    async def _exchange(
        self, process: asyncio.subprocess.Process, job: Job[object], document: bytes | AsyncIterable[bytes]
    ) -> bytes:
        assert process.stdin and process.stdout
        with suppress(ConnectionError):  # Its status will say why it has gone.
            process.stdin.write(pickle.dumps((self.cpu_s, MEMORY_BYTES, job)))
            if isinstance(document, bytes):
                process.stdin.write(document)
            else:
                async for block in document:
                    process.stdin.write(block)
                    await process.stdin.drain()
        process.stdin.close()
        answer = await process.stdout.read()
        await process.wait()
        return answer


async def _start() -> asyncio.subprocess.Process:
    environment = {name: os.environ[name] for name in INHERITED if name in os.environ} | ENVIRONMENT
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-c", f"from {documents.__name__} import serve; serve()"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # A parser's complaints may quote the document.
        env=environment | {"PYTHONPATH": os.pathsep.join(sys.path)},  # Ray extends the path at run time.
        start_new_session=True,  # Ctrl-C is for the parent, which may still have requests to finish.
    )
