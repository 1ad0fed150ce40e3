"""Searches the web through the operator's SearXNG server. It fetches no page, and follows no redirect."""

import re
from contextlib import suppress

import aiohttp
from pydantic import BaseModel, ValidationError
from yarl import URL

from raysponse.core.errors import ApiError, unavailable
from raysponse.core.limits import MIB
from raysponse.core.logs import logger
from raysponse.core.request.search import DomainFilters

TIMEOUT_S = 20
MAX_REPLY_BYTES = 4 * MIB
MAX_SITES_IN_QUERY = 8
COMMAND = re.compile(r"(?<!\S)[!:<]+")  # To SearXNG these choose an engine, a language or a timeout, or redirect.


class WebResult(BaseModel):
    url: str | None = None
    title: str | None = None
    content: str | None = None


class SearchReply(BaseModel):
    results: list[WebResult]
    unresponsive_engines: list[object] = []


class Searxng:
    def __init__(self, url: str) -> None:
        self._url = URL(url.rstrip("/").removesuffix("/search") + "/search")

    async def search(self, query: str, filters: DomainFilters) -> list[WebResult]:
        allowed = [_host_of(domain) for domain in filters.allowed_domains]
        blocked = [_host_of(domain) for domain in filters.blocked_domains]
        if 0 < len(allowed) <= MAX_SITES_IN_QUERY:  # Not every engine obeys it, so the results are filtered too.
            query += " " + " OR ".join(f"site:{host}" for host in allowed)
        reply = await self._ask(COMMAND.sub("", query))
        if reply.unresponsive_engines and not reply.results:
            raise _failure("found nothing, and some of its engines did not answer")
        results = []
        for result in reply.results:
            is_page = str(result.url).startswith(("http://", "https://"))
            host = _host_of(str(result.url))
            if is_page and host and not _is_under(host, blocked) and (not allowed or _is_under(host, allowed)):
                results.append(result)
        return results

    async def _ask(self, query: str) -> SearchReply:
        form = {"q": query, "format": "json"}  # In the body, since servers log URLs.
        body = bytearray()
        try:
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(TIMEOUT_S)) as session,
                session.post(self._url, data=form, allow_redirects=False) as reply,
            ):
                if reply.status == 403:
                    raise _failure("answers 403: add json to search.formats in its settings.yml")
                if reply.status != 200:
                    raise _failure(f"answers {reply.status}")
                async for block in reply.content.iter_any():
                    body += block
                    if len(body) > MAX_REPLY_BYTES:
                        raise _failure("sends too much")
            return SearchReply.model_validate_json(body)
        except TimeoutError:
            raise _failure(f"did not answer within {TIMEOUT_S} seconds") from None
        except aiohttp.ClientError:
            raise _failure("can't be reached") from None
        except ValidationError:
            raise _failure("does not answer with SearXNG's JSON") from None


def _failure(reason: str) -> ApiError:
    logger.warning("A web search failed: the SearXNG server %s.", reason)
    return unavailable("The search engine is not available.")


def _host_of(address: str) -> str:
    """Of a URL or a bare domain, in its ASCII form."""
    with suppress(ValueError):
        host = URL(address if "://" in address else f"https://{address.strip().lstrip('*.')}").raw_host
        return (host or "").rstrip(".")
    return ""


def _is_under(host: str, domains: list[str]) -> bool:
    return any(host == domain or host.endswith(f".{domain}") for domain in domains)
