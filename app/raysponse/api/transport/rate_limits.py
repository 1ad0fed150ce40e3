"""OpenAI's x-ratelimit- headers, on every reply to a tenant that has a limit."""

import math

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from raysponse.service.tenants.limiter import Limiter


class RateLimitHeaders:
    """Middleware that tells a tenant what is left as its reply begins."""

    def __init__(self, app: ASGIApp, limiter: Limiter) -> None:
        self._app = app
        self._limiter = limiter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def add_headers(message: Message) -> None:
            if message["type"] == "http.response.start" and "tenant" in scope:
                for resource, bucket in self._limiter.buckets(scope["tenant"]).items():
                    headers = MutableHeaders(scope=message)
                    headers[f"x-ratelimit-limit-{resource}"] = str(bucket.per_minute)
                    headers[f"x-ratelimit-remaining-{resource}"] = str(bucket.remaining)
                    headers[f"x-ratelimit-reset-{resource}"] = _duration(bucket.full_in_s)
            await send(message)

        await self._app(scope, receive, add_headers)


def _duration(seconds: float) -> str:
    """As Go writes one, like 20ms, 1.5s or 6m0s."""
    milliseconds = math.ceil(seconds * 1000)
    if 0 < milliseconds < 1000:
        return f"{milliseconds}ms"
    minutes, rest = divmod(milliseconds, 60_000)
    return f"{minutes}m{rest / 1000:g}s" if minutes else f"{rest / 1000:g}s"
