"""A model replica: one engine, which takes jobs and streams their chunks."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import replace
from typing import Protocol

from raysponse.core.engine_options import EngineOptions
from raysponse.core.errors import ApiError, ReplicaLost, overloaded, unavailable
from raysponse.core.job import Accepted, Chunk, Failed, Heartbeat, Job, ModelInfo, ReplicaMessage
from raysponse.core.progress import PROGRESS
from raysponse.core.source.model_source import ModelSource
from raysponse.core.tasks import keep_alive
from raysponse.engine.admission import Admission
from raysponse.engine.engine import Engine, collect_garbage_rarely
from raysponse.engine.interface import EngineStats, Runner
from raysponse.engine.tier_setup import open_tiers

from .config.devices import within_reservation
from .config.placement import Placement
from .config.schema import ModelConfig
from .fingerprint import FolderWatch, fingerprint_of
from .lifecycle.reports import reported_start
from .lifecycle.retries import through_outages
from .metrics import EngineMetrics
from .replica import show_logs

HEARTBEAT_S = 1.0


class AnyEngine(Protocol):
    """Our own engine, or vLLM's."""

    @property
    def stats(self) -> EngineStats: ...

    @property
    def context_tokens(self) -> int: ...

    def is_healthy(self, stuck_after_s: float) -> bool: ...

    def generate(self, job: Job) -> AsyncGenerator[Accepted | Chunk, None]: ...


class ModelReplica:
    async def __init__(self, config: ModelConfig, placement: Placement) -> None:  # type: ignore[misc]
        show_logs()
        with reported_start(config.served_name) as report:
            PROGRESS.begin("fetching its files")
            fetch = through_outages(ModelSource.fetch, report.note_outage)
            source = await asyncio.to_thread(fetch, config.model, config.revision, weights=True)
            PROGRESS.begin("preparing its engine")
            await self._load(config, placement, source)

    async def _load(self, config: ModelConfig, placement: Placement, source: ModelSource) -> None:
        fingerprint = fingerprint_of(config, source)
        self._folder = FolderWatch(config, source, fingerprint)
        threads = config.threads or placement.threads()
        options = within_reservation(replace(config.engine_options, threads=threads), placement)
        self._revisions = {"": source.fingerprint}  # By adapter.
        self._engine = await self.start(config, source, options)
        # The hub's branch may move on, so an ingress is told the very commit.
        loaded = config.model_dump() | {"revision": source.commit or config.revision}
        self._info = ModelInfo(fingerprint, self._engine.context_tokens, loaded)
        collect_garbage_rarely()
        self._stuck_after_s = config.stuck_after_s
        self._admission = Admission(config.max_requests)
        self._metrics = EngineMetrics(config.served_name)

    async def start(self, config: ModelConfig, source: ModelSource, options: EngineOptions) -> AnyEngine:
        runner = await asyncio.to_thread(self.load, source, options)
        PROGRESS.begin("loading its tokenizer")
        tokenizer = source.load_tokenizer()
        tiers = await open_tiers(runner, tokenizer, options, _weights_id(source))
        return Engine(runner, tokenizer, options.max_sequences, speculate=options.speculate, tiers=tiers)

    def load(self, source: ModelSource, options: EngineOptions) -> Runner:
        from raysponse.backend.load import load_runner  # Only this deployment may pay for torch.

        return load_runner(source, options)

    async def generate(self, job: Job) -> AsyncIterator[ReplicaMessage | ModelInfo]:
        try:
            if not self._is_planned_for_us(job):
                yield self._info
                return
            revision = self._revisions[job.adapter]
            if not self._engine.is_healthy(self._stuck_after_s):
                raise overloaded()  # Until Serve takes this replica away. The job is not to blame.
            with self._admission.admit(job):
                messages: AsyncGenerator[ReplicaMessage, None] = self._engine.generate(job)
                async with aclosing(keep_alive(messages, self._heartbeat, HEARTBEAT_S)) as with_heartbeats:
                    async for message in with_heartbeats:
                        yield replace(message, revision=revision) if isinstance(message, Accepted) else message
        except (ApiError, ReplicaLost) as error:
            yield Failed(error)

    async def describe(self) -> ModelInfo:
        return self._info

    async def record_replica_metadata(self) -> dict[str, str]:
        """For the router, which prefers the replicas that a job was planned for."""
        return {"fingerprint": self._info.fingerprint}

    async def check_health(self) -> None:
        self._check_engine()
        self._metrics.record(self._engine.stats)
        if await asyncio.to_thread(self._folder.is_replaced):
            raise ReplicaLost("The model's folder has another config.json or tokenizer than this replica loaded.")

    async def record_autoscaling_stats(self) -> dict[str, float]:
        stats = self._engine.stats
        return {"cache_use": stats.cache_use, "backlog_steps": stats.backlog_steps}

    def _is_planned_for_us(self, job: Job) -> bool:
        """A job that has output can't be planned again, so it fails here if it isn't."""
        has_our_files = job.fingerprint == self._info.fingerprint
        if not job.resumed:
            return has_our_files and job.context_tokens <= self._info.context_tokens
        if not has_our_files or job.revision != self._revisions[job.adapter]:
            raise unavailable("The model was replaced while it wrote this reply.")
        return True

    def _heartbeat(self) -> Heartbeat:
        self._check_engine()
        return Heartbeat()

    def _check_engine(self) -> None:
        if not self._engine.is_healthy(self._stuck_after_s):
            raise ReplicaLost("The engine has stopped, or is stuck in one step.")


def _weights_id(source: ModelSource) -> str:
    """A fingerprint reads only samples of the weights, so a folder's files count as new whenever they are written."""
    if source.commit and not source.adapter:
        return f"{source.commit}:{source.fingerprint}:{source.description_fingerprint}"
    files = source.weight_files + (sorted(source.adapter.glob("*.safetensors")) if source.adapter else [])
    written = [file.stat().st_mtime_ns for file in files]
    return f"{written}:{source.fingerprint}:{source.description_fingerprint}"
