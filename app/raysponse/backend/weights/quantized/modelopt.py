"""NVIDIA ModelOpt's exports in FP8 and NVFP4."""

from pathlib import Path

from raysponse.backend.weights.quantized.format import Format, Tensors, prefixes_before, refusal, take_beside
from raysponse.backend.weights.quantized.fp4 import nvfp4_weight
from raysponse.backend.weights.quantized.fp8 import decode_fp8
from raysponse.backend.weights.weight import Weight
from raysponse.core.model_config import Config

_ALGORITHMS = {"FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4"}
_BLOCK_SIZE = (128, 128)


def modelopt_format(folder: Path, settings: Config) -> Format:
    if "quant_algo" not in settings:
        raise refusal(folder, "ModelOpt's settings name no quant_algo")
    parts = settings["quantized_layers"].values() if settings["quant_algo"] == "MIXED_PRECISION" else [settings]
    algorithms = sorted({part["quant_algo"] for part in parts} - {None})  # With none, only the cache is quantized.
    for algorithm in algorithms:
        if algorithm not in _ALGORITHMS:
            raise refusal(folder, f"it is ModelOpt's {algorithm}")
    return Format(f"ModelOpt {' and '.join(algorithms)}".strip(), _decode)


def _decode(tensors: Tensors) -> dict[str, Weight]:
    weights = {}
    for name in prefixes_before("_scale_2", tensors):
        overall = tensors.pop(f"{name}_scale_2")
        pairs = take_beside(tensors, name, overall)
        scales = take_beside(tensors, f"{name}_scale", overall)
        weights[name] = nvfp4_weight(pairs, scales, overall, divides=False)
    return weights | decode_fp8([_BLOCK_SIZE], tensors)
