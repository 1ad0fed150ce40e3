"""Reads a request's body within limits. They come before validation, which is too slow for what is past them."""

import codecs
from collections.abc import Callable
from typing import Any, TypeVar

from anyio.lowlevel import RunVar
from fastapi import Request
from pydantic_core import to_json

from raysponse.api.transport.content_encoding import decoder_for
from raysponse.api.transport.uploads import Uploads
from raysponse.core.errors import ApiError
from raysponse.core.tasks import FairPool
from raysponse.core.wire import JsonDict, W, load_json, read
from raysponse.service.planning.toolbox import MAX_TOOLS

MAX_BODY_BYTES = 64 << 20  # As it is sent, and again once it is decoded.
MAX_SEPARATORS = 4_000_000  # Commas and opening brackets, in strings too. They bound what parsing builds.
MAX_CONTAINERS = 200_000
MAX_DEPTH = 100
MAX_FIELDS = 1024
MAX_ENTRIES = {"input": 20_000, "messages": 20_000, "items": 20_000, "tools": MAX_TOOLS, "metadata": 64}
MAX_FIELD_BYTES = {
    "tools": 4 << 20,
    "functions": 4 << 20,
    "tool_choice": 1 << 20,
    "text": 1 << 20,
    "response_format": 1 << 20,
    "json_schema": 1 << 20,
    "grammar": 1 << 20,
    "metadata": 64 << 10,
}
SMALL_BODY_BYTES = 64 << 10  # A larger one is parsed on a thread, so that it stalls no stream.
PARSER_THREADS = 2

T = TypeVar("T")


class BodyReader:
    """Receives and parses the bodies of one event loop. A tenant has one parser thread at a time."""

    def __init__(self) -> None:
        self._uploads = Uploads()
        self._parsers = FairPool("body-parser", PARSER_THREADS, share=1)

    async def read(self, request: Request, convert: Callable[[bytes], T]) -> T:
        tenant = request.scope.get("tenant", "")
        decode = decoder_for(request.headers.get("content-encoding", ""))
        check_length(int(request.headers.get("content-length", 0)))
        received = bytearray()

        def finish() -> T:
            text = decode(bytes(received), MAX_BODY_BYTES) if decode and received else bytes(received)
            received.clear()
            check_length(len(text))
            return convert(text)

        with self._uploads.track(tenant) as upload:
            async for chunk in request.stream():
                received += chunk
                check_length(len(received))
                self._uploads.advance(upload, len(chunk))
            upload.complete()
            if not decode and len(received) < SMALL_BODY_BYTES:
                return finish()
            # Until it is parsed, the body still counts against the limits on uploads.
            return await self._parsers.run(tenant, finish)


_READER = RunVar[BodyReader]("body reader")


async def read_body(shape: type[W], request: Request, if_empty: bytes = b"") -> W:
    """The validated body. It leaves the JSON as it was sent in `request.state.json`."""

    def convert(text: bytes) -> W:
        request.state.json = parse(text or if_empty)
        return read(shape, request.state.json)

    reader = _READER.get(None)
    if reader is None:
        reader = BodyReader()
        _READER.set(reader)
    return await reader.read(request, convert)


def check_length(body_bytes: int) -> None:
    if body_bytes > MAX_BODY_BYTES:
        raise _too_large(f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.")


def parse(text: bytes, noun: str = "body") -> Any:
    if len(text) > MAX_SEPARATORS and sum(map(text.count, b",[{")) > MAX_SEPARATORS:
        raise _too_large(f"The {noun} has more than {MAX_SEPARATORS} commas and brackets.")
    try:
        data = load_json(text.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise ApiError(f"The {noun} is not valid JSON: {error}.", code="invalid_json") from None
    if isinstance(data, dict):
        if len(data) > MAX_FIELDS:
            raise _too_large(f"The {noun} has more than {MAX_FIELDS} fields.")
        _check_fields(data)
    return data


def _check_fields(data: JsonDict) -> None:
    room = MAX_CONTAINERS
    for name, value in data.items():
        if name in MAX_ENTRIES and isinstance(value, list | dict) and len(value) > MAX_ENTRIES[name]:
            raise _past_limit(name, f"It has {len(value)} entries, and the limit is {MAX_ENTRIES[name]}")
        room -= _count_containers(name, value, room)
        if name in MAX_FIELD_BYTES and len(to_json(value)) > MAX_FIELD_BYTES[name]:
            raise _past_limit(name, f"It is larger than {MAX_FIELD_BYTES[name] >> 10} KiB")


def _count_containers(name: str, value: Any, room: int) -> int:
    """The objects and arrays in a field's value. It refuses more than `room`, and deep nesting."""
    level: list[Any] = [[value]]
    count = 0
    for _ in range(MAX_DEPTH):
        groups = (container.values() if isinstance(container, dict) else container for container in level)
        level = [member for group in groups for member in group if type(member) in (dict, list)]
        if not level:
            return count
        count += len(level)
        if count > room:
            raise _past_limit(name, f"With it, the request has more than {MAX_CONTAINERS} objects and arrays")
    raise _past_limit(name, f"It is nested more than {MAX_DEPTH} deep")


def _too_large(message: str) -> ApiError:
    return ApiError(message, code="request_too_large", status=413)


def _past_limit(name: str, reason: str) -> ApiError:
    return ApiError(f"{name[:64]}: {reason}.", name[:64], "limit_exceeded")
