"""/v1/conversations and their items."""

from typing import Annotated

from fastapi import APIRouter, Request, Response
from pydantic import BeforeValidator

from raysponse.api.transport.body_limits import read_body
from raysponse.api.transport.http import ignored_header, json_reply, read_items_query, store_of
from raysponse.core.errors import ApiError
from raysponse.core.paging import PageQuery
from raysponse.core.request.attachment import locate
from raysponse.core.request.items import Item
from raysponse.core.wire import Wire

router = APIRouter(prefix="/v1/conversations")
Items = Annotated[list[Item], BeforeValidator(locate)]


class Metadata(Wire):
    metadata: dict[str, str] = {}


class NewConversation(Metadata):
    items: Items = []


class NewItems(Wire):
    items: Items


@router.post("")
async def create_conversation(request: Request) -> Response:
    body = await read_body(NewConversation, request, if_empty=b"{}")
    conversation = await store_of(request).create_conversation(body.metadata, body.items)
    return json_reply(conversation, headers=_ignored(request, body))


@router.get("/{id}")
async def retrieve_conversation(request: Request, id: str) -> Response:
    return json_reply(await store_of(request).conversation(id))


@router.post("/{id}")
async def update_conversation(request: Request, id: str) -> Response:
    body = await read_body(Metadata, request)
    if "metadata" not in request.state.json:  # Null clears it, and leaving it out must not.
        raise ApiError("metadata: Field required.", "metadata", "invalid_value")
    return json_reply(await store_of(request).set_metadata(id, body.metadata), headers=ignored_header(body.ignored()))


@router.delete("/{id}")
async def delete_conversation(request: Request, id: str) -> Response:
    await store_of(request).delete_conversation(id)
    return json_reply({"id": id, "object": "conversation.deleted", "deleted": True})


@router.post("/{id}/items")
async def create_items(request: Request, id: str) -> Response:
    body = await read_body(NewItems, request)
    page = await store_of(request).add_items(id, body.items)
    return json_reply(page.wire(), headers=_ignored(request, body))


@router.get("/{id}/items")
async def list_items(request: Request, id: str) -> Response:
    wanted, headers = read_items_query(PageQuery, request)
    return json_reply((await store_of(request).items(id, wanted)).wire(), headers=headers)


@router.get("/{id}/items/{item_id}")
async def retrieve_item(request: Request, id: str, item_id: str) -> Response:
    return json_reply(await store_of(request).item(id, item_id))


@router.delete("/{id}/items/{item_id}")
async def delete_item(request: Request, id: str, item_id: str) -> Response:
    return json_reply(await store_of(request).delete_item(id, item_id))


def _ignored(request: Request, body: Wire) -> dict[str, str]:
    return ignored_header([*body.ignored(), *set(request.headers) & {"idempotency-key"}])
