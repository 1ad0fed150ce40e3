"""The Job and Chunk protocol over vLLM's tokens."""

import asyncio
import itertools
import time
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from typing import TYPE_CHECKING

from tokenizers import Tokenizer

from raysponse.backend.vllm.request import check
from raysponse.core.errors import ApiError, ReplicaLost, server_error
from raysponse.core.job import Accepted, Chunk, Job
from raysponse.core.logs import log_failure
from raysponse.engine.constraints import ConstraintFactory
from raysponse.engine.engine import LINGER_PER_STREAM_S, MAX_LINGER_S, MIN_LINGER_S
from raysponse.engine.interface import Capacity, EngineStats
from raysponse.engine.mailbox import Mailbox
from raysponse.engine.sequence import Sequence

if TYPE_CHECKING:
    from raysponse.backend.vllm.client import Client


class VllmEngine:
    """A worker can't say that a grammar has ended or failed, so each job's guide runs here a second time."""

    def __init__(self, client: "Client", tokenizer: Tokenizer) -> None:
        self._client, self._tokenizer = client, tokenizer
        self.context_tokens = client.context_tokens
        self._capacity = Capacity(1, 0, 0, client.context_tokens)  # The blocks and the steps are vLLM's.
        self._guides = ConstraintFactory(tokenizer)
        self._compiler = ThreadPoolExecutor(1, "grammars")
        self._keys = itertools.count()
        self._relays: set[asyncio.Task[None]] = set()
        self._busy_since = 0.0

    @property
    def load(self) -> EngineStats:
        return self._client.load

    def is_healthy(self, stuck_after_s: float) -> bool:
        silence_s = time.monotonic() - max(self._busy_since, self._client.stepped_at) if self._relays else 0
        return self._client.is_alive and silence_s <= stuck_after_s

    def close(self) -> None:
        self._client.close()
        self._compiler.shutdown(cancel_futures=True)

    async def generate(self, job: Job) -> AsyncGenerator[Accepted | Chunk, None]:
        check(job)
        if job.constraints.grammar or job.resumed:
            guide = await asyncio.get_running_loop().run_in_executor(self._compiler, self._guides.start, job)
        else:
            guide = self._guides.start(job)
        sequence, mailbox = Sequence(next(self._keys), job, self._tokenizer, self._capacity, guide), Mailbox()
        if not self._relays:
            self._busy_since = time.monotonic()
        self._relays.add(relay := asyncio.create_task(self._relay(sequence, mailbox)))
        relay.add_done_callback(self._relays.discard)
        try:
            chunk = Chunk()
            yield Accepted(len(job.prompt))
            has_spoken = False  # The first words leave at once.
            while not chunk.finish:
                yield (chunk := await mailbox.take(self._linger_s() if has_spoken else 0))
                has_spoken = has_spoken or any(piece.text.strip() for piece in chunk.pieces)
        finally:
            if not chunk.finish:  # Else it ends by itself, and may be in the middle of telling vLLM so.
                relay.cancel()

    async def _relay(self, sequence: Sequence, mailbox: Mailbox) -> None:
        """A task of its own, so that a stop string ends the work however slow the reader is."""
        try:
            async with aclosing(self._client.tokens(sequence.key, sequence.job, sequence.room)) as tokens:
                async for sampled, sequence.cached_tokens in tokens:
                    mailbox.put(chunk := sequence.extend(sampled))
                    if chunk.finish:
                        return
            raise ReplicaLost("vLLM ended a request early.")
        except (ApiError, ReplicaLost) as error:
            mailbox.put(error)
        except Exception as error:
            log_failure("vLLM failed a request", error)
            mailbox.put(server_error())

    def _linger_s(self) -> float:
        return min(max(MIN_LINGER_S, LINGER_PER_STREAM_S * len(self._relays)), MAX_LINGER_S)
