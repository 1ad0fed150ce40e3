"""Checks at load, each of which refuses in one sentence. Opening a checkpoint checks its tensors."""

import torch

from raysponse.backend.model.forward import GIB, free_memory
from raysponse.backend.weights.lora import adapter_settings
from raysponse.backend.weights.quantized.detect import quantized_format
from raysponse.core.errors import StartupError
from raysponse.core.source.adapter import ADAPTER_CONFIG
from raysponse.core.source.model_source import ModelSource


def check_format(source: ModelSource) -> None:
    """Refuses a quantized format or an adapter that the engine can't apply. It needs no weights."""
    quantized_format(source)
    if source.adapter:
        adapter_settings(source.adapter)
    if (source.folder / ADAPTER_CONFIG).exists() and source.adapter != source.folder:
        raise StartupError(
            f"{source.folder} holds a LoRA adapter that wouldn't be applied: "
            f"move {ADAPTER_CONFIG} and the adapter's weights to a folder of their own."
        )


def check_fit(needed: int, device: torch.device, remark: str = "") -> None:
    """Refuses more bytes of weights than fit, since the system would kill the process and explain nothing."""
    free = free_memory(device)
    if needed > free:
        raise StartupError(
            f"The model's weights need {needed / GIB:.1f} GiB of {device.type.upper()} memory, "
            f"and only {free / GIB:.1f} GiB is free{remark}."
        )


def check_finite(name: str, weight: torch.Tensor) -> None:
    """Refuses a matrix with NaN or infinity. A trial misses one in an embedding or expert that its tokens don't use."""
    if weight.ndim < 2 or not weight.is_floating_point() or not weight.numel():
        return
    extremes = torch.stack(weight.aminmax())
    if not extremes.isfinite().all():
        raise StartupError(f"The model's logits would be NaN or infinite, since {name} holds such values.")
