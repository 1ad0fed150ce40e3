"""What the paged path runs on each kind of device."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from raysponse.backend.cuda.capture import CudaCapture
from raysponse.backend.cuda.graphs import Graphing
from raysponse.backend.paged.attention import Attention, TorchAttention, store
from raysponse.backend.paged.fusion import FusedLayers


@dataclass(frozen=True, slots=True)
class Kernels:
    attention: type[Attention] = TorchAttention
    store: Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], None] = store
    fused: FusedLayers | None = None
    graphing: Graphing | None = None


def kernels_for(device: torch.device) -> Kernels:
    return triton_kernels(CudaCapture()) if device.type == "cuda" else Kernels()


def triton_kernels(capture: Callable[[Callable[[], None]], Callable[[], None]]) -> Kernels:
    from raysponse.backend.cuda import (
        triton_attention,  # Only CUDA builds of torch bring Triton.
        triton_layers,  # Only CUDA builds of torch bring Triton.
    )

    return Kernels(
        triton_attention.TritonAttention,
        triton_layers.store,
        FusedLayers(triton_layers.rms_norm, triton_layers.swiglu, triton_layers.rotate),
        Graphing(capture, triton_attention.decode_attention),
    )
