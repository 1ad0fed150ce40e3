"""A job's media on their way into the batch: their tokens join the prompt, and they are encoded beside the steps."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from raysponse.core.errors import ApiError, context_exceeded
from raysponse.core.job import Job
from raysponse.engine.interface import MediaStep, Placed


class MediaIntake:
    """Each stage has one thread, which bounds its memory. A medium that was seen before waits for neither."""

    def __init__(self, step: MediaStep | None, context_tokens: int) -> None:
        self._step, self._context_tokens = step, context_tokens
        self._processor, self._encoder = ThreadPoolExecutor(1, "processor"), ThreadPoolExecutor(1, "encoder")

    def close(self) -> None:
        for pool in self._processor, self._encoder:
            pool.shutdown(cancel_futures=True)

    async def expand(self, job: Job) -> tuple[Job, tuple[Placed, ...]]:
        """The job with each placeholder replaced by its medium's tokens, and where those lie."""
        prompt: list[int] = []
        media, taken = [], 0
        for medium in job.media:
            if not (step := self._step):
                raise ApiError(f"This model takes no {medium.kind} input.", medium.param)
            if medium.position >= len(job.prompt) - 1:  # The last position may run as a decode, which reads no media.
                raise ApiError(f"The prompt can't end with this {medium.kind}.", medium.param)
            tokens, encoded = await asyncio.to_thread(step.recall, job.tenant, medium)
            if tokens is None:
                tokens = await asyncio.wrap_future(self._processor.submit(step.expand, job.tenant, medium))
            prompt += job.prompt[taken : medium.position]
            media.append(Placed(medium, len(prompt), len(prompt) + len(tokens), step.is_batched, encoded))
            prompt += tokens
            taken = medium.position + 1
            if (least := len(prompt) + len(job.prompt) - taken) >= self._context_tokens:
                error = context_exceeded(least, self._context_tokens)
                raise ApiError(error.message, medium.param, error.code)
        return replace(job, prompt=prompt + job.prompt[taken:]), tuple(media)

    async def encode(self, tenant: str, media: tuple[Placed, ...], cached_tokens: int) -> None:
        """Passes over those in the cached prefix. If that is gone by their turn, the step itself encodes them."""
        assert self._step
        needed = [one for one in media if one.encoded is None and one.end > cached_tokens]
        for group in [[one] for one in needed] if self._step.is_batched else [needed]:
            await asyncio.wrap_future(self._encoder.submit(self._step.encode, tenant, group))
