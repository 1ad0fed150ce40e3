"""transformers' config and model for a checkpoint. Code in the model's folder never runs."""

from __future__ import annotations

import copy
from typing import Any

import torch
import transformers
from transformers.initialization import meta_device_safe_creation_ops

from raysponse.backend.model.checks import check_fit
from raysponse.backend.weights.fill import fill_model
from raysponse.backend.weights.open import open_checkpoint
from raysponse.core.errors import StartupError
from raysponse.core.model_config import context_length
from raysponse.core.source.model_source import ModelSource

_GENERATING_HEADS = ("CausalLM", "LMHeadModel", "ConditionalGeneration")


def read_config(source: ModelSource) -> transformers.PreTrainedConfig:
    """The config of a causal language model. Any other is refused."""
    config: transformers.PreTrainedConfig
    try:
        config = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
    except Exception as error:  # Its validators raise many kinds.
        _refuse_unknown_architecture(source)
        raise StartupError(
            f"{source.folder} has no config.json that transformers {transformers.__version__} can read "
            f"without running the model's own code ({_first_sentence(error)})."
        ) from error
    heads = config.architectures or []
    if config.is_encoder_decoder or not all(head.endswith(_GENERATING_HEADS) for head in heads):
        raise _not_causal(config)
    _drop_quantization(config)
    return config


def context_tokens(config: transformers.PreTrainedConfig) -> int:
    """The model's context length, by the rule that the ingress uses too."""
    return context_length(config.get_text_config(decoder=True).to_dict())


def is_multimodal(source: ModelSource, config: transformers.PreTrainedConfig) -> bool:
    """Whether the model is loaded with its towers. With no processor's settings, it is loaded for text if it can be."""
    has_towers = type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING
    has_processor = any(source.folder.glob("*processor_config.json"))
    return has_towers and (has_processor or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING)


def empty_model(
    source: ModelSource, config: transformers.PreTrainedConfig, dtype: torch.dtype = torch.bfloat16
) -> transformers.PreTrainedModel:
    """The model on the meta device: its modules and shapes, with no memory behind them."""
    auto_class = _auto_class(source, config)
    own_config = copy.deepcopy(config)  # Building a model writes to its config.
    caps_scores = getattr(config.get_text_config(decoder=True), "attn_logit_softcapping", None)
    attention = "eager" if caps_scores else None  # The default, SDPA, can't cap.
    try:
        with torch.device("meta"), meta_device_safe_creation_ops():
            model = auto_class.from_config(
                own_config, dtype=dtype, attn_implementation=attention, trust_remote_code=False
            )
    except ImportError as error:
        raise StartupError(f"The model in {source.folder} can't be built ({_first_sentence(error)}).") from error
    evaluating: transformers.PreTrainedModel = model.eval()
    return evaluating


def load_model(
    source: ModelSource, config: transformers.PreTrainedConfig, device: torch.device, dtype: torch.dtype
) -> transformers.PreTrainedModel:
    """The model with all its weights as floats, whatever format they are stored in."""
    model = empty_model(source, config, dtype)
    checkpoint = open_checkpoint(source, model)
    remark = "; only `engine: vllm` can spread them over several GPUs" if device.type == "cuda" else ""
    check_fit(model.num_parameters() * dtype.itemsize, device, remark)
    try:
        fill_model(model, checkpoint, device)
    except torch.OutOfMemoryError as error:
        raise StartupError("The model's weights don't fit in the GPU's free memory.") from error
    except RuntimeError as error:
        raise StartupError(f"The weights in {source.folder} don't load ({_first_sentence(error)}).") from error
    return model


def _refuse_unknown_architecture(source: ModelSource) -> None:
    model_type = source.read_json("config.json").get("model_type")
    if isinstance(model_type, str) and model_type not in transformers.CONFIG_MAPPING:
        raise StartupError(
            f"transformers {transformers.__version__} can't build a {model_type} without running the model's own code, "
            "so only `engine: vllm`, which has architectures of its own, may run it."
        )


def _drop_quantization(config: transformers.PreTrainedConfig) -> None:
    """The model gets floats, so transformers must not prepare it for a quantized format."""
    vars(config).pop("quantization_config", None)
    for part in vars(config).values():
        if isinstance(part, transformers.PreTrainedConfig):
            _drop_quantization(part)


def _auto_class(source: ModelSource, config: transformers.PreTrainedConfig) -> Any:
    if is_multimodal(source, config):
        return transformers.AutoModelForMultimodalLM
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise _not_causal(config)
    return transformers.AutoModelForCausalLM


def _not_causal(config: transformers.PreTrainedConfig) -> StartupError:
    name = (config.architectures or [config.model_type])[0]
    return StartupError(f"This model is a {name}, and only causal language models can be served.")


def _first_sentence(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return first_line.partition(". ")[0].rstrip(". ")
