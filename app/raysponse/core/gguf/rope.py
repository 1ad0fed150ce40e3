"""A GGUF file's rotary embedding, as transformers' `rope_parameters`."""

import math

import numpy as np

from raysponse.core.gguf.metadata import Metadata
from raysponse.core.model_config import Config

FREQUENCY_DIVISORS = "rope_freqs.weight"
DEFAULT_THETA = 10000.0
_LLAMA3_LOW = 1.0
_LLAMA3_HIGH = 4.0
_LLAMA3_LENGTHS = (8192, *(1 << power for power in range(4, 18)))  # Llama's own is tried first.
_YARN_KEYS = {
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_attn_factor": "attention_factor",
    "yarn_truncate": "truncate",
}


def rope_parameters(metadata: Metadata) -> Config:
    theta = metadata.get("rope.freq_base", DEFAULT_THETA)
    return {"rope_theta": theta} | _scaling(metadata, theta)


def _scaling(metadata: Metadata, theta: float) -> Config:
    kind = metadata.get("rope.scaling.type", "linear")
    original_length = metadata.get("rope.scaling.original_context_length", 0) or metadata.get("context_length")
    if "rope_factors_long.weight" in metadata.tensors:
        return {
            "rope_type": "longrope",
            "long_factor": metadata.floats("rope_factors_long.weight"),
            "short_factor": metadata.floats("rope_factors_short.weight"),
            "attention_factor": metadata.get("rope.scaling.attn_factor", 1.0),
            "factor": metadata.get("context_length") / original_length,
            "original_max_position_embeddings": original_length,
        }
    if kind not in ("none", "linear", "yarn"):
        raise metadata.refusal(f"its rope scaling ({kind}) is unknown")
    factor = metadata.get("rope.scaling.factor", 0) or metadata.get("rope.scale_linear", 0) or 1.0
    if kind == "yarn":
        yarn = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original_length}
        return yarn | _yarn(metadata)
    if kind == "linear" and factor != 1:
        return {"rope_type": "linear", "factor": factor}
    divisors = metadata.floats(FREQUENCY_DIVISORS)
    return _llama3(metadata, theta, divisors) if divisors else {"rope_type": "default"}


def _yarn(metadata: Metadata) -> Config:
    metadata.expect("rope.scaling.yarn_ext_factor", 1.0)
    stated = {name: metadata.get(f"rope.scaling.{key}", None) for key, name in _YARN_KEYS.items()}
    multiplier = metadata.get("rope.scaling.yarn_log_multiplier", 0)
    if multiplier:
        stated |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    return {name: value for name, value in stated.items() if value is not None}


def _llama3(metadata: Metadata, theta: float, divisors: list[float]) -> Config:
    """The file has only what each frequency is divided by, so this finds the settings that give those divisors."""
    factor = max(divisors)
    wavelengths = 2 * math.pi * theta ** (np.arange(len(divisors)) / len(divisors))
    for length in _LLAMA3_LENGTHS:
        kept = np.clip((length / wavelengths - _LLAMA3_LOW) / (_LLAMA3_HIGH - _LLAMA3_LOW), 0, 1)
        if np.allclose(1 / (kept + (1 - kept) / factor), divisors, rtol=1e-4):
            return {
                "rope_type": "llama3",
                "factor": factor,
                "low_freq_factor": _LLAMA3_LOW,
                "high_freq_factor": _LLAMA3_HIGH,
                "original_max_position_embeddings": length,
            }
    raise metadata.refusal(f"its {FREQUENCY_DIVISORS} is not Llama 3's rope scaling")
