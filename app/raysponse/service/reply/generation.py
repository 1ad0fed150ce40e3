"""Runs one job and parses its output. A reply has one generation, or more where it compacts or calls tools."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from pydantic import TypeAdapter

from raysponse.core.deltas import Append, Delta, Open
from raysponse.core.errors import unavailable
from raysponse.core.job import Accepted, Chunk, Finish, Job, Piece
from raysponse.formats.parser.continuation import Continuation
from raysponse.service.models.parser_client import ParserClient
from raysponse.service.output.events import Interruption, TokenLogprob, Usage
from raysponse.service.output.logprob_alignment import LogprobAligner
from raysponse.service.planning.plan import Plan
from raysponse.service.reply.cancellation import Cancellation
from raysponse.service.reply.journaled_planner import replay_model_change
from raysponse.service.state.journal import Journal

Send = Callable[[Job], AsyncGenerator[Accepted | Chunk, None]]

JOB = TypeAdapter(Job)
CHUNK = TypeAdapter(Chunk)


class Generation:
    def __init__(
        self, plan: Plan, send: Send, parser: ParserClient, cancellation: Cancellation[Interruption], journal: Journal
    ) -> None:
        self.usage = Usage()
        self.finish: Finish | None = None
        self.stop_string: str | None = None
        self.prompt_logprobs: tuple[TokenLogprob, ...] = ()
        self.aligner = None if plan.job.top_logprobs is None else LogprobAligner(plan.model.grammars.token_bytes)
        self.plan = plan
        self._job = plan.job
        self._send = send
        self._parser = parser
        self._cancellation = cancellation
        self._journal = journal
        self._state = plan.start_parser()
        self._has_output = False

    async def deltas(self) -> AsyncGenerator[list[Delta], None]:
        """An empty list when a replica takes the job, and then one for each chunk. `finish` is set before the last."""
        while self._journal.is_replaying and not self.finish:
            yield self._replay()
            await asyncio.sleep(0)  # A long replay must not stall other streams.
        if self.finish:
            return
        async with aclosing(self._send(self._job)) as messages:
            while not self.finish:
                message = await self._cancellation.wait_for(partial(anext, messages))
                if isinstance(message, Accepted):
                    self._accept(message)
                    yield []
                else:
                    yield await self._parse(message or Chunk(finish="length"))

    async def text(self) -> str:
        """The message alone, of an answer that the client doesn't see."""
        text = ""
        is_message = False
        for delta in [delta async for deltas in self.deltas() for delta in deltas]:
            if isinstance(delta, Open):
                is_message = delta.kind == "message"
            elif isinstance(delta, Append) and is_message:
                text += delta.text
        return text.strip()

    def _accept(self, accepted: Accepted) -> None:
        self.usage.input_tokens = accepted.prompt_tokens
        if self._journal.is_durable and not self._has_output:
            job = replace(self._job, media=(), revision=accepted.revision)  # Its media are in the stored request.
            self._journal.record("job", [JOB.dump_python(job, mode="json"), accepted.prompt_tokens])

    async def _parse(self, chunk: Chunk) -> list[Delta]:
        opening = self._parse_prefill()
        self._state, deltas = await self._parser.advance(self._state, chunk.pieces, chunk.finish)
        self._count(chunk)
        if self._journal.is_durable:
            self._journal.record("chunk", CHUNK.dump_python(chunk, mode="json", exclude_defaults=True))
        return opening + deltas

    def _replay(self) -> list[Delta]:
        replay_model_change(self._journal, self.plan.model)
        recorded = self._journal.replay("job")
        if recorded:  # It stands, whatever a change of defaults or of the date has since done to the plan.
            job, self.usage.input_tokens = recorded
            self._job = replace(JOB.validate_python(job), media=self.plan.job.media)
            return []
        recorded = self._journal.replay("chunk")
        if recorded is None or self._job.fingerprint != self.plan.job.fingerprint:
            raise unavailable("The model was replaced while it wrote this reply.")
        chunk = CHUNK.validate_python(recorded)
        deltas = self._parse_prefill() + self._state.feed(chunk.pieces, chunk.finish)
        self._count(chunk)
        if chunk.pieces:
            tokens = (piece.token for piece in chunk.pieces if piece.token is not None)
            self._job = replace(self._job, resumed=(*self._job.resumed, *tokens), mu=chunk.pieces[-1].mu)
        return deltas

    def _parse_prefill(self) -> list[Delta]:
        """The prefill goes before the first chunk, as if the model had written it."""
        prefill = self.plan.prompt.prefill
        if self._has_output or not prefill:
            return []
        if not self.plan.turn.repeats_prefill:
            continuation = Continuation(self._state)
            self._state = continuation
            return continuation.begin(prefill)
        if self.aligner:
            self.aligner.add([Piece(prefill)])
        return self._state.feed([Piece(prefill)], None)

    def _count(self, chunk: Chunk) -> None:
        if not self._has_output:  # A later replica's count says nothing of what the prompt cost.
            self.usage.cached_tokens = min(chunk.cached_tokens, self.usage.input_tokens)
            if self.aligner and self.plan.turn.scores_prompt:
                self.prompt_logprobs = self.aligner.of_prompt(self._job.prompt, chunk.prompt_logprobs)
        self._has_output = True
        if self.aligner:
            self.aligner.add(chunk.pieces)
        self.usage.output_tokens += len(chunk.pieces)
        self.usage.reasoning_tokens = self._state.reasoning_tokens
        self.finish = chunk.finish
        self.stop_string = chunk.stop_string
