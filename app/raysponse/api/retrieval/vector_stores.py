"""/v1/vector_stores, with their files and file batches."""

from fastapi import APIRouter, Request, Response

from raysponse.api.retrieval.bodies import (
    FileAttributes,
    FilesQuery,
    ListQuery,
    NewFileBatch,
    NewVectorStore,
    NewVectorStoreFile,
    VectorStoreChange,
    VectorStoreSearch,
)
from raysponse.api.transport.body_limits import read_body
from raysponse.api.transport.http import ignored_header, json_reply, read_query, service_of, tenant_of
from raysponse.core.wire import JsonDict, refuse
from raysponse.service.retrieval.search import Hit
from raysponse.service.retrieval.vector_stores import VectorStores

POLL_SOON = {"openai-poll-after-ms": "250"}  # The SDK would wait a second.
ONE_PAGE = {"has_more": False, "next_page": None}

router = APIRouter(prefix="/v1/vector_stores")


@router.post("")
async def create_vector_store(request: Request) -> Response:
    body = await read_body(NewVectorStore, request, if_empty=b"{}")
    store = await _stores(request).create(tenant_of(request), body.embedding_model, body.fields(), body.entries())
    return json_reply(store, headers=ignored_header(body.ignored()))


@router.get("")
async def list_vector_stores(request: Request) -> Response:
    wanted, headers = read_query(ListQuery, request)
    page = await _stores(request).page(tenant_of(request), wanted, wanted.before)
    return json_reply(page.wire(), headers=headers)


@router.get("/{id}")
async def retrieve_vector_store(request: Request, id: str) -> Response:
    return json_reply(await _stores(request).get(tenant_of(request), id))


@router.post("/{id}")
async def update_vector_store(request: Request, id: str) -> Response:
    body = await read_body(VectorStoreChange, request)
    store = await _stores(request).change(tenant_of(request), id, body.fields(request.state.json))
    return json_reply(store, headers=ignored_header(body.ignored()))


@router.delete("/{id}")
async def delete_vector_store(request: Request, id: str) -> Response:
    await _stores(request).delete(tenant_of(request), id)
    return json_reply({"id": id, "object": "vector_store.deleted", "deleted": True})


@router.post("/{id}/search")
async def search_vector_store(request: Request, id: str) -> Response:
    body = await read_body(VectorStoreSearch, request)
    await service_of(request).meter.limiter.admit(tenant_of(request), "requests", 1)
    hits = await _stores(request).searcher.search(tenant_of(request), [id], body.queries(), body)
    page = {"object": "vector_store.search_results.page", "search_query": body.queries(), "data": [*map(_result, hits)]}
    return json_reply(page | ONE_PAGE, headers=ignored_header(body.ignored()))


@router.post("/{id}/files")
async def create_vector_store_file(request: Request, id: str) -> Response:
    body = await read_body(NewVectorStoreFile, request)
    file = await _stores(request).attach(tenant_of(request), id, body.entry())
    return json_reply(file, headers=ignored_header(body.ignored()))


@router.get("/{id}/files")
async def list_vector_store_files(request: Request, id: str) -> Response:
    return await _list_files(request, id, None)


@router.get("/{id}/files/{file_id}")
async def retrieve_vector_store_file(request: Request, id: str, file_id: str) -> Response:
    return json_reply(await _stores(request).file(tenant_of(request), id, file_id), headers=POLL_SOON)


@router.post("/{id}/files/{file_id}")
async def update_vector_store_file(request: Request, id: str, file_id: str) -> Response:
    body = await read_body(FileAttributes, request)
    if "attributes" not in request.state.json:  # Null clears them, and leaving it out must not.
        refuse("attributes", "Field required.")
    file = await _stores(request).set_attributes(tenant_of(request), id, file_id, body.attributes or {})
    return json_reply(file, headers=ignored_header(body.ignored()))


@router.delete("/{id}/files/{file_id}")
async def delete_vector_store_file(request: Request, id: str, file_id: str) -> Response:
    await _stores(request).detach(tenant_of(request), id, file_id)
    return json_reply({"id": file_id, "object": "vector_store.file.deleted", "deleted": True})


@router.get("/{id}/files/{file_id}/content")
async def retrieve_vector_store_file_content(request: Request, id: str, file_id: str) -> Response:
    filename, text = await _stores(request).text(tenant_of(request), id, file_id)
    page = {"object": "vector_store.file_content.page", "file_id": file_id, "filename": filename}
    return json_reply(page | {"data": [{"type": "text", "text": text}]} | ONE_PAGE)


@router.post("/{id}/file_batches")
async def create_file_batch(request: Request, id: str) -> Response:
    body = await read_body(NewFileBatch, request)
    batch = await _stores(request).create_batch(tenant_of(request), id, body.entries())
    return json_reply(batch, headers=ignored_header(body.ignored()))


@router.get("/{id}/file_batches/{batch_id}")
async def retrieve_file_batch(request: Request, id: str, batch_id: str) -> Response:
    return json_reply(await _stores(request).batch(tenant_of(request), id, batch_id), headers=POLL_SOON)


@router.post("/{id}/file_batches/{batch_id}/cancel")
async def cancel_file_batch(request: Request, id: str, batch_id: str) -> Response:
    return json_reply(await _stores(request).cancel_batch(tenant_of(request), id, batch_id))


@router.get("/{id}/file_batches/{batch_id}/files")
async def list_file_batch_files(request: Request, id: str, batch_id: str) -> Response:
    return await _list_files(request, id, batch_id)


async def _list_files(request: Request, id: str, batch_id: str | None) -> Response:
    wanted, headers = read_query(FilesQuery, request)
    page = await _stores(request).files(tenant_of(request), id, batch_id, wanted.filter, wanted, wanted.before)
    return json_reply(page.wire(), headers=headers)


def _stores(request: Request) -> VectorStores:
    return service_of(request).vector_stores


def _result(hit: Hit) -> JsonDict:
    passage = hit.passage
    file = {"file_id": passage.file_id, "filename": passage.filename, "attributes": passage.attributes}
    return file | {"score": hit.score, "content": [{"type": "text", "text": passage.text}]}
