"""Every route of the API, in one router. A new protocol's routes are added here."""

from fastapi import APIRouter, Request, Response

from raysponse.api import conversations, models, pages, tokens, usage
from raysponse.api.batches import routes as batches
from raysponse.api.completions import chat, text
from raysponse.api.messages import routes as messages
from raysponse.api.responses import routes as responses
from raysponse.api.retrieval import files
from raysponse.api.transport.http import json_reply, service_of
from raysponse.api.websocket import routes as websocket

router = APIRouter()
for module in (responses, websocket, conversations, chat, text, messages, tokens, files, batches, usage, models, pages):
    router.include_router(module.router)


@router.get("/health")
async def health(request: Request) -> Response:
    """200 while a reply can be made, and otherwise 503 with the reason."""
    problem = await service_of(request).health_problem()
    if problem:
        return json_reply({"status": "unavailable", "reason": problem}, 503)
    return json_reply({"status": "ok"})
