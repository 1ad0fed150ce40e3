"""Matrices as a GPU holds them: small codes with a scale for each run of inputs, whatever format they came in."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from raysponse.backend.weights.matrix import Quantized, Rows, StoredMatrix
from raysponse.core.errors import StartupError

LONGEST_RUN = 128  # The inputs that a kernel reads at a time.
_SHORTEST_RUN = 16
_FP8_NAN = 127  # With either sign.

Encoding = Literal["float", "int4", "int8", "fp4", "fp8"]


class Routing(NamedTuple):
    """Pairs of a token and one of its choices, by expert. Expert e has the pairs `order[bounds[e] : bounds[e + 1]]`."""

    order: Tensor
    bounds: Tensor

    @classmethod
    def of(cls, chosen: Tensor, expert_count: int) -> "Routing":
        experts, order = chosen.flatten().sort()
        every = torch.arange(expert_count + 1, dtype=experts.dtype, device=experts.device)
        return cls(order, torch.searchsorted(experts, every, out_int32=True))


@dataclass(frozen=True)
class DeviceMatrix:
    """A stack of matrices: one for each expert, or just one. A weight is `scale * value + offset`."""

    encoding: Encoding
    codes: Tensor  # [matrix, output, input]. Codes of four bits are two to a byte, the low half first.
    scales: Tensor | None = None  # [matrix, output, run]. Floats have none.
    offsets: Tensor | None = None
    zero: int = 0  # The integer code whose value is 0.

    @property
    def count(self) -> int:
        return self.codes.shape[0]

    @property
    def outputs(self) -> int:
        return self.codes.shape[1]

    @property
    def inputs(self) -> int:
        return self.codes.shape[2] * (2 if self.encoding in ("int4", "fp4") else 1)

    @property
    def run(self) -> int:
        return 1 if self.scales is None else self.inputs // self.scales.shape[2]

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    @property
    def format(self) -> tuple[object, ...]:
        """What matrices must have in common to be joined or stacked."""
        return self.encoding, self.zero, *((each.dtype, each.shape[2]) for each in self.tensors.values())

    def map(self, change: Callable[[Tensor], Tensor]) -> "DeviceMatrix":
        return replace(self, **{name: change(each) for name, each in self.tensors.items()})  # type: ignore[arg-type]

    def select(self, outputs: slice | Tensor, matrices: slice = slice(None)) -> "DeviceMatrix":
        return self.map(lambda each: each[matrices, outputs])

    def empty(self, count: int, outputs: int, device: torch.device) -> "DeviceMatrix":
        """Room for matrices of this one's format."""
        return self.map(lambda each: each.new_empty(count, outputs, each.shape[2], device=device))

    def copy_(self, source: "DeviceMatrix") -> None:
        for name, target in self.tensors.items():
            target.copy_(source.tensors[name])

    def fill(self, stored: StoredMatrix) -> None:
        """Packs a checkpoint's matrix into this one, a chunk at a time."""
        start = 0
        for rows in stored.chunks():
            chunk = pack(rows)
            assert chunk and chunk.format == self.format
            _check_finite(chunk)
            self.select(slice(start, start + chunk.outputs)).copy_(chunk)
            start += chunk.outputs

    def floats(self, dtype: torch.dtype) -> Tensor:
        """[matrix, output, input], in plain torch."""
        if self.scales is None:
            return self.codes.to(dtype)
        codes = self.codes
        if self.encoding in ("int4", "fp4"):
            codes = torch.stack([codes & 15, codes >> 4], 3).flatten(2)
        if self.encoding == "fp8":
            values = codes.view(torch.float8_e4m3fn).float()
        elif self.encoding == "fp4":  # Moved to these places, its bits are an FP8 number that is 64 times smaller.
            values = ((codes & 8) << 4 | (codes & 7) << 2).view(torch.float8_e4m3fn).float() * 64
        else:
            values = codes.float() - self.zero
        runs = values.view(*self.scales.shape, -1) * self.scales[..., None]
        if self.offsets is not None:
            runs += self.offsets[..., None]
        return runs.flatten(2).to(dtype)


def pack(rows: Rows) -> DeviceMatrix | None:
    """One matrix, on the host. None for floats, and for a width that the kernels can't cut into runs."""
    if not isinstance(rows, Quantized):
        return None
    inputs = rows.codes.shape[1]
    scales, offsets = rows.factors()
    run = math.gcd(LONGEST_RUN, inputs // scales.shape[1])
    if run < _SHORTEST_RUN:
        return None
    # Short runs have many scales. Theirs are float16 in the checkpoint, but for FP4's, which need bfloat16's range.
    dtype = torch.float32 if run == LONGEST_RUN else torch.bfloat16 if rows.is_fp4 else torch.float16
    if rows.is_fp8 or (rows.bits == 8 and rows.group > run):  # Too small for float16.
        dtype = torch.float32

    def for_each_run(factors: Tensor) -> Tensor:
        return factors.repeat_interleave(inputs // run // factors.shape[1], 1).to(dtype)[None]

    codes = rows.codes
    encoding: Encoding = "fp8" if rows.is_fp8 else "int8"
    if rows.bits <= 4:
        encoding = "fp4" if rows.is_fp4 else "int4"
        codes = codes[:, 0::2] | codes[:, 1::2] << 4
    if offsets is None:
        return DeviceMatrix(encoding, codes[None], for_each_run(scales), zero=1 << rows.bits - 1)
    return DeviceMatrix(encoding, codes[None], for_each_run(scales), for_each_run(offsets))


def join(matrices: Sequence[DeviceMatrix]) -> DeviceMatrix:
    """One matrix with the outputs of several, which have the same format."""
    joined = {name: torch.cat([each.tensors[name] for each in matrices], 1) for name in matrices[0].tensors}
    return replace(matrices[0], **joined)  # type: ignore[arg-type]


def _check_finite(matrix: DeviceMatrix) -> None:
    has_nan = matrix.encoding == "fp8" and (matrix.codes & _FP8_NAN).max() == _FP8_NAN
    if has_nan or not all(each.isfinite().all() for each in (matrix.scales, matrix.offsets) if each is not None):
        raise StartupError("The model's logits would be NaN or infinite, since a quantized matrix holds such values.")
