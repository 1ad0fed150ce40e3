"""What every route shares: JSON and error replies, and server-sent events."""

import math
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, aclosing
from typing import TYPE_CHECKING
from urllib.parse import quote

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from pydantic_core import to_json
from starlette.requests import HTTPConnection
from starlette.types import Receive, Scope, Send

from raysponse.api.transport.protocols import protocol_of
from raysponse.core.errors import ApiError
from raysponse.core.request.search import SEARCH_INCLUDES
from raysponse.core.tenants import RateLimited
from raysponse.core.wire import W, read

if TYPE_CHECKING:  # Every replica imports this through the config's schema, and only an ingress needs the service.
    from raysponse.service.service import Service
    from raysponse.service.tenant_store import TenantStore

MAX_IGNORED_NAMES = 32  # Proxies refuse replies with large headers.
MAX_NAME_CHARACTERS = 64
RETRY_AFTER_S = 1
INCLUDE_NAMES = ("include", "include[]")
KEEP_ALIVE_COMMENT = b": keep-alive\n\n"

Frames = AsyncGenerator[bytes, None]


def service_of(request: HTTPConnection) -> "Service":
    service: Service = request.app.state.service
    return service


def tenant_of(connection: HTTPConnection) -> str:
    return str(connection.scope.get("tenant", ""))


def store_of(request: Request) -> "TenantStore":
    return service_of(request).store(tenant_of(request), _includes(request))


def read_query(shape: type[W], request: Request) -> tuple[W, dict[str, str]]:
    """The validated query, and the header that reports its other parameters."""
    query = dict(request.query_params)
    return read(shape, query), ignored_header(sorted(query.keys() - shape.model_fields.keys()))


def read_items_query(shape: type[W], request: Request) -> tuple[W, dict[str, str]]:
    """Likewise, on a route that lists items. `store_of` reads its `include`."""
    query = {name: value for name, value in request.query_params.items() if name not in INCLUDE_NAMES}
    unserved = {f"include.{name}" for name in _includes(request) - SEARCH_INCLUDES}
    return read(shape, query), ignored_header(sorted(query.keys() - shape.model_fields.keys() | unserved))


def _includes(request: Request) -> set[str]:
    return {value for name in INCLUDE_NAMES for value in request.query_params.getlist(name)}


def encode(value: object) -> bytes:
    return to_json(value, inf_nan_mode="null")


def json_reply(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode(body), status, headers, "application/json")


def error_reply(error: ApiError, scope: Scope) -> Response:
    """The error, as the request's protocol writes it."""
    protocol = protocol_of(scope)
    headers = protocol.headers()
    if error.status in (429, 503) and error.should_retry:
        headers["retry-after"] = str(RETRY_AFTER_S)
    if isinstance(error, RateLimited):
        headers["retry-after"] = str(math.ceil(error.wait_s))
        headers["retry-after-ms"] = str(math.ceil(error.wait_s * 1000))
    if not error.should_retry:
        headers["x-should-retry"] = "false"
    return json_reply(protocol.envelope(error), protocol.status(error), headers)


def ignored_header(ignored: Iterable[str]) -> dict[str, str]:
    names = [quote(name[:MAX_NAME_CHARACTERS]) for name in ignored]
    return {"x-raysponse-ignored": ", ".join(names[:MAX_IGNORED_NAMES])}


class EventStream(Response):
    """Server-sent events from a source that stays open for as long as they are sent.

    The headers wait for the first frames, so that a failure before those is still an HTTP error.
    """

    def __init__(self, source: AbstractAsyncContextManager[tuple[Frames, Mapping[str, str]]]) -> None:
        super().__init__()
        self._source = source

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._source as (frames, headers), aclosing(frames):  # Starlette never closes a body's generator.
            first = await anext(frames)

            async def body() -> AsyncIterator[bytes]:
                yield first
                async for later in frames:
                    yield later

            unbuffered = {"cache-control": "no-cache", "x-accel-buffering": "no"}
            response = StreamingResponse(body(), headers={**headers, **unbuffered}, media_type="text/event-stream")
            await response(scope, receive, send)
