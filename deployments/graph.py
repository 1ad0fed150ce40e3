"""The Serve application: `import_path: raysponse.deployments.graph:build`."""

from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig

from raysponse.api.transport.http import RETRY_AFTER_S
from raysponse.api.transport.slots import MAX_REQUESTS
from raysponse.engine.admission import OVERDRAFT

from .config.installation import Installation
from .config.nodes import HEAD_RESOURCE
from .config.placement import bundles, place
from .config.schema import AppConfig, ModelConfig, StageConfig
from .config.tasks import with_tasks
from .config.validation import validated
from .encoder import EncoderReplica
from .ingress import INGRESS, IngressReplica, listening_host
from .lifecycle.versions import model_version, with_version
from .model import ModelReplica
from .parser import ParserReplica
from .replica import ENVIRONMENT
from .routing import CacheRouter, LoadRouter
from .scaling import model_policy
from .vllm_model import VllmReplica

GRACEFUL_SHUTDOWN_S = 600
SURGE_PERCENT = 25


def build(args: dict[str, Any]) -> serve.Application:
    return assemble(with_tasks(validated(AppConfig, args)), ModelReplica)


def assemble(args: AppConfig, model_replica: type[ModelReplica]) -> serve.Application:
    """The application around a class of model replica. Tests and benchmarks bring one with a scripted model."""
    installation = Installation.of(args)
    installation.check_exposure(listening_host())  # The ingress does so too, but only once models are loading.
    generators = [model for model in args.models if not model.is_encoder]
    models = [_model(VllmReplica if model.engine == "vllm" else model_replica, model, args) for model in generators]
    encoders = [(model, _model(EncoderReplica, model, args)) for model in args.models if model.is_encoder]
    args = args.model_copy(update={"models": generators})
    # An ingress has one call under way while calls are quick, so this target means a parser that is always busy.
    parser = _deployment(ParserReplica, "parser", args.parser, {"target_ongoing_requests": 1})
    parser = parser.options(
        max_ongoing_requests=16,
        request_router_config=RequestRouterConfig(request_router_class=LoadRouter),  # type: ignore[arg-type]
    )
    stage = _beside_store(args.ingress, installation)
    ingress = _deployment(IngressReplica, INGRESS, stage, {"target_ongoing_requests": 256}).options(
        max_ongoing_requests=MAX_REQUESTS,
        max_queued_requests=1024,
        backpressure_config={"status_code": 429, "retry_after_s": RETRY_AFTER_S},
    )
    application: serve.Application = ingress.bind(args, installation, models, encoders, parser.bind(args.plugins))
    return application


def _beside_store(ingress: StageConfig, installation: Installation) -> StageConfig:
    """The ingress's settings, pinned to the head node if the store is a SQLite file there."""
    if not installation.has_sqlite_store:
        return ingress
    resources = ingress.ray_actor_options.get("resources", {}) | {HEAD_RESOURCE: 0.001}
    return ingress.model_copy(update={"ray_actor_options": ingress.ray_actor_options | {"resources": resources}})


def _model(replica: type[ModelReplica | EncoderReplica], model: ModelConfig, app: AppConfig) -> Any:
    placement = place(model, app)
    scaling = {
        "max_replicas": placement.max_replicas,
        "target_ongoing_requests": max(1, model.max_sequences // 4),
        "policy": {"policy_function": model_policy},
    }
    own_gpus = 0 if placement.is_group else placement.gpus
    deployment = _deployment(replica, model.deployment_name, model, scaling, placement.cpus, own_gpus).options(
        max_ongoing_requests=model.max_requests * OVERDRAFT + 1,  # So the replica itself says who is refused.
        max_queued_requests=model.max_requests,  # While there is no replica.
        max_surge_percent=0 if placement.gpus else SURGE_PERCENT,  # An update would wait forever for a spare GPU.
    )
    if not model.is_encoder:  # An encoder has no cache to route by.
        router = RequestRouterConfig(request_router_class=CacheRouter)  # type: ignore[arg-type]
        deployment = deployment.options(request_router_config=router)
    if placement.is_group:  # On one node, where the replica has fetched the weights.
        deployment = deployment.options(placement_group_bundles=bundles(model), placement_group_strategy="STRICT_PACK")
    return with_version(deployment, model_version(replica, model)).bind(model, placement)


def _deployment(
    replica: type, name: str, stage: StageConfig, scaling: dict[str, Any], cpus: float = 0, gpus: float = 0
) -> Any:
    max_replicas = max(scaling.get("max_replicas", 4), stage.autoscaling.get("min_replicas", 1))
    # Ray's default of one CPU each would not fit a laptop.
    actor: dict[str, Any] = {"num_cpus": cpus, "num_gpus": gpus, **stage.ray_actor_options}
    runtime = actor.get("runtime_env", {})
    actor["runtime_env"] = runtime | {"env_vars": ENVIRONMENT | runtime.get("env_vars", {})}
    return serve.deployment(replica).options(
        name=name,
        autoscaling_config=scaling | {"min_replicas": 1, "max_replicas": max_replicas} | stage.autoscaling,
        ray_actor_options=actor,
        logging_config={"enable_access_log": False},
        health_check_period_s=2,  # This is also how soon a dead replica is replaced.
        graceful_shutdown_timeout_s=GRACEFUL_SHUTDOWN_S,
        max_surge_percent=SURGE_PERCENT,
    )
