"""Turns an `input_file` into what a model can read: UTF-8 text and, from a PDF, pictures of its pages."""

import asyncio
import base64
import hashlib
import mimetypes

from cachetools import LRUCache

from raysponse.core.limits import MIB
from raysponse.core.request.attachment import KINDS, Attachment
from raysponse.media.documents import BadDocument, Page, ReadPages, decode_text, needs_parser
from raysponse.service.retrieval.reader import DocumentReader

CPU_S = 30
REMEMBERED_BYTES = 64 * MIB


class FileParts:
    """It remembers the pages of recent documents, since clients replay their history."""

    def __init__(self) -> None:
        self._reader = DocumentReader(CPU_S)
        self._read: LRUCache[tuple[str, bytes, int], list[Page]] = LRUCache(REMEMBERED_BYTES, getsizeof=_size)

    async def of(self, part: Attachment, tenant: str, max_pictures: int) -> list[Attachment]:
        data = await asyncio.to_thread(lambda: part.data)
        try:
            if not needs_parser(data):
                return [await asyncio.to_thread(_as_text_or_medium, part)]
            pages = await self._pages(data, tenant, max_pictures)
        except BadDocument as error:
            raise part.refusal(str(error)) from None
        return await asyncio.to_thread(_as_parts, part, pages)

    async def _pages(self, data: bytes, tenant: str, max_pictures: int) -> list[Page]:
        digest = await asyncio.to_thread(lambda: hashlib.sha256(data).digest())
        key = (tenant, digest, max_pictures)
        pages = self._read.get(key) or await self._reader.run(ReadPages(max_pictures), data, tenant)
        if _size(pages) <= REMEMBERED_BYTES:
            self._read[key] = pages
        return pages


def data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def _as_text_or_medium(part: Attachment) -> Attachment:
    """The bytes are asked before the name, since `.ts` is a video's suffix and `.svg` an image's."""
    try:
        text = decode_text(part.data).encode()
    except BadDocument:
        kind = str(mimetypes.guess_type(part.filename or "")[0]).partition("/")[0]
        if kind not in KINDS:
            raise
        return part.model_copy(update={"type": f"input_{kind}"})
    return part if text == part.data else part.with_source(data_url("text/plain", text))


def _as_parts(part: Attachment, pages: list[Page]) -> list[Attachment]:
    if len(pages) == 1:
        text = pages[0].text
    else:
        text = "\n\n".join(_titled(page, number) for number, page in enumerate(pages, 1))
    pictures = [
        Attachment.model_construct(type="input_image", source=data_url("image/jpeg", page.picture), param=part.param)
        for page in pages
        if page.picture
    ]
    return [part.with_source(data_url("text/plain", text.encode())), *pictures]


def _titled(page: Page, number: int) -> str:
    if page.text:
        return f"[page {number}]\n{page.text}"
    return f"[page {number}, {'shown as an image' if page.picture else 'which has no text that can be read'}]"


def _size(pages: list[Page]) -> int:
    return sum(len(page.text) + len(page.picture or b"") + 1 for page in pages)
