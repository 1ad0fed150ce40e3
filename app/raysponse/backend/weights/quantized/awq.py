"""AWQ in its GEMM layout: eight outputs in a word, in the order that its CUDA kernel wants."""

import math
from functools import partial
from pathlib import Path

import torch

from raysponse.backend.weights.files import FLOATS, FileTensor
from raysponse.backend.weights.quantized.format import (
    Format,
    Tensors,
    expect,
    misfit,
    prefixes_before,
    refusal,
    take_beside,
)
from raysponse.backend.weights.quantized.integers import IntegerWeight
from raysponse.backend.weights.weight import Weight
from raysponse.core.model_config import Config

_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # Where each of a word's outputs lies.
_PER_WORD = len(_NIBBLES)


def awq_format(folder: Path, settings: Config) -> Format:
    bits = settings.get("bits", settings.get("w_bit", 4))
    if bits != 4:
        raise refusal(folder, f"it is AWQ of {bits} bits", vllm_may_run=False)
    for key in ("version", "format", "checkpoint_format"):
        layout = str(settings.get(key) or "gemm").lower()
        if layout != "gemm":
            raise refusal(folder, f"it is AWQ in the {layout} layout", vllm_may_run=False)
    group = int(settings.get("group_size") or settings.get("q_group_size") or 128)
    return Format("AWQ", partial(_decode, group), held_bits=4)


def _decode(group: int, tensors: Tensors) -> dict[str, Weight]:
    weights = {}
    for module in prefixes_before(".qweight", tensors):
        words = tensors.pop(f"{module}.qweight")
        zeros = take_beside(tensors, f"{module}.qzeros", words)
        scales = take_beside(tensors, f"{module}.scales", words)
        weights[f"{module}.weight"] = _AwqWeight(words, zeros, scales, group).weight()
    return weights


class _AwqWeight(IntegerWeight):
    def __init__(self, words: FileTensor, zeros: FileTensor, scales: FileTensor, group: int) -> None:
        if words.dtype != "I32" or len(words.shape) != 2:
            raise misfit(words)
        inputs, word_count = words.shape
        outputs = word_count * _PER_WORD
        group = group if group > 0 else inputs
        group_count = math.ceil(inputs / group)
        expect(zeros, ("I32",), (group_count, word_count))
        expect(scales, FLOATS, (group_count, outputs))
        super().__init__((outputs, inputs), 4, group, group_count)
        self._words = words
        self._zeros = zeros
        self._scales = scales

    def codes(self, start: int, end: int) -> torch.Tensor:
        return _outputs(self._words, start, end)

    def scales(self, start: int, end: int) -> torch.Tensor:
        return self._scales.cached()[:, start:end].T.float()

    def zeros(self, start: int, end: int) -> torch.Tensor:
        return _outputs(self._zeros, start, end)


def _outputs(packed: FileTensor, start: int, end: int) -> torch.Tensor:
    """Unpacks some columns of words, and gives their outputs as rows."""
    first_word = start // _PER_WORD
    words = packed.cached()[:, first_word : math.ceil(end / _PER_WORD)].T.contiguous()
    shifts = 4 * torch.tensor(_NIBBLES, dtype=torch.int32)
    rows = (words[:, None] >> shifts[:, None]).to(torch.uint8).bitwise_and_(15).flatten(0, 1)
    return rows[start - first_word * _PER_WORD :][: end - start]
