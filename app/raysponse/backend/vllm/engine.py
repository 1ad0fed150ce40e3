"""The Job and Chunk protocol over vLLM's tokens."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import TYPE_CHECKING

from tokenizers import Tokenizer

from raysponse.backend.vllm.generation import Generation
from raysponse.backend.vllm.request import check_supported, text_prompt
from raysponse.core.errors import ApiError, ReplicaLost, server_error
from raysponse.core.job import Accepted, Chunk, Job
from raysponse.core.logs import log_failure
from raysponse.engine.constraints import ConstraintFactory, GrammarPool, MaskDeadline
from raysponse.engine.interface import EngineStats
from raysponse.engine.mailbox import Mailbox
from raysponse.engine.output import OutputState, check_job

if TYPE_CHECKING:
    from raysponse.backend.vllm.client import Client

# No sequence can sit out one of vLLM's steps, so its batch waits for every mask. A slow grammar has to fail sooner.
MASK_DEADLINE = MaskDeadline(longest_s=0.5, sustained_s=0.02)


class VllmEngine:
    """Generates on vLLM, and reads the tokens as the native engine does.

    Each job's constraint runs here too, since vLLM can't say that a grammar has ended or failed.
    """

    def __init__(self, client: "Client", tokenizer: Tokenizer) -> None:
        self._client = client
        self._tokenizer = tokenizer
        self._constraints = ConstraintFactory(tokenizer, MASK_DEADLINE)
        self._grammars = GrammarPool()
        self._relays: set[asyncio.Task[None]] = set()
        self._busy_since = 0.0
        self.context_tokens = client.context_tokens

    @property
    def stats(self) -> EngineStats:
        return self._client.stats

    def is_healthy(self, stuck_after_s: float) -> bool:
        silence_s = time.monotonic() - max(self._busy_since, self._client.stepped_at) if self._relays else 0
        return self._client.is_alive and silence_s <= stuck_after_s

    def close(self) -> None:
        self._client.close()
        self._grammars.close()

    async def generate(self, job: Job) -> AsyncGenerator[Accepted | Chunk, None]:
        """Accepted, and then chunks up to one with a finish. Closing it ends the work."""
        check_supported(job, self._client.has_own_sampler)
        check_job(job, self._client.vocabulary_size)
        prompt = await self._client.prompt_with_images(job) if job.media else text_prompt(job)
        job = replace(job, prompt=prompt["prompt_token_ids"], media=())
        constraint = await self._constraints.start_in(self._grammars, job)
        output = OutputState(job, self._tokenizer, self.context_tokens, constraint)
        mailbox = Mailbox()
        if not self._relays:
            self._busy_since = time.monotonic()
        generation = Generation(self._client, prompt, output, self._grammars)
        relay = asyncio.create_task(self._relay(generation, mailbox))
        self._relays.add(relay)
        relay.add_done_callback(self._relays.discard)
        try:
            yield Accepted(len(job.prompt))
            async with aclosing(mailbox.stream(self._relays)) as chunks:
                async for chunk in chunks:
                    yield chunk
        finally:
            if not mailbox.has_ended:  # Else it ends by itself, and may be in the middle of telling vLLM so.
                relay.cancel()

    async def _relay(self, generation: Generation, mailbox: Mailbox) -> None:
        """A task of its own, so that a stop string ends the work however slow the reader is."""
        try:
            async with aclosing(generation.chunks()) as chunks:
                async for chunk in chunks:
                    mailbox.put(chunk)
        except (ApiError, ReplicaLost) as error:
            mailbox.put(error)
        except Exception as error:
            log_failure("vLLM failed a request", error)
            mailbox.put(server_error())
