"""What chat and text completions share: several replies to one request, each translated into a choice."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import TypeVar

from fastapi import Response

from raysponse.api.completions.choices_body import ChoicesBody
from raysponse.api.transport.http import EventStream, encode, ignored_header, json_reply
from raysponse.core.errors import ApiError
from raysponse.core.ids import new_id
from raysponse.core.wire import JsonDict
from raysponse.service.output.builder import Event
from raysponse.service.planning.plan import Plan
from raysponse.service.service import Service

T = TypeVar("T")


async def merged(streams: Sequence[AsyncGenerator[list[T], None]]) -> AsyncGenerator[list[tuple[int, T]], None]:
    """Bursts of values, each with its stream's index. Closing it closes every stream.

    Nothing comes until all have begun, so one that fails to begin does so before any header is sent.
    """
    arrivals: asyncio.Queue[tuple[int, list[T] | Exception | None]] = asyncio.Queue(maxsize=1)

    async def pump(index: int) -> None:
        try:
            async with aclosing(streams[index]) as stream:
                async for burst in stream:
                    await arrivals.put((index, burst))
            await arrivals.put((index, None))
        except Exception as error:
            await arrivals.put((index, error))

    pumps = [asyncio.create_task(pump(index)) for index in range(len(streams))]
    silent, running = set(range(len(streams))), len(streams)
    held: list[tuple[int, T]] = []
    try:
        while running:
            index, arrival = await arrivals.get()
            if isinstance(arrival, Exception):
                raise arrival
            running -= arrival is None
            silent.discard(index)
            held += ((index, value) for value in arrival or [])
            if held and not silent:
                yield held
                held = []
    finally:
        for task in pumps:
            task.cancel()
        await asyncio.wait(pumps)  # Unlike gather, it lets them clean up even if we are cancelled again.


Bursts = AsyncGenerator[list[tuple[int, Event]], None]

LAST_EVENTS = ("response.completed", "response.incomplete")
KEEP_ALIVE = b": keep-alive\n\n"
DONE = b"data: [DONE]\n\n"


class Choice(ABC):
    """One reply in a protocol's words. The `index` is added for it."""

    @abstractmethod
    def pieces(self, event: Event) -> Iterator[JsonDict]:
        """What a stream says of this event."""

    @abstractmethod
    def whole(self, response: JsonDict) -> JsonDict: ...


@dataclass(frozen=True)
class Names:
    id_prefix: str
    whole: str
    chunk: str


def finish_reason(response: JsonDict) -> str:
    if response["status"] == "incomplete":
        return "length"
    return "tool_calls" if any("call_id" in item for item in response["output"]) else "stop"


def parts_of(response: JsonDict, item_type: str) -> list[JsonDict]:
    return [part for item in response["output"] if item["type"] == item_type for part in item["content"]]


async def answer(
    service: Service, body: ChoicesBody, plans: Sequence[Plan], choices: Sequence[Choice], names: Names
) -> Response:
    reply = _Reply(body, choices, names, plans[0].model.name)
    bursts = merged([service.respond(plan, streams=body.stream) for plan in plans])
    headers = ignored_header(sorted({body.own_name(name) for name in plans[0].ignored}))
    if body.stream:
        return await EventStream.open(reply.frames(bursts), headers)
    return json_reply(await reply.whole(bursts), headers=headers)


class _Reply:
    def __init__(self, body: ChoicesBody, choices: Sequence[Choice], names: Names, model: str) -> None:
        self._body, self._choices, self._names = body, choices, names
        self._head = {"id": new_id(names.id_prefix), "created": int(time.time()), "model": model}
        self._responses: dict[int, JsonDict] = {}

    async def whole(self, bursts: Bursts) -> JsonDict:
        async with aclosing(bursts):
            async for events in bursts:
                for index, event in events:
                    self._note(index, event)
        choices = [{"index": index, **one.whole(self._responses[index])} for index, one in enumerate(self._choices)]
        return {**self._head, "object": self._names.whole, "choices": choices, "usage": self._usage()}

    async def frames(self, bursts: Bursts) -> AsyncGenerator[bytes, None]:
        async with aclosing(bursts):
            async for events in bursts:
                yield b"".join(frame for index, event in events for frame in self._frames(index, event))
                try:
                    for index, event in events:
                        self._note(index, event)
                except ApiError as error:
                    yield _frame({"error": error.wire()}) + DONE
                    return
        yield (self._chunk([], self._usage()) if self._body.stream_options.include_usage else b"") + DONE

    def _note(self, index: int, event: Event) -> None:
        if event["type"] == "error":
            raise ApiError(event["message"], event["param"], event["code"], 500)
        if event["type"] in LAST_EVENTS:
            self._responses[index] = event["response"]

    def _frames(self, index: int, event: Event) -> list[bytes]:
        if event["type"] == "response.in_progress" and event["sequence_number"] > 1:  # Repeated, during a long wait.
            return [KEEP_ALIVE]
        return [self._chunk([{"index": index, **piece}]) for piece in self._choices[index].pieces(event)]

    def _chunk(self, choices: list[JsonDict], usage: JsonDict | None = None) -> bytes:
        counts = {"usage": usage} if self._body.stream_options.include_usage else {}
        return _frame({**self._head, "object": self._names.chunk, "choices": choices, **counts})

    def _usage(self) -> JsonDict:
        usages = [self._responses[index]["usage"] for index in range(len(self._choices))]
        of_prompts = usages[:: self._body.n]  # A prompt counts once, however many choices it has.
        prompt = sum(usage["input_tokens"] for usage in of_prompts)
        cached = sum(usage["input_tokens_details"]["cached_tokens"] for usage in of_prompts)
        completion = sum(usage["output_tokens"] for usage in usages)
        reasoning = sum(usage["output_tokens_details"]["reasoning_tokens"] for usage in usages)
        return {
            "prompt_tokens": prompt,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens": completion,
            "completion_tokens_details": {"reasoning_tokens": reasoning},
            "total_tokens": prompt + completion,
        }


def _frame(data: JsonDict) -> bytes:
    return b"data: %b\n\n" % encode(data)
