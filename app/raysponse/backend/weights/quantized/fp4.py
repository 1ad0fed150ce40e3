"""FP4 weights, two in a byte: MXFP4, whose scales are powers of two, and NVFP4, whose groups are half a block."""

from pathlib import Path

import torch

from raysponse.backend.weights.files import FLOATS, FileTensor
from raysponse.backend.weights.matrix import BLOCK, Quantized, StoredMatrix
from raysponse.backend.weights.quantized.format import Format, Tensors, expect, misfit, prefixes_before, take_beside
from raysponse.backend.weights.quantized.integers import unpacked
from raysponse.backend.weights.weight import Weight
from raysponse.core.model_config import Config

_NVFP4_GROUP = 16


def mxfp4_format(folder: Path, settings: Config) -> Format:
    return Format("MXFP4", _decode_experts, held_bits=4, is_for_experts=True)


def _decode_experts(tensors: Tensors) -> dict[str, Weight]:
    """gpt-oss stores its experts by outputs, though the model holds them by inputs."""
    weights = {}
    for name in prefixes_before("_blocks", tensors):
        blocks = tensors.pop(f"{name}_blocks")
        scales = take_beside(tensors, f"{name}_scales", blocks)
        if len(scales.shape) != 3:
            raise misfit(scales)
        expect(blocks, ("U8",), (*scales.shape, BLOCK // 2))
        count, outputs, block_count = scales.shape
        shape = (count, block_count * BLOCK, outputs)
        weights[name] = Weight(shape, _mxfp4_rows(blocks, scales), is_transposed=True)
    return weights


def mxfp4_weight(pairs: FileTensor, scales: FileTensor) -> Weight:
    expect(pairs, ("U8",), (*scales.shape[:-1], scales.width * BLOCK // 2))
    return Weight((*pairs.shape[:-1], 2 * pairs.width), _mxfp4_rows(pairs, scales))


def _mxfp4_rows(pairs: FileTensor, scales: FileTensor) -> StoredMatrix:
    expect(scales, ("U8", "F8_E8M0"), scales.shape)
    stored_rows = pairs.row_count // scales.row_count  # For each output.

    def read(start: int, end: int) -> Quantized:
        data = pairs.rows(start * stored_rows, end * stored_rows).view(end - start, -1)
        factors = scales.rows(start, end).view(torch.float8_e8m0fnu).float()
        return Quantized(unpacked(data, 4), 4, BLOCK, factors, is_fp4=True)

    return StoredMatrix(scales.row_count, scales.width * BLOCK, read)


def nvfp4_weight(pairs: FileTensor, scales: FileTensor, overall: FileTensor, *, divides: bool) -> Weight:
    """`overall` scales the scales: as a divisor in compressed-tensors, and a factor in ModelOpt."""
    expect(scales, ("F8_E4M3",), (scales.row_count, scales.width))
    expect(pairs, ("U8",), (scales.row_count, scales.width * _NVFP4_GROUP // 2))
    expect(overall, FLOATS, (1,) * len(overall.shape))

    def read(start: int, end: int) -> Quantized:
        factors = scales.rows(start, end).float()
        factor = float(overall.whole())
        factors = factors / factor if divides else factors * factor
        return Quantized(unpacked(pairs.rows(start, end), 4), 4, _NVFP4_GROUP, factors, is_fp4=True)

    rows = StoredMatrix(pairs.row_count, 2 * pairs.width, read)
    return Weight((rows.outputs, rows.inputs), rows)
