"""How transformers' models lay out a layer's experts: stacked, and perhaps transposed or interleaved."""

from dataclasses import dataclass
from typing import Any

import torch

from raysponse.backend.weights.matrix import Quantized, Rows, StoredMatrix

DOWN = "down_proj"


@dataclass(frozen=True)
class ExpertLayout:
    """One module of experts. A role is a field of `Expert`: "gate", "up" or "down"."""

    count: int
    has_gate: bool
    is_transposed: bool  # Whether an expert's matrix is [inputs, outputs].
    is_interleaved: bool  # Whether the gate's and the up projection's outputs alternate.

    @classmethod
    def of(cls, module: Any) -> "ExpertLayout | None":
        """None for a module that doesn't declare its layout, as `use_experts_implementation` makes one do."""
        down = getattr(module, DOWN, None)
        if not hasattr(module, "is_concatenated") or not isinstance(down, torch.Tensor) or down.ndim != 3:
            return None
        layout = cls(len(down), module.has_gate, module.is_transposed, not module.is_concatenated)
        return layout if isinstance(getattr(module, layout.parameter("up"), None), torch.Tensor) else None

    @property
    def roles(self) -> tuple[str, ...]:
        return ("gate", "up", "down") if self.has_gate else ("up", "down")

    def parameter(self, role: str) -> str:
        """The name of the module's parameter that holds this role's matrices."""
        if role == "down":
            return DOWN
        return "gate_up_proj" if self.has_gate else "up_proj"

    def roles_in(self, parameter: str) -> list[str]:
        return [role for role in self.roles if self.parameter(role) == parameter]

    def view(self, parameter: torch.Tensor, role: str, index: int) -> torch.Tensor:
        """One expert's matrix within its parameter, as an nn.Linear would hold it."""
        matrix = parameter[index].T if self.is_transposed else parameter[index]
        if role == "down" or not self.has_gate:
            return matrix
        half = int(role == "up")
        return matrix[half::2] if self.is_interleaved else matrix.chunk(2)[half]

    def part(self, matrix: StoredMatrix, role: str) -> StoredMatrix:
        """A role's outputs, out of all that one expert has in the role's parameter."""
        if role == "down" or not self.has_gate:
            return matrix
        half = int(role == "up")
        outputs = matrix.outputs // 2
        if not self.is_interleaved:
            return matrix.part(half * outputs, outputs)

        def read(start: int, end: int) -> Rows:
            both = matrix.read(2 * start, 2 * end)
            chosen = torch.arange(half, 2 * (end - start), 2, device="cpu")
            return both.select(chosen) if isinstance(both, Quantized) else both[chosen]

        return StoredMatrix(outputs, matrix.inputs, read)


def expert_layouts(model: torch.nn.Module) -> dict[str, ExpertLayout]:
    """By module name."""
    layouts = {name: ExpertLayout.of(module) for name, module in model.named_modules()}
    return {name: layout for name, layout in layouts.items() if layout}
