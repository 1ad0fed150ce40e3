"""What a search asks for: filters, ranking, and the `file_search` and `web_search` tools."""

import operator
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, Field, NonNegativeFloat, Tag, model_validator

from raysponse.core.wire import JsonDict, Name, Wire, by_type

MAX_COMPARISONS = 256
MAX_STORES = 16
ORDERINGS = {"gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}
WebSearchType = Literal["web_search", "web_search_2025_08_26", "web_search_preview", "web_search_preview_2025_03_11"]
WEB_SEARCH_TYPES: tuple[str, ...] = get_args(WebSearchType)
SEARCH_TAGS = {"file_search": "FileSearch", **dict.fromkeys(WEB_SEARCH_TYPES, "WebSearch")}
SOURCES = "web_search_call.action.sources"
SEARCH_INCLUDES = frozenset({"file_search_call.results", "web_search_call.results", SOURCES})
# The function that the model is shown for each type of tool.
SEARCH_NAMES = {"file_search": "file_search", **dict.fromkeys(WEB_SEARCH_TYPES, "web_search")}

Value = Annotated[str, Field(max_length=512)] | bool | int | float
Attributes = Annotated[dict[Annotated[str, Field(max_length=64)], Value], Field(max_length=16)]


def _typed(value: object) -> tuple[str, Any]:
    """Python takes true for 1, and a filter must not."""
    return ("text" if isinstance(value, str) else "flag" if isinstance(value, bool) else "number"), value


class Comparison(Wire):
    type: Literal["eq", "ne", "gt", "gte", "lt", "lte", "in", "nin"]
    key: Name
    value: Value | Annotated[list[Value], Field(max_length=10_000)]

    @model_validator(mode="after")
    def _has_the_right_value(self) -> Self:
        if isinstance(self.value, list) != (self.type in ("in", "nin")):
            raise ValueError("The value should be a list for in and nin, and for no other type")
        return self

    @property
    def size(self) -> int:
        return 1

    @cached_property
    def _values(self) -> set[tuple[str, Any]]:
        return set(map(_typed, self.value if isinstance(self.value, list) else [self.value]))

    def matches(self, attributes: JsonDict) -> bool:
        """A file without the key, or with a value of another type, passes only `ne` and `nin`."""
        kind, value = _typed(attributes[self.key]) if self.key in attributes else (None, None)
        if self.type in ORDERINGS:
            wanted_kind, wanted = _typed(self.value)
            return kind == wanted_kind and bool(ORDERINGS[self.type](attributes[self.key], wanted))
        return ((kind, value) in self._values) == (self.type in ("eq", "in"))


class Compound(Wire):
    type: Literal["and", "or"]
    filters: list["AnyFilter"]

    @property
    def size(self) -> int:
        return 1 + sum(inner.size for inner in self.filters)

    def matches(self, attributes: JsonDict) -> bool:
        results = (inner.matches(attributes) for inner in self.filters)
        return all(results) if self.type == "and" else any(results)


def _check_size(filter: Comparison | Compound) -> Comparison | Compound:
    if filter.size > MAX_COMPARISONS:
        raise ValueError(f"It should have at most {MAX_COMPARISONS} parts")
    return filter


FILTER_TAGS = {
    **dict.fromkeys(("eq", "ne", *ORDERINGS, "in", "nin"), "Comparison"),
    **dict.fromkeys(("and", "or"), "Compound"),
}
AnyFilter = Annotated[
    Annotated[Comparison, Tag("Comparison")] | Annotated[Compound, Tag("Compound")], by_type("a filter", FILTER_TAGS)
]
Filter = Annotated[AnyFilter, AfterValidator(_check_size)]
Compound.model_rebuild()


class HybridWeights(Wire):
    embedding_weight: NonNegativeFloat
    text_weight: NonNegativeFloat

    @model_validator(mode="after")
    def _has_a_weight(self) -> Self:
        if not (self.embedding_weight or self.text_weight):
            raise ValueError("One of the weights should be above 0")
        return self


class RankingOptions(Wire):
    ranker: Name = "auto"  # One of OpenAI's names, or a reranker that is served.
    score_threshold: Annotated[float, Field(ge=0, le=1)] = 0.0
    hybrid_search: HybridWeights | None = None


class SearchOptions(Wire):
    max_num_results: Annotated[int, Field(ge=1, le=50)] = 10
    filters: Filter | None = None
    ranking_options: RankingOptions = RankingOptions()


class FileSearch(SearchOptions):
    type: Literal["file_search"]
    vector_store_ids: Annotated[list[Name], Field(min_length=1, max_length=MAX_STORES)]


class DomainFilters(Wire):
    allowed_domains: Annotated[list[Name], Field(max_length=100)] = []
    blocked_domains: Annotated[list[Name], Field(max_length=100)] = []


class WebSearch(Wire):
    type: WebSearchType
    filters: DomainFilters | None = None
    search_context_size: Literal["low", "medium", "high"] = "medium"
    external_web_access: bool = True

    def ignored(self) -> Iterator[str]:
        """Nothing yet, since a server without a search engine reports the whole tool instead."""
        return iter(())

    def ignored_options(self) -> Iterator[str]:
        return super().ignored()


Search = FileSearch | WebSearch
