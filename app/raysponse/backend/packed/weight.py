"""A packed matrix in the place of a module's `weight`."""

import threading

import torch
from torch import Tensor

from raysponse.backend.cpu.kernels import Kernels
from raysponse.backend.cpu.program.packing import Packer
from raysponse.backend.cpu.program.structs import Matrix
from raysponse.backend.weights.matrix import StoredMatrix
from raysponse.backend.weights.stand_in import StandInWeight
from raysponse.backend.weights.weight import read_whole


class SharedKernels:
    """The kernels and the memory that a model's weights share. Media are encoded on a second thread, hence the lock."""

    def __init__(self, packer: Packer, threads: int) -> None:
        self.packer = packer
        self._kernels = Kernels(packer.instruction_set, threads)
        self._lock = threading.Lock()

    def linear(self, matrix: Matrix, inputs: Tensor) -> Tensor:
        with self._lock:
            return self._kernels.linear(matrix, inputs)

    def embed(self, matrix: Matrix, tokens: Tensor) -> Tensor:
        with self._lock:
            return self._kernels.embed(matrix, tokens)


class PackedWeight(StandInWeight):
    """A float32 matrix whose products go to the CPU kernels."""

    dtype = torch.float32
    device = torch.device("cpu")

    def __init__(
        self,
        kernels: SharedKernels,
        stored: StoredMatrix,
        *,
        is_head: bool = False,
        is_table: bool = False,
        part_count: int = 1,
    ) -> None:
        """It is packed as `part_count` matrices, each with an equal share of the outputs."""
        self.shape = torch.Size((stored.outputs, stored.inputs))
        self._kernels = kernels
        self._stored = stored
        self._part_outputs = stored.outputs // part_count
        starts = range(0, stored.outputs, self._part_outputs)
        parts = [stored.part(start, self._part_outputs) for start in starts] if part_count > 1 else [stored]
        packer = kernels.packer
        self._matrices = [packer.pack_table(part) if is_table else packer.pack(part, is_head=is_head) for part in parts]

    def linear(self, inputs: Tensor, bias: Tensor | None = None) -> Tensor:
        parts = [self._kernels.linear(matrix, inputs)[..., : self._part_outputs] for matrix in self._matrices]
        outputs = torch.cat(parts, -1) if len(parts) > 1 else parts[0].contiguous()
        return outputs if bias is None else outputs.add_(bias)

    def embed(self, tokens: Tensor) -> Tensor:
        [matrix] = self._matrices
        return self._kernels.embed(matrix, tokens)[..., : self.shape[1]].contiguous()

    def _unpack(self) -> Tensor:
        return read_whole(self._stored).float()
