"""Attention over a paged cache, in plain torch."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from raysponse.engine.interface import Span

BLOCK_TOKENS = 16
_QUERY_TILE = 32  # Bounds the memory of scores that we compute ourselves.


@dataclass(frozen=True, slots=True)
class Layer:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None  # How many positions a token sees, its own included.
    cap: float | None = None  # Scores are squeezed to within it, by tanh.
    sinks: torch.Tensor | None = None  # For each head, a score that takes its share of the softmax and has no value.
    is_latent: bool = False  # Then all heads share one very wide kv head.


Attend = Callable[[Layer, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class Attention(Protocol):
    """Made for one step, and called for each layer once the step's keys and values are in the cache."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None: ...

    def __call__(self, layer: Layer, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """`query` and the result are [token, head, size]; `keys` and `values` are [slot, kv head, size]."""


def slots(span: Span, positions: NDArray[np.int64]) -> NDArray[np.int64]:
    """Where ascending positions of a sequence live in the cache."""
    first, last = positions[0] // BLOCK_TOKENS, positions[-1] // BLOCK_TOKENS
    blocks = np.array(span.blocks[first : last + 1], dtype=np.int64)
    places: NDArray[np.int64] = blocks[positions // BLOCK_TOKENS - first] * BLOCK_TOKENS + positions % BLOCK_TOKENS
    return places


def store(cache: torch.Tensor, places: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
    """`cache` is [2, slot, kv head, size], and `key` and `value` are [token, kv head, size]."""
    cache[0].index_copy_(0, places, key)
    cache[1].index_copy_(0, places, value)


def upload(array: NDArray[np.generic], device: torch.device) -> torch.Tensor:
    """Never waits for a GPU, as a copy from pageable memory may."""
    return staged(array, device).to(device, non_blocking=True)


def staged(array: NDArray[np.generic], device: torch.device) -> torch.Tensor:
    """For a GPU, a pinned copy. torch reuses its memory only once the copies from it have run, however late."""
    host = torch.from_numpy(array)
    return host.pin_memory() if device.type == "cuda" else host


class _Group(NamedTuple):
    rows: torch.Tensor  # [sequence, query], in the flat batch.
    slots: torch.Tensor  # [sequence, key]
    visible: torch.Tensor  # [sequence, 1, query, key]


class TorchAttention:
    """Copies out the keys and values of similar spans, and attends to them in one call."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self._spans, self._device = spans, device
        self._groups: dict[int | None, list[_Group]] = {}

    def __call__(self, layer: Layer, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        if layer.window not in self._groups:
            self._groups[layer.window] = self._plan(layer.window)
        output = query.new_empty(query.shape)
        for group in self._groups[layer.window]:
            sequences, count = group.rows.shape
            seen_keys, seen_values = (
                cache.index_select(0, group.slots.flatten()).unflatten(0, group.slots.shape).transpose(1, 2)
                for cache in (keys, values)
            )
            queries = query[group.rows].transpose(1, 2)
            if count == 1:  # Heads that share keys become rows of one head, so those keys are read once.
                queries = queries.reshape(sequences, layer.kv_heads, -1, layer.head_size)
            attended = _attend(layer, queries, seen_keys, seen_values, group.visible)
            output[group.rows] = attended.reshape(sequences, layer.heads, count, -1).transpose(1, 2)
        return output

    def _plan(self, window: int | None) -> list[_Group]:
        """Spans are similar if they have as many queries, and padding at most doubles their keys."""
        similar: dict[tuple[int, int], list[tuple[Span, int, int]]] = defaultdict(list)
        row = 0
        for span in self._spans:
            oldest = max(0, span.start + 1 - window) if window else 0
            similar[span.end - span.start, (span.end - oldest).bit_length()].append((span, row, oldest))
            row += span.end - span.start
        return [self._group(members, count, window) for (count, _), members in similar.items()]

    def _group(self, members: list[tuple[Span, int, int]], count: int, window: int | None) -> _Group:
        width = max(span.end - oldest for span, _, oldest in members)
        rows = np.array([row for _, row, _ in members])[:, None] + np.arange(count)
        asking = np.array([span.start for span, _, _ in members])[:, None, None] + np.arange(count)[:, None]
        seen = np.array([oldest for _, _, oldest in members])[:, None, None] + np.arange(width)
        visible = (seen <= asking) & (seen > asking - window) if window else seen <= asking
        # Padding repeats the last real key: an unwritten slot may hold NaN, which a mask doesn't remove.
        places = [
            slots(span, np.minimum(row[0], span.end - 1)) for (span, _, _), row in zip(members, seen, strict=True)
        ]
        arrays = rows, np.stack(places), visible[:, None]
        return _Group(*(upload(array, self._device) for array in arrays))


def _attend(
    layer: Layer, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, visible: torch.Tensor
) -> torch.Tensor:
    """torch's own attention knows no caps or sinks, and may copy a latent for each head."""
    if not (layer.cap or layer.sinks is not None or layer.is_latent):
        return torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, visible, scale=layer.scale, enable_gqa=True
        )
    queries = queries.reshape(len(queries), layer.kv_heads, -1, visible.shape[2], layer.head_size)
    keys, values, tiles = keys.contiguous(), values.contiguous(), []
    for tile, tile_sees in zip(queries.split(_QUERY_TILE, 3), visible.split(_QUERY_TILE, 2), strict=True):
        scores = (tile.flatten(2, 3) @ keys.mT).unflatten(2, tile.shape[2:4]).float() * layer.scale
        if layer.cap:
            scores = (scores / layer.cap).tanh() * layer.cap
        scores.masked_fill_(~tile_sees[:, None], -torch.inf)
        if layer.sinks is not None:
            scores = torch.cat([scores, layer.sinks.view(layer.kv_heads, -1, 1, 1).expand(*tile.shape[:4], 1)], -1)
        shares = scores.softmax(-1)[..., : keys.shape[2]].to(values.dtype)
        tiles.append((shares.flatten(2, 3) @ values).view(tile.shape))
    return torch.cat(tiles, 3)
