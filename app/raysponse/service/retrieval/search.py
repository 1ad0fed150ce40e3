"""Searches vector stores: filter, score by meaning and by words, and then rerank if that is asked for."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from raysponse.core.encoding import Floats
from raysponse.core.errors import ApiError
from raysponse.core.request.search import HybridWeights, SearchOptions
from raysponse.core.tasks import FairPool
from raysponse.core.wire import refuse
from raysponse.service.models.embedder import Encoder, Encoders
from raysponse.service.retrieval.index import Index, Indexes, keyword_scores
from raysponse.store.database import Database
from raysponse.store.retrieval import chunks, vector_stores
from raysponse.store.retrieval.chunks import Passage, Place
from raysponse.store.retrieval.vector_stores import StoreRow

MAX_QUERIES = 16
MAX_QUERY_CHARACTERS = 4096
MEANING_SHARE = 0.7  # Of a score. The rest is for words, which find the names and codes that vectors blur.
FUSION_K = 60
FUSION_DEPTH = 1000
RERANKED = 50
ACTIVITY_S = 60  # A store's last activity is written at most this often.
PLAIN_RANKERS = ("auto", "none", "default-2024-11-15", "default-2024-08-21")
THREADS = 4
THREADS_PER_TENANT = 2


@dataclass(frozen=True)
class Hit:
    passage: Passage
    score: float


class Searcher:
    def __init__(self, database: Database, encoders: Encoders) -> None:
        self.indexes = Indexes(database)
        self._database = database
        self._encoders = encoders
        self._pool = FairPool("search", THREADS, THREADS_PER_TENANT)

    async def check(self, tenant: str, store_ids: Sequence[str], options: SearchOptions) -> list[StoreRow]:
        """The stores, if they can be searched in this way. It wakes no model."""
        rankers = [*PLAIN_RANKERS, *self._encoders.names("rerank")]
        if options.ranking_options.ranker not in rankers:
            refuse("ranking_options.ranker", f"It should be one of {', '.join(rankers)}.")
        stores = [
            await self._database.read(vector_stores.find_unexpired, tenant, id) for id in dict.fromkeys(store_ids)
        ]
        for store in stores:
            check_served(self._encoders, store)
        return stores

    async def search(
        self, tenant: str, store_ids: Sequence[str], queries: Sequence[str], options: SearchOptions
    ) -> list[Hit]:
        """The best chunks, best first. With several queries, a chunk has the score of the one that suits it best."""
        indexes = []
        vectors = []
        embedded: dict[str, Floats] = {}
        for store in await self.check(tenant, store_ids, options):
            if store.last_active_at < time.time() - ACTIVITY_S:
                await self._database.write(vector_stores.note_activity, store.id)
            index = await self.indexes.of(store.id, store.version)
            if not (index.segments and store.fingerprint):
                continue
            embedder = await self._encoders.embedder(store.embedder)
            check_fingerprint(embedder, store.fingerprint)
            if store.embedder not in embedded:
                embedded[store.embedder] = await embedder.embed(queries, tenant, "query")
            indexes.append(index)
            vectors.append(embedded[store.embedder])
        if not indexes:
            return []
        ranking = options.ranking_options
        reranks = ranking.ranker not in PLAIN_RANKERS
        count = RERANKED if reranks else options.max_num_results
        # A file that is in several of the stores is found in each.
        best = await self._pool.run(tenant, _best, indexes, vectors, queries, options, count * len(indexes))
        passages = await self._database.read(chunks.passages, tenant, list(best))
        found: dict[tuple[str, str], Hit] = {}
        for place, score in best.items():
            if place in passages:
                passage = passages[place]
                found.setdefault((passage.file_id, passage.text), Hit(passage, score))
        hits = list(found.values())[:count]
        if reranks and hits:
            hits = await self._rerank(tenant, ranking.ranker, queries, hits)
        return [hit for hit in hits if hit.score >= ranking.score_threshold][: options.max_num_results]

    async def _rerank(self, tenant: str, name: str, queries: Sequence[str], hits: list[Hit]) -> list[Hit]:
        reranker = await self._encoders.reranker(name)
        texts = [hit.passage.text for hit in hits]
        scores = np.max([await reranker.score(query, texts, tenant) for query in queries], axis=0)
        rescored = [Hit(hit.passage, float(score)) for hit, score in zip(hits, scores, strict=True)]
        return sorted(rescored, key=lambda hit: -hit.score)


def check_served(encoders: Encoders, store: StoreRow) -> None:
    if store.embedder not in encoders.names("embed"):
        message = f"The vector store {store.id!r} needs the embedding model {store.embedder!r}, which is not served."
        raise ApiError(message, code="model_not_found")


def check_fingerprint(embedder: Encoder, fingerprint: str | None) -> None:
    if embedder.fingerprint != fingerprint:
        raise ApiError(
            f"The embedding model {embedder.name!r} is not the one that made this store's vectors. Serve that one "
            "under this name again, or add the files to a new vector store.",
            code="embedding_model_changed",
        )


def _best(
    indexes: Sequence[Index], vectors: Sequence[Floats], queries: Sequence[str], options: SearchOptions, count: int
) -> dict[Place, float]:
    """`vectors` has, for each index, those of the queries."""
    segments = [segment for index in indexes for segment in index.segments]
    allowed = np.flatnonzero(np.concatenate([_allowed(index, options) for index in indexes]))
    scores = np.zeros(len(allowed), np.float32)
    for number, query in enumerate(queries):
        products = [
            segment.vectors @ of_queries[number]
            for index, of_queries in zip(indexes, vectors, strict=True)
            for segment in index.segments
        ]
        cosines = np.concatenate(products)[allowed]
        keywords = keyword_scores(segments, query)[allowed]
        scores = np.maximum(scores, _blend(cosines, keywords, options.ranking_options.hybrid_search))
    starts = list(accumulate(map(len, segments), initial=0))
    best = {}
    for chosen in _top(scores, count):
        number = int(np.searchsorted(starts, allowed[chosen], "right")) - 1
        best[segments[number].place(allowed[chosen] - starts[number])] = float(scores[chosen])
    return best


def _allowed(index: Index, options: SearchOptions) -> NDArray[np.bool_]:
    filter = options.filters
    if not filter:
        return np.ones(sum(map(len, index.segments)), np.bool_)
    masks = []
    for segment in index.segments:
        passes = np.array([filter.matches(index.attributes[id]) for id in segment.entry_ids])
        masks.append(passes[segment.entry_numbers])
    return np.concatenate(masks)


def _blend(cosines: Floats, keywords: Floats, weights: HybridWeights | None) -> Floats:
    """By default the scores themselves are mixed, so that a threshold means the same for every query."""
    if not weights:
        mixed: Floats = MEANING_SHARE * cosines.clip(0, 1) + (1 - MEANING_SHARE) * keywords
        return mixed
    fused = np.zeros_like(cosines)
    total = weights.embedding_weight + weights.text_weight
    by_meaning = _top(cosines, FUSION_DEPTH)
    by_words = _top(keywords, min(FUSION_DEPTH, int(np.count_nonzero(keywords))))
    for ranked, weight in ((by_meaning, weights.embedding_weight), (by_words, weights.text_weight)):
        fused[ranked] += weight / total * (FUSION_K + 1) / (FUSION_K + 1 + np.arange(len(ranked)))
    return fused.clip(max=1)


def _top(scores: Floats, count: int) -> NDArray[np.intp]:
    """The places of the highest scores, highest first."""
    chosen = np.sort(np.argpartition(-scores, count)[:count]) if count < len(scores) else np.arange(len(scores))
    return chosen[np.argsort(-scores[chosen], kind="stable")]
