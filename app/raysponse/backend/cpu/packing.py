"""How a matrix's weights are stored. native/model.h describes the layouts."""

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


def packed_bytes(weight: torch.Tensor, format: WeightFormat) -> int:
    outputs, inputs = weight.shape
    scale_bytes = 0 if format is WeightFormat.BFLOAT16 else 4 * -(-inputs // GROUP)
    return outputs * (inputs * DTYPES[format].itemsize + scale_bytes)


def pack(weight: torch.Tensor, side: int, format: WeightFormat, room: torch.Tensor) -> None:
    """Fills `room`, which is `packed_bytes` long."""
    (outputs, inputs), dtype = weight.shape, DTYPES[format]
    pair = torch.int16 if format is WeightFormat.INT8 else torch.int32
    if format is WeightFormat.BFLOAT16:
        pairs = weight.to(dtype).view(pair).view(-1, side, inputs // 2)
        room.view(pair).view(-1, inputs // 2, side).copy_(pairs.mT)
        return
    size, slice_pairs = weight.numel() * dtype.itemsize, side // PLANES // 2
    planes = room[:size].view(pair).view(PLANES, outputs // side, inputs // side, slice_pairs, side)
    all_scales = room[size:].view(torch.float32).view(outputs // side, -1, side)
    count = max(1, CHUNK_WEIGHTS // (side * inputs))
    for first in range(0, outputs // side, count):
        chunk = weight[first * side : (first + count) * side].to(torch.float32, copy=True)
        for index, group in enumerate(chunk.split(GROUP, dim=1)):
            scales = _scales(group, format)
            all_scales[first : first + count, index] = scales.view(-1, side)
            group.div_(scales)
        pairs = chunk.round_().to(dtype).view(pair).view(-1, side, inputs // side, PLANES, slice_pairs)
        planes[:, first : first + count] = pairs.permute(3, 0, 2, 4, 1)


def _scales(group: torch.Tensor, format: WeightFormat) -> torch.Tensor:
    peaks = group.abs().amax(dim=1, keepdim=True)
    if format is WeightFormat.INT8:
        return (peaks / 127).clamp(min=SMALLEST_SCALE)
    least = torch.maximum(peaks / 32767, group.norm(dim=1, keepdim=True) / WEIGHT_LENGTH).clamp(min=SMALLEST_SCALE)
    return least.log2().ceil().exp2()  # With a power of two, all but the smallest bfloat16 weights stay exact.
