"""Input items as they are stored and listed: with the ids and fields that a request may leave out."""

from collections.abc import Collection, Iterable

from pydantic import TypeAdapter

from raysponse.core.ids import new_id
from raysponse.core.request.items import SEARCH_CALL_TYPES, Item, Message, Part, Reasoning, Result, Text
from raysponse.core.request.search import SOURCES
from raysponse.core.wire import JsonDict

ITEMS = TypeAdapter(list[Item])
ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "function_call_output": "fco"}


def to_stored(items: Iterable[Item]) -> list[JsonDict]:
    stored: dict[str, JsonDict] = {}
    for item in items:
        id = item.id if item.id and item.id not in stored else new_id(ID_PREFIXES.get(item.type, "item"))
        stored[id] = {"status": "completed"} | item.wire() | _content(item) | {"id": id}
    return list(stored.values())


def from_stored(stored: list[JsonDict]) -> list[Item]:
    return ITEMS.validate_python(stored)


def as_listed(stored: JsonDict, includes: Collection[str]) -> JsonDict:
    """A stored item as a client gets it. A search's results are kept in any case, and listed on request."""
    if stored["type"] not in SEARCH_CALL_TYPES:
        return stored
    item = dict(stored)
    results = item.pop("unlisted_results", None)
    if results is None:
        results = item.get("results")
    if not isinstance(results, list):
        return item
    if f"{item['type']}.results" in includes:
        item["results"] = results
    if SOURCES in includes and isinstance(item.get("action"), dict):
        item["action"] = {"sources": sources_of(results)} | item["action"]
    return item


def sources_of(results: Iterable[object]) -> list[JsonDict]:
    """The pages that a web search found."""
    return [{"type": "url", "url": one["url"]} for one in results if isinstance(one, dict) and "url" in one]


def _content(item: Item) -> JsonDict:
    def typed(parts: Iterable[Part], kind: str, **required: object) -> list[JsonDict]:
        return [required | part.wire() | ({"type": kind} if isinstance(part, Text) else {}) for part in parts]

    match item:
        case Message(role="assistant"):
            return {"content": typed(item.content, "output_text", annotations=[])}
        case Message():
            return {"content": typed(item.content, "input_text")}
        case Reasoning():
            return {"content": typed(item.content, "reasoning_text"), "summary": typed(item.summary, "summary_text")}
        case Result(output=[Text(text=text)]):
            return {"output": text}
        case Result():
            return {"output": typed(item.output, "input_text")}
    return {}
