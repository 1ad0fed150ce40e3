"""The small layers between matrix products, as one Triton kernel each. All compute in float32.

They read their inputs where they lie, since those are often slices of a joined projection's output.
"""

# mypy: disable-error-code="import-not-found, import-untyped, no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from raysponse.backend.paged.attention import LARGEST_CODE, codes_and_scales

_CHUNK = 1024


def rms_norm(states: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    return _launch_norm(states, None, None, 0.0, weight, epsilon, offset)


def add_rms_norm(
    residual: Tensor, branch: Tensor, factor: float, weight: Tensor, epsilon: float, offset: float
) -> tuple[Tensor, Tensor]:
    """`residual + factor * branch`, and its norm."""
    sums = residual.new_empty(residual.shape)
    return sums, _launch_norm(residual, branch.contiguous(), sums, factor, weight, epsilon, offset)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    output = gate.new_empty(gate.shape)
    size = gate.shape[-1]
    gates = _with_dense_rows(gate.reshape(-1, size))
    ups = _with_dense_rows(up.reshape(-1, size))
    _swiglu[len(gates), triton.cdiv(size, _CHUNK)](output, gates, ups, gates.stride(0), ups.stride(0), size, _CHUNK)
    return output


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`query` and `key` are [1, head, token, size], and `cos` and `sin` [1, token, size]."""
    _, heads, tokens, size = query.shape
    kv_heads = key.shape[1]
    query = _with_dense_rows(query[0].transpose(0, 1))
    key = _with_dense_rows(key[0].transpose(0, 1))
    new_query = query.new_empty(query.shape)
    new_key = key.new_empty(key.shape)
    _rotate[tokens, heads + kv_heads](
        new_query,
        new_key,
        query,
        key,
        cos.contiguous(),
        sin.contiguous(),
        *query.stride()[:2],
        *key.stride()[:2],
        heads,
        kv_heads,
        size,
        triton.next_power_of_2(size),
        num_warps=1,
    )
    return new_query.transpose(0, 1)[None], new_key.transpose(0, 1)[None]


def store(cache: Tensor, slots: Tensor, key: Tensor, value: Tensor) -> None:
    tokens, kv_heads, size = key.shape
    key = _with_dense_rows(key)
    value = _with_dense_rows(value)
    keys, values = cache
    key_scales = None
    value_scales = None
    if cache.dtype == torch.int8:
        keys, key_scales = codes_and_scales(keys, kv_heads, size)
        values, value_scales = codes_and_scales(values, kv_heads, size)
    _store[tokens, kv_heads](
        keys,
        values,
        key_scales,
        value_scales,
        slots.contiguous(),
        key,
        value,
        *key.stride()[:2],
        *value.stride()[:2],
        SLOT_STRIDE=keys.stride(0),
        SIZE=size,
        PADDED=triton.next_power_of_2(size),
        LARGEST_CODE=LARGEST_CODE,
        num_warps=1,
    )


def _launch_norm(
    states: Tensor,
    branch: Tensor | None,
    sums: Tensor | None,
    factor: float,
    weight: Tensor,
    epsilon: float,
    offset: float,
) -> Tensor:
    output = states.new_empty(states.shape)
    size = states.shape[-1]
    rows = _with_dense_rows(states.flatten(0, -3) if states.ndim > 2 else states.reshape(1, -1, size))
    outer, inner, _ = rows.shape
    padded = triton.next_power_of_2(size)
    _rms_norm[(outer * inner,)](
        output,
        sums,
        rows,
        branch,
        weight,
        float(factor),
        epsilon,
        offset,
        inner,
        *rows.stride()[:2],
        SIZE=size,
        PADDED=padded,
        num_warps=min(max(padded // 512, 1), 16),
    )
    return output


def _with_dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


@triton.jit(do_not_specialize=["inner"])
def _rms_norm(
    output,
    sums,
    states,
    branch,
    weight,
    factor,
    epsilon,
    offset,
    inner,
    outer_stride,
    inner_stride,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
):
    index = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, PADDED)
    places = index * SIZE + dims
    start = index // inner * outer_stride + index % inner * inner_stride
    row = tl.load(states + start + dims, mask=dims < SIZE, other=0.0).to(tl.float32)
    if branch is not None:
        row += factor * tl.load(branch + places, mask=dims < SIZE, other=0.0).to(tl.float32)
        rounded = row.to(sums.dtype.element_ty)
        tl.store(sums + places, rounded, mask=dims < SIZE)
        row = rounded.to(tl.float32)
    gain = tl.load(weight + dims, mask=dims < SIZE, other=0.0).to(tl.float32) + offset
    normed = row * tl.rsqrt(tl.sum(row * row, 0) / SIZE + epsilon) * gain
    tl.store(output + places, normed.to(output.dtype.element_ty), mask=dims < SIZE)


@triton.jit
def _swiglu(output, gates, ups, gate_stride, up_stride, SIZE: tl.constexpr, CHUNK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    dims = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    gate = tl.load(gates + row * gate_stride + dims, mask=dims < SIZE, other=0.0).to(tl.float32)
    up = tl.load(ups + row * up_stride + dims, mask=dims < SIZE, other=0.0).to(tl.float32)
    tl.store(output + row * SIZE + dims, (gate * tl.sigmoid(gate) * up).to(output.dtype.element_ty), mask=dims < SIZE)


@triton.jit
def _rotate(
    new_query,
    new_key,
    query,
    key,
    cos,
    sin,
    query_token_stride,
    query_head_stride,
    key_token_stride,
    key_head_stride,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1).to(tl.int64)
    if head < HEADS:
        query_head = query + token * query_token_stride + head * query_head_stride
        _rotate_head(new_query + (token * HEADS + head) * SIZE, query_head, cos, sin, token, SIZE, PADDED)
    else:
        key_head = key + token * key_token_stride + (head - HEADS) * key_head_stride
        _rotate_head(new_key + (token * KV_HEADS + head - HEADS) * SIZE, key_head, cos, sin, token, SIZE, PADDED)


@triton.jit
def _rotate_head(output, states, cos, sin, token, SIZE: tl.constexpr, PADDED: tl.constexpr):
    dims = tl.arange(0, PADDED)
    is_real = dims < SIZE
    own = tl.load(states + dims, mask=is_real, other=0.0).to(tl.float32)
    partner = tl.load(states + (dims + SIZE // 2) % SIZE, mask=is_real, other=0.0).to(tl.float32)
    cosine = tl.load(cos + token * SIZE + dims, mask=is_real, other=0.0).to(tl.float32)
    sine = tl.load(sin + token * SIZE + dims, mask=is_real, other=0.0).to(tl.float32)
    rotated = own * cosine + tl.where(dims < SIZE // 2, -partner, partner) * sine
    tl.store(output + dims, rotated.to(output.dtype.element_ty), mask=is_real)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _store(
    keys,
    values,
    key_scales,
    value_scales,
    slots,
    key,
    value,
    key_token_stride,
    key_head_stride,
    value_token_stride,
    value_head_stride,
    SLOT_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    LARGEST_CODE: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    key_head = key + token * key_token_stride + head * key_head_stride
    value_head = value + token * value_token_stride + head * value_head_stride
    _store_head(keys, key_scales, key_head, slot, head, SLOT_STRIDE, SIZE, PADDED, LARGEST_CODE)
    _store_head(values, value_scales, value_head, slot, head, SLOT_STRIDE, SIZE, PADDED, LARGEST_CODE)


@triton.jit
def _store_head(
    cache,
    scales,
    source,
    slot,
    head,
    SLOT_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    LARGEST_CODE: tl.constexpr,
):
    dims = tl.arange(0, PADDED)
    states = tl.load(source + dims, mask=dims < SIZE, other=0.0)
    if scales is not None:
        floats = states.to(tl.float32)
        step = tl.max(tl.abs(floats), 0) / LARGEST_CODE
        tl.store(scales + slot * (SLOT_STRIDE // 4) + head, step)
        states = tl.floor(floats / tl.maximum(step, 1e-30) + 0.5).to(tl.int8)
    tl.store(cache + slot * SLOT_STRIDE + head * SIZE + dims, states, mask=dims < SIZE)
