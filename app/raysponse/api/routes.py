"""Every route of the API, in one router. A new protocol's routes are added here."""

from fastapi import APIRouter

from raysponse.api import conversations, health, models, tokens, usage
from raysponse.api.batches import routes as batches
from raysponse.api.completions import chat, text
from raysponse.api.messages import routes as messages
from raysponse.api.openapi import routes as openapi
from raysponse.api.playground import routes as playground
from raysponse.api.responses import routes as responses
from raysponse.api.retrieval import embeddings, files, vector_stores
from raysponse.api.websocket import routes as websocket

router = APIRouter()
for module in (
    responses,
    websocket,
    conversations,
    chat,
    text,
    messages,
    tokens,
    embeddings,
    files,
    vector_stores,
    batches,
    usage,
    models,
    health,
    openapi,
    playground,
):
    router.include_router(module.router)
