"""What the paged path computes with, and the check of an attention kernel on more than a trial's few tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from raysponse.backend.paged.attention import BLOCK_SIZE, Attention, Layer, Store, TorchAttention, slots, store, upload
from raysponse.backend.paged.fusion import TOLERANCE, FusedLayers
from raysponse.backend.paged.graphs.replay import Graphing
from raysponse.core.job import Job
from raysponse.core.logs import logger
from raysponse.engine.interface import Span

_CHECKED_RANGES = ((200, 201), (21, 291), (90, 160))  # A decode, a chunk for FlashAttention, and one of two tiles.


@dataclass(frozen=True, slots=True)
class Kernels:
    """The defaults are plain torch, and run on any device."""

    attention: Attention = TorchAttention
    store: Store = store
    fused: FusedLayers | None = None
    graphing: Graphing | None = None
    cache_dtype: torch.dtype | None = None  # By default, the model's.
    second_attention: Attention | None = None  # Tried if the first fails its check.


TORCH_KERNELS = Kernels()


def with_working_attention(
    kernels: Kernels, layers: Sequence[Layer], dtype: torch.dtype, device: torch.device
) -> Kernels:
    """Falls back as far as torch's attention, which still batches. `dtype` is the queries'."""
    kinds = {layer.kind: layer for layer in layers}.values()
    for attention in kernels.attention, kernels.second_attention:
        if attention is TorchAttention:
            return replace(kernels, attention=attention)
        if attention:
            candidate = replace(kernels, attention=attention)
            reasons = (_disagreement(candidate, layer, dtype, device) for layer in kinds)
            reason = next(filter(None, reasons), None)
            if not reason:
                return candidate
            logger.warning(f"This model falls back to a slower attention: a faster one {reason}.")
    return replace(kernels, attention=TorchAttention, store=store, graphing=None)


def _disagreement(kernels: Kernels, layer: Layer, dtype: torch.dtype, device: torch.device) -> str | None:
    """Stores random keys and values in scattered blocks, and attends to them, beside torch."""
    generator = torch.Generator().manual_seed(0)

    def random(count: int, heads: int) -> torch.Tensor:
        return torch.randn(count, heads, layer.head_size, generator=generator).to(device, dtype)

    block_count = len(_CHECKED_RANGES) * math.ceil(max(end for _, end in _CHECKED_RANGES) / BLOCK_SIZE)
    blocks = list(reversed(range(block_count)))
    spans = [
        Span(key, Job([], 1), [], start, end, blocks[key :: len(_CHECKED_RANGES)])
        for key, (start, end) in enumerate(_CHECKED_RANGES)
    ]
    places = upload(np.concatenate([slots(span, np.arange(span.end)) for span in spans]), device)
    key = random(len(places), layer.kv_heads)
    value = key if layer.is_latent else random(len(places), layer.kv_heads)
    query = random(sum(span.end - span.start for span in spans), layer.heads) / (layer.scale * layer.head_size**0.5)
    cache_dtype = kernels.cache_dtype or dtype

    def attend(chosen: Kernels) -> torch.Tensor:
        shape = (2, block_count * BLOCK_SIZE, *layer.slot_shape(cache_dtype))
        cache = torch.zeros(shape, dtype=cache_dtype, device=device)
        chosen.store(cache, places, key, value)
        return chosen.attention(spans, device)(layer, query, cache[0], cache[1]).flatten(1).float()

    expected = attend(TORCH_KERNELS)
    try:
        error = ((attend(kernels) - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-3)).max().item()
    except Exception as failure:  # It doesn't compile here, or needs more shared memory than this GPU has.
        return f"failed with {failure!r}"
    # Two roundings to 8 bits may differ by a step.
    tolerance = TOLERANCE[torch.bfloat16 if cache_dtype == torch.int8 else dtype]
    return None if error <= 2 * tolerance else f"was {error:.1%} off torch's"
