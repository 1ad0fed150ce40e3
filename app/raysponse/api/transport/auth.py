"""API keys. Each belongs to a tenant, and only its digest is kept."""

import hashlib
import re
from collections.abc import Iterable, Mapping

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from raysponse.api.transport.http import json_reply
from raysponse.core.errors import ApiError, StartupError

KEYLESS_TENANT = "default"


def tenants_by_digest(entries: Iterable[str]) -> dict[str, str]:
    """An entry is KEY, or NAME=KEY for a tenant that outlives its key."""
    tenants: dict[str, str] = {}
    for entry in entries:
        if named := re.fullmatch(r"([\w.-]+)=([^=].*)", entry):
            key, tenant = named[2], "" if named[1] == KEYLESS_TENANT else f"name:{named[1]}"
        elif re.fullmatch(r"[\w.-]{1,22}=", entry):  # Too short to be a key in padded base64.
            raise StartupError("A tenant is named with an empty API key.")
        else:  # This goes into the store, so it must be slow to guess from.
            key, tenant = entry, "key:" + hashlib.scrypt(entry.encode(), salt=b"tenant", n=2**14, r=8, p=1).hex()[:32]
        if tenants.setdefault(_digest(key), tenant) != tenant:
            raise StartupError("One API key is given for two tenants.")
    return tenants


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


class RequireKey:
    def __init__(self, app: ASGIApp, tenants: Mapping[str, str]) -> None:
        self._app, self._tenants = app, tenants

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or not scope["path"].removeprefix(scope.get("root_path", "")).startswith("/v1"):
            return await self._app(scope, receive, send)
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and (tenant := self._tenants.get(_digest(key.strip()))) is not None:
            return await self._app({**scope, "tenant": tenant}, receive, send)
        error = ApiError("The API key is missing or wrong.", code="invalid_api_key", status=401)
        await json_reply({"error": error.wire()}, error.status, {"www-authenticate": "Bearer"})(scope, receive, send)
