"""Attention over a paged cache, in plain torch."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from raysponse.backend.model.staging import to_device
from raysponse.engine.interface import Span

BLOCK_SIZE = 16
TILE_TOKENS = 64  # The most queries of one sequence that a GPU attends with at a time.
LARGEST_CODE = 127  # In an 8-bit cache.
_ROW_ALIGNMENT = 16
_QUERY_TILE = 32  # Bounds the memory of scores that we compute ourselves.


@dataclass(frozen=True, slots=True)
class Layer:
    """The shape and the options of one layer's attention."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None  # How many positions a token sees, its own included.
    cap: float | None = None  # Scores are squeezed to within it, by tanh.
    sinks: torch.Tensor | None = None  # For each head, a score that takes its share of the softmax and has no value.
    is_latent: bool = False  # Then all heads share one very wide kv head, whose keys are also its values.

    @property
    def kind(self) -> tuple[object, ...]:
        """What layers have in common if the same kernels serve them."""
        return self.heads, self.kv_heads, self.head_size, self.window, self.cap, self.sinks is None, self.is_latent

    def slot_shape(self, dtype: torch.dtype) -> tuple[int, int]:
        """The shape of one token's keys in a cache. In int8 they are a row of bytes: see `codes_and_scales`."""
        if dtype != torch.int8:
            return self.kv_heads, self.head_size
        return 1, _aligned(self.kv_heads * self.head_size) + _aligned(self.kv_heads * torch.float32.itemsize)

    def token_bytes(self, dtype: torch.dtype) -> int:
        """What one token's keys and values take in a cache."""
        return 2 * math.prod(self.slot_shape(dtype)) * dtype.itemsize


# Attention for one step, called for each layer once the step's keys and values are in the cache. It takes the query,
# [token, head, size] like its result, and then the cache's keys and values, each [slot, *slot_shape].
Attend = Callable[[Layer, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
Attention = Callable[[Sequence[Span], torch.device], Attend]
Store = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], None]  # As `store`.


