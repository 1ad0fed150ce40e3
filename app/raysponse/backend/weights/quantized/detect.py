"""Tells a checkpoint's quantized format from its description, and which of its tensors the engine can do without."""

import re
from collections.abc import Callable
from pathlib import Path

from raysponse.backend.weights.files import FileTensor
from raysponse.backend.weights.quantized.awq import awq_format
from raysponse.backend.weights.quantized.compressed import compressed_format
from raysponse.backend.weights.quantized.format import Format, method_refusal, refusal
from raysponse.backend.weights.quantized.fp4 import mxfp4_format
from raysponse.backend.weights.quantized.fp8 import fp8_format
from raysponse.backend.weights.quantized.gptq import gptq_format
from raysponse.backend.weights.quantized.modelopt import modelopt_format
from raysponse.core.model_config import Config
from raysponse.core.source.model_source import ModelSource

_METHODS: dict[str, Callable[[Path, Config], Format]] = {
    "awq": awq_format,
    "compressed-tensors": compressed_format,
    "fp8": fp8_format,
    "gptq": gptq_format,
    "modelopt": modelopt_format,
    "mxfp4": mxfp4_format,
}
# Files that hold the settings instead of config.json, or as well, and the method that each implies.
_SETTINGS_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_SETTINGS_KEYS = ("quantization_config", "compression_config")
# They say how to round activations and the cache, which the engine keeps as floats.
_ACTIVATION_SCALES = re.compile(r"[._](input|input_global|output|activation|kv|[qkv]|prob)_(scale|zero_point)$")


def quantized_format(source: ModelSource) -> Format | None:
    """None for plain floats. It refuses what it can't decode, as far as the description shows."""
    try:
        settings = _settings(source)
        if not settings:
            return None
        method = settings.get("quant_method")
        if not method:
            raise refusal(source.folder, "it names no quant_method")
        if method not in _METHODS:
            raise method_refusal(source.folder, method)
        for key in ("rotation", "adapter"):  # GPTQModel applies these at run time.
            if settings.get(key):
                raise refusal(source.folder, f"its settings have {key}", vllm_may_run=False)
        return _METHODS[method](source.folder, settings)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise refusal(source.folder, f"its settings are malformed: {error!r}") from error


def is_spare(tensor: FileTensor) -> bool:
    """Whether a quantizer's tensor changes nothing, if the model has no place for it."""
    if _ACTIVATION_SCALES.search(tensor.name):
        return True
    # AutoGPTQ gives every layer a bias, and early compressed-tensors every weight a zero point.
    return tensor.name.endswith((".bias", ".weight_zero_point")) and not tensor.whole().float().any()


def _settings(source: ModelSource) -> Config:
    config = source.read_json("config.json")
    parts = [config, config.get("text_config") or {}]
    if any(part.get("quantization") for part in parts):
        raise refusal(source.folder, "its config sets quantization, as MLX does", vllm_may_run=False)
    stated: Config = next((dict(part[key]) for part in parts for key in _SETTINGS_KEYS if part.get(key)), {})
    for name, method in _SETTINGS_FILES.items():
        if (source.folder / name).exists():
            in_file = source.read_json(name)
            return {"quant_method": method} | dict(in_file.get("quantization", in_file)) | stated
    return stated
