"""Sizes the cache's tiers for a runner, and names its pages in a folder."""

import asyncio
import hashlib
from pathlib import Path

from tokenizers import Tokenizer

from raysponse.core.engine_options import EngineOptions
from raysponse.core.free_memory import free_host_memory
from raysponse.core.job import Job
from raysponse.core.logs import logger
from raysponse.engine.cache.folder import PageFolder
from raysponse.engine.cache.manager import SNAPSHOT_BLOCKS
from raysponse.engine.cache.tiers import PageKey, Tiers
from raysponse.engine.engine import Engine
from raysponse.engine.interface import PageContent, PageKind, Runner

GIB = 1 << 30
HOST_SHARE = 0.25  # Of the free memory, at most, unless a size is given.
PROBE_BLOCKS = SNAPSHOT_BLOCKS + 2  # Enough for a page of every kind.


async def open_tiers(runner: Runner, tokenizer: Tokenizer, options: EngineOptions, weights_id: str) -> Tiers | None:
    """Call it before the runner's own engine starts. `weights_id` changes whenever the model's files do."""
    if not (runner.pages and runner.capacity.shares_blocks):
        if options.host_cache_gib or options.cache_folder:
            logger.warning("This model's path reuses no prefixes, so host_cache_gib and cache_folder have no effect.")
        return None
    host_bytes = _host_bytes(runner, options)
    if not options.cache_folder:
        return Tiers(runner.pages, host_bytes) if host_bytes else None
    identity = weights_id.encode() + await _probe(runner, tokenizer)
    limit_bytes = int(options.cache_folder_gib * GIB)
    folder = await asyncio.to_thread(PageFolder, Path(options.cache_folder), limit_bytes, identity)
    return Tiers(runner.pages, host_bytes, folder)


def _host_bytes(runner: Runner, options: EngineOptions) -> int:
    if options.host_cache_gib is not None:
        return int(options.host_cache_gib * GIB)
    if options.device != "cuda" and not options.cache_folder:
        return 0  # A CPU's cache is in host memory already.
    capacity = runner.capacity
    counts = {
        PageKind.BLOCK: capacity.block_count,
        PageKind.WINDOW_BLOCK: capacity.window_block_count,
        PageKind.STATE: capacity.state_count,
    }
    device_bytes = sum(pages.page_bytes * counts[kind] for kind, pages in runner.pages.items())
    return min(device_bytes, int(free_host_memory() * HOST_SHARE * options.host_share))


class _Recorder:
    """A folder that finds nothing, and remembers a digest of what it is given."""

    def __init__(self) -> None:
        self.digests: set[bytes] = set()

    def touch(self, key: PageKey) -> bool:
        return False

    def get(self, key: PageKey) -> PageContent | None:
        return None

    def put(self, key: PageKey, content: PageContent) -> None:
        self.digests.add(hashlib.sha256(content.data).digest())


async def _probe(runner: Runner, tokenizer: Tokenizer) -> bytes:
    """A digest of the pages that a fixed prompt leaves.

    Their bytes depend on the precision, the kernels and the layout. Replicas share files only where all of that agrees.
    """
    capacity = runner.capacity
    length = min(PROBE_BLOCKS * capacity.block_size, capacity.context_tokens - 1)
    prompt = [position % runner.vocabulary_size for position in range(length)]
    recorder = _Recorder()
    engine = Engine(runner, tokenizer, max_sequences=1, speculate=False, tiers=Tiers(runner.pages, 0, recorder))
    try:
        async for _ in engine.generate(Job(prompt, max_tokens=1, is_stored=True)):
            pass
    finally:
        engine.close()
    return hashlib.sha256(b"".join(sorted(recorder.digests))).digest()
