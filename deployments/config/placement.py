"""What a model's replicas get of the cluster, where the config doesn't say."""

import math
from dataclasses import dataclass

import ray

from raysponse.core.engine_options import usable_cores
from raysponse.core.free_memory import free_host_memory

from .nodes import HEAD_RESOURCE
from .schema import AppConfig, ModelConfig

TOKEN_CPUS = 0.001  # Too little to crowd anything out, and enough to keep a replica off a node with no CPUs.


@dataclass(frozen=True)
class Placement:
    """The resources of one model's replicas, and how many replicas there is room for."""

    gpus: float  # Of one replica, with its workers.
    cpus: float
    max_replicas: int
    replicas_per_node: int
    is_group: bool = False  # The GPUs belong to workers, one each, in a placement group.

    def threads(self) -> int:
        """A replica's threads. Ask in the replica, whose node may not be the one that built the application."""
        return int(self.cpus) or max(1, usable_cores() // self.replicas_per_node)


def place(model: ModelConfig, app: AppConfig) -> Placement:
    """Decide a model's resources.

    Models get equal shares of the GPUs, so that one that sleeps always has room to wake.
    CPU replicas reserve no core and use them all: an idle model then costs a busy one nothing.
    """
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]] if ray.is_initialized() else []
    cluster_gpus = sum(node.get("GPU", 0) for node in nodes)
    warm = max(1, model.warm_replicas)
    default_gpus = 0.0
    if model.device == "cuda" or (model.device == "auto" and cluster_gpus):
        default_gpus = model.tensor_parallel if model.tensor_parallel > 1 else _gpu_share(app, cluster_gpus)
    gpus = model.ray_actor_options.get("num_gpus", default_gpus)
    has_bare_head = any(HEAD_RESOURCE in node and not node.get("CPU") for node in nodes)
    cpus = model.ray_actor_options.get("num_cpus", TOKEN_CPUS if has_bare_head and not gpus else 0)
    node_count = max(1, sum(bool(node.get("GPU" if gpus else "CPU")) for node in nodes))
    rivals = sum(other.device != "cpu" for other in app.models)
    room = int(cluster_gpus / gpus / max(1, rivals)) if gpus else node_count
    is_group = bool(gpus) and model.tensor_parallel > 1
    return Placement(gpus, cpus, max(warm, room), math.ceil(warm / node_count), is_group)


def replica_host_bytes(model: ModelConfig, app: AppConfig) -> int | None:
    """The free memory that a new replica would find, if it is sure to run on this machine's CPU."""
    if not ray.is_initialized() or sum(node["Alive"] for node in ray.nodes()) > 1 or place(model, app).gpus:
        return None
    return free_host_memory()


def _gpu_share(app: AppConfig, cluster_gpus: float) -> float:
    """One replica's part of a GPU, among the GPUs that tensor parallelism leaves."""
    sizes = []
    for model in app.models:
        if model.device != "cpu":
            sizes += [model.tensor_parallel] * max(1, model.warm_replicas)
    sharing_replicas = sizes.count(1)
    gpus_left = max(0, cluster_gpus - sum(size for size in sizes if size > 1))
    replicas_per_gpu = math.ceil(sharing_replicas / gpus_left) if gpus_left else 1
    return math.floor(100 / replicas_per_gpu) / 100


def bundles(model: ModelConfig) -> list[dict[str, float]]:
    """The placement group's bundles, one for each worker. Serve puts the replica itself in the first."""
    actor = model.ray_actor_options
    own = {"CPU": actor.get("num_cpus"), "memory": actor.get("memory"), **actor.get("resources", {})}
    first = {name: amount for name, amount in own.items() if amount} | {"GPU": 1}
    return [first, *({"GPU": 1} for _ in range(model.tensor_parallel - 1))]
