"""/v1/files."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Literal
from urllib.parse import quote
from weakref import WeakValueDictionary

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from raysponse.api.transport.http import ignored_header, json_reply, read_query, service_of, tenant_of
from raysponse.api.transport.uploads import GRACE_S, MAX_SILENCE_S, MIN_BYTES_PER_S
from raysponse.core.errors import ApiError
from raysponse.core.limits import MIB
from raysponse.core.paging import PageQuery
from raysponse.core.wire import MAX_NAME_CHARACTERS, read, refuse

MAX_FILE_BYTES = 512 * MIB
MAX_FORM_FIELDS = 16
MAX_FIELD_BYTES = 4096
MAX_FORM_BYTES = MAX_FILE_BYTES + MIB
UPLOADS_PER_TENANT = 8  # Each is held in a temporary file until it is whole. The rest wait.

router = APIRouter(prefix="/v1/files")
_UPLOAD_SLOTS: WeakValueDictionary[tuple[int, str], asyncio.Semaphore] = WeakValueDictionary()


class FileForm(BaseModel):
    model_config = ConfigDict(extra="allow", hide_input_in_errors=True)

    purpose: Literal["assistants", "batch", "user_data", "vision", "evals", "fine-tune"]
    anchor: Literal["created_at"] | None = Field(None, alias="expires_after[anchor]")
    lifetime_s: int | None = Field(None, alias="expires_after[seconds]", ge=3600, le=2_592_000)


class FileQuery(PageQuery):
    limit: int = Field(10_000, ge=1, le=10_000)
    purpose: str | None = None


@router.post("")
async def create_file(request: Request) -> Response:
    async with _received(request) as form:
        upload = form.get("file")
        if not isinstance(upload, UploadFile):
            refuse("file", "It should be a part of the form with a filename.")
        fields = read(FileForm, {name: value for name, value in form.items() if name != "file"})
        filename = upload.filename or "upload"
        if len(filename) > MAX_NAME_CHARACTERS:
            refuse("file", f"Its name should have at most {MAX_NAME_CHARACTERS} characters.")
        if fields.anchor and not fields.lifetime_s:
            refuse("expires_after[seconds]", "Field required.")
        _check_size(upload.size or 0, MAX_FILE_BYTES)
        files = service_of(request).files
        file = await files.create(tenant_of(request), filename, fields.purpose, _blocks(upload), fields.lifetime_s)
    return json_reply(file.wire(), headers=ignored_header(fields.model_extra or ()))


@router.get("")
async def list_files(request: Request) -> Response:
    wanted, headers = read_query(FileQuery, request)
    page = await service_of(request).files.page(tenant_of(request), wanted, wanted.purpose)
    return json_reply(page.wire(), headers=headers)


@router.get("/{id}")
async def retrieve_file(request: Request, id: str) -> Response:
    file = await service_of(request).files.get(tenant_of(request), id)
    return json_reply(file.wire())


@router.delete("/{id}")
async def delete_file(request: Request, id: str) -> Response:
    await service_of(request).files.delete(tenant_of(request), id)
    return json_reply({"id": id, "object": "file", "deleted": True})


@router.get("/{id}/content")
async def retrieve_file_content(request: Request, id: str) -> Response:
    files = service_of(request).files
    file = await files.get(tenant_of(request), id)
    blocks = files.blocks(file)
    first = await anext(blocks, b"")  # Before the headers, so that missing bytes are an HTTP error.

    async def body() -> AsyncIterator[bytes]:
        async with aclosing(blocks):
            yield first
            async for block in blocks:
                yield block

    headers = {
        "content-length": str(file.bytes),
        "content-disposition": f"attachment; filename*=UTF-8''{quote(file.filename, safe='')}",
        "x-content-type-options": "nosniff",  # A browser must never show an upload as a page of this origin.
    }
    return StreamingResponse(body(), headers=headers, media_type="application/octet-stream")


@asynccontextmanager
async def _received(request: Request) -> AsyncIterator[FormData]:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise ApiError("A file is uploaded as multipart/form-data, with the parts file and purpose.", "file")
    if request.headers.get("content-encoding", "identity") != "identity":
        raise ApiError("An upload takes no Content-Encoding.", code="unsupported_content_encoding", status=415)
    _check_size(int(request.headers.get("content-length", 0)), MAX_FORM_BYTES)
    owner = (id(request.app), tenant_of(request))
    async with _UPLOAD_SLOTS.setdefault(owner, asyncio.Semaphore(UPLOADS_PER_TENANT)):
        parser = MultiPartParser(
            request.headers, _paced(request), max_files=1, max_fields=MAX_FORM_FIELDS, max_part_size=MAX_FIELD_BYTES
        )
        try:
            form = await parser.parse()
        except MultiPartException as error:
            raise ApiError(f"The form can't be read. {error.message}", code="invalid_value") from None
        try:
            yield form
        finally:
            await form.close()


async def _paced(request: Request) -> AsyncGenerator[bytes, None]:
    """The body, unless it is too large or too slow. Unlike a JSON body, it may take as long as its size needs."""
    clock = asyncio.get_running_loop().time
    began = clock()
    size = 0
    stream = request.stream()
    while True:
        deadline = min(began + GRACE_S + size / MIN_BYTES_PER_S, clock() + MAX_SILENCE_S)
        try:
            async with asyncio.timeout_at(deadline):
                block = await anext(stream, None)
        except TimeoutError:
            raise ApiError("The body arrived too slowly.", code="request_timeout", status=408) from None
        if block is None:
            return
        size += len(block)
        _check_size(size, MAX_FORM_BYTES)
        yield block


async def _blocks(upload: UploadFile) -> AsyncIterator[bytes]:
    while block := await upload.read(MIB):
        yield block


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ApiError(f"file: It is larger than {MAX_FILE_BYTES // MIB} MiB.", "file", "request_too_large", 413)
