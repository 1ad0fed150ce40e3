"""Latent attention, as in DeepSeek: the cache keeps each token's small latent, and not every head's keys and values.

The projection from latents to keys is applied to the queries instead, and the one to values is applied to the result.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from raysponse.backend.paged.overrides import override_method

_EXPAND = "expand_kv"

AttentionFunction = Callable[..., tuple[Tensor, None]]  # As transformers' AttentionInterface takes them.


def is_latent(module: torch.nn.Module) -> bool:
    projection = getattr(module, "kv_b_proj", None)  # We read its weight, which a subclass may have quantized.
    return hasattr(module, _EXPAND) and type(projection) is torch.nn.Linear and projection.bias is None


def keep_latents(model: torch.nn.Module) -> None:
    """Changes a model in place, so that attention is given the latents, as the keys and values of one head."""
    for module in model.modules():
        if is_latent(module):
            override_method(module, _EXPAND, _unexpanded)


def with_latents(attend: AttentionFunction) -> AttentionFunction:
    """Adapts an attention function to a model that has been through `keep_latents`."""

    def attend_to_latents(module: Any, query: Tensor, *others: Any, **named: Any) -> tuple[Tensor, None]:
        if _EXPAND not in vars(module):
            return attend(module, query, *others, **named)
        _, heads, _, head_size = query.shape
        plain_size = module.qk_nope_head_dim
        weight = module.kv_b_proj.weight.unflatten(0, (heads, -1))  # [head, key and value, latent]
        latent_query = query[..., :plain_size] @ weight[:, :plain_size]
        query = torch.cat([latent_query, query[..., plain_size:]], -1)
        named["scaling"] = named.get("scaling") or head_size**-0.5
        attended, _ = attend(module, query, *others, **named)
        latents = attended[..., : weight.shape[2]]
        return torch.einsum("bthl,hvl->bthv", latents, weight[:, plain_size:]), None

    return attend_to_latents


def _unexpanded(latent: Tensor, rotary_key: Tensor) -> tuple[Tensor, Tensor]:
    joined = torch.cat([latent, rotary_key], -1)
    return joined, joined
