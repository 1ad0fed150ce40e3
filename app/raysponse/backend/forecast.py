"""What loading a model would lead to, judged from its config alone."""

from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from raysponse.backend.cpu.support import usable_instruction_sets
from raysponse.backend.load import choose_device, choose_dtype, tuned_obstacle
from raysponse.backend.model.forward import free_memory
from raysponse.backend.model.hf_model import auto_class, read_config
from raysponse.backend.paged.probe import Unsupported, survey
from raysponse.core.engine_options import EngineOptions


@dataclass(frozen=True)
class Forecast:
    path: str
    weight_bytes: int
    free_bytes: int
    is_gpu: bool


@torch.inference_mode()
def forecast(folder: Path, options: EngineOptions) -> Forecast:
    config, device = read_config(folder), choose_device(options)
    unsupported_reason, dtype = tuned_obstacle(config, device, options), choose_dtype(config, device, options)
    with torch.device("meta"):  # Shapes without memory.
        model = auto_class(folder, config).from_config(config, dtype=torch.bfloat16, trust_remote_code=False).eval()
    if unsupported_reason:
        path, size = (
            f"{_general_path(model)}, on {device.type}; not on the tuned CPU path: {unsupported_reason}",
            dtype.itemsize,
        )
    else:
        path, size = f"the tuned CPU path ({next(iter(usable_instruction_sets()))})", 1 if options.quantize else 2
    return Forecast(path, model.num_parameters() * size, free_memory(device), device.type == "cuda")


def _general_path(model: transformers.PreTrainedModel) -> str:
    try:
        survey(model)
    except Unsupported as error:
        if error.__cause__:  # Some models can't run without values.
            return "the paged path or else the safe path, which only a trial with its weights can tell"
        return f"the safe path, since {error}"
    return "the paged path, if a trial at load agrees"
