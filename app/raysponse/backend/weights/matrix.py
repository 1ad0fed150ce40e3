"""A matrix as a checkpoint holds it: floats, or small integers with scales. Every format is read into this."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch

BLOCK = 32  # The fewest inputs that share a scale.
CHUNK_WEIGHTS = 1 << 19  # Read at a time, so that their floats stay in the processor's cache.
FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


@dataclass(frozen=True)
class Quantized:
    """Rows of a quantized matrix, with a byte for each code. A weight is

        scale * fine_scale * value + offset * fine_offset

    where a missing fine factor is 1. The value is the code if there are offsets, `FP4_VALUES[code]` for FP4, the
    E4M3 number with the code's bits for FP8, and otherwise the code less 2 ** (bits - 1).
    """

    codes: torch.Tensor  # uint8 [outputs, inputs]
    bits: int
    group: int  # How many inputs share a scale and an offset: a multiple of BLOCK, or 16. The last group may be short.
    scales: torch.Tensor  # float32 [outputs, groups]
    offsets: torch.Tensor | None = None  # Like `scales`.
    fine_scales: torch.Tensor | None = None  # int8 [outputs, inputs / BLOCK]. Q6_K has two for each block.
    fine_offsets: torch.Tensor | None = None  # int8 [outputs, inputs / BLOCK]
    is_fp4: bool = False
    is_fp8: bool = False

    def select(self, rows: slice | torch.Tensor) -> "Quantized":
        """These outputs, in this order."""
        tensors = {name: value[rows] for name, value in vars(self).items() if isinstance(value, torch.Tensor)}
        return replace(self, **tensors)  # type: ignore[arg-type]

    def floats(self) -> torch.Tensor:
        if self.is_fp4:
            values = torch.tensor(FP4_VALUES).index_select(0, self.codes.flatten().int()).view(self.codes.shape)
        elif self.is_fp8:
            values = self.codes.view(torch.float8_e4m3fn).float()
        elif self.offsets is None:
            values = self.codes.float().sub_(1 << self.bits - 1)
        else:
            values = self.codes.float()
        scales = self._for_each_run(self.scales, self.fine_scales)
        values.view(*scales.shape[:2], -1).mul_(scales)
        if self.offsets is not None:
            offsets = self._for_each_run(self.offsets, self.fine_offsets)
            values.view(*offsets.shape[:2], -1).add_(offsets)
        return values

    def factors(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Scales and any offsets, with their fine factors applied, as [outputs, runs] for equally long runs."""
        scales = self._for_each_run(self.scales, self.fine_scales)[:, :, 0]
        if self.offsets is None:
            return scales, None
        return scales, self._for_each_run(self.offsets, self.fine_offsets)[:, :, 0]

    def _for_each_run(self, coarse: torch.Tensor, fine: torch.Tensor | None) -> torch.Tensor:
        """[outputs, runs, 1], for equally long runs of inputs that share a factor."""
        inputs = self.codes.shape[1]
        run = math.gcd(self.group, inputs) if fine is None else inputs // fine.shape[1]
        factors = _repeated(coarse, self.group // run)[:, : inputs // run]
        return (factors if fine is None else factors * fine)[:, :, None]


Rows = torch.Tensor | Quantized  # A tensor is [outputs, inputs] in bfloat16, float16 or float32.


@dataclass(frozen=True)
class StoredMatrix:
    """A matrix that is read some outputs at a time, so that no large one is ever expanded whole."""

    outputs: int
    inputs: int
    read: Callable[[int, int], Rows]  # The outputs from the first up to the second. All reads give one format.

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "StoredMatrix":
        return cls(tensor.shape[0], tensor.shape[1], lambda start, end: tensor[start:end])

    def part(self, first: int, count: int) -> "StoredMatrix":
        """Some consecutive outputs, as a matrix of their own. Equal parts compare equal, and so are packed once."""
        return StoredMatrix(count, self.inputs, _ShiftedRead(self, first))

    def chunks(self, multiple: int = 1) -> Iterator[Rows]:
        """All of it, in order. Each chunk but the last has a multiple of `multiple` outputs."""
        for start, end in self.chunk_bounds(multiple):
            yield self.read(start, end)

    def chunk_bounds(self, multiple: int = 1) -> list[tuple[int, int]]:
        step = max(1, CHUNK_WEIGHTS // (self.inputs * multiple)) * multiple
        return [(start, min(start + step, self.outputs)) for start in range(0, self.outputs, step)]


@dataclass(frozen=True)
class _ShiftedRead:
    whole: StoredMatrix
    first: int

    def __call__(self, start: int, end: int) -> Rows:
        return self.whole.read(self.first + start, self.first + end)


def as_floats(rows: Rows) -> torch.Tensor:
    """In float32. A tensor that is so already is not copied."""
    return rows.floats() if isinstance(rows, Quantized) else rows.float()


def _repeated(factors: torch.Tensor, count: int) -> torch.Tensor:
    return factors[:, :, None].expand(-1, -1, count).flatten(1)
