"""GET /openapi.json. It needs no key, so it is built and encoded only once."""

import asyncio
from functools import cache

from fastapi import APIRouter, FastAPI, Request, Response

from raysponse.api.transport.http import encode
from raysponse.core.tasks import detach

router = APIRouter(include_in_schema=False)


@router.get("/openapi.json")
async def openapi(request: Request) -> Response:
    building = _build_once(request.app, request.scope.get("root_path") or "/")
    return Response(await asyncio.shield(building), media_type="application/json")


@cache
def _build_once(app: FastAPI, prefix: str) -> asyncio.Task[bytes]:
    """Requests that come meanwhile share the task. On the event loop it would stall every stream."""
    return detach(asyncio.to_thread(_build, app, prefix))


def _build(app: FastAPI, prefix: str) -> bytes:
    from raysponse.api.openapi.description import describe  # It loads the SDK's types, which would slow every start.

    return encode(describe(app) | {"servers": [{"url": prefix}]})
