"""FP8 weights with scales. Those that `Quantized` can't hold are read as bfloat16, whose rounding is far finer."""

from collections.abc import Collection
from functools import partial
from pathlib import Path

import torch

from raysponse.backend.weights.files import FileTensor
from raysponse.backend.weights.matrix import BLOCK, Quantized, Rows, StoredMatrix
from raysponse.backend.weights.quantized.format import Format, Tensors, refusal
from raysponse.backend.weights.quantized.scales import Scales
from raysponse.backend.weights.weight import Weight
from raysponse.core.model_config import Config

_DTYPES = ("F8_E4M3", "F8_E5M2")
_SCALE_SUFFIXES = ("_scale_inv", "_scale", "_weight_scale")  # Despite the first one's name, all are factors.


def fp8_format(folder: Path, settings: Config) -> Format:
    if settings.get("expert_dtype", "fp8") != "fp8":
        raise refusal(folder, f"it is FP8 with experts in {settings['expert_dtype']}")
    height, width = settings.get("weight_block_size") or (128, 128)
    if min(height, width) < 1:
        raise refusal(folder, f"its weight_block_size is {[height, width]}", vllm_may_run=False)
    return Format("FP8", partial(decode_fp8, [(int(height), int(width))]))


def decode_fp8(block_sizes: Collection[tuple[int, int]], tensors: Tensors) -> dict[str, Weight]:
    weights = {}
    for name in [name for name, tensor in tensors.items() if tensor.dtype in _DTYPES]:
        scale_name = next((name + suffix for suffix in _SCALE_SUFFIXES if name + suffix in tensors), None)
        if scale_name:
            values = tensors.pop(name)
            scales = Scales.over(values.shape, tensors.pop(scale_name), block_sizes)
            rows = StoredMatrix(values.row_count, values.width, partial(_read, values, scales))
            weights[name] = Weight(values.shape, rows)
    return weights


def _read(values: FileTensor, scales: Scales, start: int, end: int) -> Rows:
    if values.dtype == "F8_E4M3" and scales.block_inputs % BLOCK == 0:
        codes = values.rows(start, end).view(torch.uint8)
        return Quantized(codes, 8, scales.block_inputs, scales.read(start, end), is_fp8=True)
    return scales.apply(values.rows(start, end).float(), start, end).bfloat16()
