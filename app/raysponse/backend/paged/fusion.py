"""Replaces a model's small layers with one kernel each. A layer's name nominates it, and its outputs decide."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raysponse.backend.paged.overrides import called_function, override_functions, override_method

_ROTARY = "apply_rotary_pos_emb"
_PROBE_TOKENS = 3
_PROBE_SCALES = (0.001, 1.0, 30.0)  # Small inputs show an epsilon, and large ones a clamp.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 0.02}


class FusedLayers(NamedTuple):
    rms_norm: Callable[[Tensor, Tensor, float, float], Tensor]  # States, weight, epsilon, what is added to the weight.
    swiglu: Callable[[Tensor, Tensor], Tensor]  # Gate, up.
    rotate: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]  # Query, key, cos, sin.


def fuse_layers(model: torch.nn.Module, kernels: FusedLayers, head_size: int) -> dict[str, int]:
    """Changes the model in place, and returns how many layers of each kind it replaced."""
    like = next(model.parameters())
    counts: Counter[str] = Counter()
    for module in model.modules():
        if _fuse_norm(module, kernels, like):
            counts["norms"] += 1
        elif _fuse_mlp(module, kernels, like):
            counts["gated MLPs"] += 1
        elif _fuse_rotary(module, kernels, like, head_size):
            counts["rotary embeddings"] += 1
    return dict(sorted(counts.items()))


def _fuse_norm(module: Any, kernels: FusedLayers, like: Tensor) -> bool:
    if not type(module).__name__.endswith("RMSNorm") or getattr(module, "weight", None) is None:
        return False
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", 0.0))
    shape = (1, _PROBE_TOKENS, module.weight.numel())
    for offset in (0.0, 1.0):  # Gemma stores its weights less one.
        fused = partial(_norm, kernels, module, epsilon, offset)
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


def _norm(kernels: FusedLayers, module: Any, epsilon: float, offset: float, states: Tensor) -> Tensor:
    return kernels.rms_norm(states, module.weight, epsilon, offset)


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
        if not error <= _TOLERANCE[like.dtype] * expected.norm() + underflow:
            return False
    return True


def _flatten(output: Tensor | tuple[Tensor, ...]) -> Tensor:
    parts = output if isinstance(output, tuple) else (output,)
    return torch.cat([part.flatten() for part in parts]).float()
