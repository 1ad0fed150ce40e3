"""A model replica: one engine, behind the Job and Chunk protocol."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from tokenizers import Tokenizer

from raysponse.core.engine_options import EngineOptions
from raysponse.core.errors import ApiError, ReplicaLost, overloaded, unavailable
from raysponse.core.job import Accepted, Chunk, Failed, Heartbeat, Job, ReplicaMessage
from raysponse.core.model_source import ModelSource
from raysponse.core.tasks import keep_alive
from raysponse.engine.admission import Admission
from raysponse.engine.engine import Engine
from raysponse.engine.interface import EngineStats, Runner

from .config.placement import Placement
from .config.schema import ModelConfig
from .metrics import EngineMetrics
from .replica import show_logs

HEARTBEAT_S = 1.0


class AnyEngine(Protocol):
    @property
    def load(self) -> EngineStats: ...

    def is_healthy(self, stuck_after_s: float) -> bool: ...

    def generate(self, job: Job) -> AsyncGenerator[Accepted | Chunk, None]: ...


class ModelReplica:
    async def __init__(self, config: ModelConfig, placement: Placement) -> None:  # type: ignore[misc]
        show_logs()
        checkpoint = await asyncio.to_thread(ModelSource.fetch, config.model, config.revision, weights=True)
        threads, gpu_share = config.threads or placement.threads(), min(1, placement.gpus or 1)
        options = replace(config.engine_options, threads=threads, gpu_share=gpu_share)
        self._revisions = {"": checkpoint.fingerprint}  # By adapter.
        self._engine = await self.start(config, placement, checkpoint, options)
        self._stuck_after_s = config.stuck_after_s
        self._admission, self._metrics = Admission(config.max_requests), EngineMetrics(config.served_name)

    async def start(
        self, config: ModelConfig, placement: Placement, checkpoint: ModelSource, options: EngineOptions
    ) -> AnyEngine:
        runner = await asyncio.to_thread(self.load, checkpoint.folder, options)
        tokenizer = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
        return Engine(runner, tokenizer, options.max_sequences, speculate=options.speculate)

    def load(self, folder: Path, options: EngineOptions) -> Runner:
        from raysponse.backend.load import load_runner  # Only this deployment may pay for torch.

        return load_runner(folder, options)

    async def generate(self, job: Job) -> AsyncIterator[ReplicaMessage]:
        try:
            if not (revision := self._revisions.get(job.adapter)):
                raise unavailable("The model's replicas are being updated, and this one lacks the adapter.")
            if job.revision not in ("", revision):
                raise unavailable("The model was replaced while it wrote this reply.")
            if not self._engine.is_healthy(self._stuck_after_s):
                raise overloaded()  # Until Serve takes this replica away. The job is not to blame.
            with self._admission.admit(job):
                chunks: AsyncGenerator[ReplicaMessage, None] = self._engine.generate(job)
                async with aclosing(keep_alive(chunks, self._heartbeat, HEARTBEAT_S)) as messages:
                    async for message in messages:
                        if isinstance(message, Accepted):
                            message = replace(message, revision=revision)
                        yield message
        except (ApiError, ReplicaLost) as error:
            yield Failed(error)

    async def check_health(self) -> None:
        self._check_engine()
        self._metrics.record(self._engine.load)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        load = self._engine.load
        return {"cache_use": load.cache_use, "backlog_steps": load.backlog_steps}

    def _heartbeat(self) -> Heartbeat:
        self._check_engine()
        return Heartbeat()

    def _check_engine(self) -> None:
        if not self._engine.is_healthy(self._stuck_after_s):
            raise ReplicaLost("The engine has stopped, or is stuck in one step.")
