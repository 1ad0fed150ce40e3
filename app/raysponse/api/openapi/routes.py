"""GET /openapi.json."""

import asyncio
from functools import cache

from fastapi import APIRouter, FastAPI, Request, Response

from raysponse.api.transport.http import json_reply
from raysponse.core.wire import JsonDict

router = APIRouter(include_in_schema=False)


@router.get("/openapi.json")
async def openapi(request: Request) -> Response:
    description = await asyncio.to_thread(_describe, request.app)  # The first would stall every stream.
    return json_reply(description | {"servers": [{"url": request.scope.get("root_path") or "/"}]})


@cache
def _describe(app: FastAPI) -> JsonDict:
    from raysponse.api.openapi.description import describe  # It loads the SDK's types, which would slow every start.

    return describe(app)
