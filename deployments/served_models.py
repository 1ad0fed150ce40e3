"""A model's config, as the service's Model."""

from collections.abc import AsyncGenerator
from dataclasses import replace
from functools import partial
from typing import Any

from raysponse.core.job import Job, ReplicaMessage
from raysponse.core.model_source import ModelSource
from raysponse.core.wire import JsonDict
from raysponse.service.models.served_model import Generate, ServedModel

from . import remote
from .config.schema import AppConfig, ModelConfig


def _no_replicas(job: Job) -> AsyncGenerator[ReplicaMessage, None]:
    raise RuntimeError("This model is only being examined.")


def served_model(
    config: ModelConfig, app: AppConfig, checkpoint: ModelSource, generate: Generate = _no_replicas
) -> ServedModel:
    model = ServedModel(
        config.served_name,
        checkpoint,
        generate,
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


class AdaptedModel(ServedModel):
    """All else is looked up in the base, so a change to its defaults holds here too."""

    def __init__(self, base: ServedModel, name: str) -> None:
        self._base, self.name = base, name
        self.generate = lambda job: base.generate(replace(job, adapter=name))

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._base, attribute)


def with_adapters(models: list[ServedModel], configs: list[ModelConfig]) -> list[ServedModel]:
    pairs = zip(models, configs, strict=True)
    return [*models, *(AdaptedModel(model, name) for model, config in pairs for name in config.adapters)]


PLAIN_PICKLE = {"request_serialization": "pickle", "response_serialization": "pickle"}  # Cheaper than cloudpickle.


class ServedModels:
    def __init__(self, app: AppConfig, handles: list[remote.Handle]) -> None:
        self._bases = []
        for config, handle in zip(app.models, handles, strict=True):
            source = ModelSource.fetch(config.model, config.revision, weights=False)
            generate = partial(remote.generate, handle.options(method_name="generate", stream=True, **PLAIN_PICKLE))
            self._bases.append(served_model(config, app, source, generate))
        self.all = with_adapters(self._bases, app.models)

    def set_defaults(self, wanted: list[JsonDict]) -> None:
        changed = [model.defaults_from(own) for model, own in zip(self._bases, wanted, strict=True)]
        for model, defaults in zip(self._bases, changed, strict=True):
            model.defaults = defaults
