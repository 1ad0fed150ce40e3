"""Shares an ingress's places for requests among tenants."""

from collections import Counter

from starlette.types import ASGIApp, Receive, Scope, Send

from raysponse.api.transport.http import error_reply
from raysponse.api.transport.paths import PROBE_PATHS, route_path
from raysponse.core.errors import ApiError

MAX_REQUESTS = 4096  # Serve gives an ingress this many at once.
SPARE = 256  # For health checks, and for refusing the rest.


class FairSlots:
    """A tenant gets another place only while more are free than it holds, so one is always left for the next tenant.

    Open WebSockets and followers of runs hold places too, and cost a client nothing to keep.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._held: Counter[str] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or route_path(scope) in PROBE_PATHS:
            return await self._app(scope, receive, send)
        tenant = scope.get("tenant", "")
        if self._held[tenant] >= MAX_REQUESTS - SPARE - self._held.total():
            message = "You have too many open requests. Try again shortly."
            refusal = error_reply(ApiError(message, code="rate_limit_exceeded", status=429), scope)
            return await refusal(scope, receive, send)
        self._held[tenant] += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._held[tenant] -= 1
