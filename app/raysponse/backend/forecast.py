"""What loading a model would lead to, judged from its config and its weights' headers."""

from dataclasses import dataclass

import torch
from torch._subclasses import FakeTensorMode
from transformers import PreTrainedModel

from raysponse.backend.cpu.packing import Packer
from raysponse.backend.cpu.processor import best_instruction_set
from raysponse.backend.load import choose_device, choose_dtype, find_obstacles
from raysponse.backend.model.checks import check_format
from raysponse.backend.model.forward import Unsupported, free_memory
from raysponse.backend.model.hf_model import empty_model, read_config
from raysponse.backend.model.rope import pin_longrope
from raysponse.backend.packed.model import unpacked_bytes
from raysponse.backend.paged.probe import probe
from raysponse.backend.weights.checkpoint import Checkpoint
from raysponse.backend.weights.open import open_checkpoint
from raysponse.core.engine_options import EngineOptions
from raysponse.core.model_source import ModelSource

_BYTES_PER_WEIGHT = {None: 2, "int8": 1.07, "int4": 0.6}  # For a model whose weights aren't downloaded yet.


@dataclass(frozen=True)
class Forecast:
    path: str
    weight_bytes: int
    free_bytes: int
    is_gpu: bool


@torch.inference_mode()
def forecast(source: ModelSource, options: EngineOptions) -> Forecast:
    """Raises the StartupError that loading would, as far as that can be told from each matrix's first outputs."""
    check_format(source)
    config = read_config(source)
    pin_longrope(config, options)
    device = choose_device(options)
    model = empty_model(source, config)
    checkpoint = open_checkpoint(source, model) if source.has_weights else None
    obstacles = find_obstacles(model, device, options)
    if obstacles.to_packing:
        dtype = choose_dtype(config, device, options)
        setting = f"{device.type}, {str(dtype).removeprefix('torch.')}"
        weight_bytes = model.num_parameters() * dtype.itemsize
    else:
        setting = f"cpu, linear layers in {best_instruction_set().name}"
        weight_bytes = _packed_bytes(model, checkpoint, options) + unpacked_bytes(model)

    if not obstacles.to_fusing:
        path = f"the fused CPU path ({best_instruction_set().name})"
    elif device.type == "cpu":
        path = f"{_paged_or_safe(model, setting)}{obstacles}"
    else:
        path = _paged_or_safe(model, setting)
    return Forecast(path, weight_bytes, free_memory(device), device.type == "cuda")


def _packed_bytes(model: PreTrainedModel, checkpoint: Checkpoint | None, options: EngineOptions) -> int:
    if checkpoint:
        return Packer(best_instruction_set(), options).estimate_bytes(model, checkpoint)
    packed_weights = model.num_parameters() - unpacked_bytes(model) // torch.float32.itemsize
    return int(packed_weights * _BYTES_PER_WEIGHT[options.quantize])


def _paged_or_safe(model: PreTrainedModel, setting: str) -> str:
    try:
        with FakeTensorMode(allow_non_fake_inputs=True):  # transformers then skips its checks of values.
            probe(model)
    except Unsupported as error:
        if error.__cause__:  # Some models can't run without values.
            return f"the paged path or else the safe path ({setting}), which only a trial with its weights can tell"
        return f"the safe path ({setting}); not on the paged path: {error}"
    return f"the paged path ({setting}), if a trial at load agrees"
