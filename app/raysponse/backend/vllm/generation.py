"""One job on vLLM, which takes one request unless vLLM draws a token that the job's constraint rules out."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from raysponse.backend.vllm.request import Parameters, Prompt, VllmToken, own_sampler_parameters, reading_parameters
from raysponse.backend.vllm.sampling import lark_of, only, sampler_parameters, seed_of
from raysponse.core.errors import ReplicaLost
from raysponse.core.job import Chunk
from raysponse.engine.constraints import GrammarPool, Lane
from raysponse.engine.output import OutputState

if TYPE_CHECKING:
    from raysponse.backend.vllm.client import Client


class Generation:
    """Checks each of vLLM's tokens against the job's mask.

    vLLM can start a grammar only at its beginning, and knows nothing of a reasoning budget. So after a failover or a
    prefill, and at a budget's limit, it may draw a token that the mask rules out. That token is dropped with its
    request, another request draws one token under the mask, and a third goes on from there. They find their prompts
    in vLLM's cache.
    """

    def __init__(self, client: "Client", prompt: Prompt, output: OutputState, grammars: GrammarPool) -> None:
        self._client = client
        self._prompt = prompt
        self._output = output
        self._job = output.job
        self._grammars = grammars

    async def chunks(self) -> AsyncGenerator[Chunk, None]:
        """Up to one with a finish."""
        if len(self._output.tokens) == self._client.context_tokens:
            yield await self._score_full_context()
            return
        has_begun = self._job.resumed or self._job.constraints.prefill
        grammar = None if has_begun or self._client.has_own_sampler else self._job.constraints.grammar
        while True:
            async with aclosing(self._request(self._free_parameters(grammar))) as tokens:
                async for token in tokens:
                    self._note(token)
                    if not self._allows(token):
                        break
                    chunk = await self._append(token)
                    yield chunk
                    if chunk.finish:
                        return
                else:
                    if not grammar:  # vLLM gives up on a grammar that fails, and we can go on without it.
                        raise ReplicaLost("vLLM ended a request early.")
            grammar = None
            chunk = await self._append(await self._draw_under_mask())
            yield chunk
            if chunk.finish:
                return

    def _free_parameters(self, grammar: str | None) -> Parameters:
        parameters = reading_parameters(self._job, max(1, self._output.room), bool(self._output.unscored))
        if self._client.has_own_sampler:
            return parameters | own_sampler_parameters(self._job)
        if grammar:
            parameters["structured_outputs"] = {"grammar": lark_of(grammar, self._job.end_tokens)}
        return parameters | sampler_parameters(self._job) | {"seed": self._seed("free")}

    async def _draw_under_mask(self) -> VllmToken:
        bits = np.unpackbits(np.frombuffer(self._output.mask or b"", np.uint8), bitorder="little")
        allowed = np.flatnonzero(bits[: self._client.vocabulary_size]).tolist() or sorted(self._job.end_tokens)
        parameters = reading_parameters(self._job, 1, bool(self._output.unscored)) | sampler_parameters(self._job)
        token = await self._one_token(self._request(parameters | only(allowed) | {"seed": self._seed("masked")}))
        if token.sampled.token not in allowed:
            raise RuntimeError("vLLM drew a token that it was told not to.")
        self._note(token)
        return token

    async def _score_full_context(self) -> Chunk:
        """vLLM refuses a prompt that fills the context, so it is made to write the last token, and so scores that."""
        *others, last = self._output.tokens
        job = replace(self._job, top_logprobs=self._job.top_logprobs or 0)
        parameters = reading_parameters(job, 1, job.scores_prompt) | only([last]) | {"temperature": 0}
        token = await self._one_token(self._client.tokens(job, self._prompt | {"prompt_token_ids": others}, parameters))
        assert token.sampled.logprobs
        self._note(token._replace(prompt_logprobs=[*token.prompt_logprobs, token.sampled.logprobs]))
        return await self._append(token)

    def _request(self, parameters: Parameters) -> AsyncGenerator[VllmToken, None]:
        prompt = self._prompt | {"prompt_token_ids": list(self._output.tokens)}
        return self._client.tokens(self._job, prompt, parameters)

    async def _one_token(self, tokens: AsyncGenerator[VllmToken, None]) -> VllmToken:
        async with aclosing(tokens):
            drawn = [token async for token in tokens]
        if not drawn:
            raise ReplicaLost("vLLM ended a request early.")
        return drawn[0]

    def _seed(self, purpose: str) -> int:
        """Where noise starts again with each request, one seed for all would favour the same tokens each time."""
        written = len(self._output.tokens) - len(self._job.prompt)
        return seed_of(self._job, "" if self._client.keys_noise_on_position else f"{purpose} {written}")

    def _allows(self, token: VllmToken) -> bool:
        mask = self._output.mask
        if mask is None or self._client.has_own_sampler or not self._job.max_tokens:
            return True
        index, bit = divmod(token.sampled.token, 8)
        return index < len(mask) and bool(mask[index] >> bit & 1)

    def _note(self, token: VllmToken) -> None:
        """Keeps what the job's first request says of the prompt."""
        output = self._output
        if output.cached_tokens is None:
            output.cached_tokens = min(token.cached_tokens, len(self._job.prompt))
        if output.unscored:
            output.add_prompt_logprobs(token.prompt_logprobs[: output.unscored])

    async def _append(self, token: VllmToken) -> Chunk:
        output = self._output
        if output.grammar is None:
            return output.append(token.sampled)
        work = partial(output.append, token.sampled)
        return await asyncio.wrap_future(self._grammars.submit(self._job.tenant, Lane.of(output.grammar), work))
