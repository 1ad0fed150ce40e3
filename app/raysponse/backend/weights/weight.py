"""A weight as a safetensors checkpoint has it, once its format is decoded and before it gets the model's name."""

from dataclasses import dataclass

import torch

from raysponse.backend.weights.files import FileTensor
from raysponse.backend.weights.matrix import Quantized, Rows, StoredMatrix


@dataclass(frozen=True, eq=False)
class Weight:
    """A tensor of any shape, as one matrix whose outputs run through every dimension but the last."""

    shape: tuple[int, ...]
    rows: StoredMatrix
    plain_dtype: str | None = None  # As safetensors names it. A weight that is decoded has none.
    is_transposed: bool = False  # Whether `rows` has the last two dimensions of `shape` swapped.

    @classmethod
    def plain(cls, tensor: FileTensor) -> "Weight":
        def read(start: int, end: int) -> torch.Tensor:
            rows = tensor.rows(start, end)
            return rows.float() if rows.dtype == torch.float64 else rows

        return cls(tensor.shape, StoredMatrix(tensor.row_count, tensor.width, read), tensor.dtype)

    def whole(self) -> torch.Tensor:
        if self.plain_dtype:
            return expanded(self.rows.read(0, self.rows.outputs)).view(self.shape)
        rows = read_whole(self.rows)
        if self.is_transposed:
            return rows.view(*self.shape[:-2], self.shape[-1], self.shape[-2]).mT.contiguous()
        return rows.view(self.shape)


def expanded(rows: Rows) -> torch.Tensor:
    """Floats as they are, and quantized rows in float32."""
    return rows.floats() if isinstance(rows, Quantized) else rows


def read_whole(matrix: StoredMatrix) -> torch.Tensor:
    dtype = expanded(matrix.read(0, 1)).dtype
    whole = torch.empty(matrix.outputs, matrix.inputs, dtype=dtype, device="cpu")
    read_into(whole, matrix)
    return whole


def read_into(target: torch.Tensor, matrix: StoredMatrix) -> None:
    """Expands a matrix into a tensor of any type, device and strides, a chunk at a time."""
    start = 0
    for chunk in matrix.chunks():
        rows = expanded(chunk)
        target[start : start + len(rows)] = rows
        start += len(rows)
