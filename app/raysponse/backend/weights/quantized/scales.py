"""A weight's scales, whether it has one in all or one for each output, group of inputs or block."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import torch

from raysponse.backend.weights.files import FLOATS, FileTensor
from raysponse.backend.weights.quantized.format import misfit

_POWERS_OF_TWO = ("U8", "F8_E8M0")


@dataclass(frozen=True)
class Scales:
    """A grid over a matrix, or over each of a stack of matrices. The last block in a row or column may be short."""

    tensor: FileTensor
    outputs: int  # Of one matrix.
    inputs: int
    block_outputs: int
    block_inputs: int

    @classmethod
    def over(cls, shape: tuple[int, ...], tensor: FileTensor, block_sizes: Collection[tuple[int, int]]) -> "Scales":
        """Refuses a grid that isn't by tensor, by output, or by exactly one of the config's block sizes."""
        if len(shape) < 2 or not all(shape) or tensor.dtype not in (*FLOATS, *_POWERS_OF_TWO, "F8_E4M3"):
            raise misfit(tensor)
        *stack, outputs, inputs = shape
        if math.prod(tensor.shape) == 1:
            return cls(tensor, math.prod(shape[:-1]), inputs, math.prod(shape[:-1]), inputs)
        grid = tensor.shape
        if len(grid) == 1:  # One for each output, or for each expert.
            grid += (1,) * (len(shape) - 1)
        elif len(grid) == 4 and not stack and grid[1::2] == (1, 1):  # ModelOpt's blocks.
            grid = grid[::2]
        for block_outputs, block_inputs in [(outputs, inputs), (1, inputs)]:
            if grid == (*stack, outputs // block_outputs, 1):
                return cls(tensor, outputs, inputs, block_outputs, block_inputs)
        fitting = {
            (height, width)
            for height, width in block_sizes
            if grid == (*stack, math.ceil(outputs / height), math.ceil(inputs / width))
            and not (stack and outputs % height)  # A stacked gate and up projection may each have had its own grid.
        }
        if len(fitting) != 1:
            raise misfit(tensor)
        return cls(tensor, outputs, inputs, *fitting.pop())

    @property
    def group_count(self) -> int:
        return math.ceil(self.inputs / self.block_inputs)

    def read(self, start: int, end: int) -> torch.Tensor:
        """float32 [outputs, groups]. The outputs run on through a stack."""
        return self.spread(_as_factors(self.tensor.cached()), start, end)

    def spread(self, grid: torch.Tensor, start: int, end: int) -> torch.Tensor:
        """The same for another tensor of the scales' shape."""
        outputs = torch.arange(start, end)
        blocks_per_matrix = math.ceil(self.outputs / self.block_outputs)
        blocks = outputs // self.outputs * blocks_per_matrix + outputs % self.outputs // self.block_outputs
        return grid.reshape(-1, self.group_count)[blocks].float()

    def apply(self, values: torch.Tensor, start: int, end: int) -> torch.Tensor:
        """Multiplies float32 rows by their scales."""
        scales = self.read(start, end)
        if self.inputs % self.block_inputs:
            return values.mul_(scales.repeat_interleave(self.block_inputs, dim=1)[:, : self.inputs])
        values.view(len(values), -1, self.block_inputs).mul_(scales[:, :, None])
        return values


def _as_factors(stored: torch.Tensor) -> torch.Tensor:
    return stored.view(torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored
