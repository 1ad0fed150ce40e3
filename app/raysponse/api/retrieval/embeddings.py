"""POST /v1/embeddings and /v1/rerank."""

import base64
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BeforeValidator, Field, PositiveInt

from raysponse.api.transport.body_limits import read_body
from raysponse.api.transport.http import encode, ignored_header, service_of, tenant_of
from raysponse.core.encoding import Floats, Role, Row
from raysponse.core.errors import ApiError
from raysponse.core.ids import new_id
from raysponse.core.request.body import refuse_unless_neutral
from raysponse.core.wire import JsonDict, Name, Wire, refuse
from raysponse.service.models.embedder import Encoder, relevance, unit_length
from raysponse.service.models.encoder_client import EncoderReplaced
from raysponse.service.service import Service

MAX_INPUTS = 2048
MAX_TOKENS = 1 << 20  # In one request.
MAX_ATTEMPTS = 4  # While replicas are being replaced.
ROLES: dict[str, Role] = {
    **dict.fromkeys(("query", "search_query"), "query"),
    **dict.fromkeys(("document", "search_document", "passage"), "document"),
}
# Ignoring one of these would give other numbers than were asked for. Each has the values that ask for nothing.
REFUSED = {
    "messages": ([],),
    "add_special_tokens": (True,),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "truncation_side": ("right",),
    "normalize": (),
    "use_activation": (),
    "raw_scores": (False,),
    "rank_fields": ([], ["text"]),
    "instruction": ("",),
    "prompt_name": (),
}

router = APIRouter()

Text = Annotated[str, Field(min_length=1)]
Tokens = Annotated[list[int], Field(min_length=1)]


def _as_list(value: Any) -> Any:
    is_tokens = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if isinstance(value, str) or is_tokens else value


class EncoderBody(Wire):
    model: Name | None = None
    user: Name | None = None
    truncate: bool = False
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None  # vLLM's. With -1 it is the model's context.

    @classmethod
    def normalize(cls, data: JsonDict) -> JsonDict:
        refuse_unless_neutral(data, REFUSED)
        return data

    def limit(self, encoder: Encoder) -> int:
        """The most tokens in one row."""
        context_tokens = encoder.info.context_tokens
        if self.truncate_prompt_tokens in (None, -1):
            return context_tokens
        assert self.truncate_prompt_tokens is not None
        if not 0 < self.truncate_prompt_tokens <= context_tokens:
            refuse("truncate_prompt_tokens", f"It should be -1, or from 1 to the model's context of {context_tokens}.")
        return self.truncate_prompt_tokens

    def check_cut(self, param: str, encoder: Encoder) -> None:
        """A text is cut only if the client asks for that: its end would silently count for nothing."""
        if not self.truncate and self.truncate_prompt_tokens is None:
            message = (
                f"This model's maximum context length is {encoder.info.context_tokens} tokens, and {param} makes an "
                "input that is longer. Split the text, or set truncate to true to have it cut."
            )
            raise ApiError(message, param, "context_length_exceeded")


class EmbeddingsBody(EncoderBody):
    input: Annotated[list[Text] | list[Tokens], Field(min_length=1, max_length=MAX_INPUTS), BeforeValidator(_as_list)]
    input_type: Literal["query", "search_query", "document", "search_document", "passage"] | None = None
    dimensions: PositiveInt | None = None
    encoding_format: Literal["float", "base64"] = "float"


def _as_text(value: Any) -> Any:
    return value["text"] if isinstance(value, dict) and "text" in value else value


class RerankBody(EncoderBody):
    query: Text
    documents: Annotated[list[Annotated[str, BeforeValidator(_as_text)]], Field(min_length=1, max_length=MAX_INPUTS)]
    top_n: Annotated[int, Field(ge=0)] = 0  # With 0, all.
    return_documents: bool = True
    max_tokens_per_doc: PositiveInt | None = None  # Cohere's.

    def check_cut(self, param: str, encoder: Encoder) -> None:
        if self.max_tokens_per_doc is None:
            super().check_cut(param, encoder)


@router.post("/v1/embeddings")
async def embeddings(request: Request) -> Response:
    body = await read_body(EmbeddingsBody, request)
    return await _reply(request, body, await create_embeddings(service_of(request), body, tenant_of(request)))


@router.post("/v1/rerank")
@router.post("/v2/rerank", include_in_schema=False)  # Where Cohere's SDK sends it.
async def rerank(request: Request) -> Response:
    service = service_of(request)
    body = await read_body(RerankBody, request)
    await service.meter.limiter.admit(tenant_of(request), "requests", 1)
    return await _reply(request, body, await _on_current_model(lambda: _rerank(service, body, tenant_of(request))))


