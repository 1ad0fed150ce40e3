"""The config's models as the ingress serves them, kept in step with what their replicas have loaded."""

import asyncio
import hashlib
import math
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from pathlib import Path

from pydantic_core import to_json

from raysponse.core.errors import StartupError
from raysponse.core.job import Job, ModelInfo, ReplicaMessage
from raysponse.core.logs import logger
from raysponse.core.source.model_source import ModelSource
from raysponse.core.source.name import ModelName
from raysponse.core.tasks import detach
from raysponse.core.wire import JsonDict
from raysponse.service.models.served_model import Generate, ModelChanged, NoMatchingReplica, ServedModel

from . import remote
from .config.schema import AppConfig, ModelConfig, UserConfig

PROBE_PERIOD_S = 2.0
MAX_VERSIONS = 3  # Each holds a tokenizer.


def fingerprint_of(config: ModelConfig, source: ModelSource) -> str:
    """Names a model's files. An ingress has no weights to read, so their source stands for them."""
    identity = [config.model, source.commit, config.engine, config.adapters, source.description_fingerprint]
    return hashlib.sha256(to_json(identity)).hexdigest()[:16]


class FolderWatch:
    """Tells a replica when its folder has come to hold another model, for which no new ingress could plan its jobs."""

    def __init__(self, config: ModelConfig, source: ModelSource, fingerprint: str) -> None:
        self._config = config
        self._source = source
        self._fingerprint = fingerprint
        self._checked = self._stamp()

    def is_replaced(self) -> bool:
        """Not while the folder is missing or half written: a new replica could not start then."""
        place, _ = ModelName.parse(self._config.model)
        if self._source.commit or not Path(place).expanduser().exists():
            return False
        try:
            stamp = self._stamp()
            if stamp == self._checked:
                return False
            source = ModelSource.fetch(self._config.model, weights=True)
            if fingerprint_of(self._config, source) == self._fingerprint:
                self._checked = stamp
                return False
            source.load_tokenizer()
            return bool(source.config and (source.gguf or source.tensor_files))
        except (OSError, StartupError):
            return False

    def _stamp(self) -> list[tuple[int, int]]:
        """The files' sizes and times, which spare reading them at every check."""
        files = [*sorted(self._source.folder.glob("*.json")), *self._source.weight_files]
        stats = [file.stat() for file in files if file.exists()]
        return [(stat.st_size, stat.st_ctime_ns) for stat in stats]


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
        # So that no other kind is advertised or fetched.
        model.prompter.media_kinds = tuple(kind for kind in model.prompter.media_kinds if kind == "image")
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
        source = ModelSource.fetch(config.model, config.revision, weights=False)
        self.configured = self._load(config, source)  # By adapter, with "" for the base model.
        self._versions = {self.configured[""].fingerprint: self.configured}
        self._own_defaults = {self.configured[""].fingerprint: config.defaults}  # Of each version's config.
        self._user_defaults: JsonDict | None = None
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
        if not replicas:
            return self._config.warm_replicas == 0
        if any(info.fingerprint in self._versions for info in replicas):
            return True
        return any([await self._version(info) for info in {info.fingerprint: info for info in replicas}.values()])

    async def _version(self, info: ModelInfo) -> dict[str, ServedModel]:
        """The models that plan for this replica, or none if this ingress can't."""
        async with self._loading:
            if info.fingerprint not in self._versions:
                await self._load_version(info)
        return self._versions.get(info.fingerprint, {})

    async def _model_for(self, info: ModelInfo, adapter: str) -> ServedModel:
        models = await self._version(info)
        for model in models.values():
            model.context_tokens = min(model.context_tokens, info.context_tokens)
        if adapter not in models:
            raise NoMatchingReplica
        return models[adapter]

    async def _load_version(self, info: ModelInfo) -> None:
        config = ModelConfig.model_validate(info.config)
        try:
            models = await asyncio.to_thread(self._load_matching, config, info.fingerprint)
        except StartupError as error:
            logger.warning("The files of a replica of %s can't be loaded here. %s", self._config.served_name, error)
            return
        if not models:
            return
        if len(self._versions) >= MAX_VERSIONS:
            oldest = list(self._versions)[1]  # After the configured one.
            del self._versions[oldest]
            del self._own_defaults[oldest]
        self._versions[info.fingerprint] = models
        self._own_defaults[info.fingerprint] = config.defaults
        self._apply_defaults(info.fingerprint)

    def _load_matching(self, config: ModelConfig, fingerprint: str) -> dict[str, ServedModel]:
        """A folder's files may have been replaced since the replica read them. Its jobs then wait for its successor."""
        source = ModelSource.fetch(config.model, config.revision, weights=False)
        return self._load(config, source) if fingerprint_of(config, source) == fingerprint else {}

    def _load(self, config: ModelConfig, source: ModelSource) -> dict[str, ServedModel]:
        base = served_model(config, self._app, source, self.generate)
        base.probe = self.probe
        return {"": base} | {name: base.with_adapter(name) for name in config.adapters}

    def set_defaults(self, user_defaults: JsonDict | None) -> None:
        """For every version, also those loaded later. With None, each has the defaults of its own config."""
        self._user_defaults = user_defaults
        for fingerprint in self._versions:
            self._apply_defaults(fingerprint)

    def _apply_defaults(self, fingerprint: str) -> None:
        models = self._versions[fingerprint]
        wanted = self._own_defaults[fingerprint] if self._user_defaults is None else self._user_defaults
        try:
            defaults = models[""].defaults_from(wanted)
        except StartupError as error:
            logger.error("The user_config doesn't suit a replica of %s. %s", self._config.served_name, error)
            return
        for model in models.values():
            model.defaults = defaults


class ServedModels:
    def __init__(self, app: AppConfig, handles: list[remote.Handle]) -> None:
        self._app = app
        pairs = zip(app.models, handles, strict=True)
        self._deployments = [ModelDeployment(config, app, handle) for config, handle in pairs]
        models = [model for deployment in self._deployments for model in deployment.configured.values()]
        self.all = sorted(models, key=lambda model: bool(model.adapter))
        for model in self.all:
            model.aliases = [alias for alias, name in app.aliases.items() if name == model.name]

    def set_defaults(self, user_config: UserConfig) -> None:
        """If one model's are wrong, none are applied."""
        for deployment, wanted in zip(self._deployments, user_config.defaults_for(self._app), strict=True):
            deployment.configured[""].defaults_from(wanted)
        for deployment in self._deployments:
            deployment.set_defaults(user_config.defaults.get(deployment.configured[""].name))
