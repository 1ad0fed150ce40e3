"""Every attachment passes here once, on its way in. What is stored or sealed is data that has passed."""

import asyncio
import hashlib
import mimetypes
from collections.abc import Collection, Sequence

import aiohttp
from cachetools import LRUCache
from yarl import URL

from raysponse.core.errors import ApiError
from raysponse.core.job import Kind
from raysponse.core.limits import MIB, check_bytes
from raysponse.core.request.attachment import KINDS, Attachment
from raysponse.core.request.items import Item, Message, Part, Unreadable, attachments_of, with_attachments
from raysponse.media.limits import MediaLimits, PastLimit, check, has_soundtrack
from raysponse.service.planning.file_parts import FileParts, data_url
from raysponse.service.retrieval.files import File, Files

MAX_REDIRECTS = 5
REDIRECTS = (301, 302, 303, 307, 308)
MAX_UPLOADED_BYTES = 64 * MIB  # As much as a body could hold.
UNKNOWN_TYPE = "application/octet-stream"
MAX_REMEMBERED = 4096
MAX_CONCURRENT_CHECKS = 2  # A large image is hundreds of megabytes while it is checked.


async def fetch(parts: Sequence[Attachment], limits: MediaLimits) -> dict[str, str]:
    """A data URL for each part's URL."""
    found: dict[str, str] = {}
    room = int(limits.fetch_mib * 2**20)
    deadline = asyncio.get_running_loop().time() + limits.fetch_s
    async with aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar()) as session:
        for part in {part.source: part for part in parts}.values():
            try:
                async with asyncio.timeout_at(deadline), await _follow(session, part, limits.hosts) as reply:
                    data = bytearray()
                    async for block in reply.content.iter_any():
                        data += block
                        room -= len(block)
                        if room < 0:
                            reason = f"A request's URLs may hold {limits.fetch_mib:g} MiB in all"
                            raise part.refusal(reason, "limit_exceeded")
            except TimeoutError:
                raise part.refusal(f"It didn't arrive within {limits.fetch_s:g} seconds") from None
            except (aiohttp.ClientError, ValueError):
                raise part.refusal("Its URL can't be fetched") from None
            found[part.source] = data_url(reply.content_type.partition(",")[0], bytes(data))
    return found


async def _follow(session: aiohttp.ClientSession, part: Attachment, hosts: Sequence[str]) -> aiohttp.ClientResponse:
    url = URL(part.source)  # The object that is checked is the one that is fetched, so no two parsers can disagree.
    for _ in range(MAX_REDIRECTS + 1):
        names = {url.host_port_subcomponent, f"{url.host_subcomponent}:{url.port}"}  # The first omits a default port.
        if url.scheme not in ("http", "https") or names.isdisjoint(host.lower() for host in hosts):
            raise part.refusal("Its URL leads to a host that this server doesn't list. Send a data URL")
        reply = await session.get(url, allow_redirects=False)
        if reply.status == 200:
            return reply
        reply.close()
        if reply.status not in REDIRECTS or "location" not in reply.headers:
            raise part.refusal(f"Its URL answers with the status {reply.status}")
        url = url.join(URL(reply.headers["location"]))
    raise part.refusal(f"Its URL redirects more than {MAX_REDIRECTS} times")


