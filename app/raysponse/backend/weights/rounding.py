"""Quantizes rows of floats at load. It needs no calibration."""

import torch
from torch.nn.functional import pad

from raysponse.backend.weights.matrix import BLOCK, Quantized

GROUP = 256
TINY = 2.0**-100


def round_to(bits: int, weights: torch.Tensor) -> Quantized:
    """`weights` is in float32, with a multiple of BLOCK inputs. `bits` is 6 or 8: the CPU kernels round to 4."""
    return {6: _to_6_bits, 8: _to_8_bits}[bits](weights)


def _to_8_bits(weights: torch.Tensor) -> Quantized:
    blocks = weights.unflatten(1, (-1, BLOCK))
    scales = _group_scales(blocks.abs().amax(2), GROUP // BLOCK)
    block_scales = scales.repeat_interleave(GROUP // BLOCK, 1)[:, : blocks.shape[1]]
    return Quantized(_codes(blocks / block_scales[..., None], 128, 8), 8, GROUP, scales)


def _to_6_bits(weights: torch.Tensor) -> Quantized:
    halves = weights.unflatten(1, (-1, BLOCK // 2))
    scales, fine_scales, steps = _two_levels(halves.abs().amax(2) / 31, 2 * GROUP // BLOCK)
    return Quantized(_codes(halves / _divisors(steps), 32, 6), 6, GROUP, scales, fine_scales=fine_scales)


def _two_levels(factors: torch.Tensor, per_group: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each group's scale, each factor as a byte under it, and the factors that those stand for."""
    coarse = _group_scales(factors.abs(), per_group)
    repeated = coarse.repeat_interleave(per_group, 1)[:, : factors.shape[1]]
    fine = (factors / repeated).round_()
    return coarse, fine.to(torch.int8), fine * repeated


def _group_scales(peaks: torch.Tensor, per_group: int) -> torch.Tensor:
    """The scales that fit each group's largest peak in a signed byte."""
    grouped = pad(peaks, (0, -peaks.shape[1] % per_group)).unflatten(1, (-1, per_group))
    return torch.clamp(grouped.amax(2) / 127, min=TINY)


def _divisors(steps: torch.Tensor) -> torch.Tensor:
    return steps.clamp(min=TINY)[..., None]


def _codes(steps: torch.Tensor, zero: int, bits: int) -> torch.Tensor:
    return steps.add_(zero + 0.5).clamp_(0, (1 << bits) - 1).to(torch.uint8).flatten(1)
