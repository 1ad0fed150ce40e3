"""Replaces a model's small layers with one kernel each. A layer's name nominates it, and its outputs decide."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raysponse.backend.paged.overrides import called_function, override_functions, override_method
from raysponse.backend.paged.step import Recur

_ROTARY = "apply_rotary_pos_emb"
_JOINED = (("q_proj", "k_proj", "v_proj"), ("q_proj", "k_proj"), ("gate_proj", "up_proj"))
_PROBE_TOKENS = 3
_PROBE_SCALES = (0.001, 1.0, 30.0)  # Small inputs show an epsilon, and large ones a clamp.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 0.02}


class FusedLayers(NamedTuple):
    rms_norm: Callable[[Tensor, Tensor, float, float], Tensor]  # States, weight, epsilon, what is added to the weight.
    swiglu: Callable[[Tensor, Tensor], Tensor]  # Gate, up.
    rotate: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]  # Query, key, cos, sin.
    # Residual, branch, the branch's factor, and then as `rms_norm`. It returns the sum and its norm.
    add_rms_norm: Callable[[Tensor, Tensor, float, Tensor, float, float], tuple[Tensor, Tensor]]
    join: Callable[[Sequence[Any]], Any]  # Several weights as one, of which they become views, or None.
    experts: Callable[[torch.nn.Module], Callable[..., Tensor] | None] | None = None  # A module's new `forward`.
    recur: Recur | None = None


class _Norm:
    """A fused norm's `forward`. The layer before it may have computed its result already, with a residual sum."""

    def __init__(self, kernels: FusedLayers, weight: Tensor, epsilon: float, offset: float) -> None:
        self._kernels = kernels
        self._settings = (weight, epsilon, offset)
        self._ahead: tuple[Tensor, Tensor] | None = None

    def __call__(self, states: Tensor) -> Tensor:
        ahead = self._ahead
        self._ahead = None
        return ahead[1] if ahead and ahead[0] is states else self._kernels.rms_norm(states, *self._settings)

    def add(self, residual: Tensor, branch: Tensor, factor: float) -> Tensor:
        """A residual sum that this norm is about to get."""
        self._ahead = self._kernels.add_rms_norm(residual, branch, factor, *self._settings)
        return self._ahead[0]


class _JoinedProjections:
    """Linear layers that take the same input, as one product. The first to be called computes all."""

    def __init__(self, weight: Any, bias: Tensor | None, sizes: list[int]) -> None:
        self._weight = weight
        self._bias = bias
        self._sizes = sizes
        self._states: Tensor | None = None
        self._unclaimed: dict[int, Tensor] = {}

    def project(self, index: int, states: Tensor) -> Tensor:
        if states is not self._states or index not in self._unclaimed:
            outputs = torch.nn.functional.linear(states, self._weight, self._bias)
            self._unclaimed = dict(enumerate(outputs.split(self._sizes, -1)))
        output = self._unclaimed.pop(index)
        self._states = states if self._unclaimed else None
        return output


def fuse_layers(model: torch.nn.Module, kernels: FusedLayers, head_size: int) -> dict[str, int]:
    """Changes the model in place, and returns how many layers of each kind it replaced."""
    like = next(model.parameters())
    counts: Counter[str] = Counter()
    for module in model.modules():
        if _fuse_norm(module, kernels, like):
            counts["norms"] += 1
        elif _fuse_experts(module, kernels):
            counts["layers of experts"] += 1
        elif _fuse_mlp(module, kernels, like):
            counts["gated MLPs"] += 1
        elif _fuse_rotary(module, kernels, like, head_size):
            counts["rotary embeddings"] += 1
        if _join_projections(module, kernels):
            counts["joined projections"] += 1
    for module in model.modules():
        if isinstance(module, torch.nn.ModuleList):
            for layer, following in zip_longest(module, module[1:]):
                if _fuse_residuals(layer, following, like):
                    counts["layers' residual sums"] += 1
    return dict(sorted(counts.items()))


def _fuse_norm(module: Any, kernels: FusedLayers, like: Tensor) -> bool:
    if not type(module).__name__.endswith("RMSNorm") or getattr(module, "weight", None) is None:
        return False
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", 0.0))
    shape = (1, _PROBE_TOKENS, module.weight.numel())
    for offset in (0.0, 1.0):  # Gemma stores its weights less one.
        fused = _Norm(kernels, module.weight, epsilon, offset)
        if _agree(module.forward, fused, [shape], like):
            override_method(module, "forward", fused)
            return True
    return False


def _fuse_mlp(module: Any, kernels: FusedLayers, like: Tensor) -> bool:
    gate = getattr(module, "gate_proj", None)
    if not isinstance(gate, torch.nn.Linear):
        return False
    fused = partial(_mlp, kernels, module)
    if not _agree(module.forward, fused, [(1, _PROBE_TOKENS, gate.in_features)], like):
        return False
    override_method(module, "forward", fused)
    return True


