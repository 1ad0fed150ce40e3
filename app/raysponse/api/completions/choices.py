"""What chat and text completions share: several replies to one request, each encoded as a choice."""

import asyncio
import math
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from typing import TypeVar

import anyio
from fastapi import Response

from raysponse.api.completions.choices_body import ChoicesBody
from raysponse.api.transport.http import KEEP_ALIVE_COMMENT, EventStream, Frames, encode, ignored_header, json_reply
from raysponse.core.errors import ApiError
from raysponse.core.ids import new_id
from raysponse.core.limits import MAX_CHOICES_BYTES, check_bytes
from raysponse.core.request.turn import Turn
from raysponse.core.wire import JsonDict
from raysponse.service.output.events import Event, Finished, KeepAlive, Outcome
from raysponse.service.reply.reply import STREAM_START_S, Reply
from raysponse.service.service import Service

T = TypeVar("T")

DONE = b"data: [DONE]\n\n"


class ChoiceEncoder(ABC):
    """Encodes one reply. Its `index` is added for it."""

    @abstractmethod
    def chunks(self, event: Event) -> Iterator[JsonDict]:
        """What a stream says of this event."""

    @abstractmethod
    def whole(self, outcome: Outcome) -> JsonDict:
        """The choice of a request that doesn't stream. `chunks` has seen its events."""


@dataclass(frozen=True)
class ObjectNames:
    id_prefix: str
    whole: str
    chunk: str


async def answer(
    service: Service,
    body: ChoicesBody,
    turns: Sequence[Turn],
    encoder_for: Callable[[Reply], ChoiceEncoder],
    names: ObjectNames,
) -> Response:
    """Answers each turn `n` times."""

    @asynccontextmanager
    async def opened() -> AsyncIterator[Choices]:
        with body.own_errors():
            async with AsyncExitStack() as stack:
                replies = []
                for prompt_index, turn in enumerate(turns):
                    for index in range(body.n):
                        choice = replace(turn, prompt_index=prompt_index, choice=index)
                        reply = service.open(choice, STREAM_START_S if body.stream else math.inf)
                        replies.append(await stack.enter_async_context(reply))
                        _check_expansion(reply, len(turns) * body.n)
                yield Choices(body, replies, [encoder_for(reply) for reply in replies], names)

    @asynccontextmanager
    async def streamed() -> AsyncIterator[tuple[Frames, dict[str, str]]]:
        async with opened() as choices:
            yield choices.frames(), choices.headers

    if body.stream:
        return EventStream(streamed())
    async with opened() as choices:
        return json_reply(await choices.whole(), headers=choices.headers)


class Choices:
    """The replies to one request, as one object or one stream."""

    def __init__(
        self, body: ChoicesBody, replies: Sequence[Reply], encoders: Sequence[ChoiceEncoder], names: ObjectNames
    ) -> None:
        plan = replies[0].plan
        self.headers = ignored_header(sorted({body.own_name(name) for name in plan.ignored}))
        self._body = body
        self._replies = replies
        self._encoders = encoders
        self._names = names
        self._head = {"id": new_id(names.id_prefix), "created": int(time.time()), "model": plan.model.name}
        self._outcomes: dict[int, Outcome] = {}

    async def whole(self) -> JsonDict:
        async with aclosing(merge(self._replies)) as batches:
            async for events in batches:
                for index, event in events:
                    self._chunks(index, event)
        choices = [
            {"index": index, **encoder.whole(self._outcomes[index])} for index, encoder in enumerate(self._encoders)
        ]
        return {**self._head, "object": self._names.whole, "choices": choices, "usage": self._usage()}

    async def frames(self) -> Frames:
        async with aclosing(merge(self._replies)) as batches:
            async for events in batches:
                frames = []
                try:
                    for index, event in events:
                        if isinstance(event, KeepAlive):
                            frames.append(KEEP_ALIVE_COMMENT)
                        frames += [self._chunk_frame([chunk]) for chunk in self._chunks(index, event)]
                except ApiError as error:
                    yield b"".join([*frames, _frame({"error": error.wire()}), DONE])
                    return
                yield b"".join(frames)
        if self._body.stream_options.include_usage:
            yield self._chunk_frame([], self._usage())
        yield DONE

    def _chunks(self, index: int, event: Event) -> list[JsonDict]:
        """One choice that fails ends the whole request."""
        if isinstance(event, Finished):
            if event.outcome.error:
                raise event.outcome.error
            self._outcomes[index] = event.outcome
        return [{"index": index, **chunk} for chunk in self._encoders[index].chunks(event)]

    def _chunk_frame(self, choices: list[JsonDict], usage: JsonDict | None = None) -> bytes:
        counts = {"usage": usage} if self._body.stream_options.include_usage else {}
        return _frame({**self._head, "object": self._names.chunk, "choices": choices, **counts})

    def _usage(self) -> JsonDict:
        usages = [self._outcomes[index].usage for index in range(len(self._replies))]
        of_prompts = usages[:: self._body.n]  # A prompt counts once, however many choices it has.
        prompt_tokens = sum(usage.input_tokens for usage in of_prompts)
        completion_tokens = sum(usage.output_tokens for usage in usages)
        return {
            "prompt_tokens": prompt_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in of_prompts)},
            "completion_tokens": completion_tokens,
            "completion_tokens_details": {"reasoning_tokens": sum(usage.reasoning_tokens for usage in usages)},
            "total_tokens": prompt_tokens + completion_tokens,
        }


async def merge(streams: Sequence[AsyncIterable[list[T]]]) -> AsyncGenerator[list[tuple[int, T]], None]:
    """Batches of the streams' values, each with its stream's index.

    Nothing comes until all have begun, so one that fails to begin does so before any header is sent.
    """
    arrivals: asyncio.Queue[tuple[int, list[T] | Exception | None]] = asyncio.Queue(maxsize=1)

    async def read(index: int) -> None:
        try:
            async for batch in streams[index]:
                await arrivals.put((index, batch))
            await arrivals.put((index, None))
        except Exception as error:
            await arrivals.put((index, error))

    readers = [asyncio.create_task(read(index)) for index in range(len(streams))]
    silent = set(range(len(streams)))
    running = len(streams)
    held: list[tuple[int, T]] = []
    try:
        while running:
            index, arrival = await arrivals.get()
            if isinstance(arrival, Exception):
                raise arrival
            if arrival is None:
                running -= 1
            silent.discard(index)
            held += ((index, value) for value in arrival or [])
            if held and not silent:
                yield held
                held = []
    finally:
        for reader in readers:
            reader.cancel()
        with anyio.CancelScope(shield=True):  # A stream can't be closed while it is being read.
            await asyncio.wait(readers)


def _check_expansion(reply: Reply, count: int) -> None:
    """Each choice is a job of its own, with a copy of these."""
    job = reply.plan.job
    size = sum(len(medium.data) for medium in job.media) + len(job.constraints.grammar or "")
    check_bytes(size * count, MAX_CHOICES_BYTES, "n", "The media and grammars of its choices are")


def _frame(data: JsonDict) -> bytes:
    return b"data: %b\n\n" % encode(data)
