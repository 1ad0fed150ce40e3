"""Expands a checkpoint into transformers' model, a chunk at a time, so that the weights are held only once."""

import re
from collections.abc import Collection

import torch
from torch import nn
from transformers import PreTrainedModel

from raysponse.backend.weights.checkpoint import Checkpoint
from raysponse.backend.weights.experts import ExpertLayout, expert_layouts
from raysponse.backend.weights.matrix import StoredMatrix
from raysponse.backend.weights.weight import read_into


@torch.no_grad()
def fill_model(
    model: PreTrainedModel, checkpoint: Checkpoint, device: torch.device, skipped: Collection[str] = ()
) -> None:
    """Gives a model on the meta device its parameters and buffers, in the types that it was built with.

    The parameters of the modules named in `skipped` stay on the meta device, for the caller to replace.
    """
    float32_patterns = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(model.dtype)]
    filled: dict[StoredMatrix, torch.Tensor] = {}  # Tied names share a matrix.
    for name, empty in model.state_dict(keep_vars=True).items():
        if name.rpartition(".")[0] in skipped and isinstance(empty, nn.Parameter):
            _mark_initialized(empty)
            continue
        stays_float32 = any(re.search(pattern, name) for pattern in float32_patterns)
        dtype = torch.float32 if stays_float32 else empty.dtype
        tensor = torch.empty(empty.shape, dtype=dtype, device=device)
        if isinstance(empty, nn.Parameter):
            tensor = nn.Parameter(tensor, requires_grad=False)
        try:
            tensor = _fill(model, checkpoint, name, tensor, filled)
            _mark_initialized(tensor)
        except KeyError:  # The model may say that a checkpoint need not hold it.
            if not any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_missing or ()):
                raise
        _assign(model, name, tensor)

    for name, empty in list(model.named_non_persistent_buffers()):
        _assign(model, name, torch.empty_like(empty, device=device))
    model.initialize_weights()  # It computes what no checkpoint holds, such as the frequencies of rope.


def staging_bytes(model: PreTrainedModel) -> int:
    """About the most host memory that filling a model on a GPU takes at once.

    Most matrices pass through in chunks. One that must be rearranged is held whole, before and after, in float32.
    """
    experts = expert_layouts(model)
    sizes = [0]
    for name, weight in model.named_parameters():
        layout = experts.get(name.rpartition(".")[0])
        sizes.append(weight.numel() // (layout.count if layout else 1))
    return 2 * torch.float32.itemsize * max(sizes)


def _fill(
    model: PreTrainedModel,
    checkpoint: Checkpoint,
    name: str,
    tensor: torch.Tensor,
    filled: dict[StoredMatrix, torch.Tensor],
) -> torch.Tensor:
    """Returns `tensor`, or the one that it is tied to."""
    module, _, parameter = name.rpartition(".")
    layout = ExpertLayout.of(model.get_submodule(module))
    if layout and layout.roles_in(parameter):
        for index in range(layout.count):
            expert = checkpoint.expert(module, index)
            for role in layout.roles_in(parameter):
                read_into(layout.view(tensor, role, index), getattr(expert, role))
    elif tensor.ndim == 2 and isinstance(tensor, nn.Parameter):
        matrix = checkpoint.matrix(name)
        if matrix in filled:
            return filled[matrix]
        read_into(tensor, matrix)
        filled[matrix] = tensor
    else:
        tensor.copy_(checkpoint.tensor(name))
    return tensor


def _assign(model: PreTrainedModel, name: str, tensor: torch.Tensor) -> None:
    module, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(module), attribute, tensor)


def _mark_initialized(tensor: torch.Tensor) -> None:
    """Keeps `initialize_weights` from overwriting it."""
    tensor._is_hf_initialized = True  # type: ignore[attr-defined]
