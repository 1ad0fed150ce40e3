"""`file_search` and `web_search`, as server tools."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate

from pydantic_core import from_json

from raysponse.core.errors import ApiError
from raysponse.core.request.items import ServerSearch
from raysponse.core.request.search import SEARCH_NAMES, SOURCES, DomainFilters, FileSearch, WebSearch
from raysponse.core.request.tools import Function, HostedTool, Tool
from raysponse.core.request.turn import LoadedTurn, Turn
from raysponse.core.wire import JsonDict, refuse
from raysponse.service.output.events import ServerItem
from raysponse.service.retrieval.search import MAX_QUERY_CHARACTERS, Searcher
from raysponse.service.state.journal import Journal
from raysponse.service.state.stored_items import sources_of
from raysponse.service.tools.citations import Source, cite
from raysponse.service.tools.searxng import Searxng
from raysponse.service.tools.server_tool import NextId, ServerTool, ToolCall

PARAMETERS = {
    "type": "object",
    "properties": {"query": {"type": "string", "description": "What to look for."}},
    "required": ["query"],
}
WEB_RESULTS = {"low": 3, "medium": 8, "high": 20}
MAX_SNIPPET_CHARACTERS = 2000
MAX_SOURCES = 100
MAX_SOURCE_CHARACTERS = 200_000


@dataclass(frozen=True)
class SearchTools:
    """What this server can search."""

    searcher: Searcher
    searxng: Searxng | None

    def narrow(self, turn: Turn, journal: Journal) -> Turn:
        """The turn, in which a web search that can't be run here is a hosted tool, like any other such."""
        if len({SEARCH_NAMES[search.type] for search in turn.searches}) < len(turn.searches):
            refuse("tools", "There may be one file_search, which can name several stores, and one web_search.")
        web = next((search for search in turn.searches if isinstance(search, WebSearch)), None)
        if not web:
            return turn
        if journal.remember("web_search", bool(self.searxng) and web.external_web_access):
            return replace(turn, ignored=turn.ignored | {f"tools.{name}" for name in web.ignored_options()})
        return replace(
            turn,
            searches=[search for search in turn.searches if search is not web],
            tools=[*turn.tools, HostedTool(type=web.type)],
            ignored=turn.ignored | {f"tools.{web.type}"},
        )

    async def open(self, loaded: LoadedTurn, context_tokens: int, journal: Journal) -> list[ServerTool]:
        tools: list[ServerTool] = []
        for search in loaded.turn.searches:
            if isinstance(search, WebSearch):
                tools.append(WebSearchTool(self.searxng, search, loaded, context_tokens))
                continue
            if not journal.is_replaying:  # A run goes on though its store has been deleted since.
                await self._check(loaded.turn.tenant, search)
            tools.append(FileSearchTool(self.searcher, search, loaded, context_tokens))
        return tools

    async def _check(self, tenant: str, search: FileSearch) -> None:
        try:
            await self.searcher.check(tenant, search.vector_store_ids, search)
        except ApiError as error:
            if error.status >= 500:
                raise
            raise ApiError(f"tools: {error.message}", "tools", error.code, error.status) from None


