"""Latent attention, as in DeepSeek: the cache keeps each token's small latent, and not every head's keys and values.

The projection from latents to keys is applied to the queries instead, and the one to values is applied to the result.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from raysponse.backend.paged.fusion import Swap

_EXPAND = "expand_kv"


def latent_swaps(model: torch.nn.Module) -> list[Swap]:
    """Under these, attention is given the latents, as the keys and values of one head."""
    return [Swap("latents", vars(module), _EXPAND, _unexpanded) for module in model.modules() if is_latent(module)]


def is_latent(module: torch.nn.Module) -> bool:
    projection = getattr(module, "kv_b_proj", None)  # We read its weight, which a subclass may have quantized.
    return hasattr(module, _EXPAND) and type(projection) is torch.nn.Linear and projection.bias is None


def with_latents(attend: Callable[..., tuple[Tensor, None]]) -> Callable[..., tuple[Tensor, None]]:
    """Makes a function for transformers' AttentionInterface right under `latent_swaps`."""

    def attend_to_latents(module: Any, query: Tensor, *others: Any, **named: Any) -> tuple[Tensor, None]:
        if _EXPAND not in vars(module):
            return attend(module, query, *others, **named)
        heads, size, plain_size = query.shape[1], query.shape[3], module.qk_nope_head_dim
        weight = module.kv_b_proj.weight.unflatten(0, (heads, -1))  # [head, key and value, latent]
        query = torch.cat([query[..., :plain_size] @ weight[:, :plain_size], query[..., plain_size:]], -1)
        mixed, _ = attend(module, query, *others, **named | {"scaling": named.get("scaling") or size**-0.5})
        return torch.einsum("bthl,hvl->bthv", mixed[..., : weight.shape[2]], weight[:, plain_size:]), None

    return attend_to_latents


def _unexpanded(latent: Tensor, rotary_key: Tensor) -> tuple[Tensor, Tensor]:
    joined = torch.cat([latent, rotary_key], -1)
    return joined, joined
