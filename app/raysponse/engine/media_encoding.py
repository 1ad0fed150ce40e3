"""A job's media on their way into the batch: their tokens join the prompt, and they are encoded beside the steps."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from raysponse.core.errors import ApiError, context_exceeded
from raysponse.core.job import Job, Medium
from raysponse.engine.interface import MediaStep, PlacedMedium


class MediaEncoder:
    """Runs a model's processor and its encoder, off the engine's thread.

    Each has one thread, which bounds its memory. A medium that was seen before waits for neither.
    """

    def __init__(self, step: MediaStep | None, context_tokens: int) -> None:
        self._step = step
        self._context_tokens = context_tokens
        self._processor = ThreadPoolExecutor(1, "processor")
        self._encoder = ThreadPoolExecutor(1, "encoder")

    def close(self) -> None:
        self._processor.shutdown(cancel_futures=True)
        self._encoder.shutdown(cancel_futures=True)

    async def expand(self, job: Job) -> tuple[Job, tuple[PlacedMedium, ...]]:
        """The job with each placeholder replaced by its medium's tokens, and where those lie."""
        if not job.media:
            return job, ()
        prompt: list[int] = []
        media = []
        taken = 0  # Of the job's own prompt.
        for medium in job.media:
            step = self._step_for(job, medium)
            tokens, encoded = await asyncio.to_thread(step.recall, job.tenant, medium)
            if tokens is None:
                tokens = await asyncio.wrap_future(self._processor.submit(step.expand, job.tenant, medium))
            prompt += job.prompt[taken : medium.position]
            media.append(PlacedMedium(medium, len(prompt), len(prompt) + len(tokens), step.is_batched, encoded))
            prompt += tokens
            taken = medium.position + 1
            least_length = len(prompt) + len(job.prompt) - taken
            if least_length >= self._context_tokens:
                error = context_exceeded(least_length, self._context_tokens)
                raise ApiError(error.message, medium.param, error.code)
        return replace(job, prompt=prompt + job.prompt[taken:]), tuple(media)

    async def encode(self, tenant: str, media: tuple[PlacedMedium, ...], cached_tokens: int) -> None:
        """Encodes those past the cached prefix. If that is gone by their turn, the step itself encodes the rest."""
        assert self._step
        needed = [placed for placed in media if placed.encoded is None and placed.end > cached_tokens]
        groups = [[placed] for placed in needed] if self._step.is_batched else [needed]
        for group in groups:
            await asyncio.wrap_future(self._encoder.submit(self._step.encode, tenant, group))

    def _step_for(self, job: Job, medium: Medium) -> MediaStep:
        if self._step is None:
            raise ApiError(f"This model takes no {medium.kind} input.", medium.param)
        if medium.position >= len(job.prompt) - 1:  # The last position may run as a decode, which reads no media.
            raise ApiError(f"The prompt can't end with this {medium.kind}.", medium.param)
        return self._step
