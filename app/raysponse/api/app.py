"""The ASGI application. Its service is passed in, so production and tests build the same one."""

from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.status import WS_1011_INTERNAL_ERROR
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from raysponse.api.batches.endpoints import BatchEndpoints
from raysponse.api.routes import router
from raysponse.api.transport.auth import Access, RequireKey
from raysponse.api.transport.http import error_reply
from raysponse.api.transport.origins import BrowserPolicy, RefuseForeignPages, allow_listed_origins
from raysponse.api.transport.paths import base_url_hint
from raysponse.api.transport.rate_limits import RateLimitHeaders
from raysponse.api.transport.request_log import RequestLog
from raysponse.api.transport.slots import FairSlots
from raysponse.core.errors import ApiError, server_error
from raysponse.core.logs import log_failure
from raysponse.service.service import Service


def create_app(
    service: Service,
    tenants: Mapping[str, str] | None = None,
    browsers: BrowserPolicy | None = None,
    needs_key: bool = False,
) -> FastAPI:
    """`tenants` has the keys that were given at the start. With `needs_key`, having no keys lets nobody in."""
    access = Access(tenants or {}, service.keyring, needs_key)
    browsers = browsers or BrowserPolicy()
    app = FastAPI(title="Raysponse", version=version("raysponse"), openapi_url=None)  # `openapi` has that route.
    app.state.service = service
    service.batches.answer_through(BatchEndpoints(service))
    app.include_router(router)
    app.add_exception_handler(HTTPException, _no_such_route)

    # From the innermost to the outermost.
    app.add_middleware(Errors)
    app.add_middleware(FairSlots)
    app.add_middleware(RateLimitHeaders, service.meter.limiter)
    app.add_middleware(RequireKey, access)
    if browsers.origins:
        app.add_middleware(allow_listed_origins, browsers)
    app.add_middleware(RefuseForeignPages, browsers, lambda: access.is_keyless)
    app.add_middleware(RequestLog)
    return app


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{error.detail}: {request.method} {request.scope['path'][:200]}.{base_url_hint(request.scope)}"
    return error_reply(ApiError(message, status=error.status_code), request.scope)


class Errors:
    """Middleware that turns every failure into an error reply. The server would log the message of one it saw."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_started = False

        async def watch(message: Message) -> None:
            nonlocal has_started
            has_started = True
            await send(message)

        try:
            await self._app(scope, receive, watch)
        except ClientDisconnect:
            pass
        except Exception as error:
            if not isinstance(error, ApiError):
                log_failure("A request failed", error)
            if not has_started:
                refusal = error_reply(error if isinstance(error, ApiError) else server_error(), scope)
                await refusal(scope, receive, send)
            elif scope["type"] == "websocket":
                with suppress(OSError):  # The client may have left.
                    await send({"type": "websocket.close", "code": WS_1011_INTERNAL_ERROR})
