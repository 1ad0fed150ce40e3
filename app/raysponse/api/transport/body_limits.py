"""Limits on what a request may hold. They are checked before validation, which is too slow for what is past them."""

import asyncio
import codecs
from typing import Any

from fastapi import Request
from pydantic_core import from_json, to_json

from raysponse.core.errors import ApiError
from raysponse.core.wire import JsonDict, W, read
from raysponse.service.planning.toolbox import MAX_TOOLS

MAX_BODY_BYTES = 64 << 20
MAX_SEPARATORS = 4_000_000  # Commas and opening brackets, in strings too. They bound what parsing builds.
MAX_CONTAINERS, MAX_DEPTH = 200_000, 100
MAX_ENTRIES = {"input": 20_000, "messages": 20_000, "items": 20_000, "tools": MAX_TOOLS, "metadata": 64}
MAX_FIELD_BYTES = {"tools": 4 << 20, "metadata": 64 << 10} | dict.fromkeys(
    ("text", "response_format", "json_schema", "grammar"), 1 << 20
)


SMALL_BODY_BYTES = 64 << 10  # A larger one is read on a thread, so that it stalls no stream.


async def read_body(shape: type[W], request: Request, if_empty: bytes = b"") -> W:
    """It leaves the JSON as it was sent in `request.state.json`."""
    check_length(int(request.headers.get("content-length", 0)))
    text = bytearray()
    async for part in request.stream():
        text += part
        check_length(len(text))

    def decode() -> W:
        request.state.json = parse(bytes(text) or if_empty)
        return read(shape, request.state.json)

    return decode() if len(text) < SMALL_BODY_BYTES else await asyncio.to_thread(decode)


def check_length(body_bytes: int) -> None:
    if body_bytes > MAX_BODY_BYTES:
        raise ApiError(f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.", code="request_too_large", status=413)


def parse(text: bytes, noun: str = "body") -> Any:
    if len(text) > MAX_SEPARATORS and sum(map(text.count, b",[{")) > MAX_SEPARATORS:
        message = f"The {noun} has more than {MAX_SEPARATORS} commas and brackets."
        raise ApiError(message, code="request_too_large", status=413)
    try:
        data = from_json(text.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise ApiError(f"The {noun} is not valid JSON: {error}.", code="invalid_json") from None
    if isinstance(data, dict):
        _check_fields(data)
    return data


def _check_fields(data: JsonDict) -> None:
    room = MAX_CONTAINERS
    for name, value in data.items():
        if name in MAX_ENTRIES and isinstance(value, list | dict) and len(value) > MAX_ENTRIES[name]:
            raise _past_limit(name, f"It has {len(value)} entries, and the limit is {MAX_ENTRIES[name]}")
        room -= _containers(name, value, room)
        if name in MAX_FIELD_BYTES and len(to_json(value)) > MAX_FIELD_BYTES[name]:
            raise _past_limit(name, f"It is larger than {MAX_FIELD_BYTES[name] >> 10} KiB")


def _containers(name: str, value: Any, room: int) -> int:
    level, count = [[value]], 0
    for _ in range(MAX_DEPTH):
        members = (one.values() if isinstance(one, dict) else one for one in level)
        if not (level := [inner for some in members for inner in some if type(inner) in (dict, list)]):
            return count
        if (count := count + len(level)) > room:
            raise _past_limit(name, f"With it, the request has more than {MAX_CONTAINERS} objects and arrays")
    raise _past_limit(name, f"It is nested more than {MAX_DEPTH} deep")


def _past_limit(name: str, reason: str) -> ApiError:
    return ApiError(f"{name[:64]}: {reason}.", name[:64], "limit_exceeded")
