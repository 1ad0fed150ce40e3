"""The bodies and queries of /v1/vector_stores."""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from raysponse.core.paging import PageQuery
from raysponse.core.request.search import Attributes, SearchOptions
from raysponse.core.wire import JsonDict, Name, Wire, refuse
from raysponse.service.retrieval.search import MAX_QUERIES, MAX_QUERY_CHARACTERS
from raysponse.service.retrieval.vector_stores import NewEntry

MAX_BATCH_FILES = 2000

FileIds = Annotated[list[Name], Field(max_length=MAX_BATCH_FILES)]
Query = Annotated[str, Field(max_length=MAX_QUERY_CHARACTERS)]


class ListQuery(PageQuery):
    before: str | None = None


class FilesQuery(ListQuery):
    filter: Literal["in_progress", "completed", "failed", "cancelled"] | None = None


class ChunkSizes(Wire):
    max_chunk_size_tokens: int = Field(ge=100, le=4096)
    chunk_overlap_tokens: int = Field(ge=0)

    @model_validator(mode="after")
    def _overlaps_by_half_at_most(self) -> Self:
        if 2 * self.chunk_overlap_tokens > self.max_chunk_size_tokens:
            raise ValueError("chunk_overlap_tokens should be at most half of max_chunk_size_tokens")
        return self


class ChunkingStrategy(Wire):
    type: Literal["auto", "static"]
    static: ChunkSizes | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if (self.type == "static") != bool(self.static):
            raise ValueError("The field static goes with the type static")
        return self

    @property
    def sizes(self) -> JsonDict | None:
        return self.static.model_dump(include=set(ChunkSizes.model_fields)) if self.static else None


AUTO = ChunkingStrategy(type="auto")


class Expiry(Wire):
    anchor: Literal["last_active_at"]
    days: int = Field(ge=1, le=365)


class VectorStoreChange(Wire):
    name: Name | None = None
    description: Annotated[str, Field(max_length=4096)] | None = None
    metadata: dict[str, str] = {}
    expires_after: Expiry | None = None

    def fields(self, sent: JsonDict | None = None) -> JsonDict:
        """The store's columns. With `sent`, only those that the body names, since a null clears one."""
        days = self.expires_after.days if self.expires_after else None
        columns = {
            "name": ("name", self.name),
            "description": ("description", self.description),
            "metadata": ("metadata", self.metadata),
            "expires_after": ("lifetime_days", days),
        }
        return dict(column for name, column in columns.items() if sent is None or name in sent)


class NewVectorStore(VectorStoreChange):
    file_ids: FileIds = []
    chunking_strategy: ChunkingStrategy = AUTO
    embedding_model: Name | None = None

    def entries(self) -> list[NewEntry]:
        return [NewEntry(id, None, self.chunking_strategy.sizes) for id in self.file_ids]


class FileAttributes(Wire):
    attributes: Attributes | None = None


class NewVectorStoreFile(FileAttributes):
    file_id: Name
    chunking_strategy: ChunkingStrategy = AUTO

    def entry(self) -> NewEntry:
        return NewEntry(self.file_id, self.attributes, self.chunking_strategy.sizes)


class NewFileBatch(FileAttributes):
    file_ids: FileIds = []
    files: Annotated[list[NewVectorStoreFile], Field(max_length=MAX_BATCH_FILES)] = []
    chunking_strategy: ChunkingStrategy = AUTO

    def ignored(self) -> Iterator[str]:
        yield from super().ignored()
        if self.files:  # Each has its own.
            yield from sorted(self.model_fields_set & {"attributes", "chunking_strategy"})

    def entries(self) -> list[NewEntry]:
        if bool(self.file_ids) == bool(self.files):
            refuse("file_ids", "Give either file_ids or files.")
        alike = [NewEntry(id, self.attributes, self.chunking_strategy.sizes) for id in self.file_ids]
        return alike + [file.entry() for file in self.files]


class VectorStoreSearch(SearchOptions):
    query: Query | Annotated[list[Query], Field(min_length=1, max_length=MAX_QUERIES)]
    rewrite_query: bool = False

    def ignored(self) -> Iterator[str]:
        yield from super().ignored()
        if self.rewrite_query:
            yield "rewrite_query"

    def queries(self) -> list[str]:
        queries = [self.query] if isinstance(self.query, str) else self.query
        if not all(query.strip() for query in queries):
            refuse("query", "It is empty.")
        return queries
