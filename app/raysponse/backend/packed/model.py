"""Builds transformers' model around packed weights."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel

from raysponse.backend.cpu.program.packing import Packer
from raysponse.backend.cpu.program.processor import best_instruction_set
from raysponse.backend.model.checks import check_finite
from raysponse.backend.model.forward import Unsupported
from raysponse.backend.packed.experts import PackedExperts
from raysponse.backend.packed.weight import PackedWeight, SharedKernels
from raysponse.backend.weights.checkpoint import Checkpoint
from raysponse.backend.weights.experts import ExpertLayout
from raysponse.backend.weights.fill import fill_model
from raysponse.backend.weights.modules import matrix_modules, tower_modules
from raysponse.core.engine_options import EngineOptions

_GATE_AND_UP = ("gate_up_proj", "input_linear")  # The fused path packs these as two matrices, which we then share.


def why_not_packed(model: PreTrainedModel, options: EngineOptions) -> str | None:
    """Why a model's linear layers can't run on the kernels here, as a phrase for the log. It reads no weights."""
    if options.dtype not in ("auto", "bfloat16"):
        return f"dtype is {options.dtype}"
    try:
        best_instruction_set()
    except Unsupported as error:
        return str(error)
    modules = matrix_modules(model).values()
    packed = _count(*modules)
    tables = _count(*(module for module in modules if isinstance(module, nn.Embedding)))
    if 2 * (packed - tables) < _count(model.get_decoder()) - tables:  # The rest would be widened to float32.
        return "most of its weights are in layers of other kinds"
    return None


def unpacked_bytes(model: PreTrainedModel) -> int:
    """What `packed_model` holds as floats: towers, norms and the like."""
    return torch.float32.itemsize * max(0, _count(model) - _count(*matrix_modules(model).values()))


def packed_model(empty: PreTrainedModel, checkpoint: Checkpoint, packer: Packer, threads: int) -> PreTrainedModel:
    """A float32 copy of a model on the meta device, whose large matrices are the packer's and never floats."""
    model: PreTrainedModel = copy.deepcopy(empty).float()
    modules = matrix_modules(model)
    fill_model(model, checkpoint, torch.device("cpu"), skipped=modules)
    kernels = SharedKernels(packer, threads)
    head = model.get_output_embeddings()
    for name, module in modules.items():
        layout = ExpertLayout.of(module)
        if layout:
            _pack_experts(module, name, layout, checkpoint, kernels)
        else:
            _pack_weight(module, name, module is head, checkpoint, kernels)
        for own, _ in list(module.named_parameters(recurse=False)):  # Biases.
            setattr(module, own, nn.Parameter(checkpoint.tensor(f"{name}.{own}").float(), requires_grad=False))
    for name, weight in model.named_parameters():
        check_finite(name, weight.detach())
    # transformers takes a model's type and device from its parameters, and some would have none left.
    model.register_parameter("placement", nn.Parameter(torch.empty(0), requires_grad=False))
    return model


def compute_towers_in_bfloat16(model: PreTrainedModel) -> None:
    """Changes a float32 model in place, for a processor that multiplies faster in bfloat16."""
    for tower in tower_modules(model).values():
        tower.forward = partial(_in_bfloat16, tower.forward)


def _in_bfloat16(forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        output = forward(*arguments, **named)
    return tree_map_only(torch.Tensor, lambda each: each.float() if each.is_floating_point() else each, output)


def _pack_weight(module: Any, name: str, is_head: bool, checkpoint: Checkpoint, kernels: SharedKernels) -> None:
    stored = checkpoint.matrix(f"{name}.weight")
    has_halves = name.endswith(_GATE_AND_UP) and stored.outputs % 2 == 0
    is_table = isinstance(module, nn.Embedding)
    del module.weight
    module.weight = PackedWeight(kernels, stored, is_head=is_head, is_table=is_table, part_count=2 if has_halves else 1)


def _pack_experts(module: Any, name: str, layout: ExpertLayout, checkpoint: Checkpoint, kernels: SharedKernels) -> None:
    experts = [checkpoint.expert(name, index) for index in range(layout.count)]
    weights = {role: [PackedWeight(kernels, getattr(each, role)) for each in experts] for role in layout.roles}
    for parameter in {layout.parameter(role) for role in layout.roles}:
        delattr(module, parameter)
    module.forward = PackedExperts(module, layout, weights)


def _count(*modules: nn.Module) -> int:
    """Their weights, with those that are tied counted once."""
    return sum(weight.numel() for weight in {weight for module in modules for weight in module.parameters()})
