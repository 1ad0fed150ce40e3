"""How one replica runs its model."""

import os
from dataclasses import dataclass
from typing import Literal

from raysponse.core.cgroups import cpu_quotas


@dataclass(frozen=True, slots=True)
class EngineOptions:
    """None leaves the choice to the replica, which knows its hardware."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    quantize: Literal["int8", "int4"] | None = None
    speculate: bool = True
    draft: str = "auto"  # Or "self" for a 4-bit copy of the model, "none", or another model's name.
    threads: int | None = None
    cache_gib: float | None = None
    cache_dtype: Literal["auto", "int8"] = "auto"
    host_cache_gib: float | None = None  # For the prefixes that the device's cache evicts.
    cache_folder: str | None = None
    cache_folder_gib: float = 20
    context_tokens: int | None = None
    step_tokens: int | None = None  # The most tokens in one forward pass.
    max_sequences: int = 256  # The most requests in one batch.
    video_frames: int = 8  # The most that are sampled from one video.
    gpu_share: float = 1.0  # Of the device's memory, where replicas share a GPU.
    host_share: float = 1.0  # Of the host's memory, where a node's GPUs serve several replicas.


def usable_cores() -> int:
    """Within any container's quota, rounded down: threads that spin past it are all stopped until the next period."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min([cores, *cpu_quotas()])))