class Attachments:
    """Fetches and checks attachments. It remembers those that have passed, since clients replay their history."""

    def __init__(self, limits: MediaLimits, files: Files) -> None:
        self.limits = limits
        self._files = files
        self._file_parts = FileParts()
        self._decoding = asyncio.Semaphore(MAX_CONCURRENT_CHECKS)
        self._passed: LRUCache[tuple[str, Kind, bytes], bool] = LRUCache(MAX_REMEMBERED)

    async def admit(self, items: list[Item], tenant: str, kinds: Collection[Kind] | None = None) -> list[Item]:
        """The items, with remote and uploaded files as data, and documents as text and pictures.

        `kinds` are those that the model takes. Where no model is known yet, any may pass, and pages get no pictures.
        """
        _check_question(items)
        parts = attachments_of(items)
        if not parts:
            return items
        in_replies = attachments_of(item for item in items if isinstance(item, Message) and item.role == "assistant")
        if in_replies:
            raise in_replies[0].refusal("An assistant's message holds only text")
        sees = "image" in (kinds or ())
        kinds = KINDS if kinds is None else kinds
        check_kinds(parts, kinds)
        check_count(parts, self.limits.max_count)
        remote = [part for part in parts if part.is_remote]
        if remote:
            found = await fetch(remote, self.limits)
            parts = [part.with_source(found[part.source]) if part.is_remote else part for part in parts]
        parts = await self._with_uploads(parts, tenant)

        room = self.limits.max_count - len(parts) if sees else 0
        replacements: list[list[Part]] = []
        for part in parts:
            read = [part] if part.kind else await self._file_parts.of(part, tenant, room)
            room -= len(read) - 1
            check_kinds(read, kinds)
            if read[0].kind:
                await self._check(read[0], tenant)
            replacements.append([*read])
        in_order = iter(replacements)
        return with_attachments(items, lambda _: next(in_order))

    async def _with_uploads(self, parts: list[Attachment], tenant: str) -> list[Attachment]:
        loaded = []
        size = 0
        for part in parts:
            if part.is_upload:
                file = await self._find(part, tenant)
                size += file.bytes
                check_bytes(size, MAX_UPLOADED_BYTES, part.param, "With it, the request's uploaded files are")
                media_type = mimetypes.guess_type(file.filename)[0] if part.kind else None
                data = await self._files.read(file)
                part = part.with_source(await asyncio.to_thread(data_url, media_type or UNKNOWN_TYPE, data))
                if not (part.kind or part.filename):
                    part.filename = file.filename
            loaded.append(part)
        return loaded

    async def _find(self, part: Attachment, tenant: str) -> File:
        try:
            return await self._files.get(tenant, str(part.file_id))
        except ApiError as error:
            if error.status != 404:
                raise
            raise ApiError(f"{part.param}: {error.message}", part.param, error.code, 404) from None

    async def _check(self, part: Attachment, tenant: str) -> None:
        assert part.kind
        digest = await asyncio.to_thread(digest_of, part)
        key = (tenant, part.kind, digest)
        if self._passed.get(key):
            return
        try:
            async with self._decoding:
                await asyncio.to_thread(check, part.kind, part.data, self.limits)
        except ValueError as error:
            code = "limit_exceeded" if isinstance(error, PastLimit) else "invalid_value"
            raise part.refusal(str(error), code) from None
        self._passed[key] = True


def _check_question(items: list[Item]) -> None:
    """Refuses a question about a file that is at another provider. In history, a note stands for one."""
    if not (items and isinstance(items[-1], Message)):
        return
    for part in items[-1].content:
        if isinstance(part, Unreadable) and part.is_file:
            message = f"{part.param}: Its file_id names no file here. Upload the file to /v1/files, or send its bytes."
            raise ApiError(message, part.param, "not_found", 404)


def check_kinds(parts: Sequence[Attachment], kinds: Collection[Kind]) -> None:
    for part in parts:
        if part.kind and part.kind not in kinds:
            raise part.refusal(f"This model takes only {', '.join(['text', *kinds])}", "unsupported_value")


def check_count(parts: Sequence[Attachment], limit: int) -> None:
    if len(parts) > limit:
        raise parts[limit].refusal(f"It is past the limit of {limit} in one input", "limit_exceeded")


def digest_of(part: Attachment) -> bytes:
    return hashlib.sha256(part.data).digest()


def with_soundtracks(items: list[Item]) -> list[Item]:
    """The items, with each video's sound as a part of its own."""

    def with_sound(part: Attachment) -> list[Part]:
        has_sound = part.kind == "video" and has_soundtrack(part.data)
        return [part, part.model_copy(update={"type": "input_audio"})] if has_sound else [part]

    return with_attachments(items, with_sound)
