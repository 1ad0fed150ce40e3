"""Which web pages may use the API.

A server without keys trusts whoever reaches its port, and a browser reaches it on behalf of any page that it shows.
Such a request carries the page's `Origin`, or, where the page's own name was rebound to this address, its `Host`.
"""

import ipaddress
from collections.abc import Callable, Collection
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from raysponse.api.transport.http import error_reply
from raysponse.api.transport.paths import PROBE_PATHS, route_path
from raysponse.core.errors import ApiError

ANY = "*"
DEFAULT_PORTS = {"http": 80, "https": 443}
EXPOSED_HEADERS = ("*", "request-id", "retry-after", "x-raysponse-ignored", "x-request-id", "x-should-retry")
CONTAINERS_HOSTS = ("host.docker.internal", "host.containers.internal")  # Nobody can register a name in .internal.
LOCAL_DOMAINS = (".internal", ".local", ".svc", ".home.arpa")


@dataclass(frozen=True)
class BrowserPolicy:
    """The origins whose pages may call the API, and the names by which a server without keys may be called."""

    origins: Collection[str] = ()
    hosts: Collection[str] = ()
    is_on_network: bool = False  # Whoever answers for the local network's names can then reach the server anyway.

    def allows_origin(self, origin: str) -> bool:
        return ANY in self.origins or origin in self.origins

    def allows_host(self, name: str) -> bool:
        """Besides the listed names, those that a page on the internet can't rebind."""
        if ANY in self.hosts or name in self.hosts or name in CONTAINERS_HOSTS:
            return True
        if self.is_on_network and ("." not in name or name.endswith(LOCAL_DOMAINS)):
            return True
        return _is_address(name) or name == "localhost" or name.endswith(".localhost")


def normalize_origin(text: str) -> str:
    """An origin as a browser sends it."""
    if text in (ANY, "null"):
        return text
    url = urlsplit(text.lower())
    if not (url.scheme and url.hostname) or url.path.strip("/") or url.query or url.username or ANY in text:
        raise ValueError(f"{text!r} should be SCHEME://HOST or SCHEME://HOST:PORT, or * for any origin")
    return f"{url.scheme}://{url.netloc}".removesuffix(f":{DEFAULT_PORTS.get(url.scheme)}")


def normalize_host(text: str) -> str:
    """The name in a `Host` header, without its port."""
    name = urlsplit(f"//{text}").hostname
    if not name or "/" in text or "@" in text or (ANY in text and text != ANY):
        raise ValueError(f"{text!r} should be a host's name, or * for any name")
    return name.removesuffix(".")


def allow_listed_origins(app: ASGIApp, policy: BrowserPolicy) -> ASGIApp:
    """Middleware for CORS. It goes outside the check of keys, since a preflight carries none."""
    return CORSMiddleware(
        app,
        allow_origins=policy.origins,
        allow_methods=[ANY],
        allow_headers=[ANY],
        allow_private_network=True,
        expose_headers=EXPOSED_HEADERS,
    )


class RefuseForeignPages:
    """Middleware for a server without keys. It also covers WebSockets and simple POSTs, which CORS lets through."""

    def __init__(self, app: ASGIApp, policy: BrowserPolicy, is_keyless: Callable[[], bool]) -> None:
        self._app = app
        self._is_keyless = is_keyless
        self._policy = policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] != "lifespan" and self._is_keyless() else None
        answer = error_reply(refusal, scope) if refusal else self._app
        await answer(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        host = headers.get("host")
        # A load balancer's probe may use any name, and learns nothing.
        if host and route_path(scope) not in PROBE_PATHS and not self._is_allowed_host(host):
            message = "This server has no API key, and is not known by this Host. List the name in `allowed_hosts`."
            return ApiError(message, "Host", "host_not_allowed", 403)
        origin = headers.get("origin")
        if origin is not None and not self._policy.allows_origin(origin) and not _is_same_origin(origin, host):
            message = "This server has no API key, and refuses pages of this Origin. List it in `allowed_origins`."
            return ApiError(message, "Origin", "origin_not_allowed", 403)
        return None

    def _is_allowed_host(self, host: str) -> bool:
        try:
            return self._policy.allows_host(normalize_host(host))
        except ValueError:
            return False


def _is_same_origin(origin: str, host: str | None) -> bool:
    """With either scheme, since a proxy in front may have ended TLS."""
    if not host:
        return False
    for scheme, port in DEFAULT_PORTS.items():
        if origin.removesuffix(f":{port}") == f"{scheme}://{host.lower()}".removesuffix(f":{port}"):
            return True
    return False


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
