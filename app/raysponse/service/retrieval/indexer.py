"""Gives attached files their chunks. Every ingress does it, and one takes over the file of another that has died."""

import asyncio
import random
from collections import Counter
from collections.abc import Sequence
from contextlib import aclosing, suppress
from functools import lru_cache

from raysponse.core.encoding import Floats
from raysponse.core.errors import ApiError
from raysponse.core.logs import log_failure
from raysponse.media.documents import BadDocument, ReadChunks, ReadText, UnsupportedDocument, is_html, needs_parser
from raysponse.service.models.embedder import Encoder, Encoders
from raysponse.service.retrieval.files import File, Files
from raysponse.service.retrieval.index import terms_of
from raysponse.service.retrieval.reader import DocumentReader
from raysponse.service.retrieval.search import check_fingerprint
from raysponse.store.database import Database
from raysponse.store.retrieval import chunks, indexing
from raysponse.store.retrieval.chunks import Chunk
from raysponse.store.retrieval.indexing import Lease, LeaseLost

WORKERS = 4
WORKERS_PER_TENANT = 2  # A large file takes many minutes.
POLL_S = 2.0
LEASE_S = 15.0
BUSY_S = 1.0
MAX_ATTEMPTS = 8
CPU_S = 300
AUTO_TOKENS = 800
MAX_STORE_CHUNKS = 500_000  # A search holds a store's vectors in memory.
BATCH_CHUNKS = 64  # Queries wait behind a batch at the embedder.
SMALL_TEXT_BYTES = 8 << 10  # The splitter holds the GIL, so only this much is split without a process.

_splitter = lru_cache(4)(ReadChunks.splitter)


class Indexer:
    def __init__(self, database: Database, files: Files, encoders: Encoders) -> None:
        self._database = database
        self._files = files
        self._encoders = encoders
        self._reader = DocumentReader(CPU_S)
        self._has_work = asyncio.Event()
        self._workers: Counter[str] = Counter()  # That are busy, by tenant.

    def wake(self) -> None:
        self._has_work.set()

    async def run(self) -> None:
        """Runs until it is cancelled."""
        await asyncio.gather(*(self._work() for _ in range(WORKERS)))

    async def _work(self) -> None:
        while True:
            self._has_work.clear()
            try:
                while await self._index_next():
                    pass
            except ApiError:
                pass  # The store has failed, which has been logged.
            except Exception as error:
                log_failure("Indexing failed", error)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_work.wait(), POLL_S)

    async def _index_next(self) -> bool:
        """The tenant is drawn at random, so that nobody waits for another's backlog."""
        embedders = self._encoders.names("embed")
        due = await self._database.read(indexing.next_due, embedders) if embedders else {}
        tenants = [tenant for tenant in due if self._workers[tenant] < WORKERS_PER_TENANT]
        if not tenants:
            return False
        tenant = random.choice(tenants)
        self._workers[tenant] += 1
        try:
            lease = await self._database.write(indexing.take, due[tenant], LEASE_S)
            if lease:
                await self._hold(lease)
        finally:
            self._workers -= Counter([tenant])
        return True

    async def _hold(self, lease: Lease) -> None:
        """Works on an entry for as long as its lease can be renewed."""
        work = asyncio.ensure_future(self._attempt(lease))
        try:
            while not (await asyncio.wait([work], timeout=LEASE_S / 3))[0]:
                if not await self._database.write(indexing.renew, lease, LEASE_S):
                    return
            work.result()
        finally:
            work.cancel()

    async def _attempt(self, lease: Lease) -> None:
        """A failure that may pass leaves the entry to be taken again when its lease lapses."""
        try:
            if lease.epoch > MAX_ATTEMPTS:
                raise ApiError(f"Indexing it was interrupted {MAX_ATTEMPTS} times. Attach it again.")
            await self._index(lease)
        except LeaseLost:
            pass
        except BadDocument as error:
            code = "unsupported_file" if isinstance(error, UnsupportedDocument) else "invalid_file"
            await self._database.write(indexing.fail, lease, code, f"{error}.")
        except ApiError as error:
            if error.status < 500 or not error.should_retry or lease.epoch == MAX_ATTEMPTS:
                await self._database.write(indexing.fail, lease, "server_error", error.message)

    async def _index(self, lease: Lease) -> None:
        database = self._database
        embedder = await self._encoders.embedder(lease.embedder)
        max_tokens, overlap_tokens = _chunk_sizes(lease, embedder)
        file = await self._files.get(lease.tenant, lease.file_id)
        job = ReadChunks(file.filename, embedder.info.tokenizer, max_tokens, overlap_tokens)
        texts = await self._split(file, job, lease.tenant)
        if not texts:
            raise BadDocument("It has no text")
        if len(texts) + await database.read(indexing.chunk_count, lease.store_id) > MAX_STORE_CHUNKS:
            raise BadDocument(f"Its {len(texts):,} chunks would take the store past its limit of {MAX_STORE_CHUNKS:,}")
        if lease.epoch > 1:
            await chunks.erase_attempt(database, lease.is_held)
        for first in range(0, len(texts), BATCH_CHUNKS):
            batch = texts[first : first + BATCH_CHUNKS]
            vectors = await _embed(embedder, batch, lease.tenant)
            if first == 0:  # Only vectors bind a store to a model, and only they show that the replicas still have it.
                settled = await database.write(indexing.settle_fingerprint, lease.store_id, embedder.fingerprint)
                check_fingerprint(embedder, settled)
            made = await asyncio.to_thread(_as_chunks, first, batch, vectors)
            if not await database.write(indexing.add_chunks, lease, made):
                raise LeaseLost
        used = {"max_chunk_size_tokens": max_tokens, "chunk_overlap_tokens": overlap_tokens}
        await database.write(indexing.complete, lease, used)

    async def _split(self, file: File, job: ReadChunks, tenant: str) -> list[str]:
        if file.bytes <= SMALL_TEXT_BYTES and not is_html(file.filename):
            data = await self._files.read(file)
            if not needs_parser(data):
                return await asyncio.to_thread(_split_text, job, data)
        async with aclosing(self._files.blocks(file)) as blocks:
            return await self._reader.run(job, blocks, tenant)


def _chunk_sizes(lease: Lease, embedder: Encoder) -> tuple[int, int]:
    """No chunk is longer than the embedder reads, or its end could never be found by meaning."""
    wanted = lease.chunking or {"max_chunk_size_tokens": AUTO_TOKENS, "chunk_overlap_tokens": AUTO_TOKENS // 2}
    max_tokens = min(wanted["max_chunk_size_tokens"], embedder.window)
    return max_tokens, wanted["chunk_overlap_tokens"] * max_tokens // wanted["max_chunk_size_tokens"]


def _split_text(job: ReadChunks, data: bytes) -> list[str]:
    splitter = _splitter(ReadChunks("", job.tokenizer, job.max_tokens, job.overlap_tokens))
    return splitter.chunks(ReadText(job.filename).run(data))


async def _embed(embedder: Encoder, texts: Sequence[str], tenant: str) -> Floats:
    """Unlike a request, this waits for a place in a full queue."""
    while True:
        try:
            return await embedder.embed(texts, tenant, "document")
        except ApiError as error:
            if error.status != 429:
                raise
        await asyncio.sleep(BUSY_S)


def _as_chunks(first: int, texts: Sequence[str], vectors: Floats) -> list[Chunk]:
    return [
        Chunk(position, vector.astype("<f4").tobytes(), terms_of(text).tobytes(), text)
        for position, (text, vector) in enumerate(zip(texts, vectors, strict=True), first)
    ]
