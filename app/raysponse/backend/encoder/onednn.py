"""Runs an encoder's float32 linear layers on oneDNN, as torch's compiler does for inputs of changing shape.

torch's default, MKL, lays a matrix out anew for each product, and is tuned only for Intel's processors.
"""

from functools import partial

import torch
from torch import Tensor, nn

USUAL_ROWS = 512  # oneDNN chooses a matrix's layout for so many.


def suits_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    has_avx512 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return bool(has_avx512 and device.type == "cpu" and dtype == torch.float32)


def linear_layers(model: nn.Module) -> list[nn.Linear]:
    """Without subclasses, which may compute something else."""
    return [module for module in model.modules() if type(module) is nn.Linear]


def use_onednn(model: nn.Module) -> None:
    """Each layer gets a copy of its matrix. It keeps the original, since some models read that themselves."""
    for layer in linear_layers(model):
        packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), USUAL_ROWS)
        layer.forward = partial(_linear, packed, layer.bias)  # type: ignore[method-assign]


def _linear(packed: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, packed, bias, "none", [], "")
    return outputs
