"""Unpacks rows of GGUF's types. A quantized row is a run of blocks, each with its scales and then its codes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from raysponse.backend.weights.matrix import BLOCK, Quantized, Rows

Bytes = NDArray[np.uint8]  # Blocks are [rows, blocks, bytes].

SUPER_BLOCK = 256  # Of the K types.
FLOAT_TYPES = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}


def unpack(data: Bytes, stored: Type) -> Rows:
    """`data` is [rows, bytes]. A type that is not kept as it is becomes Q8_0, which is far finer than any of them."""
    if stored in FLOAT_TYPES:
        return torch.from_numpy(data).view(FLOAT_TYPES[stored])
    if stored not in _UNPACKERS:
        return unpack(as_q8_0(data, stored), Type.Q8_0)
    _, block_bytes = GGML_QUANT_SIZES[stored]
    return _UNPACKERS[stored](data.reshape(len(data), -1, block_bytes))


def as_q8_0(data: Bytes, stored: Type) -> Bytes:
    return quants.quantize(quants.dequantize(data, stored), Type.Q8_0)


def is_kept(stored: Type) -> bool:
    return stored in FLOAT_TYPES or stored in _UNPACKERS


def can_unpack(stored: Type) -> bool:
    _, block_bytes = GGML_QUANT_SIZES[stored]
    try:
        quants.dequantize(np.zeros((1, block_bytes), np.uint8), stored)
    except NotImplementedError:
        return False
    return True


def _q8_0(blocks: Bytes) -> Quantized:
    return Quantized(_rows(blocks[..., 2:] ^ 128), 8, BLOCK, _half(blocks, 0))


def _q4_0(blocks: Bytes) -> Quantized:
    return Quantized(_rows(_fields(blocks[..., 2:], 4)), 4, BLOCK, _half(blocks, 0))


def _q4_1(blocks: Bytes) -> Quantized:
    return Quantized(_rows(_fields(blocks[..., 4:], 4)), 4, BLOCK, _half(blocks, 0), _half(blocks, 2))


def _q5_0(blocks: Bytes) -> Quantized:
    return Quantized(_five_bit_codes(blocks[..., 2:]), 5, BLOCK, _half(blocks, 0))


def _q5_1(blocks: Bytes) -> Quantized:
    return Quantized(_five_bit_codes(blocks[..., 4:]), 5, BLOCK, _half(blocks, 0), _half(blocks, 2))


def _mxfp4(blocks: Bytes) -> Quantized:
    scales = np.ldexp(np.float32(1), blocks[..., 0].astype(np.int32) - 127)
    return Quantized(_rows(_fields(blocks[..., 1:], 4)), 4, BLOCK, _rows(scales), is_fp4=True)


def _q4_k(blocks: Bytes) -> Quantized:
    return _with_k_scales(blocks, _rows(_fields(_runs(blocks[..., 16:], 32), 4)), bits=4)


def _q5_k(blocks: Bytes) -> Quantized:
    low = _rows(_fields(_runs(blocks[..., 48:], 32), 4))
    high = _rows(_fields(blocks[..., 16:48], 1) * 16)
    return _with_k_scales(blocks, low | high, bits=5)


def _q6_k(blocks: Bytes) -> Quantized:
    low = _rows(_fields(_runs(blocks[..., :128], 64), 4))
    high = _rows(_fields(_runs(blocks[..., 128:192], 32), 2) * 16)
    fine_scales = _rows(blocks[..., 192:208].view(np.int8))
    return Quantized(low | high, 6, SUPER_BLOCK, _half(blocks, 208), fine_scales=fine_scales)


def _with_k_scales(blocks: Bytes, codes: torch.Tensor, bits: int) -> Quantized:
    """Twelve bytes hold eight scales and eight minimums, of six bits each. The last four of each are in two pieces."""
    scales = blocks[..., 4:8]
    minimums = blocks[..., 8:12]
    shared = blocks[..., 12:16]
    fine_scales = np.concatenate([scales & 63, (shared & 15) | (scales >> 6 << 4)], axis=-1)
    fine_offsets = np.concatenate([minimums & 63, (shared >> 4) | (minimums >> 6 << 4)], axis=-1)
    return Quantized(
        codes,
        bits,
        SUPER_BLOCK,
        scales=_half(blocks, 0),
        offsets=-_half(blocks, 2),
        fine_scales=_rows(fine_scales.view(np.int8)),
        fine_offsets=_rows(fine_offsets.view(np.int8)),
    )


def _five_bit_codes(packed: Bytes) -> torch.Tensor:
    """Four bytes hold each code's fifth bit, and the rest its lower four."""
    high = np.unpackbits(np.ascontiguousarray(packed[..., :4]).reshape(len(packed), -1), axis=-1, bitorder="little")
    return _rows(_fields(packed[..., 4:], 4)) | _rows(high * 16)


def _fields(run: Bytes, bits: int) -> Bytes:
    """The lowest bits of every byte in a run, then the next bits of every byte, and so on."""
    run = np.ascontiguousarray(run)
    mask = (1 << bits) - 1
    return np.stack([(run >> shift) & mask for shift in range(0, 8, bits)], axis=-2)


def _runs(packed: Bytes, length: int) -> Bytes:
    return packed.reshape(len(packed), -1, length)


def _half(blocks: Bytes, start: int) -> torch.Tensor:
    """The float16 that each block has at this byte."""
    return _rows(blocks[..., start : start + 2].view(np.float16)).float()


def _rows(values: NDArray[Any]) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(values).reshape(len(values), -1))


_UNPACKERS: dict[Type, Callable[[Bytes], Quantized]] = {
    Type.Q8_0: _q8_0,
    Type.Q4_0: _q4_0,
    Type.Q4_1: _q4_1,
    Type.Q5_0: _q5_0,
    Type.Q5_1: _q5_1,
    Type.MXFP4: _mxfp4,
    Type.Q4_K: _q4_k,
    Type.Q5_K: _q5_k,
    Type.Q6_K: _q6_k,
}
