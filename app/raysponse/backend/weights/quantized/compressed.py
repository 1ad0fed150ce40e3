"""compressed-tensors, the format of LLM Compressor: integers of 4 or 8 bits, FP8 and FP4."""

import math
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from raysponse.backend.weights.files import FileTensor
from raysponse.backend.weights.matrix import BLOCK
from raysponse.backend.weights.quantized.format import (
    Format,
    Tensors,
    expect,
    misfit,
    prefixes_before,
    refusal,
    take_beside,
)
from raysponse.backend.weights.quantized.fp4 import mxfp4_weight, nvfp4_weight
from raysponse.backend.weights.quantized.fp8 import decode_fp8
from raysponse.backend.weights.quantized.integers import BITS, IntegerWeight, unpacked
from raysponse.backend.weights.quantized.scales import Scales
from raysponse.backend.weights.weight import Weight
from raysponse.core.model_config import Config

_LAYOUTS = {
    "dense",
    "mixed-precision",
    "naive-quantized",
    "int-quantized",
    "float-quantized",
    "pack-quantized",
    "mxfp8-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
}
_WORD_BITS = 32


class _Scheme(NamedTuple):
    """How one of the config's groups of modules has its weights. A module's own shapes tell which is its."""

    is_float: bool
    bits: int
    is_symmetric: bool
    block_size: tuple[int, int] | None

    @property
    def name(self) -> str:
        return f"{'FP' if self.is_float else 'int'}{self.bits}"

    @property
    def held_bits(self) -> int:
        if self.is_float:
            return 4 if self.bits == 4 and self.block_size == (1, BLOCK) else 16
        return self.bits if self.bits == 4 or self.is_symmetric else 16


def compressed_format(folder: Path, settings: Config) -> Format:
    if (settings.get("transform_config") or {}).get("config_groups"):
        raise refusal(folder, "its transform_config rotates the weights")
    groups = list((settings.get("config_groups") or {}).values())
    for part in (settings, settings.get("sparsity_config") or {}, *groups):
        if (part.get("format") or "dense") not in _LAYOUTS:
            raise refusal(folder, f"it is compressed-tensors' {part['format']}")
    schemes = {_scheme(folder, group["weights"]) for group in groups if group.get("weights")}
    names = " and ".join(sorted({scheme.name for scheme in schemes}))
    held_bits = min((scheme.held_bits for scheme in schemes), default=16)
    return Format(f"compressed-tensors {names}".strip(), partial(_decode, schemes), held_bits)


def _scheme(folder: Path, weights: Config) -> _Scheme:
    kind = weights.get("type", "int")
    bits = weights.get("num_bits", 8)
    is_symmetric = weights.get("symmetric", True)
    if kind not in ("int", "float") or bits not in BITS:
        raise refusal(folder, f"its weights are {kind} of {bits} bits")
    if kind == "float" and not is_symmetric:
        raise refusal(folder, "its weights are floats with zero points")
    block_size = None
    if weights.get("block_structure"):
        height, width = weights["block_structure"]
        block_size = (int(height), int(width))
    elif (weights.get("group_size") or 0) > 0:
        block_size = (1, weights["group_size"])
    return _Scheme(kind == "float", bits, is_symmetric, block_size)


def _decode(schemes: set[_Scheme], tensors: Tensors) -> dict[str, Weight]:
    integer_schemes = [scheme for scheme in schemes if not scheme.is_float]
    weights = {}
    for name in prefixes_before("_packed", tensors):
        packed = tensors.pop(f"{name}_packed")
        if packed.dtype == "U8":
            weights[name] = _fp4_weight(tensors, name, packed)
        else:
            weights[name] = _CompressedWeight(tensors, name, packed, integer_schemes).weight()
    for name in prefixes_before("_scale", tensors):
        if name in tensors and tensors[name].dtype == "I8":
            weights[name] = _CompressedWeight(tensors, name, tensors.pop(name), integer_schemes).weight()
    block_sizes = [scheme.block_size for scheme in schemes if scheme.is_float and scheme.block_size]
    return weights | decode_fp8(block_sizes, tensors)


def _fp4_weight(tensors: Tensors, name: str, pairs: FileTensor) -> Weight:
    scales = take_beside(tensors, f"{name}_scale", pairs)
    if scales.dtype != "F8_E4M3":
        return mxfp4_weight(pairs, scales)
    return nvfp4_weight(pairs, scales, take_beside(tensors, f"{name}_global_scale", pairs), divides=True)


class _CompressedWeight(IntegerWeight):
    """Signed integers: a byte each, or packed in words along the inputs with half their range added."""

    def __init__(self, tensors: Tensors, name: str, values: FileTensor, schemes: list[_Scheme]) -> None:
        self._values = values
        shape = values.shape
        bits = 8
        if values.dtype != "I8":
            stated_shape = take_beside(tensors, f"{name}_shape", values)
            expect(stated_shape, ("I32", "I64"), (2,))
            shape = tuple(stated_shape.whole().tolist())
            schemes = [each for each in schemes if math.ceil(shape[1] * each.bits / _WORD_BITS) == values.width]
            if len({scheme.bits for scheme in schemes}) != 1:
                raise misfit(values)
            bits = schemes[0].bits
            expect(values, ("I32",), (shape[0], values.width))

        block_sizes = [scheme.block_size for scheme in schemes if scheme.block_size]
        self._scales = Scales.over(shape, take_beside(tensors, f"{name}_scale", values), block_sizes)
        self._zeros = None
        if f"{name}_zero_point" in tensors or not any(scheme.is_symmetric for scheme in schemes):
            self._zeros = take_beside(tensors, f"{name}_zero_point", values)
            if self._zeros.dtype == "I32" and len(shape) == 2 and self._scales.block_outputs == 1:
                expect(self._zeros, ("I32",), (math.ceil(shape[0] * bits / _WORD_BITS), self._scales.group_count))
            else:
                expect(self._zeros, ("I8",), self._scales.tensor.shape)
        group_index = tensors.pop(f"{name}_g_idx", None)
        super().__init__(shape, bits, self._scales.block_inputs, self._scales.group_count, group_index)

    def codes(self, start: int, end: int) -> torch.Tensor:
        rows = self._values.rows(start, end)
        if rows.dtype == torch.int8:
            return rows.view(torch.uint8).bitwise_xor_(128)
        return unpacked(rows, self.bits)[:, : self.shape[-1]]

    def scales(self, start: int, end: int) -> torch.Tensor:
        return self._scales.read(start, end)

    def zeros(self, start: int, end: int) -> torch.Tensor:
        middle = 1 << self.bits - 1
        if self._zeros is None:
            return torch.full((end - start, self._scales.group_count), middle, dtype=torch.uint8)
        if self._zeros.dtype == "I8":
            return self._scales.spread(self._zeros.cached(), start, end) + middle
        per_word = _WORD_BITS // self.bits  # These are packed along the outputs.
        first_word = start // per_word
        words = self._zeros.rows(first_word, math.ceil(end / per_word))
        return unpacked(words.T, self.bits).T[start - first_word * per_word :][: end - start]
