"""A layer's experts on packed weights."""

from typing import Any

import torch
from torch import Tensor

from raysponse.backend.packed.weight import PackedWeight
from raysponse.backend.weights.experts import ExpertLayout


class PackedExperts:
    """The `forward` of a module of experts. The module keeps its biases, its activation and any norm."""

    def __init__(self, module: Any, layout: ExpertLayout, weights: dict[str, list[PackedWeight]]) -> None:
        """`weights` has each expert's matrix for each of the layout's roles."""
        self._module = module
        self._layout = layout
        self._weights = weights

    def __call__(self, states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """`states` and the result are [token, width], and the others [token, choice]."""
        token_count, choice_count = top_k_index.shape
        experts, order = top_k_index.flatten().sort(stable=True)
        used, counts = (each.tolist() for each in experts.unique_consecutive(return_counts=True))

        def project(role: str, inputs: Tensor) -> Tensor:
            weights = self._weights[role]
            shares = zip(used, inputs.split(counts), strict=True)
            return torch.cat([weights[expert].linear(rows) for expert, rows in shares])

        inputs = states[order // choice_count]
        if self._layout.has_gate:
            gate_up = self._join(project("gate", inputs), project("up", inputs))
            inner = self._module._apply_gate(self._add_bias("up", gate_up, experts))
        else:
            inner = self._module.act_fn(self._add_bias("up", project("up", inputs), experts))
        outputs = self._add_bias("down", project("down", inner), experts)
        if self._module.has_post_expert_norm:
            outputs = self._module._apply_post_expert_norm(outputs, experts)
        by_token = torch.empty_like(outputs).index_copy_(0, order, outputs).view(token_count, choice_count, -1)
        return (by_token * top_k_weights.view(token_count, choice_count, 1)).sum(1)

    def _join(self, gate: Tensor, up: Tensor) -> Tensor:
        """In the order of the module's own single projection."""
        return torch.stack([gate, up], 2 if self._layout.is_interleaved else 1).flatten(1)

    def _add_bias(self, role: str, outputs: Tensor, experts: Tensor) -> Tensor:
        if self._module.has_bias:
            outputs += getattr(self._module, f"{self._layout.parameter(role)}_bias")[experts]
        return outputs
