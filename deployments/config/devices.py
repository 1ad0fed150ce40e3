"""A replica's device, which follows from what Ray has reserved for it."""

from dataclasses import replace

import ray

from raysponse.core.engine_options import EngineOptions

from .placement import Placement


def within_reservation(options: EngineOptions, placement: Placement) -> EngineOptions:
    """Settles `device: auto`, and the share of the GPU. Call it in the replica.

    What torch sees is no guide: a replica that reserved no GPU may see those of others.
    """
    gpus = placement.gpus
    if not placement.is_group:  # Ray is asked, since a config's `deployments` may override what was planned.
        gpus = ray.get_runtime_context().get_assigned_resources().get("GPU", 0)
    if options.device == "auto":
        options = replace(options, device="cuda" if gpus else "cpu")
    return replace(options, gpu_share=min(1, gpus or 1))
