"""Attention for long chunks of prompts in torch's own kernels: FlashAttention, or CUTLASS's on a T4.

torch's FlashAttention takes a block table only for pages of 256 tokens, so a span's keys are first copied out of the
cache. That is one more read of them, beside the one for every few queries that attention makes anyway.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from raysponse.backend.paged.attention import Attend, Layer, TorchAttention, gather, slots, upload
from raysponse.engine.interface import Span

_FEWEST_FLASH_TOKENS = 256  # Each span costs the host a few launches in every layer.
_LARGEST_FLASH_HEAD = 256
# Not cuDNN, which torch may prefer on Hopper, and which builds a plan for each new length.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def flash_for_long_chunks(layer: Layer, span: Span, device: torch.device) -> Attend | None:
    """For GPUs on which Triton uses tensor cores, and so serves whatever FlashAttention doesn't."""
    is_long = span.end - span.start >= _FEWEST_FLASH_TOKENS
    return CausalAttention(span, device) if is_long and _is_plain(layer, span) else None


def torch_for_all_chunks(layer: Layer, span: Span, device: torch.device) -> Attend:
    """For GPUs before Ampere, whose tensor cores Triton doesn't use."""
    return CausalAttention(span, device) if _is_plain(layer, span) else TorchAttention([span], device)


class CausalAttention:
    """One span's attention to all that is before it. No mask is ever built."""

    def __init__(self, span: Span, device: torch.device) -> None:
        self._slots = upload(slots(span, np.arange(span.end))[None], device)
        self._bias = causal_lower_right(1, 1)  # Made at its real size, it allocates a tensor that it never uses.
        self._bias.seq_len_q = span.end - span.start
        self._bias.seq_len_kv = span.end

    def __call__(self, layer: Layer, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        # A kv head is a batch, whose heads view the same keys: CUTLASS's kernel knows nothing of grouped heads.
        queries = query.contiguous().unflatten(1, (layer.kv_heads, -1)).permute(1, 2, 0, 3)
        shape = (*queries.shape[:2], -1, -1)
        seen_keys = gather(layer, keys, self._slots, query.dtype).transpose(0, 1).expand(shape)
        seen_values = gather(layer, values, self._slots, query.dtype).transpose(0, 1).expand(shape)
        with sdpa_kernel(_BACKENDS):
            attended = scaled_dot_product_attention(queries, seen_keys, seen_values, self._bias, scale=layer.scale)
        return attended.permute(2, 0, 1, 3).flatten(1, 2)


def _is_plain(layer: Layer, span: Span) -> bool:
    sees_all = not layer.window or span.end <= layer.window
    return sees_all and not layer.cap and layer.sinks is None and layer.head_size <= _LARGEST_FLASH_HEAD
