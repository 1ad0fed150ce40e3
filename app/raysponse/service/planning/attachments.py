"""Every attachment passes here once, on its way in. What is stored or sealed is data that has passed."""

import asyncio
import base64
import hashlib
from collections.abc import Collection, Sequence

import aiohttp
from cachetools import LRUCache
from yarl import URL

from raysponse.core.job import Kind
from raysponse.core.request.attachment import KINDS, Attachment
from raysponse.core.request.items import Item, Message, Part, Unreadable, attachments_of, with_attachments
from raysponse.core.wire import refuse
from raysponse.media.limits import MediaLimits, PastLimit, check, has_soundtrack

MAX_REDIRECTS = 5
REDIRECTS = (301, 302, 303, 307, 308)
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
            found[part.source] = f"data:{reply.content_type.partition(',')[0]};base64,{base64.b64encode(data).decode()}"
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

    def __init__(self, limits: MediaLimits) -> None:
        self.limits = limits
        self._decoding = asyncio.Semaphore(MAX_CONCURRENT_CHECKS)
        self._passed: LRUCache[tuple[str, Kind, bytes], bool] = LRUCache(MAX_REMEMBERED)

    async def admit(self, items: list[Item], tenant: str, kinds: Collection[Kind] = KINDS) -> list[Item]:
        """The items, with remote files as data."""
        _check_question(items)
        parts = attachments_of(items)
        if not parts:
            return items
        in_replies = attachments_of(item for item in items if isinstance(item, Message) and item.role == "assistant")
        if in_replies:
            raise in_replies[0].refusal("An assistant's message holds only text")
        check_kinds(parts, kinds)
        check_count(parts, self.limits.max_count)
        remote = [part for part in parts if part.is_remote]
        if remote:
            found = await fetch(remote, self.limits)
            items = with_attachments(items, lambda part: [_from(part, found[part.source]) if part.is_remote else part])
        for part in attachments_of(items):
            await self._check(part, tenant)
        return items

    async def _check(self, part: Attachment, tenant: str) -> None:
        if not part.kind:
            await asyncio.to_thread(lambda: part.text)
            return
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
    """Refuses a question about an uploaded file, since there are none here. In history, a note stands for one."""
    if not (items and isinstance(items[-1], Message)):
        return
    for part in items[-1].content:
        if isinstance(part, Unreadable) and part.is_file:
            refuse(part.param, "file_id is not supported: send the file's bytes.")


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


def _from(part: Attachment, source: str) -> Attachment:
    return part.model_copy(update={"source": source})
