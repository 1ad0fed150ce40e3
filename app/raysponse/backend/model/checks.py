"""Checks that a checkpoint is one that the native engine computes exactly. Each refusal is one sentence.

transformers skips tensors that it doesn't expect and casts the rest, so unchecked, a quantized checkpoint would load
without its scales and write garbage.
"""

from __future__ import annotations

import torch

from raysponse.backend.model.forward import GIB, free_memory
from raysponse.core.errors import StartupError
from raysponse.core.model_source import ADAPTER_CONFIG, ModelSource

_QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
_ADVICE = "serve an unquantized copy, or set `engine: vllm`"


def check_format(source: ModelSource) -> None:
    """Refuses a checkpoint whose description says that it is quantized, or that an adapter goes on top."""
    evidence = _quantization_evidence(source)
    if evidence:
        raise StartupError(
            f"The checkpoint in {source.folder} is quantized ({evidence}), "
            f"and the native engine reads only plain floats: {_ADVICE}."
        )
    if (source.folder / ADAPTER_CONFIG).exists():
        raise StartupError(
            f"{source.folder} holds a LoRA adapter, which the native engine doesn't apply: "
            f"merge it and remove {ADAPTER_CONFIG}, or set `engine: vllm` and name it under `adapters`."
        )


def _quantization_evidence(source: ModelSource) -> str | None:
    for name in _QUANTIZATION_FILES:
        if (source.folder / name).exists():
            return f"it has {name}"
    config = source.read_json("config.json")
    for part in (config, config.get("text_config") or {}):
        for key in _QUANTIZATION_KEYS:
            stated = part.get(key)
            if isinstance(stated, dict) and stated.get("quant_method"):
                return f"its quant_method is {stated['quant_method']}"
            if stated:
                return f"its config sets {key}"
    return None


def check_fit(needed: int, device: torch.device) -> None:
    """Refuses more bytes of weights than fit, since the system would kill the process and explain nothing."""
    free = free_memory(device)
    if needed > free:
        raise StartupError(
            f"The model's weights need {needed / GIB:.1f} GiB of {device.type.upper()} memory, "
            f"and only {free / GIB:.1f} GiB is free."
        )


def check_finite(name: str, weight: torch.Tensor) -> None:
    """Refuses a matrix with NaN or infinity. A trial misses one in an embedding or expert that its tokens don't use."""
    if weight.ndim < 2 or not weight.is_floating_point() or not weight.numel():
        return
    extremes = torch.stack(weight.aminmax())
    if not extremes.isfinite().all():
        raise StartupError(f"The model's logits would be NaN or infinite, since {name} holds such values.")
