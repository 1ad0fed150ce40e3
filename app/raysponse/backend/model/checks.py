"""Checks that a checkpoint is one that the native engine computes exactly. Each refusal is one sentence.

transformers skips tensors that it doesn't expect and casts the rest, so unchecked, a quantized checkpoint would load
without its scales and write garbage.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from raysponse.backend.model.forward import GIB, free_memory
from raysponse.core.errors import StartupError
from raysponse.core.model_source import ADAPTER_CONFIG, SHARD_INDEX, SINGLE_WEIGHT_FILE, ModelSource

_QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
_FLOAT_DTYPES = ("BF16", "F16", "F32", "F64")
_ADVICE = "serve an unquantized copy, or set `engine: vllm`"
# Tensors that no logit depends on, if the model has no place for them.
_UNUSED_TENSORS = re.compile(
    r"""
    (^|\.)(inv_freq|cos_cached|sin_cached|position_ids|masked_bias|causal_mask|_extra_state)$  # Buffers.
    | (^|\.)(attn|attention)\.bias$  # A causal mask, despite its name.
    | (^|\.)(mtp\w*|v_head)\.  # Heads for multi-token prediction, and for training.
    | ^(model\.|thinker\.)?(  # Towers, and what joins them to the language model.
        (vision|audio|video|image|speech)_\w+ | visual | embed_(vision|audio) | \w*_projector | talker | \w+2wav
    )(\.|$)
    """,
    re.VERBOSE,
)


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


def check_fit(
    source: ModelSource, config: transformers.PreTrainedConfig, device: torch.device, dtype: torch.dtype
) -> None:
    """Refuses weights that won't fit, since the system kills a process that runs out of memory and explains nothing."""
    stored_dtype = config.dtype if isinstance(config.dtype, torch.dtype) else dtype
    needed = source.weight_bytes * dtype.itemsize // stored_dtype.itemsize
    free = free_memory(device)
    if needed > free:
        raise StartupError(
            f"The model's weights need {needed / GIB:.1f} GiB of {device.type.upper()} memory, "
            f"and only {free / GIB:.1f} GiB is free."
        )


def check_tensors(source: ModelSource, model: transformers.PreTrainedModel) -> None:
    """Refuses a checkpoint unless its tensors are the model's, by name, type and shape. It reads only headers."""
    if not any((source.folder / name).exists() for name in (SINGLE_WEIGHT_FILE, SHARD_INDEX)):
        raise StartupError(f"{source.folder} has neither {SINGLE_WEIGHT_FILE} nor {SHARD_INDEX}.")
    expected = model.state_dict()
    names = _ModelNames(model)
    filled: set[str] = set()
    converted_sizes: Counter[tuple[str, ...]] = Counter()
    for name, stored in sorted(source.tensors.items()):
        targets, is_converted = names.targets_of(name)
        if targets[0] not in expected:
            if not _is_unused(name, model) and not _is_unused(targets[0], model):
                raise StartupError(
                    f"The weights in {source.folder} hold {name}, which the native engine wouldn't apply, "
                    f"so they are quantized or config.json describes another model."
                )
            continue
        target = expected[targets[0]]
        if target.is_floating_point() and stored.dtype not in _FLOAT_DTYPES:
            raise StartupError(
                f"The checkpoint in {source.folder} is quantized ({name} is {stored.dtype}), "
                f"and the native engine reads only plain floats: {_ADVICE}."
            )
        if is_converted:
            converted_sizes[tuple(targets)] += math.prod(stored.shape)
        elif stored.shape != target.shape:
            raise StartupError(
                f"{name} in {source.folder} is {stored.shape}, and config.json implies {tuple(target.shape)}."
            )
        filled.update(targets)

    for group, size in converted_sizes.items():  # Experts are stored one by one, and merged.
        if size < sum(expected[name].numel() for name in group if name in expected):
            raise StartupError(f"The weights in {source.folder} lack part of {group[0]}.")
    _check_none_missing(source, model, filled)


def _check_none_missing(source: ModelSource, model: transformers.PreTrainedModel, filled: set[str]) -> None:
    for tied, original in model.all_tied_weights_keys.items():
        if tied in filled or original in filled:
            filled.update((tied, original))
    optional = model._keys_to_ignore_on_load_missing or ()
    missing = [name for name in model.state_dict() if name not in filled and not _matches(name, optional)]
    if missing:
        raise StartupError(f"The weights in {source.folder} lack {min(missing)}.")


def check_finite(name: str, weight: torch.Tensor) -> None:
    """Refuses a matrix with NaN or infinity. A trial misses one in an embedding or expert that its tokens don't use."""
    if weight.ndim < 2 or not weight.is_floating_point() or not weight.numel():
        return
    extremes = torch.stack(weight.aminmax())
    if not extremes.isfinite().all():
        raise StartupError(f"The model's logits would be NaN or infinite, since {name} holds such values.")


class _ModelNames:
    """Renames a checkpoint's tensors as transformers does when it loads them into a model."""

    def __init__(self, model: transformers.PreTrainedModel) -> None:
        transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._prefix = model.base_model_prefix
        self._state = model.state_dict()

    def targets_of(self, name: str) -> tuple[list[str], bool]:
        """The model's names that a stored tensor fills, and whether it is merged or split on the way."""
        target, pattern = rename_source_key(name, self._renamings, self._converters, self._prefix, self._state)
        if target not in self._state and name in self._state:
            return [name], False
        for converter in self._converters:
            if pattern in converter.source_patterns:
                parts = converter.target_patterns
                return [target.replace(parts[0], part) for part in parts], True
        return [target], False


def _is_unused(name: str, model: transformers.PreTrainedModel) -> bool:
    if _UNUSED_TENSORS.search(name) or _matches(name, model._keys_to_ignore_on_load_unexpected or ()):
        return True
    # DeepSeek and GLM store their multi-token prediction layers after the last real one.
    config = model.config.get_text_config(decoder=True)
    layer = re.search(r"\blayers\.(\d+)\.", name)
    extra_layers = getattr(config, "num_nextn_predict_layers", None) or getattr(config, "num_mtp_layers", None)
    return bool(layer and extra_layers and 0 <= int(layer[1]) - config.num_hidden_layers < extra_layers)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)
