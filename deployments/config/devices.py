"""A replica's device, which follows from what Ray has reserved for it."""

from dataclasses import replace

import ray

from raysponse.core.engine_options import EngineOptions

from .placement import Placement


def within_reservation(options: EngineOptions, placement: Placement) -> EngineOptions:
    """Settles `device: auto`, and the shares of the GPU and the host. Call it in the replica.

    What torch sees is no guide: a replica that reserved no GPU may see those of others.
    """
    gpus = placement.gpus
    if not placement.is_group:  # Ray is asked, since a config's `deployments` may override what was planned.
        gpus = ray.get_runtime_context().get_assigned_resources().get("GPU", 0)
    if options.device == "auto":
        options = replace(options, device="cuda" if gpus else "cpu")
    host_share = gpus / max(gpus, _node_gpus()) if gpus else 1
    return replace(options, gpu_share=min(1, gpus or 1), host_share=host_share)


def _node_gpus() -> float:
    own_id = ray.get_runtime_context().get_node_id()
    return float(sum(node["Resources"].get("GPU", 0) for node in ray.nodes() if node["NodeID"] == own_id))
