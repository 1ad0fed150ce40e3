"""Reads a model's folder, and says in one sentence what is wrong with it. Code in the folder never runs."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import transformers  # Not its names: naming a model class imports the modeling code, which the tuned path does without.
from safetensors import SafetensorError

from raysponse.backend.model.forward import GIB, free_memory
from raysponse.core.errors import StartupError

_GENERATING_HEADS = ("CausalLM", "LMHeadModel", "ConditionalGeneration")
_UNSTATED_CONTEXT_TOKENS = 8192  # Recurrent and ALiBi models have no limit of their own.


def read_config(folder: Path) -> transformers.PreTrainedConfig:
    try:
        config: transformers.PreTrainedConfig = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise StartupError(
            f"{folder} has no config.json that transformers {transformers.__version__} can read "
            f"without running the model's own code ({_gist(error)})."
        ) from error
    heads = config.architectures or []
    if config.is_encoder_decoder or not all(head.endswith(_GENERATING_HEADS) for head in heads):
        raise _not_causal(config)
    return config


def context_tokens(config: transformers.PreTrainedConfig) -> int:
    text = config.get_text_config(decoder=True)
    stated = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None) or 0
    return stated if stated > 0 else _UNSTATED_CONTEXT_TOKENS


def check_fit(folder: Path, config: transformers.PreTrainedConfig, device: torch.device, dtype: torch.dtype) -> None:
    """Refuse before loading: the system kills a process that runs out of memory, and explains nothing."""
    # Some repositories hold the same weights twice, under other names.
    files = list(folder.glob("model*.safetensors")) or list(folder.glob("pytorch_model*.bin"))
    stored = config.dtype if isinstance(config.dtype, torch.dtype) else dtype
    needed = sum(file.stat().st_size for file in files) * dtype.itemsize // stored.itemsize
    if needed > (free := free_memory(device)):
        raise StartupError(
            f"The model's weights need {needed / GIB:.1f} GiB of {device.type.upper()} memory, "
            f"and only {free / GIB:.1f} GiB is free."
        )


def is_multimodal(folder: Path, config: transformers.PreTrainedConfig) -> bool:
    """Without a processor's settings, a model that can be loaded for text alone is."""
    has_towers = type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING
    has_processor = any(folder.glob("*processor_config.json"))
    return has_towers and (has_processor or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING)


def auto_class(folder: Path, config: transformers.PreTrainedConfig) -> Any:
    if is_multimodal(folder, config):
        return transformers.AutoModelForMultimodalLM
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise _not_causal(config)
    return transformers.AutoModelForCausalLM


def load_model(
    folder: Path, config: transformers.PreTrainedConfig, device: torch.device, dtype: torch.dtype
) -> transformers.PreTrainedModel:
    caps_scores = getattr(config.get_text_config(decoder=True), "attn_logit_softcapping", None)
    try:
        loaded: Any = auto_class(folder, config).from_pretrained(
            folder,
            dtype=dtype,
            attn_implementation="eager" if caps_scores else None,  # The default, SDPA, can't cap.
            trust_remote_code=False,
            output_loading_info=True,
        )
        model: transformers.PreTrainedModel = loaded[0].to(device)
    except torch.OutOfMemoryError as error:
        raise StartupError("The model's weights don't fit in the GPU's free memory.") from error
    except (OSError, ImportError, RuntimeError, SafetensorError) as error:
        raise StartupError(f"The weights in {folder} don't load ({_gist(error)}).") from error
    if missing := loaded[1]["missing_keys"]:  # transformers fills them with random numbers.
        raise StartupError(f"The weights in {folder} lack {min(missing)}.")
    return model


def _not_causal(config: transformers.PreTrainedConfig) -> StartupError:
    name = (config.architectures or [config.model_type])[0]
    return StartupError(f"This model is a {name}, and only causal language models can be served.")


def _gist(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(". ")
