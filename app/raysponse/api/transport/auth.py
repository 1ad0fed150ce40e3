"""API keys. Each belongs to a tenant, and only its digest is kept."""

import asyncio
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from starlette.responses import Response
from starlette.status import WS_1008_POLICY_VIOLATION
from starlette.types import ASGIApp, Receive, Scope, Send

from raysponse.api.transport.http import error_reply
from raysponse.api.transport.paths import PROBE_PATHS, base_url_hint, route_path
from raysponse.api.transport.protocols import protocol_of
from raysponse.core.errors import ApiError, StartupError
from raysponse.core.tenants import NAME, digest_of, tenant_id, unnamed_tenant_id

if TYPE_CHECKING:  # Only an ingress needs the service.
    from raysponse.service.tenants.keyring import Keyring

OPEN_PATHS = ("/", "/docs", "/openapi.json", *PROBE_PATHS)
OPEN_FOLDER = "/static/"  # The scripts and styles of the two pages.
NO_LONGER_VALID = "The API key is missing or no longer valid."


def tenants_by_digest(entries: Iterable[str]) -> dict[str, str]:
    """The tenant of each key's digest. An entry is KEY, or NAME=KEY for a tenant that outlives its key."""
    tenants: dict[str, str] = {}
    for entry in entries:
        key, tenant = _read_entry(entry)
        if tenants.setdefault(digest_of(key), tenant) != tenant:
            raise StartupError("One API key is given for two tenants.")
    return tenants


def _read_entry(entry: str) -> tuple[str, str]:
    """Its key and its tenant."""
    named = re.fullmatch(rf"(?P<name>{NAME})=(?P<key>[^=].*)", entry)
    if named:
        return named["key"], tenant_id(named["name"])
    if re.fullmatch(r"[\w.-]{1,22}=", entry):  # Too short to be a key in padded base64.
        raise StartupError("A tenant is named with an empty API key.")
    return entry, unnamed_tenant_id(entry)


class Access:
    """Who may call: the holders of keys that were given at the start or are in the store.

    Anyone may only while there has been no key of either kind, and `needs_key` doesn't forbid it.
    """

    def __init__(self, given: Mapping[str, str], keyring: "Keyring", needs_key: bool) -> None:
        self._given = given
        self._keyring = keyring
        self._needs_key = needs_key or bool(given)

    @property
    def is_keyless(self) -> bool:
        return not (self._needs_key or self._keyring.has_had_keys)

    async def tenant_of(self, keys: Sequence[str]) -> str | None:
        """None for a caller who may not. It raises a 503 where that can't be told."""
        if not any(digest_of(key) in self._given for key in keys):
            await self._keyring.look_up(keys)
        return self._known_tenant_of(keys)

    async def wait_until_revoked(self, keys: Sequence[str], tenant: str) -> None:
        while self._known_tenant_of(keys) == tenant:
            await self._keyring.wait_for_change()

    def _known_tenant_of(self, keys: Sequence[str]) -> str | None:
        for digest in map(digest_of, keys):
            tenant = self._given.get(digest, self._keyring.tenant_of(digest))
            if tenant is not None:
                return tenant
        return "" if self.is_keyless else None


class RequireKey:
    """Middleware that names each request's tenant. Every path needs a key, except the few that are listed as open."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or _is_open(route_path(scope) or "/"):
            await self._app(scope, receive, send)
            return
        keys = protocol_of(scope).api_keys()
        try:
            tenant = await self._access.tenant_of(keys)
        except ApiError as error:
            await error_reply(error, scope)(scope, receive, send)
            return
        if tenant is None:
            await _refusal(scope)(scope, receive, send)
            return
        scope["tenant"] = tenant  # In place: the request log reads the route that the router adds to this scope.
        if scope["type"] == "websocket":
            await self._serve_until_revoked(keys, scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _serve_until_revoked(self, keys: Sequence[str], scope: Scope, receive: Receive, send: Send) -> None:
        """A WebSocket shows its key only once, and may stay open for days."""
        serving = asyncio.ensure_future(self._app(scope, receive, send))
        revoked = asyncio.ensure_future(self._access.wait_until_revoked(keys, scope["tenant"]))
        try:
            await asyncio.wait([serving, revoked], return_when=asyncio.FIRST_COMPLETED)
        finally:
            revoked.cancel()
            serving.cancel()
            await asyncio.wait([serving])
        if not serving.cancelled():
            return serving.result()
        with suppress(OSError, RuntimeError):  # Either side may have closed it already.
            await send({"type": "websocket.close", "code": WS_1008_POLICY_VIOLATION, "reason": NO_LONGER_VALID})


def _is_open(path: str) -> bool:
    return path in OPEN_PATHS or path.startswith(OPEN_FOLDER)


def _refusal(scope: Scope) -> Response:
    message = f"The API key is missing or wrong.{base_url_hint(scope)}"
    refusal = error_reply(ApiError(message, code="invalid_api_key", status=401), scope)
    refusal.headers["www-authenticate"] = "Bearer"
    return refusal
