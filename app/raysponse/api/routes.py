"""Every route of the API, in one router."""

from fastapi import APIRouter, Response

from raysponse.api import conversations, models, pages
from raysponse.api.completions import chat, text
from raysponse.api.responses import routes as responses
from raysponse.api.transport.http import json_reply
from raysponse.api.websocket import routes as websocket

router = APIRouter()
for module in (responses, websocket, conversations, chat, text, models, pages):
    router.include_router(module.router)


@router.get("/health")
async def health() -> Response:
    return json_reply({"status": "ok"})
