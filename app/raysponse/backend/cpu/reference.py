"""transformers' own model with its weights left on disk, as the reference for a trial of our kernels."""

import copy
from functools import partial

import torch
from torch import nn
from torch.nn import functional
from transformers import PreTrainedModel

from raysponse.backend.cpu.program.packing import Packer
from raysponse.backend.cpu.program.structs import WEIGHT_BITS, Format
from raysponse.backend.weights.checkpoint import Checkpoint
from raysponse.backend.weights.experts import ExpertLayout
from raysponse.backend.weights.fill import fill_model
from raysponse.backend.weights.matrix import StoredMatrix, as_floats
from raysponse.backend.weights.modules import matrix_modules, tower_modules
from raysponse.backend.weights.parallel import map_chunks
from raysponse.backend.weights.weight import read_into


def trial_tolerance(empty: PreTrainedModel, packer: Packer, *, shares_weights: bool = False) -> float:
    """How far the logits of a model that has been packed may be off. A structural mistake gives 1 or more.

    `shares_weights` is for a reference that has the packed weights too, so that their rounding doesn't show.
    """
    formats = set(packer.weight_counts)
    rounded_bits = set() if shares_weights else packer.rounded_bits
    has_experts = any(ExpertLayout.of(module) or name.endswith("experts") for name, module in empty.named_modules())
    # A rounded activation can send a token to another expert, and that compounds with depth.
    reroutes = has_experts and not formats <= {Format.FLOAT16, Format.FLOAT32}
    if 4 in rounded_bits:  # On a trial's random tokens, rounding alone puts a small model such as Granite 350M at 0.6.
        return 0.8
    if reroutes:
        return 0.6
    return 0.2 if any(WEIGHT_BITS[each] <= 8 for each in formats) else 0.1


def streaming_model(empty: PreTrainedModel, checkpoint: Checkpoint) -> PreTrainedModel:
    """A float32 copy of a model on the meta device, for text alone. It reads each matrix only while it uses it."""
    model: PreTrainedModel = copy.deepcopy(empty).float()
    streamed = matrix_modules(model)
    towers = {
        name: module
        for root, tower in tower_modules(model).items()
        for name, module in tower.named_modules(prefix=root)
    }
    fill_model(model, checkpoint, torch.device("cpu"), skipped={*streamed, *towers})
    for name, module in streamed.items():
        _stream(module, name, checkpoint, ExpertLayout.of(module))
    for module in towers.values():  # A model takes its device from its first parameter, which may be one of these.
        for own, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, own, nn.Parameter(torch.zeros(()).expand(parameter.shape)))
    model.get_decoder().config._experts_implementation = "eager"  # It takes one expert's matrix at a time.
    return model


def _stream(module: nn.Module, name: str, checkpoint: Checkpoint, layout: ExpertLayout | None) -> None:
    for own, parameter in list(module.named_parameters(recurse=False)):
        delattr(module, own)
        if layout and layout.roles_in(own):
            setattr(module, own, _StreamedExperts(checkpoint, name, layout, own, parameter.shape))
        elif own == "weight":  # Some models look at its type, or at a row that text never uses.
            module.weight = torch.zeros(()).expand(parameter.shape)
        else:
            setattr(module, own, checkpoint.tensor(f"{name}.{own}").float())
    if not layout:
        forward = _embed if isinstance(module, nn.Embedding) else _linear
        module.forward = partial(forward, module, checkpoint.matrix(f"{name}.weight"))


def _embed(module: nn.Module, table: StoredMatrix, tokens: torch.Tensor) -> torch.Tensor:
    """Runs the module's own forward, which may scale, on a table of just these tokens."""
    small = copy.copy(module)
    small.weight = torch.cat([as_floats(table.read(token, token + 1)) for token in tokens.flatten().tolist()])
    small.padding_idx = None  # type: ignore[assignment]
    embedded: torch.Tensor = type(module).forward(small, torch.arange(tokens.numel()).view_as(tokens))
    return embedded


def _linear(module: nn.Module, matrix: StoredMatrix, states: torch.Tensor) -> torch.Tensor:
    parts = map_chunks(lambda _, rows: functional.linear(states, as_floats(rows)), matrix)
    output = torch.cat(parts, dim=-1)
    return output + module.bias if isinstance(module.bias, torch.Tensor) else output


class _StreamedExperts:
    """Stands in for a parameter that stacks all experts, and reads the one that is asked for."""

    def __init__(self, checkpoint: Checkpoint, module: str, layout: ExpertLayout, name: str, shape: torch.Size) -> None:
        self._checkpoint = checkpoint
        self._module = module
        self._layout = layout
        self._name = name
        self._shape = shape

    def __getitem__(self, index: torch.Tensor) -> torch.Tensor:
        expert = self._checkpoint.expert(self._module, int(index))
        _, height, width = self._shape
        # Each output's weights are consecutive, as they are read. Strided writes take several times as long.
        stack = torch.empty(1, width, height).mT if self._layout.is_transposed else torch.empty(1, height, width)
        for role in self._layout.roles_in(self._name):
            read_into(self._layout.view(stack, role, 0), getattr(expert, role))
        return stack[0]
