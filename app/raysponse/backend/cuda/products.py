"""Chooses how each product with a DeviceMatrix is computed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise

import torch
from torch import Tensor

from raysponse.backend.cuda.matrix import DeviceMatrix, Routing
from raysponse.backend.paged.fusion import TOLERANCE
from raysponse.core.logs import logger

_CHECKED_ROWS = (1, 17)  # For each matrix of a stack. They take the kernel's two sizes of tile.
_CHECKED_OUTPUTS = 64  # At either end of a matrix.


@dataclass
class Products:
    """Few rows go through a kernel that unpacks weights as it multiplies. For many, they are expanded for cuBLAS.

    The kernels serve a kind of matrix only once they have given torch's result for it. Otherwise torch expands it.
    """

    dtype: torch.dtype
    multiply: Callable[[DeviceMatrix, Tensor, Routing | None], Tensor]
    expand: Callable[[DeviceMatrix, torch.dtype], Tensor]
    most_rows: int  # For the kernel, and for each matrix of a stack.
    _verdicts: dict[object, bool] = field(default_factory=dict)

    def linear(self, matrix: DeviceMatrix, inputs: Tensor) -> Tensor:
        works = self.kernels_serve(matrix)
        if works and 0 < len(inputs) <= self.most_rows:
            return self.multiply(matrix, inputs, None)
        return inputs @ self._expanded(matrix, works).T

    def routed(self, stack: DeviceMatrix, inputs: Tensor, routing: Routing) -> Tensor:
        """A row for each pair of a token and a choice. `inputs` has one for each pair too, or for each token."""
        works = self.kernels_serve(stack)
        if works and len(routing.order) <= self.most_rows * stack.count:
            return self.multiply(stack, inputs, routing)
        outputs = inputs.new_empty(len(routing.order), stack.outputs)
        input_rows = routing.order // (len(outputs) // len(inputs))
        for expert, (start, end) in enumerate(pairwise(routing.bounds.tolist())):  # This waits for the GPU.
            if start < end:
                weights = self._expanded(stack.select(slice(None), slice(expert, expert + 1)), works)
                outputs[routing.order[start:end]] = inputs[input_rows[start:end]] @ weights.T
        return outputs

    def kernels_serve(self, matrix: DeviceMatrix) -> bool:
        kind = (matrix.encoding, matrix.zero, matrix.run, matrix.offsets is None, matrix.codes.shape)
        if kind not in self._verdicts:
            reason = self._disagreement(matrix)
            if reason:
                logger.warning(f"Some {matrix.encoding} matrices are multiplied slowly: their kernel {reason}.")
            self._verdicts[kind] = not reason
        return self._verdicts[kind]

    def _expanded(self, matrix: DeviceMatrix, works: bool) -> Tensor:
        is_packed = matrix.scales is not None
        return self.expand(matrix, self.dtype) if works and is_packed else matrix.floats(self.dtype)[0]

    def _disagreement(self, matrix: DeviceMatrix) -> str | None:
        try:
            error = max(self._product_error(matrix, rows) for rows in _CHECKED_ROWS)
            first = matrix.select(slice(None), slice(1))
            expanded = self._expanded(first, works=True)[-_CHECKED_OUTPUTS:]
            error = max(error, _error(expanded, first.select(slice(-_CHECKED_OUTPUTS, None)).floats(self.dtype)[0]))
        except Exception as failure:  # It doesn't compile here, or needs more shared memory than this GPU has.
            return f"failed with {failure!r}"
        return None if error <= TOLERANCE[self.dtype] else f"was {error:.1%} off torch's result"

    def _product_error(self, matrix: DeviceMatrix, rows: int) -> float:
        """Row r goes to matrix r % count."""
        device = matrix.codes.device
        generator = torch.Generator().manual_seed(0)
        inputs = torch.randn(rows, matrix.count, matrix.inputs, generator=generator).to(device, self.dtype)
        chosen = torch.arange(matrix.count, device=device).repeat(rows)
        routing = Routing.of(chosen, matrix.count) if matrix.count > 1 else None
        actual = self.multiply(matrix, inputs.flatten(0, 1), routing).view(rows, matrix.count, -1)
        errors = []
        for outputs in slice(_CHECKED_OUTPUTS), slice(-_CHECKED_OUTPUTS, None):
            expected = inputs.transpose(0, 1).float() @ matrix.select(outputs).floats(torch.float32).mT
            errors.append(_error(actual[..., outputs].transpose(0, 1), expected))
        return max(errors)


def _error(actual: Tensor, expected: Tensor) -> float:
    error = (actual.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-6)
    return float(error.nan_to_num(torch.inf))