def slots(span: Span, positions: NDArray[np.int64]) -> NDArray[np.int64]:
    """Where ascending positions of a sequence live in the cache."""
    first = positions[0] // BLOCK_SIZE
    last = positions[-1] // BLOCK_SIZE
    blocks = np.array(span.blocks[first : last + 1], dtype=np.int64)
    places: NDArray[np.int64] = blocks[positions // BLOCK_SIZE - first] * BLOCK_SIZE + positions % BLOCK_SIZE
    return places


def store(cache: torch.Tensor, places: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
    """Writes keys and values, each [token, kv head, size], to a cache of [2, slot, *slot_shape]."""
    for half, states in zip(cache, (key, value), strict=True):
        if cache.dtype == torch.int8:
            codes, scales = codes_and_scales(half, *states.shape[1:])
            steps = states.float().abs().amax(2, keepdim=True) / LARGEST_CODE
            rounded = (states / steps.clamp(min=torch.finfo(torch.float32).tiny)).round()
            codes.index_copy_(0, places, rounded.to(torch.int8))
            scales.index_copy_(0, places, steps[..., 0])
        else:
            half.index_copy_(0, places, states)


def codes_and_scales(half: torch.Tensor, kv_heads: int, head_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Views an 8-bit cache's keys or values as int8 [slot, kv head, size], and float32 scales [slot, kv head].

    A slot holds its scales after its codes, so whatever copies a block copies both.
    """
    rows = half[:, 0]
    code_count = kv_heads * head_size
    codes = rows[:, :code_count].unflatten(1, (kv_heads, head_size))
    return codes, rows[:, _aligned(code_count) :].view(torch.float32)[:, :kv_heads]


def gather(layer: Layer, half: torch.Tensor, places: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Copies [sequence, key] slots out of a cache's keys or values, as [sequence, kv head, key, size]."""
    gathered = half.index_select(0, places.flatten())
    if half.dtype == torch.int8:
        codes, scales = codes_and_scales(gathered, layer.kv_heads, layer.head_size)
        gathered = (codes * scales[..., None]).to(dtype)
    return gathered.view(*places.shape, layer.kv_heads, layer.head_size).transpose(1, 2)


def tiles_of(span: Span, first_row: int, table_start: int) -> list[tuple[int, int, int, int]]:
    """Each tile's first row in the flat batch, its first position, its end, and where its block table starts."""
    starts = range(span.start, span.end, TILE_TOKENS)
    return [
        (first_row + start - span.start, start, min(start + TILE_TOKENS, span.end), table_start) for start in starts
    ]


def upload(array: NDArray[np.generic], device: torch.device) -> torch.Tensor:
    return to_device(torch.from_numpy(array), device)


class _Group(NamedTuple):
    rows: torch.Tensor  # [sequence, query], in the flat batch.
    slots: torch.Tensor  # [sequence, key]
    visible: torch.Tensor  # [sequence, 1, query, key]


class _Member(NamedTuple):
    span: Span
    first_row: int  # In the flat batch.
    oldest: int  # The first position that any of its queries sees.


class TorchAttention:
    """Copies out the keys and values of similar spans, and attends to them in one call."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self._spans = spans
        self._device = device
        self._groups: dict[int | None, list[_Group]] = {}

    def __call__(self, layer: Layer, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        if layer.window not in self._groups:
            self._groups[layer.window] = self._plan(layer.window)
        output = query.new_empty(query.shape)
        for group in self._groups[layer.window]:
            sequences, count = group.rows.shape
            seen_keys = gather(layer, keys, group.slots, query.dtype)
            seen_values = gather(layer, values, group.slots, query.dtype)
            queries = query[group.rows].transpose(1, 2)
            if count == 1:  # Heads that share keys become rows of one head, so those keys are read once.
                queries = queries.reshape(sequences, layer.kv_heads, -1, layer.head_size)
            attended = _attend(layer, queries, seen_keys, seen_values, group.visible)
            output[group.rows] = attended.reshape(sequences, layer.heads, count, -1).transpose(1, 2)
        return output

    def _plan(self, window: int | None) -> list[_Group]:
        """Groups similar spans: those with as many queries, where padding at most doubles their keys."""
        similar: dict[tuple[int, int], list[_Member]] = defaultdict(list)
        row = 0
        for span in self._spans:
            oldest = max(0, span.start + 1 - window) if window else 0
            query_count = span.end - span.start
            key_count = span.end - oldest
            similar[query_count, key_count.bit_length()].append(_Member(span, row, oldest))
            row += query_count
        return [self._group(members, count, window) for (count, _), members in similar.items()]

    def _group(self, members: list[_Member], count: int, window: int | None) -> _Group:
        width = max(member.span.end - member.oldest for member in members)
        rows = np.array([member.first_row for member in members])[:, None] + np.arange(count)
        query_positions = np.array([member.span.start for member in members])[:, None, None] + np.arange(count)[:, None]
        key_positions = np.array([member.oldest for member in members])[:, None, None] + np.arange(width)
        visible = key_positions <= query_positions
        if window:
            visible &= key_positions > query_positions - window
        # Padding repeats the last real key: an unwritten slot may hold NaN, which a mask doesn't remove.
        places = [
            slots(member.span, np.minimum(positions[0], member.span.end - 1))
            for member, positions in zip(members, key_positions, strict=True)
        ]
        return _Group(
            rows=upload(rows, self._device),
            slots=upload(np.stack(places), self._device),
            visible=upload(visible[:, None], self._device),
        )


def _aligned(byte_count: int) -> int:
    return -(-byte_count // _ROW_ALIGNMENT) * _ROW_ALIGNMENT


def _attend(
    layer: Layer, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, visible: torch.Tensor
) -> torch.Tensor:
    """torch's own attention where it serves: it knows no caps or sinks, and may copy a latent for each head."""
    if not (layer.cap or layer.sinks is not None or layer.is_latent):
        group = queries.shape[1] // layer.kv_heads
        if queries.is_cuda and group > 1:  # CUDA's fused kernels take a mask or grouped heads, but not both.
            keys = keys.repeat_interleave(group, 1)
            values = values.repeat_interleave(group, 1)
        return torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, visible, scale=layer.scale, enable_gqa=True
        )
    queries = queries.reshape(len(queries), layer.kv_heads, -1, visible.shape[2], layer.head_size)
    keys = keys.contiguous()
    values = values.contiguous()
    tiles = []
    for tile, tile_sees in zip(queries.split(_QUERY_TILE, 3), visible.split(_QUERY_TILE, 2), strict=True):
        scores = (tile.flatten(2, 3) @ keys.mT).unflatten(2, tile.shape[2:4]).float() * layer.scale
        if layer.cap:
            scores = (scores / layer.cap).tanh() * layer.cap
        scores.masked_fill_(~tile_sees[:, None], -torch.inf)
        if layer.sinks is not None:
            sinks = layer.sinks.view(layer.kv_heads, -1, 1, 1).expand(*tile.shape[:4], 1)
            scores = torch.cat([scores, sinks], -1)
        shares = scores.softmax(-1)[..., : keys.shape[2]].to(values.dtype)
        tiles.append((shares.flatten(2, 3) @ values).view(tile.shape))
    return torch.cat(tiles, 3)
