"""The modules of transformers' model on the meta device, each with access to its weights."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from transformers import PreTrainedModel

from raysponse.backend.cpu.program.arena import padded
from raysponse.backend.cpu.program.builder import RmsNorm
from raysponse.backend.cpu.program.packing import Packer
from raysponse.backend.cpu.program.structs import Matrix
from raysponse.backend.model.forward import Unsupported
from raysponse.backend.weights.checkpoint import Checkpoint
from raysponse.backend.weights.experts import ExpertLayout
from raysponse.backend.weights.matrix import StoredMatrix


@dataclass
class Weights:
    """Where a program's weights come from. By default they are stand-ins, to see if a program can be written."""

    packer: Packer | None = None
    checkpoint: Checkpoint | None = None
    used: set[str] = field(default_factory=set)


@dataclass(frozen=True, eq=False)
class Part:
    """One module. Indexing gives those inside it, by their dotted names."""

    module: Any
    name: str
    weights: Weights
    norm_offset: float

    @classmethod
    def of(cls, model: PreTrainedModel, module: torch.nn.Module, weights: Weights, norm_offset: float) -> "Part":
        name = next(name for name, each in model.named_modules() if each is module)
        return cls(module, name, weights, norm_offset)

    def __getitem__(self, name: str) -> "Part":
        return replace(self, module=self._find(name), name=f"{self.name}.{name}")

    def has(self, name: str) -> bool:
        return self._find(name) is not None

    @property
    def role(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def outputs(self) -> int:
        return int(self.module.weight.shape[0])

    @property
    def inputs(self) -> int:
        return int(self.module.weight.shape[1])

    def tensor(self, name: str) -> torch.Tensor:
        """In float32."""
        self.weights.used.add(f"{self.name}.{name}")
        if not self.weights.checkpoint:
            return torch.zeros(self._find(name).shape)
        return self.weights.checkpoint.tensor(f"{self.name}.{name}").float()

    def norm(self, size: int = 0) -> RmsNorm:
        """`size` is for a norm that may have no weights."""
        weights = self.tensor("weight") + self.norm_offset if self.has("weight") else torch.ones(size)
        return RmsNorm(weights, self.module.eps if self.has("eps") else self.module.variance_epsilon)

    def matrix(self, *, is_head: bool = False) -> Matrix:
        return self._pack(self._stored(), self._bias(), is_head)

    def table(self) -> Matrix:
        if not self.weights.packer:
            return self.matrix()
        return self.weights.packer.pack_table(self._stored())

    def exact_matrix(self) -> Matrix:
        if not self.weights.packer:
            return self.matrix()
        return self.weights.packer.pack_exactly(self._stored(), self._bias())

    def halves(self) -> tuple[Matrix, Matrix]:
        """Its first and its last outputs, as two matrices."""
        if self.has("bias"):
            raise Unsupported(f"{self.name} has a bias")
        stored = self._stored()
        half = stored.outputs // 2
        return self._pack(stored.part(0, half)), self._pack(stored.part(half, half))

    def experts(self, count: int) -> tuple[list[Matrix], list[Matrix], list[Matrix]]:
        """The gate, up and down matrices of each."""
        layout = ExpertLayout.of(self.module)
        assert layout
        packed: dict[str, list[Matrix]] = {}
        for role in ("gate", "up", "down"):
            name = layout.parameter(role)
            self.weights.used.add(f"{self.name}.{name}")
            biases = self._expert_biases(name, role) or [None] * count
            checkpoint = self.weights.checkpoint
            if checkpoint:
                stored = [getattr(checkpoint.expert(self.name, index), role) for index in range(count)]
            else:
                stored = [_zeros(*layout.view(self._find(name), role, 0).shape)] * count
            packed[role] = list(map(self._pack, stored, biases))
        return packed["gate"], packed["up"], packed["down"]

    def check_all_used(self) -> None:
        """A weight that no operation reads means that the model does something that the program doesn't."""
        for name in self.module.state_dict():
            if f"{self.name}.{name}" not in self.weights.used:
                raise Unsupported(f"the kernels have no use for {name}")

    def _find(self, name: str) -> Any:
        found = self.module
        for attribute in name.split("."):
            found = getattr(found, attribute, None)
        return found

    def _stored(self) -> StoredMatrix:
        self.weights.used.add(f"{self.name}.weight")
        if not self.weights.checkpoint:
            return _zeros(self.outputs, self.inputs)
        return self.weights.checkpoint.matrix(f"{self.name}.weight")

    def _bias(self) -> torch.Tensor | None:
        return self.tensor("bias") if self.has("bias") else None

    def _expert_biases(self, name: str, role: str) -> list[torch.Tensor | None]:
        """Only gpt-oss has them, and its gate and up alternate."""
        if not self.has(f"{name}_bias"):
            return []
        columns = {"gate": slice(0, None, 2), "up": slice(1, None, 2), "down": slice(None)}[role]
        return list(self.tensor(f"{name}_bias")[:, columns])

    def _pack(self, stored: StoredMatrix, bias: torch.Tensor | None = None, is_head: bool = False) -> Matrix:
        if not self.weights.packer:
            return Matrix(inputs=padded(stored.inputs), outputs=padded(stored.outputs))
        return self.weights.packer.pack(stored, bias, is_head=is_head)


def _zeros(outputs: int, inputs: int) -> StoredMatrix:
    return StoredMatrix.of(torch.zeros(()).expand(outputs, inputs))
