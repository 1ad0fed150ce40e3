"""Embedders and rerankers, as the ingress knows them."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial

import numpy as np

from raysponse.core.encoding import EncoderInfo, EncoderTask, Floats, Role, Row
from raysponse.core.errors import ApiError
from raysponse.core.tasks import FairPool
from raysponse.core.wire import refuse
from raysponse.prompt.encoder_input import EncoderInput
from raysponse.service.models.encoder_client import Encode, EncoderClient
from raysponse.service.models.served_model import REPLICA_WAIT_S, find_by_alias
from raysponse.service.models.status import READY, ModelStatus

PROBE_PERIOD_S = 2.0
NOUNS = {"embed": "embedding model", "rerank": "reranking model"}
EXAMPLES = {"embed": "sentence-transformers/all-MiniLM-L6-v2", "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2"}

Record = Callable[[str, str, int, float], None]  # Takes a model's name, a tenant, tokens and seconds.


class ServedEncoder:
    """An embedder or a reranker of the config. It may have no replica, and nothing of it may be downloaded yet."""

    def __init__(self, name: str, task: EncoderTask, encode: Encode, replica_wait_s: float = REPLICA_WAIT_S) -> None:
        self.name = name
        self.task = task
        self.aliases: list[str] = []
        self.created = int(time.time())
        self.client = EncoderClient(encode, replica_wait_s)
        self.may_sleep = False
        self.status = READY
        self.ask_status: Callable[[], Awaitable[ModelStatus | None]] | None = None
        self._asked_at = -math.inf

    async def probe(self) -> bool:
        """Whether it can answer. It updates `status`, and wakes no model that sleeps."""
        if self.ask_status and time.monotonic() > self._asked_at + PROBE_PERIOD_S:
            self._asked_at = time.monotonic()
            self.status = await self.ask_status() or self.status
        return self.status.state == "ready" or self.may_sleep


class Encoder:
    """One version of a model. If the replicas come to have another, its calls raise `EncoderReplaced`, a 503."""

    def __init__(self, served: ServedEncoder, info: EncoderInfo, pool: FairPool, record: Record) -> None:
        self.name = served.name
        self.info = info
        self.input = EncoderInput(info)
        self.fingerprint = info.fingerprint  # Vectors with the same one can be compared.
        self.dimensions = info.dimensions
        self.tokenizer = self.input.tokenizer  # It neither truncates nor pads.
        self.window = self.input.room("document")  # The most tokens of a document's own that the model reads.
        self._client = served.client
        self._pool = pool
        self._record = record

    async def embed(self, texts: Sequence[str], tenant: str, role: Role) -> Floats:
        """For each text a vector of length 1, so that a dot product is a cosine. A text that is too long is cut."""
        rows = await self.tokenize(tenant, self.input.rows(texts, role, self.info.context_tokens))
        return unit_length(await self.run(rows, tenant))

    async def score(self, query: str, documents: Sequence[str], tenant: str) -> Floats:
        """A reranker's score from 0 to 1 for each document. A pair that is too long is cut."""
        rows = await self.tokenize(tenant, self.input.pairs(query, documents, self.info.context_tokens))
        return relevance(await self.run(rows, tenant))

    async def tokenize(
        self, tenant: str, rows: Iterable[tuple[Row, bool]], on_cut: Callable[[int], None] | None = None
    ) -> list[Row]:
        """Collects what a method of `input` yields, off the event loop. `on_cut` gets an index, and may refuse."""

        def collect() -> list[Row]:
            collected = []
            for index, (row, is_cut) in enumerate(rows):
                if is_cut and on_cut:
                    on_cut(index)
                if not row.tokens:
                    refuse("input", f"The text at index {index} has nothing that the model can read.")
                collected.append(row)
            return collected

        return await self._pool.run(tenant, collect)

    async def run(self, rows: Sequence[Row], tenant: str, *, is_batch: bool = False) -> Floats:
        """The model's own outputs."""
        began = time.monotonic()
        outputs = await self._client.run(rows, tenant, self.info, is_batch)
        self._record(self.name, tenant, sum(len(row.tokens) for row in rows), time.monotonic() - began)
        return outputs


class Encoders:
    """Finds an embedder or a reranker. The default is the first of its task."""

    def __init__(
        self, models: Sequence[ServedEncoder], pool: FairPool, record: Record, on_failover: Callable[[str], None]
    ) -> None:
        self.served = {model.name: model for model in models}
        self._pool = pool
        self._record = record
        self._loaded: dict[str, Encoder] = {}
        self._loading = asyncio.Lock()
        for model in models:
            model.client.on_failover = partial(on_failover, model.name)

    def names(self, task: EncoderTask) -> list[str]:
        return [name for name, model in self.served.items() if model.task == task]

    async def embedder(self, name: str | None = None) -> Encoder:
        """The first call for a model waits for a replica to start. A model that is not served is a 404."""
        return await self._load(self._find("embed", name))

    async def reranker(self, name: str | None = None) -> Encoder:
        return await self._load(self._find("rerank", name))

    def _find(self, task: EncoderTask, name: str | None) -> ServedEncoder:
        names = self.names(task)
        if not names:
            message = f"This server has no {NOUNS[task]}. Add one to its models, such as {EXAMPLES[task]}."
            raise ApiError(message, "model", "model_not_found", 404)
        if name is None or name in names:
            return self.served[name or names[0]]
        model = find_by_alias(name, [self.served[served] for served in names])
        if not model:
            message = f"No {NOUNS[task]} named {name[:200]!r} is served here. These are: {', '.join(names)}."
            raise ApiError(message, "model", "model_not_found", 404)
        return model

    async def _load(self, model: ServedEncoder) -> Encoder:
        info = await model.client.describe()
        async with self._loading:
            if model.name not in self._loaded or self._loaded[model.name].info != info:
                self._loaded[model.name] = await asyncio.to_thread(Encoder, model, info, self._pool, self._record)
            return self._loaded[model.name]


def unit_length(vectors: Floats) -> Floats:
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.maximum(norms, 1e-12), np.float32)


def relevance(logits: Floats) -> Floats:
    """The sigmoid of each row's logit."""
    return np.exp(-np.logaddexp(0, -logits[:, 0])).astype(np.float32, copy=False)
