"""API keys. Each belongs to a tenant, and only its digest is kept."""

import hashlib
import re
from collections.abc import Iterable, Mapping

from starlette.types import ASGIApp, Receive, Scope, Send

from raysponse.api.transport.http import error_reply
from raysponse.api.transport.paths import base_url_hint, route_path
from raysponse.api.transport.protocols import protocol_of
from raysponse.core.errors import ApiError, StartupError

KEYLESS_TENANT = "default"
OPEN_PATHS = ("/", "/health", "/docs", "/openapi.json")


def tenants_by_digest(entries: Iterable[str]) -> dict[str, str]:
    """The tenant of each key's digest. An entry is KEY, or NAME=KEY for a tenant that outlives its key."""
    tenants: dict[str, str] = {}
    for entry in entries:
        key, tenant = _read_entry(entry)
        if tenants.setdefault(_digest(key), tenant) != tenant:
            raise StartupError("One API key is given for two tenants.")
    return tenants


def _read_entry(entry: str) -> tuple[str, str]:
    """Its key and its tenant."""
    named = re.fullmatch(r"(?P<name>[\w.-]+)=(?P<key>[^=].*)", entry)
    if named:
        return named["key"], "" if named["name"] == KEYLESS_TENANT else f"name:{named['name']}"
    if re.fullmatch(r"[\w.-]{1,22}=", entry):  # Too short to be a key in padded base64.
        raise StartupError("A tenant is named with an empty API key.")
    slow_digest = hashlib.scrypt(entry.encode(), salt=b"tenant", n=2**14, r=8, p=1)  # It goes into the store.
    return entry, f"key:{slow_digest.hex()[:32]}"


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


class RequireKey:
    """Middleware that names each request's tenant. Every path needs a key, except the few that are listed as open."""

    def __init__(self, app: ASGIApp, tenants: Mapping[str, str]) -> None:
        self._app = app
        self._tenants = tenants

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or (route_path(scope) or "/") in OPEN_PATHS:
            await self._app(scope, receive, send)
            return
        tenant = self._tenant_of(protocol_of(scope).api_keys())
        if tenant is None:
            message = f"The API key is missing or wrong.{base_url_hint(scope)}"
            refusal = error_reply(ApiError(message, code="invalid_api_key", status=401), scope)
            refusal.headers["www-authenticate"] = "Bearer"
            await refusal(scope, receive, send)
            return
        scope["tenant"] = tenant  # In place: the request log reads the route that the router adds to this scope.
        await self._app(scope, receive, send)

    def _tenant_of(self, keys: Iterable[str]) -> str | None:
        return next((self._tenants[digest] for digest in map(_digest, keys) if digest in self._tenants), None)
