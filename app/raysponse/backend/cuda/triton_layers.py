"""The small layers between matrix products, as one Triton kernel each. All compute in float32."""

import torch
import triton  # type: ignore[import-not-found]
import triton.language as tl  # type: ignore[import-not-found]
from torch import Tensor

_CHUNK = 1024


def rms_norm(states: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    states = states.contiguous()
    size = states.shape[-1]
    output = torch.empty_like(states)
    padded = triton.next_power_of_2(size)
    warps = min(max(padded // 512, 1), 16)
    _rms_norm[(states.numel() // size,)](output, states, weight, epsilon, offset, size, padded, num_warps=warps)
    return output


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    gate = gate.contiguous()
    up = up.contiguous()
    size = gate.shape[-1]
    output = torch.empty_like(gate)
    _swiglu[gate.numel() // size, triton.cdiv(size, _CHUNK)](output, gate, up, size, _CHUNK)
    return output


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`query` and `key` are [1, head, token, size], and `cos` and `sin` [1, token, size]."""
    _, heads, tokens, size = query.shape
    query, key = (states.transpose(1, 2).contiguous() for states in (query, key))  # As they usually lie already.
    new_query = torch.empty_like(query)
    new_key = torch.empty_like(key)
    kv_heads = key.shape[2]
    _rotate[tokens, heads + kv_heads](
        new_query,
        new_key,
        query,
        key,
        cos.contiguous(),
        sin.contiguous(),
        heads,
        kv_heads,
        size,
        triton.next_power_of_2(size),
        num_warps=1,
    )
    return new_query.transpose(1, 2), new_key.transpose(1, 2)


def store(cache: Tensor, slots: Tensor, key: Tensor, value: Tensor) -> None:
    size = key.shape[1] * key.shape[2]
    _store[len(slots), triton.cdiv(size, _CHUNK)](
        cache[0], cache[1], slots.contiguous(), key.contiguous(), value.contiguous(), size, _CHUNK
    )


@triton.jit  # type: ignore[untyped-decorator]
def _rms_norm(output, states, weight, epsilon, offset, SIZE: tl.constexpr, PADDED: tl.constexpr):  # type: ignore[no-untyped-def]
    dims = tl.arange(0, PADDED)
    places = tl.program_id(0).to(tl.int64) * SIZE + dims
    row = tl.load(states + places, mask=dims < SIZE, other=0.0).to(tl.float32)
    gain = tl.load(weight + dims, mask=dims < SIZE, other=0.0).to(tl.float32) + offset
    normed = row * tl.rsqrt(tl.sum(row * row, 0) / SIZE + epsilon) * gain
    tl.store(output + places, normed.to(output.dtype.element_ty), mask=dims < SIZE)


@triton.jit  # type: ignore[untyped-decorator]
def _swiglu(output, gates, ups, SIZE: tl.constexpr, CHUNK: tl.constexpr):  # type: ignore[no-untyped-def]
    dims = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    places = tl.program_id(0).to(tl.int64) * SIZE + dims
    gate = tl.load(gates + places, mask=dims < SIZE, other=0.0).to(tl.float32)
    up = tl.load(ups + places, mask=dims < SIZE, other=0.0).to(tl.float32)
    tl.store(output + places, (gate * tl.sigmoid(gate) * up).to(output.dtype.element_ty), mask=dims < SIZE)


@triton.jit  # type: ignore[untyped-decorator]
def _rotate(  # type: ignore[no-untyped-def]
    new_query,
    new_key,
    query,
    key,
    cos,
    sin,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    if head < HEADS:
        _rotate_head(new_query, query, (token * HEADS + head) * SIZE, cos, sin, token, SIZE, PADDED)
    else:
        _rotate_head(new_key, key, (token * KV_HEADS + head - HEADS) * SIZE, cos, sin, token, SIZE, PADDED)


@triton.jit  # type: ignore[untyped-decorator]
def _rotate_head(output, states, start, cos, sin, token, SIZE: tl.constexpr, PADDED: tl.constexpr):  # type: ignore[no-untyped-def]
    dims = tl.arange(0, PADDED)
    is_real = dims < SIZE
    own = tl.load(states + start + dims, mask=is_real, other=0.0).to(tl.float32)
    partner = tl.load(states + start + (dims + SIZE // 2) % SIZE, mask=is_real, other=0.0).to(tl.float32)
    cosine = tl.load(cos + token * SIZE + dims, mask=is_real, other=0.0).to(tl.float32)
    sine = tl.load(sin + token * SIZE + dims, mask=is_real, other=0.0).to(tl.float32)
    rotated = own * cosine + tl.where(dims < SIZE // 2, -partner, partner) * sine
    tl.store(output + start + dims, rotated.to(output.dtype.element_ty), mask=is_real)


@triton.jit  # type: ignore[untyped-decorator]
def _store(keys, values, slots, key, value, SIZE: tl.constexpr, CHUNK: tl.constexpr):  # type: ignore[no-untyped-def]
    token = tl.program_id(0).to(tl.int64)
    dims = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    source = token * SIZE + dims
    target = tl.load(slots + token).to(tl.int64) * SIZE + dims
    tl.store(keys + target, tl.load(key + source, mask=dims < SIZE), mask=dims < SIZE)
    tl.store(values + target, tl.load(value + source, mask=dims < SIZE), mask=dims < SIZE)
