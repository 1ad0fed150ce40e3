"""Our products for use by themselves, inside a model that torch runs."""

import ctypes
from array import array

import torch
from torch.nn.functional import pad

from raysponse.backend.cpu.program import structs
from raysponse.backend.cpu.program.processor import InstructionSet
from raysponse.backend.cpu.program.structs import Columns, Kind, Matrix

MAX_ROWS = 480  # In one call. More are taken in turns.
MAX_INPUTS = 1 << 16
ANY_TOKEN = 2**31 - 1


class Kernels:
    """A pool of threads that multiplies by packed matrices. One thread calls it at a time.

    Results are in float32, and as wide as the packed matrix, which is padded to whole blocks.
    """

    def __init__(self, instruction_set: InstructionSet, threads: int) -> None:
        from raysponse.backend.cpu import _kernels  # Not every install has them.

        sizes = structs.Sizes(rows=MAX_ROWS, slots=MAX_ROWS, inputs=MAX_INPUTS, vocabulary=ANY_TOKEN)
        self._kernels = _kernels
        self._model = _kernels.create(instruction_set.name, ctypes.addressof(sizes), threads)

    def linear(self, matrix: Matrix, inputs: torch.Tensor) -> torch.Tensor:
        """`inputs` is [..., inputs]."""
        if matrix.inputs > MAX_INPUTS:
            raise ValueError(f"A matrix has {matrix.inputs} inputs, and the kernels take {MAX_INPUTS}.")
        rows = inputs.reshape(-1, inputs.shape[-1]).float()
        if rows.shape[1] != matrix.inputs:
            rows = pad(rows, (0, matrix.inputs - rows.shape[1]))
        rows = rows.contiguous()
        output = torch.empty(len(rows), matrix.outputs, dtype=torch.float32)
        linear = structs.Linear(product_count=1, formats=1 << matrix.format, scale=1)
        linear.products[0].matrix = ctypes.addressof(matrix)
        for first in range(0, len(rows), MAX_ROWS):
            linear.input = _columns(rows, first)
            linear.products[0].output = _columns(output, first)
            self._run(Kind.LINEAR, linear, array("i", [0]) * min(MAX_ROWS, len(rows) - first))
        return output.view(*inputs.shape[:-1], matrix.outputs)

    def embed(self, matrix: Matrix, tokens: torch.Tensor) -> torch.Tensor:
        ids = tokens.flatten().tolist()
        if ids and max(ids) >= matrix.outputs:
            raise ValueError("A token is outside the vocabulary.")
        output = torch.empty(len(ids), matrix.inputs, dtype=torch.float32)
        for first in range(0, len(ids), MAX_ROWS):
            embed = structs.Embed(ctypes.addressof(matrix), _columns(output, first), scale=1)
            self._run(Kind.EMBED, embed, array("i", ids[first : first + MAX_ROWS]))
        return output.view(*tokens.shape, matrix.inputs)

    def _run(self, kind: Kind, arguments: ctypes.Structure, tokens: "array[int]") -> None:
        operation = structs.Operation(kind, ctypes.addressof(arguments))
        program = structs.Program(ctypes.addressof(operation), 1)
        span = array("i", [0, len(tokens), 0, 0])
        self._kernels.run(self._model, ctypes.addressof(program), span, tokens, array("i"), 0)


def _columns(tensor: torch.Tensor, first_row: int) -> Columns:
    width = tensor.shape[1]
    return Columns(tensor.data_ptr() + 4 * first_row * width, width, width)
