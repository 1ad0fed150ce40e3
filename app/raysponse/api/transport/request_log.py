"""One log line for each request that starts no reply. A reply writes its own."""

import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from raysponse.api.transport.paths import PROBE_PATHS
from raysponse.core.logs import logger
from raysponse.core.tenants import tenant_name

UNLOGGED_ROUTES = (
    "/v1/responses",
    "/v1/responses/compact",
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/messages",
    "/static/{name}",
    "/playground/markdown",
    *PROBE_PATHS,
)


class RequestLog:
    """Middleware that logs a request's method, route, status and tenant."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = time.monotonic()

        async def watch(message: Message) -> None:
            await send(message)
            if message["type"] == "http.response.start":
                route = getattr(scope.get("route"), "path", "-")  # Its pattern: the path itself is the client's text.
                if message["status"] >= 400 or route not in UNLOGGED_ROUTES:
                    took_ms = (time.monotonic() - began) * 1000
                    tenant = tenant_name(scope["tenant"]) if "tenant" in scope else "-"
                    line = "%s %s %d total_ms=%.0f tenant=%s"
                    logger.info(line, scope["method"], route, message["status"], took_ms, tenant)

        await self._app(scope, receive, watch)
