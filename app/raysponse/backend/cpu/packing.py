"""How a matrix's weights are stored. native/model.h describes the layouts."""

import math
from enum import IntEnum

import torch

from raysponse.core.engine_options import EngineOptions

GROUP = 256
PLANES = 4
CHUNK_WEIGHTS = 1 << 19  # Converted at a time, so that their floats stay in the processor's cache.
WEIGHT_LENGTH = 65500  # Times ACTIVATION_LENGTH in native/fixed.h, with room for rounding, it is below 2**31.
SMALLEST_SCALE = 2.0**-100


class WeightFormat(IntEnum):
    BFLOAT16 = 0
    INT16 = 1
    INT8 = 2


DTYPES = {WeightFormat.BFLOAT16: torch.bfloat16, WeightFormat.INT16: torch.int16, WeightFormat.INT8: torch.int8}


def choose_format(instruction_set: str, options: EngineOptions) -> WeightFormat:
    if options.quantize == "int8":
        return WeightFormat.INT8
    return WeightFormat.INT16 if instruction_set == "avx2" and options.dtype == "auto" else WeightFormat.BFLOAT16


def packed_bytes(weight: torch.Tensor, weight_format: WeightFormat) -> int:
    outputs, inputs = weight.shape
    scale_bytes = 0 if weight_format is WeightFormat.BFLOAT16 else 4 * math.ceil(inputs / GROUP)
    return outputs * (inputs * DTYPES[weight_format].itemsize + scale_bytes)


def pack(weight: torch.Tensor, side: int, weight_format: WeightFormat, packed: torch.Tensor) -> None:
    """Writes a matrix as bricks into `packed`, which is `packed_bytes` long."""
    if weight_format is WeightFormat.BFLOAT16:
        _pack_floats(weight, side, packed)
    else:
        _pack_integers(weight, side, weight_format, packed)


def _pack_floats(weight: torch.Tensor, side: int, packed: torch.Tensor) -> None:
    pair_count = weight.shape[1] // 2
    pairs = weight.to(torch.bfloat16).view(torch.int32).view(-1, side, pair_count)
    packed.view(torch.int32).view(-1, pair_count, side).copy_(pairs.mT)


def _pack_integers(weight: torch.Tensor, side: int, weight_format: WeightFormat, packed: torch.Tensor) -> None:
    outputs, inputs = weight.shape
    dtype = DTYPES[weight_format]
    pair_dtype = torch.int16 if weight_format is WeightFormat.INT8 else torch.int32
    weight_bytes = weight.numel() * dtype.itemsize
    panel_count = outputs // side
    slice_pairs = side // PLANES // 2
    planes = packed[:weight_bytes].view(pair_dtype).view(PLANES, panel_count, inputs // side, slice_pairs, side)
    all_scales = packed[weight_bytes:].view(torch.float32).view(panel_count, -1, side)
    chunk_panels = max(1, CHUNK_WEIGHTS // (side * inputs))
    for first in range(0, panel_count, chunk_panels):
        end = first + chunk_panels
        chunk = weight[first * side : end * side].to(torch.float32, copy=True)
        for index, group in enumerate(chunk.split(GROUP, dim=1)):
            scales = _scales(group, weight_format)
            all_scales[first:end, index] = scales.view(-1, side)
            group.div_(scales)
        pairs = chunk.round_().to(dtype).view(pair_dtype).view(-1, side, inputs // side, PLANES, slice_pairs)
        planes[:, first:end] = pairs.permute(3, 0, 2, 4, 1)


def _scales(group: torch.Tensor, weight_format: WeightFormat) -> torch.Tensor:
    peaks = group.abs().amax(dim=1, keepdim=True)
    if weight_format is WeightFormat.INT8:
        return (peaks / 127).clamp(min=SMALLEST_SCALE)
    lengths = group.norm(dim=1, keepdim=True)
    least = torch.maximum(peaks / 32767, lengths / WEIGHT_LENGTH).clamp(min=SMALLEST_SCALE)
    return least.log2().ceil().exp2()  # With a power of two, all but the smallest bfloat16 weights stay exact.
