"""Matrix products that torch has no kernel for: with weights that stay packed, and with experts, on any GPU."""

# mypy: disable-error-code="import-not-found, import-untyped, no-untyped-def, untyped-decorator"

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from raysponse.backend.cuda.matrix import LONGEST_RUN, DeviceMatrix, Routing

_BUSY_PROGRAMS = 256
_MOST_SPLITS = 8
_FEW_ROWS = 16  # The fewest that Triton will multiply.
_MANY_ROWS = 64
_EXPANDED_OUTPUTS = 32


def multiply(matrix: DeviceMatrix, inputs: Tensor, routing: Routing | None = None) -> Tensor:
    """`inputs` is [row, input]. With a routing, the result has a row for each pair of a token and a choice.

    The inputs then have one for each pair too, or one for each token. The host never learns what was chosen.
    """
    inputs = inputs.contiguous()
    row_count = len(routing.order) if routing else len(inputs)
    has_few_rows = row_count <= _FEW_ROWS * matrix.count
    tile_rows = _FEW_ROWS if has_few_rows else _MANY_ROWS
    tile_outputs = 32 if has_few_rows else 64
    row_tiles = triton.cdiv(row_count, tile_rows)
    if routing:  # Each expert's last tile may be short.
        row_tiles = min(row_count, row_count // tile_rows + matrix.count)
    output_tiles = triton.cdiv(matrix.outputs, tile_outputs)
    # A decode has too few tiles to draw on all of the memory's bandwidth, so they share out the inputs as well.
    splits = min(triton.cdiv(_BUSY_PROGRAMS, row_tiles * output_tiles), _MOST_SPLITS, triton.cdiv(matrix.inputs, 512))
    output = inputs.new_empty(splits, row_count, matrix.outputs, dtype=torch.float32 if splits > 1 else None)
    _multiply[row_tiles, output_tiles, splits](
        output,
        inputs,
        routing.order if routing else None,
        routing.bounds if routing else None,
        row_count,
        **_described(matrix),
        PAIRS_PER_INPUT=row_count // len(inputs),
        EXPERTS=matrix.count,
        PADDED_EXPERTS=triton.next_power_of_2(max(matrix.count, 2)),
        TILE_ROWS=tile_rows,
        TILE_OUTPUTS=tile_outputs,
        TILE_INPUTS=LONGEST_RUN if matrix.scales is not None or has_few_rows else 64,
        num_stages=3 if inputs.itemsize == 2 else 1,
    )
    return output.sum(0).to(inputs.dtype) if splits > 1 else output[0]


def expand(matrix: DeviceMatrix, dtype: torch.dtype) -> Tensor:
    """One packed matrix as floats, [output, input]."""
    output = matrix.codes.new_empty(matrix.outputs, matrix.inputs, dtype=dtype)
    _expand[triton.cdiv(matrix.outputs, _EXPANDED_OUTPUTS), triton.cdiv(matrix.inputs, LONGEST_RUN)](
        output, **_described(matrix), TILE_OUTPUTS=_EXPANDED_OUTPUTS, TILE_INPUTS=LONGEST_RUN
    )
    return output


def _described(matrix: DeviceMatrix) -> dict[str, Any]:
    return {
        "codes": matrix.codes,
        "scales": matrix.scales,
        "offsets": matrix.offsets,
        "ENCODING": matrix.encoding,
        "ZERO": matrix.zero,
        "RUN": matrix.run,
        "OUTPUTS": matrix.outputs,
        "INPUTS": matrix.inputs,
        "OUTPUT_STRIDE": matrix.codes.stride(1),
        "INPUT_STRIDE": matrix.codes.stride(2),
    }


@triton.jit(do_not_specialize=["row_count"])
def _multiply(
    output,
    inputs,
    order,
    bounds,
    row_count,
    codes,
    scales,
    offsets,
    ENCODING: tl.constexpr,
    ZERO: tl.constexpr,
    RUN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
):
    tile = tl.program_id(0)
    if order is None:
        rows = tile * TILE_ROWS + tl.arange(0, TILE_ROWS)
        is_row = rows < row_count
    else:  # The tiles are each expert's in turn, and each program works out whose it has.
        experts = tl.arange(0, PADDED_EXPERTS)
        starts = tl.load(bounds + experts, mask=experts < EXPERTS, other=0)
        ends = tl.load(bounds + experts + 1, mask=experts < EXPERTS, other=0)
        tile_counts = tl.cdiv(ends - starts, TILE_ROWS)
        is_before = tl.cumsum(tile_counts, 0) <= tile
        expert = tl.sum(is_before.to(tl.int64), 0)
        if expert >= EXPERTS:
            return
        own_tile = tile - tl.sum(tl.where(is_before, tile_counts, 0), 0)
        places = tl.load(bounds + expert) + own_tile * TILE_ROWS + tl.arange(0, TILE_ROWS)
        is_row = places < tl.load(bounds + expert + 1)
        rows = tl.load(order + places, mask=is_row, other=0)
        codes += expert * OUTPUTS * (INPUTS // 2 if ENCODING == "int4" or ENCODING == "fp4" else INPUTS)
        if scales is not None:
            scales += expert * OUTPUTS * (INPUTS // RUN)
        if offsets is not None:
            offsets += expert * OUTPUTS * (INPUTS // RUN)

    rows = rows.to(tl.int64)
    columns = tl.program_id(1).to(tl.int64) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    input_rows = inputs + (rows // PAIRS_PER_INPUT * INPUTS)[:, None]
    sums = tl.zeros([TILE_ROWS, TILE_OUTPUTS], tl.float32)
    for step in range(tl.program_id(2), tl.cdiv(INPUTS, TILE_INPUTS), tl.num_programs(2)):
        dims = step * TILE_INPUTS + tl.arange(0, TILE_INPUTS)
        states = tl.load(input_rows + dims[None, :], mask=is_row[:, None] & (dims < INPUTS)[None, :], other=0.0)
        weights = _weights(
            codes,
            scales,
            offsets,
            columns,
            step,
            ENCODING,
            ZERO,
            RUN,
            OUTPUTS,
            INPUTS,
            OUTPUT_STRIDE,
            INPUT_STRIDE,
            TILE_OUTPUTS,
            TILE_INPUTS,
        )
        sums = tl.dot(states, tl.trans(weights.to(states.dtype)), sums, input_precision="ieee")
    targets = output + ((tl.program_id(2) * row_count + rows) * OUTPUTS)[:, None] + columns[None, :]
    tl.store(targets, sums.to(output.dtype.element_ty), mask=is_row[:, None] & (columns < OUTPUTS)[None, :])


@triton.jit
def _expand(
    output,
    codes,
    scales,
    offsets,
    ENCODING: tl.constexpr,
    ZERO: tl.constexpr,
    RUN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    step = tl.program_id(1)
    dims = step * TILE_INPUTS + tl.arange(0, TILE_INPUTS)
    weights = _weights(
        codes,
        scales,
        offsets,
        rows,
        step,
        ENCODING,
        ZERO,
        RUN,
        OUTPUTS,
        INPUTS,
        OUTPUT_STRIDE,
        INPUT_STRIDE,
        TILE_OUTPUTS,
        TILE_INPUTS,
    )
    is_real = (rows < OUTPUTS)[:, None] & (dims < INPUTS)[None, :]
    tl.store(output + rows[:, None] * INPUTS + dims[None, :], weights.to(output.dtype.element_ty), mask=is_real)


@triton.jit
def _weights(
    codes,
    scales,
    offsets,
    rows,
    step,
    ENCODING: tl.constexpr,
    ZERO: tl.constexpr,
    RUN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
):
    """A tile of a matrix as floats, [output, input]."""
    is_row = rows < OUTPUTS
    if ENCODING == "int4" or ENCODING == "fp4":
        pairs = _load_tile(codes, rows, is_row, step, OUTPUT_STRIDE, 1, INPUTS // 2, TILE_INPUTS // 2)
        stored = tl.interleave(pairs & 15, pairs >> 4)
    else:
        stored = _load_tile(codes, rows, is_row, step, OUTPUT_STRIDE, INPUT_STRIDE, INPUTS, TILE_INPUTS)

    if ENCODING == "float":
        weights = stored
    else:
        # A small float's bits, moved to their places in a float16, are its value times a power of two. That needs
        # no FP8 type, which GPUs before Ada lack.
        bits = stored.to(tl.int32)
        if ENCODING == "fp8":
            values = _as_half((bits & 128) << 8 | (bits & 127) << 7) * 256.0
        elif ENCODING == "fp4":
            values = _as_half((bits & 8) << 12 | (bits & 7) << 9) * 16384.0
        else:
            values = (bits - ZERO).to(tl.float32)
        runs = tl.reshape(values, [TILE_OUTPUTS, TILE_INPUTS // RUN, RUN])
        factors = _load_tile(scales, rows, is_row, step, INPUTS // RUN, 1, INPUTS // RUN, TILE_INPUTS // RUN)
        runs *= factors.to(tl.float32)[:, :, None]
        if offsets is not None:
            terms = _load_tile(offsets, rows, is_row, step, INPUTS // RUN, 1, INPUTS // RUN, TILE_INPUTS // RUN)
            runs += terms.to(tl.float32)[:, :, None]
        weights = tl.reshape(runs, [TILE_OUTPUTS, TILE_INPUTS])
    return weights


@triton.jit
def _load_tile(
    source,
    rows,
    is_row,
    step,
    ROW_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
):
    columns = step * TILE_WIDTH + tl.arange(0, TILE_WIDTH)
    places = rows[:, None] * ROW_STRIDE + columns[None, :] * COLUMN_STRIDE
    return tl.load(source + places, mask=is_row[:, None] & (columns < WIDTH)[None, :], other=0)


@triton.jit
def _as_half(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
