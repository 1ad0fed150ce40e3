"""Anthropic's web search tool, and the blocks that show one of its searches."""

from collections.abc import Iterator
from typing import Literal

from raysponse.core.request.search import DomainFilters, WebSearch
from raysponse.core.wire import JsonDict, Name
from raysponse.service.output.events import ServerItem

TYPE_PREFIX = "web_search_"  # A date follows.


class SearchTool(DomainFilters):
    type: Name
    name: Literal["web_search"] = "web_search"

    def search(self) -> WebSearch:
        filters = DomainFilters(allowed_domains=self.allowed_domains, blocked_domains=self.blocked_domains)
        return WebSearch(type="web_search", filters=filters)


def search_blocks(item: ServerItem) -> Iterator[JsonDict]:
    """A finished search, as its call and then its results."""
    id = item.id.replace("ws_", "srvtoolu_", 1)
    yield {
        "type": "server_tool_use",
        "id": id,
        "name": "web_search",
        "input": {"query": item.fields["action"]["query"]},
    }
    yield {"type": "web_search_tool_result", "tool_use_id": id, "content": _results(item)}


def _results(item: ServerItem) -> list[JsonDict] | JsonDict:
    if item.fields["status"] != "completed":
        code = "unavailable" if item.fields["action"]["query"] else "invalid_tool_input"
        return {"type": "web_search_tool_result_error", "error_code": code}
    # Results aren't shown to the model again in later requests, so there is nothing to encrypt.
    return [
        {"type": "web_search_result", "url": result["url"], "title": result["title"], "encrypted_content": ""}
        for result in item.unlisted_results or []
    ]
