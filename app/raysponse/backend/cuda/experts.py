"""A layer's experts, computed without the host learning which were chosen, so that a graph can hold them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import grouped_mm_experts_forward

from raysponse.backend.cuda.matrix import DeviceMatrix, Routing
from raysponse.backend.cuda.products import Products
from raysponse.backend.weights.experts import DOWN, ExpertLayout


class RoutedExperts:
    """The `forward` of a module of experts. The module keeps its biases, its activation and any norm."""

    def __init__(
        self, module: Any, layout: ExpertLayout, up: DeviceMatrix, down: DeviceMatrix, products: Products
    ) -> None:
        """`up` includes any gate, in the order of the module's own projection."""
        self.up = up
        self.down = down
        self._module = module
        self._layout = layout
        self._products = products

    def __call__(self, states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """`states` and the result are [token, width], and the others [token, choice]."""
        module = self._module
        experts = top_k_index.flatten()
        routing = Routing.of(experts, self._layout.count)
        projected = self._add_bias("up", self._products.routed(self.up, states, routing), experts)
        inner = module._apply_gate(projected) if self._layout.has_gate else module.act_fn(projected)
        outputs = self._add_bias("down", self._products.routed(self.down, inner, routing), experts)
        if getattr(module, "has_post_expert_norm", False):
            outputs = module._apply_post_expert_norm(outputs, experts)
        weighted: Tensor = outputs.view(*top_k_index.shape, -1) * top_k_weights.view(*top_k_index.shape, 1)
        return weighted.sum(1).to(states.dtype)

    def _add_bias(self, role: str, outputs: Tensor, experts: Tensor) -> Tensor:
        if self._module.has_bias:
            outputs += getattr(self._module, f"{self._layout.parameter(role)}_bias")[experts]
        return outputs


def float_experts(products_for: Callable[[torch.dtype], Products | None], module: Any) -> Callable[..., Tensor] | None:
    """For experts that are floats. `products_for` is None for a type that torch's grouped product serves."""
    layout = ExpertLayout.of(module)
    if not layout:
        return None
    products = products_for(getattr(module, DOWN).dtype)
    if not products:
        # Left to choose, transformers copies each token's experts to save launches, which cost a graph nothing.
        return partial(grouped_mm_experts_forward, module)
    weights = [getattr(module, layout.parameter(role)).detach() for role in ("up", "down")]
    up, down = (DeviceMatrix("float", weight.mT if layout.is_transposed else weight) for weight in weights)
    is_served = products.kernels_serve(up) and products.kernels_serve(down)
    return RoutedExperts(module, layout, up, down, products) if is_served else None
