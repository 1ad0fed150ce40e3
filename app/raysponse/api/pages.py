"""What a browser gets: the playground, and the description of the API."""

from importlib.resources import files

from fastapi import APIRouter, FastAPI
from fastapi.openapi.utils import get_openapi
from fastapi.responses import HTMLResponse
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from raysponse.api.completions.chat_body import ChatBody
from raysponse.api.completions.text_body import CompletionsBody
from raysponse.api.conversations import Metadata, NewConversation, NewItems
from raysponse.api.messages.body import CountBody, MessagesBody
from raysponse.api.responses.body import ResponsesBody
from raysponse.api.retrieval.bodies import (
    FileAttributes,
    NewFileBatch,
    NewVectorStore,
    NewVectorStoreFile,
    VectorStoreChange,
    VectorStoreSearch,
)
from raysponse.api.retrieval.embeddings import EmbeddingsBody, RerankBody
from raysponse.api.tokens import DetokenizeBody, TokenizeBody
from raysponse.core.wire import JsonDict

# Routes read their own bodies, so FastAPI can't see these.
BODIES: dict[str, type[BaseModel]] = {
    **{f"/v1/responses{end}": ResponsesBody for end in ("", "/input_tokens", "/explain", "/compact")},
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionsBody,
    "/v1/messages": MessagesBody,
    "/v1/messages/count_tokens": CountBody,
    "/v1/embeddings": EmbeddingsBody,
    "/v1/rerank": RerankBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
    "/v1/conversations": NewConversation,
    "/v1/conversations/{id}": Metadata,
    "/v1/conversations/{id}/items": NewItems,
    "/v1/vector_stores": NewVectorStore,
    "/v1/vector_stores/{id}": VectorStoreChange,
    "/v1/vector_stores/{id}/search": VectorStoreSearch,
    "/v1/vector_stores/{id}/files": NewVectorStoreFile,
    "/v1/vector_stores/{id}/files/{file_id}": FileAttributes,
    "/v1/vector_stores/{id}/file_batches": NewFileBatch,
}
SCHEMAS = "#/components/schemas/"
POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; connect-src 'self'; "
    "frame-ancestors 'none'"
)

router = APIRouter()


@router.get("/", include_in_schema=False)
async def playground() -> HTMLResponse:
    page = files("raysponse.api").joinpath("playground.html").read_bytes()
    return HTMLResponse(page, headers={"content-security-policy": POLICY})


def describe(app: FastAPI) -> JsonDict:
    description = get_openapi(title=app.title, version=app.version, routes=app.routes)
    _, shapes = models_json_schema([(body, "validation") for body in BODIES.values()], ref_template=SCHEMAS + "{model}")
    components = description.setdefault("components", {})
    components.setdefault("schemas", {}).update(shapes["$defs"])
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path, body in BODIES.items():
        content = {"application/json": {"schema": {"$ref": SCHEMAS + body.__name__}}}
        description["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
    return description | {"security": [{}, {"key": []}]}