def _fuse_rotary(module: torch.nn.Module, kernels: FusedLayers, like: Tensor, head_size: int) -> bool:
    own = called_function(module, _ROTARY)
    if own is None:
        return False
    fused = partial(_rotary, kernels, own)
    query = (1, 4, _PROBE_TOKENS, head_size)
    key = (1, 2, _PROBE_TOKENS, head_size)
    angles = (1, _PROBE_TOKENS, head_size)
    if not _agree(own, fused, [query, key, angles, angles], like):
        return False
    override_functions(module, {_ROTARY: fused})
    return True


def _fuse_experts(module: torch.nn.Module, kernels: FusedLayers) -> bool:
    fused = kernels.experts(module) if kernels.experts else None
    if fused:
        override_method(module, "forward", fused)
    return bool(fused)


def _join_projections(module: torch.nn.Module, kernels: FusedLayers) -> bool:
    for names in _JOINED:
        linears: list[Any] = [getattr(module, name, None) for name in names]
        if any(type(linear) is not torch.nn.Linear for linear in linears):
            continue
        if len({(linear.in_features, linear.bias is None) for linear in linears}) > 1:
            continue
        weight = kernels.join([linear.weight for linear in linears])
        if weight is not None:
            bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])
            joined = _JoinedProjections(weight, bias, [linear.out_features for linear in linears])
            for index, linear in enumerate(linears):
                override_method(linear, "forward", partial(joined.project, index))
            return True
    return False


def _fuse_residuals(layer: Any, following: Any, like: Tensor) -> bool:
    """For a layer that is laid out as Llama's: each sum goes into the kernel of the norm that comes after it."""
    has_parts = hasattr(layer, "self_attn") and hasattr(layer, "mlp")
    if not (has_parts and _fused_norm(layer, "input_layernorm") and _fused_norm(layer, "post_attention_layernorm")):
        return False
    next_norm = _fused_norm(following, "input_layernorm")
    outline = copy.copy(layer)  # With stand-ins for its attention and MLP, it runs without a step.
    outline._modules = layer._modules | {"self_attn": _stand_in_attention, "mlp": torch.sin}
    shape = (1, _PROBE_TOKENS, layer.input_layernorm.weight.numel())
    if not _agree(outline.forward, partial(_layer, outline, next_norm), [shape], like):
        return False
    override_method(layer, "forward", partial(_layer, layer, next_norm))
    return True


def _fused_norm(layer: Any, name: str) -> _Norm | None:
    forward = getattr(getattr(layer, name, None), "forward", None)
    return forward if isinstance(forward, _Norm) else None


def _stand_in_attention(hidden_states: Tensor, **_: object) -> tuple[Tensor, None]:
    return hidden_states.cos(), None


def _layer(layer: Any, next_norm: _Norm | None, hidden_states: Tensor, *others: object, **named: object) -> Any:
    if others:  # We can't tell which of attention's arguments these are.
        return type(layer).forward(layer, hidden_states, *others, **named)
    factor = getattr(layer, "residual_multiplier", 1.0)
    attended, _ = layer.self_attn(hidden_states=layer.input_layernorm(hidden_states), **named)
    states = layer.post_attention_layernorm.forward.add(hidden_states, attended, factor)
    mixed = layer.mlp(layer.post_attention_layernorm(states))
    return next_norm.add(states, mixed, factor) if next_norm else torch.add(states, mixed, alpha=factor)


def _mlp(kernels: FusedLayers, module: Any, states: Tensor) -> Any:
    return module.down_proj(kernels.swiglu(module.gate_proj(states), module.up_proj(states)))


def _rotary(kernels: FusedLayers, own: Callable[..., Any], *arguments: Tensor, **named: object) -> Any:
    """Leaves to the model any call unlike the probe's, such as one that rotates part of each head."""
    if len(arguments) == 4 and not named:
        query, key, cos, sin = arguments
        is_one_sequence = query.ndim == 4 and len(query) == 1
        if is_one_sequence and cos.shape == sin.shape == (1, *query.shape[2:]) == (1, *key.shape[2:]):
            return kernels.rotate(query, key, cos, sin)
    return own(*arguments, **named)


def _agree(own: Callable[..., Any], fused: Callable[..., Any], shapes: list[tuple[int, ...]], like: Tensor) -> bool:
    """Whether two functions give the same outputs on random inputs, of `like`'s type and device."""
    generator = torch.Generator().manual_seed(0)
    for scale in _PROBE_SCALES:
        inputs = [(scale * torch.randn(shape, generator=generator)).to(like) for shape in shapes]
        try:
            expected = _flatten(own(*inputs))
            error = (_flatten(fused(*inputs)) - expected).norm()
        except Exception:  # It takes other arguments, or the kernel doesn't compile here.
            return False
        underflow = torch.finfo(like.dtype).tiny * expected.numel() ** 0.5
        if not error <= TOLERANCE[like.dtype] * expected.norm() + underflow:
            return False
    return True


def _flatten(output: Tensor | tuple[Tensor, ...]) -> Tensor:
    parts = output if isinstance(output, tuple) else (output,)
    return torch.cat([part.flatten() for part in parts]).float()
