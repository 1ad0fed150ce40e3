"""Attention over a paged cache as a Triton kernel, which reads each block where it lies."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import triton  # type: ignore[import-not-found]
import triton.language as tl  # type: ignore[import-not-found]

from raysponse.backend.paged.attention import BLOCK_SIZE, Attend, Layer, upload
from raysponse.engine.interface import Span

_PROMPT_TILE_ROWS = 64
_SMALLEST_SIDE = 16  # Of a matrix that Triton will multiply.
_KEY_TILE_BYTES = 16384  # Keys and values, double-buffered, must fit in shared memory.
_BUSY_PROGRAMS = 1024  # Several for each multiprocessor of a large GPU.
_FEWEST_SPLITS = 2
_MOST_SPLITS = 32


class TritonAttention:
    """An Attention in which one program serves a tile: a run of one sequence's queries, for one kv head."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self._spans = spans
        self._device = device
        self._blocks = upload(np.array([block for span in spans for block in span.blocks], np.int32), device)
        self._launches: dict[int, list[tuple[bool, torch.Tensor]]] = {}

    def __call__(self, layer: Layer, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        group = layer.heads // layer.kv_heads
        if group not in self._launches:
            self._launches[group] = self._plan(group)
        return _launch(self._launches[group], self._blocks, layer, query, keys, values)

    def _plan(self, group: int) -> list[tuple[bool, torch.Tensor]]:
        tiles: dict[bool, list[tuple[int, int, int, int]]] = {True: [], False: []}
        tokens = _tile_rows(group, is_decode=False) // group
        row = 0
        table = 0
        for span in self._spans:
            for start in range(span.start, span.end, tokens):
                tile = row + start - span.start, start, min(start + tokens, span.end), table
                tiles[span.end - span.start == 1].append(tile)
            row += span.end - span.start
            table += len(span.blocks)
        return [(is_decode, upload(np.array(own, np.int32), self._device)) for is_decode, own in tiles.items() if own]


def decode_attention(tiles: torch.Tensor, blocks: torch.Tensor) -> Attend:
    """Attention for tiles of one token. Only the device reads the two tensors, so a graph can capture it."""
    return partial(_launch, [(True, tiles)], blocks)


def _tile_rows(group: int, is_decode: bool) -> int:
    """Decodes get the smallest tiles that hold one token, and prompts large ones."""
    return max(_SMALLEST_SIDE if is_decode else _PROMPT_TILE_ROWS, int(triton.next_power_of_2(group)))


def _launch(
    launches: list[tuple[bool, torch.Tensor]],
    blocks: torch.Tensor,
    layer: Layer,
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
) -> torch.Tensor:
    """Runs the kernels. A decode's keys are split among programs, or one stream would leave the GPU mostly idle."""
    query = query.contiguous()
    group = layer.heads // layer.kv_heads
    output = torch.empty_like(query)
    padded_size = max(_SMALLEST_SIDE, triton.next_power_of_2(layer.head_size))
    for is_decode, tiles in launches:
        splits = 1
        parts = output
        log_totals = output
        if is_decode:
            wanted = triton.next_power_of_2(triton.cdiv(_BUSY_PROGRAMS, len(tiles) * layer.kv_heads))
            splits = min(max(wanted, _FEWEST_SPLITS), _MOST_SPLITS)
            parts = query.new_empty(len(tiles), layer.heads, splits, layer.head_size, dtype=torch.float32)
            log_totals = parts.new_empty(parts.shape[:3])
        _attend[len(tiles), layer.kv_heads, splits](
            parts,
            log_totals,
            query,
            keys,
            values,
            blocks,
            tiles,
            layer.sinks,
            layer.scale,
            WINDOW=layer.window or 0,
            CAP=float(layer.cap or 0),
            KV_HEADS=layer.kv_heads,
            GROUP=group,
            SIZE=layer.head_size,
            PADDED_SIZE=padded_size,
            BLOCK_SIZE=BLOCK_SIZE,
            TILE_ROWS=_tile_rows(group, is_decode),
            TILE_KEYS=max(_SMALLEST_SIDE, min(64, _KEY_TILE_BYTES // (padded_size * query.itemsize))),
            SPLITS=splits,
            num_stages=2,
        )
        if is_decode:
            _merge[len(tiles), layer.heads](
                output, parts, log_totals, tiles, layer.heads, layer.head_size, padded_size, splits
            )
    return output


@triton.jit  # type: ignore[untyped-decorator]
def _attend(  # type: ignore[no-untyped-def]
    output,
    log_totals,
    query,
    keys,
    values,
    blocks,
    tiles,
    sinks,
    scale,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
):
    tile = tiles + 4 * tl.program_id(0)
    kv_head = tl.program_id(1)
    first_row = tl.load(tile)
    start = tl.load(tile + 1)
    end = tl.load(tile + 2)
    table = tl.load(tile + 3)

    rows = tl.arange(0, TILE_ROWS)
    dims = tl.arange(0, PADDED_SIZE)
    asking = start + rows // GROUP
    heads = ((first_row + rows // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + rows % GROUP
    places = heads[:, None] * SIZE + dims[None, :]
    is_real = (asking < end)[:, None] & (dims < SIZE)[None, :]
    queries = tl.load(query + places, mask=is_real, other=0.0)

    # A running softmax. The peak starts finite, since a row may see none of a tile's keys.
    peak = tl.full([TILE_ROWS], -1e30, tl.float32)
    total = tl.zeros([TILE_ROWS], tl.float32)
    if sinks is not None:  # Of the programs that split a context, the first counts the sink.
        is_first = tl.program_id(2) == 0
        peak = tl.where(is_first, tl.load(sinks + kv_head * GROUP + rows % GROUP).to(tl.float32), peak)
        total = tl.where(is_first, total + 1.0, total)
    mixed = tl.zeros([TILE_ROWS, PADDED_SIZE], tl.float32)
    oldest = 0
    if WINDOW > 0:
        oldest = tl.maximum(start + 1 - WINDOW, 0)
    last = end
    if SPLITS > 1:  # Shares are whole tiles of keys, so a short context leaves the later ones empty.
        share = tl.cdiv(end - oldest, SPLITS * TILE_KEYS) * TILE_KEYS
        oldest = oldest + tl.program_id(2) * share
        last = tl.minimum(oldest + share, end)
    for first_key in range(oldest, last, TILE_KEYS):
        seen = first_key + tl.arange(0, TILE_KEYS)
        block = tl.load(blocks + table + seen // BLOCK_SIZE, mask=seen < end, other=0)
        slots = block.to(tl.int64) * BLOCK_SIZE + seen % BLOCK_SIZE  # A layer's cache can pass 2**31 numbers.
        cached = ((slots * KV_HEADS + kv_head) * SIZE)[:, None] + dims[None, :]
        is_written = (seen < end)[:, None] & (dims < SIZE)[None, :]
        seen_keys = tl.load(keys + cached, mask=is_written, other=0.0)
        seen_values = tl.load(values + cached, mask=is_written, other=0.0)

        visible = seen[None, :] <= asking[:, None]
        if WINDOW > 0:
            visible = visible & (seen[None, :] > asking[:, None] - WINDOW)
        scores = tl.dot(queries, tl.trans(seen_keys), input_precision="ieee") * scale
        if CAP > 0:  # tanh, which Triton lacks, from a power that can't overflow.
            power = tl.exp(tl.abs(scores) * (-2.0 / CAP))
            scores = tl.where(scores < 0, -CAP, CAP) * (1.0 - power) / (1.0 + power)
        scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - new_peak[:, None])
        decay = tl.exp(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        mixed = mixed * decay[:, None] + tl.dot(weights.to(seen_values.dtype), seen_values, input_precision="ieee")
        peak = new_peak

    total = tl.where(total > 0, total, 1.0)
    if SPLITS > 1:
        part = ((tl.program_id(0).to(tl.int64) * KV_HEADS + kv_head) * GROUP + rows) * SPLITS + tl.program_id(2)
        places = part[:, None] * SIZE + dims[None, :]
        tl.store(log_totals + part, peak + tl.log(total), mask=asking < end)
    tl.store(output + places, (mixed / total[:, None]).to(output.dtype.element_ty), mask=is_real)


@triton.jit  # type: ignore[untyped-decorator]
def _merge(  # type: ignore[no-untyped-def]
    output,
    parts,
    log_totals,
    tiles,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
):
    tile = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    dims = tl.arange(0, PADDED_SIZE)
    part = (tile * HEADS + head) * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(log_totals + part)
    weights = tl.exp(logs - tl.max(logs, 0))
    shares = tl.load(parts + part[:, None] * SIZE + dims[None, :], mask=(dims < SIZE)[None, :], other=0.0)
    mixed = tl.sum(shares * weights[:, None], 0) / tl.sum(weights, 0)
    row = tl.load(tiles + 4 * tile).to(tl.int64)
    tl.store(output + (row * HEADS + head) * SIZE + dims, mixed.to(output.dtype.element_ty), mask=dims < SIZE)
