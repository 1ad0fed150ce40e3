"""The config's models as the ingress serves them, kept in step with what their replicas have loaded."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from raysponse.core.errors import StartupError, TransientStartupError
from raysponse.core.job import Job, ModelInfo, ReplicaMessage
from raysponse.core.logs import logger
from raysponse.core.source.model_source import ModelSource
from raysponse.core.source.room import expected_context
from raysponse.core.tasks import detach
from raysponse.core.wire import JsonDict
from raysponse.service.models.served_model import Generate, ModelChanged, NoMatchingReplica, ServedModel
from raysponse.service.models.status import READY, ModelStatus, PendingModel

from . import remote
from .config.placement import replica_host_bytes
from .config.schema import AppConfig, ModelConfig, UserConfig
from .fingerprint import fingerprint_of
from .lifecycle.reports import deployment_status

PROBE_PERIOD_S = 2.0
WAITING_PROBE_PERIOD_S = 0.5  # Someone may be watching it start.
FETCH_PAUSE_S = 15.0
MAX_VERSIONS = 3  # Each holds a tokenizer.
MISMATCHED = ModelStatus("starting", "waiting for a replica with its files")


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

    def __init__(self, config: ModelConfig, app: AppConfig, handle: remote.Handle, source: ModelSource) -> None:
        self._config = config
        self._app = app
        self._handle = handle
        self._job_handle = remote.for_jobs(handle)
        self.configured = self._load(config, source)  # By adapter, with "" for the base model.
        expected = _expected_context(config, app, source)
        for model in self.configured.values():
            model.aliases = _aliases_of(model.name, app)
            model.expected_context_tokens = expected
        self._versions = {self.configured[""].fingerprint: self.configured}
        self._own_defaults = {self.configured[""].fingerprint: config.defaults}  # Of each version's config.
        self._user_defaults: JsonDict | None = None
        self._loading = asyncio.Lock()
        self._probe: asyncio.Task[bool] | None = None
        self._probe_due_at = -math.inf

    async def generate(self, job: Job) -> AsyncGenerator[ReplicaMessage, None]:
        async with aclosing(remote.generate(self._job_handle, job)) as messages:
            async for message in messages:
                if isinstance(message, ModelInfo):
                    raise ModelChanged(await self._model_for(message, job.adapter))
                yield message

    async def probe(self) -> bool:
        """Whether the model can answer. Asking wakes no model that sleeps."""
        if not self._probe or (self._probe.done() and time.monotonic() > self._probe_due_at):
            self._probe = detach(self._ask_replicas())
        return await asyncio.shield(self._probe)

    async def _ask_replicas(self) -> bool:
        replicas = await remote.describe(self._handle)
        self._note_contexts(replicas)
        if replicas:
            can_answer = await self._can_plan_for(replicas)
            status = READY if can_answer else MISMATCHED
        else:
            reported = await asyncio.to_thread(deployment_status, self._handle.app_name, self._handle.deployment_name)
            status = reported or self.configured[""].status
            can_answer = self._config.warm_replicas == 0 and status.state != "failed"
        for model in self.configured.values():
            model.status = status
        self._probe_due_at = time.monotonic() + (PROBE_PERIOD_S if replicas else WAITING_PROBE_PERIOD_S)
        return can_answer

    def _note_contexts(self, replicas: list[ModelInfo]) -> None:
        for fingerprint, models in self._versions.items():
            contexts = [info.context_tokens for info in replicas if info.fingerprint == fingerprint]
            for model in models.values() if contexts else ():
                model.context_tokens = min(model.max_context_tokens, *contexts)
                model.expected_context_tokens = None

    async def _can_plan_for(self, replicas: list[ModelInfo]) -> bool:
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
        source = _description(config)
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
    """A model whose files can't be fetched is pending, and holds up no other."""

    def __init__(self, app: AppConfig, handles: list[remote.Handle]) -> None:
        self._app = app
        self._user_config = UserConfig()
        self._deployments: dict[str, ModelDeployment] = {}
        self._pending: list[tuple[ModelConfig, remote.Handle, list[PendingModel]]] = []
        bases: list[ServedModel | PendingModel] = []
        adapters: list[ServedModel | PendingModel] = []
        for config, handle in zip(app.models, handles, strict=True):
            base, *adapted = self._open(config, handle)
            bases.append(base)
            adapters += adapted
        self.all = bases + adapters

    def _open(self, config: ModelConfig, handle: remote.Handle) -> list[ServedModel] | list[PendingModel]:
        try:
            source = _description(config)
        except StartupError as error:
            logger.warning("The model %s can't be served yet. %s", config.served_name, error)
            names = [config.served_name, *config.adapters]
            pending = [PendingModel(name, _status_after(error), _aliases_of(name, self._app)) for name in names]
            self._pending.append((config, handle, pending))
            return pending
        self._deployments[config.served_name] = ModelDeployment(config, self._app, handle, source)
        return list(self._deployments[config.served_name].configured.values())

    async def fetch_pending(self, serve: Callable[[ServedModel], None]) -> None:
        """Until all are served. A refusal may end too: terms get accepted, and folders get mounted."""
        await asyncio.gather(*(self._keep_fetching(*entry, serve) for entry in self._pending))

    async def _keep_fetching(
        self,
        config: ModelConfig,
        handle: remote.Handle,
        pending: list[PendingModel],
        serve: Callable[[ServedModel], None],
    ) -> None:
        while config.served_name not in self._deployments:
            await asyncio.sleep(FETCH_PAUSE_S)
            try:
                source = await asyncio.to_thread(_description, config)
                deployment = await asyncio.to_thread(ModelDeployment, config, self._app, handle, source)
            except StartupError as error:
                for one in pending:
                    one.status = _status_after(error)
                continue
            deployment.set_defaults(self._user_config.defaults.get(config.served_name))
            self._deployments[config.served_name] = deployment
            for model in deployment.configured.values():
                serve(model)

    def set_defaults(self, user_config: UserConfig) -> None:
        """If one model's are wrong, none are applied."""
        for config, wanted in zip(self._app.models, user_config.defaults_for(self._app), strict=True):
            if config.served_name in self._deployments:
                self._deployments[config.served_name].configured[""].defaults_from(wanted)
        self._user_config = user_config
        for name, deployment in self._deployments.items():
            deployment.set_defaults(user_config.defaults.get(name))


def _description(config: ModelConfig) -> ModelSource:
    return ModelSource.fetch(config.model, config.revision, weights=False)


def _status_after(error: StartupError) -> ModelStatus:
    if isinstance(error, TransientStartupError):
        return ModelStatus("starting", "fetching its files", error=str(error))
    return ModelStatus("failed", error=str(error))


def _aliases_of(name: str, app: AppConfig) -> list[str]:
    return [alias for alias, target in app.aliases.items() if target == name]


def _expected_context(config: ModelConfig, app: AppConfig, source: ModelSource) -> int | None:
    if config.engine == "vllm":
        return None
    return expected_context(source, config.engine_options, replica_host_bytes(config, app))
