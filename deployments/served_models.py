"""The config's models as the ingress serves them, kept in step with what their replicas have loaded."""

import asyncio
import hashlib
import math
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from pydantic_core import to_json

from raysponse.core.errors import StartupError
from raysponse.core.job import Job, ModelInfo, ReplicaMessage
from raysponse.core.logs import logger
from raysponse.core.model_source import ModelSource
from raysponse.core.tasks import detach
from raysponse.core.wire import JsonDict
from raysponse.service.defaults.resolve import Defaults
from raysponse.service.models.served_model import Generate, ModelChanged, NoMatchingReplica, ServedModel

from . import remote
from .config.schema import AppConfig, ModelConfig

PROBE_PERIOD_S = 2.0
MAX_VERSIONS = 3  # Each holds a tokenizer.


def fingerprint_of(config: ModelConfig, source: ModelSource) -> str:
    """Names a model's files. An ingress has no weights to read, so their source stands for them."""
    identity = [config.model, source.commit, config.engine, config.adapters, source.description_fingerprint]
    return hashlib.sha256(to_json(identity)).hexdigest()[:16]


def _no_replicas(job: Job) -> AsyncGenerator[ReplicaMessage, None]:
    raise RuntimeError("This model is only being examined.")


def served_model(
    config: ModelConfig, app: AppConfig, source: ModelSource, generate: Generate = _no_replicas
) -> ServedModel:
    model = ServedModel(
        config.served_name,
        source,
        generate,
        fingerprint=fingerprint_of(config, source),
        context_tokens=config.context_tokens,
        reasoning_parser=config.reasoning_parser,
        tool_parser=config.tool_parser,
        defaults=config.defaults,
        allow_request_templates=config.allow_request_templates,
        replica_wait_s=app.replica_wait_s,
        media_tokens=config.media_tokens,
        max_media=app.media.max_count,
    )
    if config.engine == "vllm":
        model.prompter.media_kinds = ()  # So none is advertised or fetched.
    return model


class ModelDeployment:
    """One model deployment, seen from an ingress.

    During an update its replicas may have another model than this ingress's config names. A replica then answers a job
    with what it has, the ingress loads that version's tokenizer and template too, and the turn is planned again.
    """

    def __init__(self, config: ModelConfig, app: AppConfig, handle: remote.Handle) -> None:
        self._config = config
        self._app = app
        self._handle = handle
        self._job_handle = remote.for_jobs(handle)
        self.configured = self._load(config)  # By adapter, with "" for the base model.
        self._versions = {self.configured[""].fingerprint: self.configured}
        self._loading = asyncio.Lock()
        self._probe: asyncio.Task[bool] | None = None
        self._probed_at = -math.inf

    async def generate(self, job: Job) -> AsyncGenerator[ReplicaMessage, None]:
        async with aclosing(remote.generate(self._job_handle, job)) as messages:
            async for message in messages:
                if isinstance(message, ModelInfo):
                    raise ModelChanged(await self._model_for(message, job.adapter))
                yield message

    async def probe(self) -> bool:
        """Whether the model can answer. Asking wakes no model that sleeps."""
        if not self._probe or (self._probe.done() and time.monotonic() > self._probed_at + PROBE_PERIOD_S):
            self._probe = detach(self._ask_replicas())
        return await asyncio.shield(self._probe)

    async def _ask_replicas(self) -> bool:
        replicas = await remote.describe(self._handle)
        self._probed_at = time.monotonic()
        for fingerprint, models in self._versions.items():
            contexts = [info.context_tokens for info in replicas if info.fingerprint == fingerprint]
            for model in models.values() if contexts else ():
                model.context_tokens = min(model.max_context_tokens, *contexts)
        return bool(replicas) or self._config.warm_replicas == 0

    async def _model_for(self, info: ModelInfo, adapter: str) -> ServedModel:
        async with self._loading:
            if info.fingerprint not in self._versions:
                await self._load_version(info)
        models = self._versions.get(info.fingerprint, {})
        for model in models.values():
            model.context_tokens = min(model.context_tokens, info.context_tokens)
        if adapter not in models:
            raise NoMatchingReplica
        return models[adapter]

    async def _load_version(self, info: ModelInfo) -> None:
        try:
            models = await asyncio.to_thread(self._load, ModelConfig.model_validate(info.config))
        except StartupError as error:
            logger.warning("The files of a replica of %s can't be loaded here. %s", self._config.served_name, error)
            return
        if len(self._versions) >= MAX_VERSIONS:
            del self._versions[list(self._versions)[1]]  # The oldest after the configured one.
        # A folder's files may have been replaced since the replica read them. Its jobs then wait for a newer one.
        self._versions[info.fingerprint] = models if models[""].fingerprint == info.fingerprint else {}

    def _load(self, config: ModelConfig) -> dict[str, ServedModel]:
        source = ModelSource.fetch(config.model, config.revision, weights=False)
        base = served_model(config, self._app, source, self.generate)
        base.probe = self.probe
        return {"": base} | {name: base.with_adapter(name) for name in config.adapters}

    def set_defaults(self, defaults: Defaults) -> None:
        for model in self.configured.values():
            model.defaults = defaults


class ServedModels:
    def __init__(self, app: AppConfig, handles: list[remote.Handle]) -> None:
        pairs = zip(app.models, handles, strict=True)
        self._deployments = [ModelDeployment(config, app, handle) for config, handle in pairs]
        models = [model for deployment in self._deployments for model in deployment.configured.values()]
        self.all = sorted(models, key=lambda model: bool(model.adapter))

    def set_defaults(self, wanted: list[JsonDict]) -> None:
        """For each model of the config. If one is wrong, none is applied."""
        pairs = list(zip(self._deployments, wanted, strict=True))
        checked = [deployment.configured[""].defaults_from(own) for deployment, own in pairs]
        for deployment, defaults in zip(self._deployments, checked, strict=True):
            deployment.set_defaults(defaults)