async def create_embeddings(service: Service, body: EmbeddingsBody, tenant: str, *, is_batch: bool = False) -> JsonDict:
    """A batch's line counts against no rate limit."""
    if not is_batch:
        await service.meter.limiter.admit(tenant, "requests", 1)
    return await _on_current_model(lambda: _embed(service, body, tenant, is_batch))


async def _reply(request: Request, body: EncoderBody, answer: JsonDict) -> Response:
    text = await service_of(request).off_loop(tenant_of(request), encode, answer)
    return Response(text, headers=ignored_header(body.ignored()), media_type="application/json")


async def _on_current_model(answer: Callable[[], Awaitable[JsonDict]]) -> JsonDict:
    """All of one reply comes from one version of the model."""
    for _ in range(MAX_ATTEMPTS - 1):
        try:
            return await answer()
        except EncoderReplaced:
            pass
    return await answer()


async def _embed(service: Service, body: EmbeddingsBody, tenant: str, is_batch: bool) -> JsonDict:
    encoder = await service.encoders.embedder(body.model)
    if body.dimensions and body.dimensions > encoder.dimensions:
        refuse("dimensions", f"This model's vectors have {encoder.dimensions}.")
    texts = [entry for entry in body.input if isinstance(entry, str)]
    if texts:
        inputs = encoder.input.rows(texts, ROLES.get(body.input_type or ""), body.limit(encoder))
    elif body.input_type:
        refuse("input_type", "It adds a prompt to a text, and so can't be combined with token ids.")
    else:
        inputs = encoder.input.given([entry for entry in body.input if isinstance(entry, list)], body.limit(encoder))
    rows = await encoder.tokenize(tenant, inputs, lambda index: body.check_cut(f"input[{index}]", encoder))
    usage = _usage(rows, "input")
    async with _charged(service, tenant, 0 if is_batch else usage["total_tokens"]):
        vectors = await encoder.run(rows, tenant, is_batch=is_batch)
    data = await service.off_loop(tenant, _embedding_objects, vectors, body)
    return {"object": "list", "model": encoder.name, "data": data, "usage": usage}


def _embedding_objects(vectors: Floats, body: EmbeddingsBody) -> list[JsonDict]:
    if body.dimensions and body.dimensions < vectors.shape[1]:
        vectors = unit_length(vectors[:, : body.dimensions])
    if body.encoding_format == "base64":
        values = [base64.b64encode(vector.tobytes()).decode() for vector in vectors.astype("<f4")]
    else:
        values = vectors.tolist()
    return [{"object": "embedding", "index": index, "embedding": value} for index, value in enumerate(values)]


async def _rerank(service: Service, body: RerankBody, tenant: str) -> JsonDict:
    encoder = await service.encoders.reranker(body.model)
    pairs = encoder.input.pairs(body.query, body.documents, body.limit(encoder), body.max_tokens_per_doc)
    rows = await encoder.tokenize(tenant, pairs, lambda index: body.check_cut(f"documents[{index}]", encoder))
    usage = _usage(rows, "documents")
    async with _charged(service, tenant, usage["total_tokens"]):
        logits = await encoder.run(rows, tenant)
    scores = relevance(logits).tolist()
    best = (-logits[:, 0]).argsort(kind="stable").tolist()[: body.top_n or None]  # Scores near 1 would tie.
    results: list[JsonDict] = [{"index": index, "relevance_score": scores[index]} for index in best]
    if body.return_documents:
        results = [result | {"document": {"text": body.documents[result["index"]]}} for result in results]
    return {"id": new_id("rerank"), "model": encoder.name, "usage": usage, "results": results}


@asynccontextmanager
async def _charged(service: Service, tenant: str, tokens: int) -> AsyncIterator[None]:
    """Takes tokens from the tenant's limit, and gives them back if the server fails."""
    if tokens:
        await service.meter.limiter.admit(tenant, "tokens", tokens)
    try:
        yield
    except ApiError:
        service.meter.limiter.charge(tenant, "tokens", -tokens)
        raise


def _usage(rows: list[Row], param: str) -> JsonDict:
    """It refuses a request that has too many tokens."""
    tokens = sum(len(row.tokens) for row in rows)
    if tokens > MAX_TOKENS:
        refuse(param, f"It has {tokens} tokens in all, and the limit for a request is {MAX_TOKENS}.", "limit_exceeded")
    return {"prompt_tokens": tokens, "total_tokens": tokens}
