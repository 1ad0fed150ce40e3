"""What loading a model would lead to, judged from its config and its weights' headers."""

from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from raysponse.backend.cpu.processor import best_instruction_set
from raysponse.backend.load import choose_device, choose_dtype, why_not_fused
from raysponse.backend.model.checks import check_format
from raysponse.backend.model.forward import Unsupported, free_memory
from raysponse.backend.model.hf_model import empty_model, read_config
from raysponse.backend.model.rope import pin_longrope
from raysponse.backend.paged.probe import probe
from raysponse.backend.weights.open import open_checkpoint
from raysponse.core.engine_options import EngineOptions
from raysponse.core.model_source import ModelSource


@dataclass(frozen=True)
class Forecast:
    path: str
    weight_bytes: int
    free_bytes: int
    is_gpu: bool


@torch.inference_mode()
def forecast(source: ModelSource, options: EngineOptions) -> Forecast:
    """Raises the StartupError that loading would, as far as that can be told without reading a tensor."""
    check_format(source)
    config = read_config(source)
    pin_longrope(config, options)
    device = choose_device(options)
    model = empty_model(source, config)
    if source.has_weights:
        open_checkpoint(source, model)
    not_fused = why_not_fused(source, model, device, options)
    if not_fused:
        path = f"{_paged_or_safe(model)}, on {device.type}; not on the fused CPU path: {not_fused}"
        parameter_bytes = choose_dtype(config, device, options).itemsize
    else:
        path = f"the fused CPU path ({best_instruction_set().name})"
        parameter_bytes = 1 if options.quantize else 2
    return Forecast(path, model.num_parameters() * parameter_bytes, free_memory(device), device.type == "cuda")


def _paged_or_safe(model: PreTrainedModel) -> str:
    try:
        probe(model)
    except Unsupported as error:
        if error.__cause__:  # Some models can't run without values.
            return "the paged path or else the safe path, which only a trial with its weights can tell"
        return f"the safe path, since {error}"
    return "the paged path, if a trial at load agrees"
