"""Finds the small layers of a transformers model that one kernel can replace. Names nominate, and a probe decides."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

_ROTARY = "apply_rotary_pos_emb"
_PROBE_TOKENS = 3
_PROBE_SCALES = 0.001, 1.0, 30.0  # Small inputs show an epsilon, and large ones a clamp.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 0.02}


class FusedLayers(NamedTuple):
    rms_norm: Callable[[Tensor, Tensor, float, float], Tensor]  # States, weight, epsilon, what is added to the weight.
    swiglu: Callable[[Tensor, Tensor], Tensor]  # Gate, up.
    rotate: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]  # Query, key, cos, sin.


class Swap(NamedTuple):
    kind: str
    namespace: dict[str, Any]
    name: str
    fused: Callable[..., Any]


def find_swaps(model: torch.nn.Module, layers: FusedLayers, head_size: int) -> list[Swap]:
    like, swaps = next(model.parameters()), []
    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm") and getattr(module, "weight", None) is not None:
            epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", 0.0))
            for offset in 0.0, 1.0:  # Gemma stores its weights less one.
                norm = partial(_norm, layers, module, epsilon, offset)
                if _agree(module.forward, norm, [(1, _PROBE_TOKENS, module.get_parameter("weight").numel())], like):
                    swaps.append(Swap("norms", vars(module), "forward", norm))
                    break
        elif isinstance(gate := getattr(module, "gate_proj", None), torch.nn.Linear):
            mlp = partial(_mlp, layers, module)
            if _agree(module.forward, mlp, [(1, _PROBE_TOKENS, gate.in_features)], like):
                swaps.append(Swap("gated MLPs", vars(module), "forward", mlp))
    for source in {type(module).__module__ for module in model.modules()}:
        if own := (namespace := vars(sys.modules[source])).get(_ROTARY):
            rotary = partial(_rotary, layers, own)
            shapes = [(1, 4, _PROBE_TOKENS, head_size), (1, 2, _PROBE_TOKENS, head_size)]
            if _agree(own, rotary, [*shapes, *[(1, _PROBE_TOKENS, head_size)] * 2], like):
                swaps.append(Swap("rotary functions", namespace, _ROTARY, rotary))
    return swaps


def count_kinds(swaps: Iterable[Swap]) -> dict[str, int]:
    return dict(sorted(Counter(swap.kind for swap in swaps).items()))


@contextmanager
def swapped(swaps: list[Swap]) -> Iterator[None]:
    """Only for one pass, so that the model stays its own for the trial and the safe path."""
    owns = [swap.namespace.get(swap.name) for swap in swaps]
    for swap in swaps:
        swap.namespace[swap.name] = swap.fused
    try:
        yield
    finally:
        for swap, own in zip(swaps, owns, strict=True):
            if own is None:
                del swap.namespace[swap.name]
            else:
                swap.namespace[swap.name] = own


def _norm(layers: FusedLayers, module: Any, epsilon: float, offset: float, states: Tensor) -> Tensor:
    return layers.rms_norm(states, module.weight, epsilon, offset)


def _mlp(layers: FusedLayers, module: Any, states: Tensor) -> Any:
    return module.down_proj(layers.swiglu(module.gate_proj(states), module.up_proj(states)))


def _rotary(layers: FusedLayers, own: Callable[..., Any], *arguments: Tensor, **named: object) -> Any:
    """Any call unlike the probe's, such as one that rotates part of each head, is left to the model."""
    if len(arguments) == 4 and not named:
        query, key, cos, sin = arguments
        if (
            query.ndim == 4
            and len(query) == 1
            and cos.shape == sin.shape == (1, *query.shape[2:]) == (1, *key.shape[2:])
        ):
            return layers.rotate(query, key, cos, sin)
    return own(*arguments, **named)


def _agree(own: Callable[..., Any], fused: Callable[..., Any], shapes: list[Any], like: Tensor) -> bool:
    generator = torch.Generator().manual_seed(0)
    for scale in _PROBE_SCALES:
        inputs = [(scale * torch.randn(shape, generator=generator)).to(like) for shape in shapes]
        try:
            expected, actual = _flat(own(*inputs)), _flat(fused(*inputs))
            if not (actual - expected).norm() <= _TOLERANCE[like.dtype] * expected.norm() + _underflow(expected, like):
                return False
        except Exception:  # It takes other arguments, or the kernel doesn't compile here.
            return False
    return True


def _flat(output: Tensor | tuple[Tensor, ...]) -> Tensor:
    return torch.cat([part.flatten() for part in (output if isinstance(output, tuple) else (output,))]).float()


def _underflow(expected: Tensor, like: Tensor) -> float:
    return float(torch.finfo(like.dtype).tiny * expected.numel() ** 0.5)
