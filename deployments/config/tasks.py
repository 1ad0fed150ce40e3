"""Tells the config's embedders and rerankers from the models that generate text."""

from raysponse.core.errors import StartupError
from raysponse.core.gguf.names import is_gguf
from raysponse.core.source.encoder import detect_task, read_encoder
from raysponse.core.source.model_source import ModelSource
from raysponse.core.source.name import ModelName

from .schema import AppConfig, ModelConfig

ENCODER_KEYS = {
    *("model", "name", "revision", "task", "autoscaling", "ray_actor_options"),
    *("device", "dtype", "threads", "context_tokens", "step_tokens", "max_waiting", "stuck_after_s"),
}


def with_task(model: ModelConfig, source: ModelSource) -> ModelConfig:
    """An encoder's entry comes back with its task named. One that can't be served stops the start."""
    task = detect_task(source) if model.task == "auto" and model.engine == "native" else model.task
    if task != "embed" and task != "rerank":
        return model
    _check_keys(model)
    read_encoder(source, task)
    return model.model_copy(update={"task": task})


def with_tasks(app: AppConfig) -> AppConfig:
    return app.model_copy(update={"models": [_detected(model) for model in app.models]})


def _detected(model: ModelConfig) -> ModelConfig:
    """It fetches nothing for an entry that names its task."""
    if model.is_encoder:
        _check_keys(model)
    place, quant = ModelName.parse(model.model)
    if model.task != "auto" or quant or is_gguf(place):
        return model
    try:
        source = ModelSource.fetch(model.model, model.revision, weights=False)
    except StartupError:  # Whoever needs its files waits for them, or says what is wrong.
        return model
    return with_task(model, source)


def _check_keys(model: ModelConfig) -> None:
    others = model.model_dump(exclude_defaults=True).keys() - ENCODER_KEYS
    if others:
        raise StartupError(f"{model.served_name} embeds or reranks, and `{min(others)}` is for models that generate.")
