"""Attention over a paged cache as a Triton kernel, which reads each block where it lies."""

# mypy: disable-error-code="import-not-found, import-untyped, no-untyped-def, untyped-decorator"

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, chain

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from raysponse.backend.paged.attention import BLOCK_SIZE, TILE_TOKENS, Attend, Layer, codes_and_scales, tiles_of, upload
from raysponse.engine.interface import Span

_SMALLEST_SIDE = 16  # Of a matrix that Triton will multiply.
_KEY_TILE_BYTES = 16384  # Keys and values, double-buffered, must fit in shared memory.
_QUERY_TILE_BYTES = 16384
_BUSY_PROGRAMS = 1024  # Several for each multiprocessor of a large GPU.
_MOST_SPLITS = 32
_MERGED_SIZE = 128  # The part of a head that one program merges.

# For a layer and a span, another attention that is faster there, or None.
Delegate = Callable[[Layer, Span, torch.device], Attend | None]


class TritonAttention:
    """An Attention for tiles: runs of one sequence's queries. `delegate` may take over spans of several tokens."""

    def __init__(self, spans: Sequence[Span], device: torch.device, delegate: Delegate | None = None) -> None:
        self._spans = spans
        self._device = device
        self._delegate = delegate
        tables = [span.blocks for span in spans]
        self._table_starts = [0, *accumulate(map(len, tables))]
        self._blocks = upload(np.fromiter(chain.from_iterable(tables), np.int32, self._table_starts[-1]), device)
        self._plans: dict[object, tuple[Attend, list[tuple[slice, Attend]]]] = {}

    def __call__(self, layer: Layer, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if layer.kind not in self._plans:
            self._plans[layer.kind] = self._plan(layer)
        attend_to_tiles, delegated = self._plans[layer.kind]
        output = attend_to_tiles(layer, query, keys, values)
        for rows, attend in delegated:
            output[rows] = attend(layer, query[rows], keys, values)
        return output

    def _plan(self, layer: Layer) -> tuple[Attend, list[tuple[slice, Attend]]]:
        decodes = []
        prompts = []
        delegated = []
        row = 0
        for span, table_start in zip(self._spans, self._table_starts, strict=False):
            count = span.end - span.start
            if count == 1:
                decodes.append((row, span.start, span.end, table_start))
            elif self._delegate and (attend := self._delegate(layer, span, self._device)):
                delegated.append((slice(row, row + count), attend))
            else:
                prompts += tiles_of(span, row, table_start)
            row += count
        tiles = upload(np.array(decodes + prompts, np.int32).reshape(-1, 4), self._device)
        return tiled_attention(tiles[: len(decodes)], tiles[len(decodes) :], self._blocks), delegated


def tiled_attention(decodes: Tensor, prompts: Tensor, blocks: Tensor) -> Attend:
    """For tiles of one token, and those of up to TILE_TOKENS. Only the device reads them, so a graph can hold it."""
    return partial(_attend_to_tiles, decodes, prompts, blocks)


def _attend_to_tiles(
    decodes: Tensor, prompts: Tensor, blocks: Tensor, layer: Layer, query: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    query = query.contiguous()
    # Beside prompts, a graph's padding rows are in no tile.
    output = torch.zeros_like(query) if len(prompts) else torch.empty_like(query)
    for tiles, tile_tokens in (decodes, 1), (prompts, TILE_TOKENS):
        if len(tiles):
            _launch(output, tiles, tile_tokens, blocks, layer, query, keys, values)
    return output


def _launch(
    output: Tensor,
    tiles: Tensor,
    tile_tokens: int,
    blocks: Tensor,
    layer: Layer,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
) -> None:
    """A tile has a row for each token and head of a group, and a program serves a piece of those rows.

    Where that makes few programs, the keys are split among more, or one stream would leave the GPU mostly idle.
    """
    group = layer.heads // layer.kv_heads
    main_size, tail_size = _cut(layer.head_size)
    row_bytes = (main_size + tail_size) * query.itemsize
    piece_rows = min(_side(_QUERY_TILE_BYTES // row_bytes), max(_SMALLEST_SIDE, _padded(tile_tokens * group)))
    pieces = triton.cdiv(tile_tokens * group, piece_rows)
    wanted_programs = _BUSY_PROGRAMS if tile_tokens == 1 else _BUSY_PROGRAMS // 2
    splits = min(triton.cdiv(wanted_programs, len(tiles) * pieces * layer.kv_heads), _MOST_SPLITS)
    if tile_tokens == 1:
        splits = max(splits, 2)  # Contexts differ in length, and shorter programs fill the GPU more evenly.

    parts = output
    log_totals = None
    if splits > 1:
        parts = query.new_empty(len(tiles) * tile_tokens, layer.heads, splits, layer.head_size, dtype=torch.float32)
        log_totals = parts.new_empty(parts.shape[:3])
    key_scales = None
    value_scales = None
    if keys.dtype == torch.int8:
        keys, key_scales = codes_and_scales(keys, layer.kv_heads, layer.head_size)
        values, value_scales = codes_and_scales(values, layer.kv_heads, layer.head_size)

    _attend[len(tiles) * pieces, layer.kv_heads, splits](
        parts,
        log_totals,
        query,
        keys,
        values,
        key_scales,
        value_scales,
        blocks,
        tiles,
        layer.sinks,
        layer.scale,
        WINDOW=layer.window or 0,
        CAP=float(layer.cap or 0),
        KV_HEADS=layer.kv_heads,
        GROUP=group,
        SIZE=layer.head_size,
        MAIN_SIZE=main_size,
        TAIL_SIZE=tail_size,
        KEYS_ARE_VALUES=layer.is_latent,
        SLOT_STRIDE=keys.stride(0),
        BLOCK_SIZE=BLOCK_SIZE,
        TILE_TOKENS=tile_tokens,
        PIECES=pieces,
        PIECE_ROWS=piece_rows,
        TILE_KEYS=_side(_KEY_TILE_BYTES // row_bytes),
        num_stages=2,
    )
    if splits > 1:
        _merge[len(parts), layer.heads, triton.cdiv(layer.head_size, _MERGED_SIZE)](
            output,
            parts,
            log_totals,
            tiles,
            splits,
            HEADS=layer.heads,
            SIZE=layer.head_size,
            TILE_TOKENS=tile_tokens,
            MERGED_SIZE=_MERGED_SIZE,
            MOST_SPLITS=_padded(max(_MOST_SPLITS, 2)),
        )


def _cut(size: int) -> tuple[int, int]:
    """Powers of two that cover a head, since Triton has no other sizes: a latent's 576 is 512 and 64, and not 1,024."""
    whole = max(_SMALLEST_SIDE, _padded(size))
    tail = max(_SMALLEST_SIDE, _padded(size - whole // 2))
    return (whole // 2, tail) if tail < whole // 2 else (whole, 0)


def _side(most: int) -> int:
    return 64 if most >= 64 else 32 if most >= 32 else _SMALLEST_SIDE


def _padded(count: int) -> int:
    return int(triton.next_power_of_2(max(count, 1)))


@triton.jit(do_not_specialize_on_alignment=["tiles", "blocks"])
def _attend(
    output,
    log_totals,
    query,
    keys,
    values,
    key_scales,
    value_scales,
    blocks,
    tiles,
    sinks,
    scale,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    MAIN_SIZE: tl.constexpr,
    TAIL_SIZE: tl.constexpr,
    KEYS_ARE_VALUES: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    PIECES: tl.constexpr,
    PIECE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
):
    tile = tl.program_id(0) // PIECES
    first_in_piece = tl.program_id(0) % PIECES * PIECE_ROWS
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    first_row = tl.load(tiles + 4 * tile)
    start = tl.load(tiles + 4 * tile + 1)
    end = tl.load(tiles + 4 * tile + 2)
    table = tl.load(tiles + 4 * tile + 3)
    first_asking = start + first_in_piece // GROUP
    if first_asking >= end:
        return
    end = tl.minimum(end, start + (first_in_piece + PIECE_ROWS - 1) // GROUP + 1)

    rows = first_in_piece + tl.arange(0, PIECE_ROWS)
    tokens = rows // GROUP
    heads = kv_head * GROUP + rows % GROUP
    asking = start + tokens
    is_asking = asking < end
    places = ((first_row + tokens).to(tl.int64) * (KV_HEADS * GROUP) + heads) * SIZE
    dtype = query.dtype.element_ty
    queries = _load_heads(query, places, is_asking, 0, MAIN_SIZE, SIZE)
    mixed = tl.zeros([PIECE_ROWS, MAIN_SIZE], tl.float32)
    if TAIL_SIZE > 0:
        tail_queries = _load_heads(query, places, is_asking, MAIN_SIZE, TAIL_SIZE, SIZE)
        tail_mixed = tl.zeros([PIECE_ROWS, TAIL_SIZE], tl.float32)

    # A running softmax. The peak starts finite, since a row may see none of a tile's keys.
    peak = tl.full([PIECE_ROWS], -1e30, tl.float32)
    total = tl.zeros([PIECE_ROWS], tl.float32)
    if sinks is not None:  # Of the programs that split a context, the first counts the sink.
        peak = tl.where(split == 0, tl.load(sinks + heads).to(tl.float32), peak)
        total = tl.where(split == 0, total + 1.0, total)
    oldest = 0
    if WINDOW > 0:
        oldest = tl.maximum(first_asking + 1 - WINDOW, 0)
    # Shares are whole tiles of keys, so a short context leaves the later ones empty.
    share = tl.cdiv(end - oldest, tl.num_programs(2) * TILE_KEYS) * TILE_KEYS
    oldest = oldest + split * share
    for first_key in range(oldest, tl.minimum(oldest + share, end), TILE_KEYS):
        seen = first_key + tl.arange(0, TILE_KEYS)
        is_written = seen < end
        block = tl.load(blocks + table + seen // BLOCK_SIZE, mask=is_written, other=0)
        slots = block.to(tl.int64) * BLOCK_SIZE + seen % BLOCK_SIZE  # A layer's cache can pass 2**31 numbers.
        cached = slots * SLOT_STRIDE + kv_head * SIZE

        seen_keys = _load_heads(keys, cached, is_written, 0, MAIN_SIZE, SIZE).to(dtype)
        scores = tl.dot(queries, tl.trans(seen_keys), input_precision="ieee")
        if TAIL_SIZE > 0:
            tail_keys = _load_heads(keys, cached, is_written, MAIN_SIZE, TAIL_SIZE, SIZE).to(dtype)
            scores += tl.dot(tail_queries, tl.trans(tail_keys), input_precision="ieee")
        scores *= scale
        if key_scales is not None:
            scale_places = slots * (SLOT_STRIDE // 4) + kv_head
            scores *= tl.load(key_scales + scale_places, mask=is_written, other=0.0)[None, :]
        if CAP > 0:  # tanh, which Triton lacks, from a power that can't overflow.
            power = tl.exp(tl.abs(scores) * (-2.0 / CAP))
            scores = tl.where(scores < 0, -CAP, CAP) * (1.0 - power) / (1.0 + power)
        visible = seen[None, :] <= asking[:, None]
        if WINDOW > 0:
            visible = visible & (seen[None, :] > asking[:, None] - WINDOW)
        scores = tl.where(visible, scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - new_peak[:, None])
        decay = tl.exp(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        peak = new_peak

        weights = weights.to(dtype)
        value_factors = None
        if value_scales is not None:  # Times the weights instead, they would underflow float16.
            value_factors = tl.load(value_scales + scale_places, mask=is_written, other=0.0)
        seen_values = seen_keys if KEYS_ARE_VALUES else _load_heads(values, cached, is_written, 0, MAIN_SIZE, SIZE)
        mixed = _mix(mixed, decay, weights, seen_values, value_factors)
        if TAIL_SIZE > 0:
            tail = tail_keys if KEYS_ARE_VALUES else _load_heads(values, cached, is_written, MAIN_SIZE, TAIL_SIZE, SIZE)
            tail_mixed = _mix(tail_mixed, decay, weights, tail, value_factors)

    total = tl.where(total > 0, total, 1.0)
    if log_totals is not None:
        part = ((tile.to(tl.int64) * TILE_TOKENS + tokens) * (KV_HEADS * GROUP) + heads) * tl.num_programs(2) + split
        places = part * SIZE
        tl.store(log_totals + part, peak + tl.log(total), mask=is_asking)
    _store_heads(output, places, is_asking, mixed / total[:, None], 0, MAIN_SIZE, SIZE)
    if TAIL_SIZE > 0:
        _store_heads(output, places, is_asking, tail_mixed / total[:, None], MAIN_SIZE, TAIL_SIZE, SIZE)


@triton.jit
def _mix(mixed, decay, weights, values, factors):
    if factors is not None:
        values = (values.to(tl.float32) * factors[:, None]).to(weights.dtype)
    return mixed * decay[:, None] + tl.dot(weights, values, input_precision="ieee")


@triton.jit
def _load_heads(source, places, is_real, FIRST: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr):
    dims = FIRST + tl.arange(0, COUNT)
    return tl.load(source + places[:, None] + dims[None, :], mask=is_real[:, None] & (dims < SIZE)[None, :], other=0)


@triton.jit
def _store_heads(target, places, is_real, heads, FIRST: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr):
    dims = FIRST + tl.arange(0, COUNT)
    mask = is_real[:, None] & (dims < SIZE)[None, :]
    tl.store(target + places[:, None] + dims[None, :], heads.to(target.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["split_count"], do_not_specialize_on_alignment=["tiles"])
def _merge(
    output,
    parts,
    log_totals,
    tiles,
    split_count,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    MERGED_SIZE: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
):
    tile = tiles + 4 * (tl.program_id(0) // TILE_TOKENS)
    token = tl.program_id(0) % TILE_TOKENS
    if tl.load(tile + 1) + token >= tl.load(tile + 2):
        return
    head = tl.program_id(1)
    dims = tl.program_id(2) * MERGED_SIZE + tl.arange(0, MERGED_SIZE)
    splits = tl.arange(0, MOST_SPLITS)
    part = (tl.program_id(0).to(tl.int64) * HEADS + head) * split_count + splits
    logs = tl.load(log_totals + part, mask=splits < split_count, other=float("-inf"))
    weights = tl.exp(logs - tl.max(logs, 0))
    is_real = (splits < split_count)[:, None] & (dims < SIZE)[None, :]
    shares = tl.load(parts + part[:, None] * SIZE + dims[None, :], mask=is_real, other=0.0)
    mixed = tl.sum(shares * weights[:, None], 0) / tl.sum(weights, 0)
    row = tl.load(tile).to(tl.int64) + token
    tl.store(output + (row * HEADS + head) * SIZE + dims, mixed.to(output.dtype.element_ty), mask=dims < SIZE)
