"""Panels of a matrix, and the three formats that a usual start spends its time on, which native/packing.c packs."""

import math
from typing import NamedTuple

import torch

from raysponse.backend.cpu.program.structs import GROUP, PLANES, Format
from raysponse.backend.weights.matrix import BLOCK


class Panels(NamedTuple):
    """Some whole panels of a matrix."""

    format: Format
    planes: torch.Tensor  # [plane, panel, ...]
    group: int = 0
    scales: torch.Tensor | None = None  # float32 [outputs, groups, scales and any offsets]
    fine: torch.Tensor | None = None  # int8 [outputs, blocks, 2]


def bfloat16_panels(weights: torch.Tensor, side: int) -> Panels:
    """From bfloat16, padded to whole blocks."""
    outputs, inputs = weights.shape
    planes = torch.empty(1, outputs // side, inputs // 2, side, dtype=torch.int32)
    return _fill(Panels(Format.BFLOAT16, planes), weights, side)


def int16_panels(weights: torch.Tensor, side: int) -> Panels:
    """From bfloat16, padded to whole blocks."""
    outputs, inputs = weights.shape
    planes = torch.empty(PLANES, outputs // side, inputs * side // 2 // PLANES, dtype=torch.int32)
    scales = torch.empty(outputs, math.ceil(inputs / GROUP), 1, dtype=torch.float32)
    return _fill(Panels(Format.INT16, planes, GROUP, scales), weights, side)


def four_bit_panels(weights: torch.Tensor, side: int) -> Panels:
    """From float32, padded to whole blocks."""
    outputs, inputs = weights.shape
    planes = torch.empty(PLANES, outputs // side, inputs // BLOCK, side, dtype=torch.int32)
    scales = torch.empty(outputs, math.ceil(inputs / GROUP), 2, dtype=torch.float32)
    fine = torch.empty(outputs, inputs // BLOCK, 2, dtype=torch.int8)
    return _fill(Panels(Format.CODES4, planes, GROUP, scales, fine), weights, side)


def _fill(panels: Panels, weights: torch.Tensor, side: int) -> Panels:
    from raysponse.backend.cpu import _kernels  # Not every install has them.

    weights = weights.contiguous()
    outputs, inputs = weights.shape
    addresses = [tensor.data_ptr() for tensor in (panels.planes, panels.scales, panels.fine) if tensor is not None]
    _kernels.pack(panels.format, weights.data_ptr(), outputs, inputs, side, *addresses)
    return panels
