"""transformers' own model with its weights left on disk, as the reference for the fused CPU path's trial."""

from __future__ import annotations

from functools import partial

import torch
import transformers
from torch.nn import functional

from raysponse.backend.cpu.weights import read_weight
from raysponse.backend.model.checks import check_finite
from raysponse.backend.model.hf_model import empty_model
from raysponse.core.model_source import ModelSource

_CHUNK_WEIGHTS = 1 << 19  # Widened to float32 at a time, so that they stay in the processor's cache.


def streaming_model(source: ModelSource, config: transformers.PreTrainedConfig) -> transformers.PreTrainedModel:
    """A float32 model that maps each matrix only while it uses it, so a pass needs memory for just the largest."""
    model = empty_model(source, config)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Embedding):
            module.forward = partial(_embed, source, name)  # type: ignore[method-assign]
        elif isinstance(module, torch.nn.Linear):
            module.forward = partial(_linear, source, name, module.bias is not None)  # type: ignore[method-assign]
        else:
            own_names = [own for own, _ in module.named_parameters(recurse=False)]
            for own in own_names:
                setattr(module, own, torch.nn.Parameter(read_weight(source, f"{name}.{own}").float()))
    decoder = model.base_model
    decoder.rotary_emb = type(decoder.rotary_emb)(model.config)  # Its frequencies are computed, and not stored.
    return model


def _embed(source: ModelSource, name: str, tokens: torch.Tensor) -> torch.Tensor:
    table = read_weight(source, f"{name}.weight")
    check_finite(f"{name}.weight", table)  # Every value of the other matrices reaches the trial's logits.
    return table[tokens].float()


def _linear(source: ModelSource, name: str, has_bias: bool, states: torch.Tensor) -> torch.Tensor:
    weight = read_weight(source, f"{name}.weight")
    chunks = weight.split(max(1, _CHUNK_WEIGHTS // weight.shape[1]))
    output = torch.cat([functional.linear(states, chunk.float()) for chunk in chunks], dim=-1)
    return output + read_weight(source, f"{name}.bias") if has_bias else output