class SearchTool(ABC):
    """A function with one argument, the query. Its item keeps the results for later turns, listed or not."""

    name: str
    description: str
    id_prefix: str
    is_repeatable = True
    is_parallel = False

    def __init__(self, loaded: LoadedTurn, context_tokens: int) -> None:
        self._turn = loaded.turn
        self._room = context_tokens  # In bytes, for one search's results: about a quarter of the context.
        self.sources: list[Source] = []
        for item in loaded.all_items:
            if isinstance(item, ServerSearch) and item.name == self.name:
                self._remember(item.query, item.found)

    @abstractmethod
    async def _search(self, query: str) -> list[JsonDict]: ...

    @abstractmethod
    def _fields(self, query: str, results: list[JsonDict] | None) -> JsonDict:
        """Of its item, apart from the status and the results."""

    @abstractmethod
    def _source(self, query: str, result: JsonDict) -> Source: ...

    def declare(self) -> list[Tool]:
        return [Function(name=self.name, description=self.description, parameters=PARAMETERS)]

    def handles(self, name: str) -> bool:
        return name == self.name

    def announce(self, next_id: NextId) -> None:
        return None

    def approved_calls(self) -> list[ToolCall]:
        return []

    def close(self) -> None:
        return None

    def begin(self, call: ToolCall, next_id: NextId, *, is_skipped: bool) -> ServerItem:
        kind = f"{self.name}_call"
        steps = () if is_skipped else ((f"{kind}.in_progress", JsonDict()), (f"{kind}.searching", JsonDict()))
        fields = self._fields(_query_of(call), None) | {"status": "in_progress", "results": None}
        return ServerItem(next_id(self.id_prefix), kind, fields, steps)

    async def call(self, call: ToolCall, arguments: JsonDict) -> JsonDict:
        query = _query_of(call)
        if not query:
            return self.failure('It needs the argument "query", a string.')
        try:
            return {"results": await self._search(query)}
        except ApiError as error:
            return self.failure(error.message)

    def failure(self, message: str) -> JsonDict:
        return {"error": message}

    def finish(self, item: ServerItem, call: ToolCall, result: JsonDict | None) -> ServerItem:
        if result is None:
            return replace(item, fields=item.fields | {"status": "incomplete"}, steps=())
        if "error" in result:
            return replace(item, fields=item.fields | {"status": "failed", "error": result["error"]}, steps=())
        query = _query_of(call)
        results = result["results"]
        self._remember(query, results)
        is_listed = f"{item.type}.results" in self._turn.includes
        fields = self._fields(query, results) | {"status": "completed", "results": results if is_listed else None}
        steps = ((f"{item.type}.completed", JsonDict()),)
        return replace(item, fields=fields, steps=steps, unlisted_results=None if is_listed else results)

    def _remember(self, query: str, results: list[JsonDict]) -> None:
        """The latest search comes first. Citing runs on the event loop, so only so much is kept."""
        sources = [self._source(query, result) for result in results[:MAX_SOURCES]] + self.sources
        sizes = accumulate(len(source.text) + len(source.query) for source in sources[:MAX_SOURCES])
        self.sources = sources[: sum(size <= MAX_SOURCE_CHARACTERS for size in sizes)]

    def _fitting(self, results: list[JsonDict], field: str) -> list[JsonDict]:
        """The best results that the prompt has room for. If the first alone is too long, it is cut."""
        kept: list[JsonDict] = []
        room = self._room
        for result in results:
            text = result[field].encode()
            if len(text) > room:
                return kept or [result | {field: text[:room].decode(errors="ignore")}]
            kept.append(result)
            room -= len(text)
        return kept


class FileSearchTool(SearchTool):
    name = "file_search"
    description = "Search the user's documents. Use it for any question that they may answer."
    id_prefix = "fs"

    def __init__(self, searcher: Searcher, search: FileSearch, loaded: LoadedTurn, context_tokens: int) -> None:
        super().__init__(loaded, context_tokens)
        self._searcher = searcher
        self._options = search

    async def _search(self, query: str) -> list[JsonDict]:
        hits = await self._searcher.search(self._turn.tenant, self._options.vector_store_ids, [query], self._options)
        return self._fitting([vars(hit.passage) | {"score": hit.score} for hit in hits], "text")

    def _fields(self, query: str, results: list[JsonDict] | None) -> JsonDict:
        return {"queries": [query] if query else []}

    def _source(self, query: str, result: JsonDict) -> Source:
        file = {name: str(result.get(name, "")) for name in ("file_id", "filename")}
        return Source(str(result.get("text", "")), query, {"type": "file_citation", **file})


class WebSearchTool(SearchTool):
    name = "web_search"
    description = "Search the web. Use it for recent events, and for facts that you are not sure of."
    id_prefix = "ws"

    def __init__(self, searxng: Searxng | None, search: WebSearch, loaded: LoadedTurn, context_tokens: int) -> None:
        super().__init__(loaded, context_tokens)
        self._searxng = searxng
        self._options = search

    async def _search(self, query: str) -> list[JsonDict]:
        if not self._searxng:  # The run began under another config.
            raise ApiError("This server has no search engine.")
        found = await self._searxng.search(query, self._options.filters or DomainFilters())
        results = [
            {
                "type": "text_result",
                "url": result.url,
                "title": (result.title or "")[:MAX_SNIPPET_CHARACTERS],
                "snippet": (result.content or "")[:MAX_SNIPPET_CHARACTERS],
            }
            for result in found[: WEB_RESULTS[self._options.search_context_size]]
        ]
        return self._fitting(results, "snippet")

    def _fields(self, query: str, results: list[JsonDict] | None) -> JsonDict:
        action: JsonDict = {"type": "search", "query": query, "queries": [query] if query else []}
        if results is not None and SOURCES in self._turn.includes:
            action["sources"] = sources_of(results)
        return {"action": action}

    def _source(self, query: str, result: JsonDict) -> Source:
        page = {name: str(result.get(name, "")) for name in ("url", "title")}
        return Source(f"{page['title']}\n{result.get('snippet', '')}", query, {"type": "url_citation", **page})


def cite_results(tools: Iterable[ServerTool], answer: str) -> list[JsonDict]:
    return cite(answer, [source for tool in tools for source in tool.sources])


def _query_of(call: ToolCall) -> str:
    """Empty where the model gave none."""
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        return str(from_json(call.arguments)["query"].strip()[:MAX_QUERY_CHARACTERS])
    return ""
