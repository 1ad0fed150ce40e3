"""The replica of an embedder or a reranker, and an ingress's way to it."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from ray import serve

from raysponse.core.encoding import EncodeJob, EncoderMessage, EncoderTask
from raysponse.core.engine_options import EngineOptions
from raysponse.core.errors import ApiError, ReplicaLost, overloaded
from raysponse.core.job import Failed, Heartbeat, Job
from raysponse.core.progress import PROGRESS
from raysponse.core.source.model_source import ModelSource
from raysponse.core.tasks import keep_alive
from raysponse.engine.admission import Admission
from raysponse.engine.batcher import Batcher, EncoderRunner
from raysponse.service.models.embedder import ServedEncoder

from . import remote
from .config.devices import within_reservation
from .config.placement import Placement
from .config.schema import AppConfig, ModelConfig
from .lifecycle.reports import deployment_status, reported_start
from .lifecycle.retries import through_outages
from .metrics import EncoderMetrics
from .model import HEARTBEAT_S
from .replica import show_logs


class EncoderReplica:
    async def __init__(self, config: ModelConfig, placement: Placement) -> None:  # type: ignore[misc]
        show_logs()
        with reported_start(config.served_name) as report:
            PROGRESS.begin("fetching its files")
            fetch = through_outages(ModelSource.fetch, report.note_outage)
            source = await asyncio.to_thread(fetch, config.model, config.revision, weights=True)
            PROGRESS.begin("loading its weights")
            options = replace(config.engine_options, threads=config.threads or placement.threads())
            options = within_reservation(options, placement)
            self._batcher = Batcher(await asyncio.to_thread(_load, source, task_of(config), options))
        self._stuck_after_s = config.stuck_after_s
        self._admission = Admission(config.max_requests)
        self._metrics = EncoderMetrics(config.served_name)

    async def encode(self, job: EncodeJob) -> AsyncIterator[EncoderMessage]:
        try:
            if not self._batcher.is_healthy(self._stuck_after_s):
                raise overloaded()  # Until Serve takes this replica away. The job is not to blame.
            with self._admission.admit(Job(prompt=[], max_tokens=0, tenant=job.tenant, is_batch=job.is_batch)):
                messages: AsyncGenerator[EncoderMessage, None] = self._batcher.encode(job)
                async with aclosing(keep_alive(messages, self._heartbeat, HEARTBEAT_S)) as with_heartbeats:
                    async for message in with_heartbeats:
                        yield message
        except (ApiError, ReplicaLost) as error:
            yield Failed(error)

    async def check_health(self) -> None:
        self._heartbeat()
        self._metrics.record(self._batcher.jobs)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {"backlog_steps": self._batcher.backlog_steps}

    def _heartbeat(self) -> Heartbeat:
        if not self._batcher.is_healthy(self._stuck_after_s):
            raise ReplicaLost("The encoder keeps failing, or is stuck in one pass.")
        return Heartbeat()


def _load(source: ModelSource, task: EncoderTask, options: EngineOptions) -> EncoderRunner:
    from raysponse.backend.encoder.runner import TorchEncoder  # Only this deployment may pay for torch.

    return TorchEncoder(source, task, options)


def task_of(config: ModelConfig) -> EncoderTask:
    assert config.task == "embed" or config.task == "rerank"
    return config.task


def served_encoder(config: ModelConfig, app: AppConfig, handle: remote.Handle) -> ServedEncoder:
    """Call it in the ingress."""
    jobs = handle.options(method_name="encode", stream=True, **remote.PLAIN_PICKLE)
    model = ServedEncoder(config.served_name, task_of(config), partial(remote.generate, jobs), app.replica_wait_s)
    model.aliases = [alias for alias, name in app.aliases.items() if name == model.name]
    model.may_sleep = not config.warm_replicas
    application = serve.get_replica_context().app_name
    model.ask_status = partial(asyncio.to_thread, deployment_status, application, config.deployment_name)
    return model
