"""What every route shares: reading a body, JSON and error replies, and server-sent events."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping
from contextlib import aclosing
from urllib.parse import quote

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from pydantic_core import to_json
from starlette.requests import HTTPConnection
from starlette.types import Receive, Scope, Send

from raysponse.core.errors import ApiError
from raysponse.core.wire import W, read
from raysponse.service.service import Service
from raysponse.service.tenant_store import TenantStore

MAX_IGNORED_NAMES, MAX_NAME_CHARACTERS = 32, 64  # Proxies refuse replies with large headers.
RETRY_AFTER_S = 1


def service_of(request: HTTPConnection) -> Service:
    service: Service = request.app.state.service
    return service


def tenant_of(connection: HTTPConnection) -> str:
    return str(connection.scope.get("tenant", ""))


def store_of(request: Request) -> TenantStore:
    return service_of(request).archive(tenant_of(request))


def read_query(shape: type[W], request: Request) -> tuple[W, dict[str, str]]:
    """With the header that reports the other parameters."""
    query = dict(request.query_params)
    return read(shape, query), ignored_header(sorted(query.keys() - shape.model_fields.keys()))


def encode(value: object) -> bytes:
    return to_json(value, inf_nan_mode="null")


def json_reply(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode(body), status, headers, "application/json")


def error_reply(error: ApiError) -> Response:
    wait = {"retry-after": str(RETRY_AFTER_S)} if error.status == 429 else None
    return json_reply({"error": error.wire()}, error.status, wait)


def ignored_header(ignored: Iterable[str]) -> dict[str, str]:
    names = [quote(name[:MAX_NAME_CHARACTERS]) for name in ignored]
    return {"x-raysponse-ignored": ", ".join(names[:MAX_IGNORED_NAMES])}


class EventStream(StreamingResponse):
    """Starlette never closes a body's generator, and an open one would keep the model generating."""

    def __init__(self, first: bytes, rest: AsyncGenerator[bytes, None], headers: Mapping[str, str]) -> None:
        async def body() -> AsyncIterator[bytes]:
            yield first
            async for frames in rest:
                yield frames

        self._rest = rest
        unbuffered = {"cache-control": "no-cache", "x-accel-buffering": "no"}
        super().__init__(body(), headers={**headers, **unbuffered}, media_type="text/event-stream")

    @classmethod
    async def open(cls, frames: AsyncGenerator[bytes, None], headers: Mapping[str, str]) -> "EventStream":
        """Waits for the first frames, so that a failure before them is still an HTTP error."""
        return cls(await anext(frames), frames, headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._rest):
            await super().__call__(scope, receive, send)
