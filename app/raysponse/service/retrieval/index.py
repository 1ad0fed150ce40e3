"""Vector stores in memory, for exact search by cosine and by BM25. The database has the only lasting copy.

An index is a list of segments that never change, so a change to a store reloads only the entries around it.
"""

import asyncio
import re
import unicodedata
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from cachetools import TTLCache
from numpy.typing import NDArray

from raysponse.core.encoding import Floats
from raysponse.core.wire import JsonDict
from raysponse.store.database import Database
from raysponse.store.retrieval import chunks
from raysponse.store.retrieval.chunks import Place

SEGMENT_CHUNKS = 4096
CACHE_BYTES = 2 << 30
CACHE_S = 3600  # Since its last search.
BM25_K1 = 1.2
BM25_B = 0.75
UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, kana and Han put no spaces between words.
INDIC = "\u0900-\u0963\u0966-\u0dff"  # From Devanagari to Sinhala, less the full stops. `\w` lacks their vowel signs.
WORD = re.compile(rf"[{UNSPACED}]|(?:[^\W_{UNSPACED}]+|[{INDIC}])+")

Terms = NDArray[np.uint32]


def words_of(text: str) -> list[str]:
    return WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def terms_of(text: str) -> Terms:
    """These are stored, so the way that they are made is a part of the store's format."""
    return np.array([zlib.crc32(word.encode()) for word in words_of(text)], "<u4")


class Segment:
    """All the chunks of some entries, with an inverted index of their terms."""

    def __init__(self, entry_ids: Sequence[str], rows: Sequence[Any]) -> None:
        numbers = {id: number for number, id in enumerate(entry_ids)}
        self.entry_ids = entry_ids
        self.entry_numbers = np.array([numbers[row.entry_id] for row in rows], np.int32)
        self.positions = np.array([row.position for row in rows], np.int32)
        self.vectors = np.frombuffer(b"".join(row.vector for row in rows), "<f4").reshape(len(rows), -1)
        self.lengths = np.array([len(row.terms) // 4 for row in rows], np.int32)

        terms = np.frombuffer(b"".join(row.terms for row in rows), "<u4").astype(np.uint64)
        holders = np.repeat(np.arange(len(rows), dtype=np.uint64), self.lengths)
        postings, counts = np.unique(terms << np.uint64(32) | holders, return_counts=True)
        self._terms = (postings >> np.uint64(32)).astype(np.uint32)
        self._holders = postings.astype(np.uint32)  # The low half.
        self._counts = counts.clip(max=255).astype(np.uint8)

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def bytes(self) -> int:
        return int(self.vectors.nbytes + self._terms.nbytes + self._holders.nbytes + self._counts.nbytes)

    def postings(self, term: np.uint32) -> tuple[NDArray[np.uint32], NDArray[np.uint8]]:
        """The chunks that hold a term, and how often each does."""
        found = slice(self._terms.searchsorted(term, "left"), self._terms.searchsorted(term, "right"))
        return self._holders[found], self._counts[found]

    def place(self, row: int) -> Place:
        return self.entry_ids[self.entry_numbers[row]], int(self.positions[row])


@dataclass(frozen=True)
class Index:
    version: int
    segments: list[Segment]
    attributes: dict[str, JsonDict]  # By entry.

    @property
    def bytes(self) -> int:
        return sum(segment.bytes for segment in self.segments) + 512 * len(self.attributes)


class Indexes:
    """The indexes of the stores that were searched lately."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._cache: TTLCache[str, Index] = TTLCache(
            CACHE_BYTES, CACHE_S, getsizeof=lambda index: min(index.bytes + 1024, CACHE_BYTES)
        )
        self._loading: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def of(self, store_id: str, version: int) -> Index:
        """The store's index at this version, or a later one."""
        async with self._loading.setdefault(store_id, asyncio.Lock()):
            index = self._cache.get(store_id)
            if not index or index.version < version:
                index = await self._load(store_id, version, index.segments if index else [])
            self._cache[store_id] = index
            return index

    def forget_idle(self) -> None:
        self._cache.expire()

    async def _load(self, store_id: str, version: int, earlier: list[Segment]) -> Index:
        entries = await self._database.read(chunks.searchable, store_id)
        attributes = {entry.id: entry.attributes or {} for entry in entries}
        segments = [
            segment
            for segment in earlier
            if len(segment) >= SEGMENT_CHUNKS // 2 and all(id in attributes for id in segment.entry_ids)
        ]
        loaded = {id for segment in segments for id in segment.entry_ids}
        for group in _groups([entry for entry in entries if entry.id not in loaded]):
            ids = [entry.id for entry in group]
            rows: list[Any] = []
            for start in range(0, max(entry.chunk_count for entry in group), SEGMENT_CHUNKS):
                rows += await self._database.read(chunks.keys, ids, start, start + SEGMENT_CHUNKS)
            if rows:  # They may have been erased meanwhile.
                segments.append(await asyncio.to_thread(Segment, ids, rows))
        return Index(version, segments, attributes)


def _groups(entries: Sequence[Any]) -> Iterator[list[Any]]:
    group = []
    size = 0
    for entry in entries:
        group.append(entry)
        size += entry.chunk_count
        if size >= SEGMENT_CHUNKS:
            yield group
            group = []
            size = 0
    if group:
        yield group


def keyword_scores(segments: Sequence[Segment], query: str) -> Floats:
    """BM25 for every chunk, from 0 to 1. A chunk of average length that has each word of the query once gets 1."""
    lengths = np.concatenate([segment.lengths for segment in segments])
    damping = (BM25_K1 * (1 - BM25_B + BM25_B * lengths / max(lengths.mean(), 1))).astype(np.float32)
    starts = np.cumsum([0, *map(len, segments)])
    scores = np.zeros(len(lengths), np.float32)
    total_weight = 0.0
    for term in np.unique(terms_of(query)):
        postings = [segment.postings(term) for segment in segments]
        rows = np.concatenate([start + holders for start, (holders, _) in zip(starts, postings, strict=False)])
        counts = np.concatenate([counts for _, counts in postings]).astype(np.float32)
        weight = float(np.log1p((len(lengths) - len(rows) + 0.5) / (len(rows) + 0.5)))
        scores[rows] += weight * (BM25_K1 + 1) * counts / (counts + damping[rows])
        total_weight += weight
    return (scores / total_weight).clip(max=1) if total_weight else scores
