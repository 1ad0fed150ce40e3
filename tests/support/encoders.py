"""Real embedders and rerankers in the test's own process. Each loads when it is first used, and once."""

import asyncio
from functools import cache

from raysponse.core.engine_options import EngineOptions
from raysponse.core.source.model_source import ModelSource
from raysponse.engine.batcher import Batcher
from raysponse.service.models.embedder import ServedEncoder

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


@cache
def load(model, task):
    from raysponse.backend.encoder.runner import TorchEncoder

    return TorchEncoder(ModelSource.fetch(str(model), weights=True), task, EngineOptions(device="cpu", threads=1))


def in_process(model, task, name=None):
    """`model` is a name on the hub, or a folder."""
    loading = cache(lambda: asyncio.ensure_future(asyncio.to_thread(lambda: Batcher(load(model, task)))))

    async def encode(job):
        batcher = await asyncio.shield(loading())
        async for message in batcher.encode(job):
            yield message

    return ServedEncoder(name or str(model), task, encode)


def default_encoders():
    return [in_process(EMBEDDER, "embed"), in_process(RERANKER, "rerank")]
