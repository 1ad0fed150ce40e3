"""The gated delta rule and Mamba-2's scan as one Triton kernel, which reads and writes each state once, in place."""

# mypy: disable-error-code="import-not-found, import-untyped, no-untyped-def, untyped-decorator"

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from raysponse.backend.paged.recurrent import NORM_EPSILON
from raysponse.backend.paged.step import StateGroup

_TILE_VALUES = 32  # With all of a head's keys, they stay in registers from a span's first token to its last.


def recur(
    states: Tensor,
    groups: Sequence[StateGroup],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    rate: Tensor | None,
) -> Tensor:
    """A `Recur`."""
    _, heads, key_size, value_size = states.shape
    output = value.new_empty(value.shape)
    inputs = [None if each is None else each.contiguous() for each in (query, key, value, log_decay, rate)]
    for rows, slots in groups:
        _recur[len(slots), heads, triton.cdiv(value_size, _TILE_VALUES)](
            output,
            states,
            rows.contiguous(),
            slots.contiguous(),
            *inputs,
            rows.shape[1],
            HEADS=heads,
            KEY_HEADS=key.shape[1],
            KEY_SIZE=key_size,
            VALUE_SIZE=value_size,
            KEY_STRIDE=states.stride(2),
            VALUE_STRIDE=states.stride(3),
            TILE_KEYS=triton.next_power_of_2(key_size),
            TILE_VALUES=_TILE_VALUES,
            QUERY_SCALE=key_size**-0.5,
            EPSILON=NORM_EPSILON,
        )
    return output


@triton.jit(do_not_specialize=["length"], do_not_specialize_on_alignment=["rows", "slots"])
def _recur(
    output,
    states,
    rows,
    slots,
    queries,
    keys,
    values,
    log_decays,
    rates,
    length,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_VALUES: tl.constexpr,
    QUERY_SCALE: tl.constexpr,
    EPSILON: tl.constexpr,
):
    sequence = tl.program_id(0)
    head = tl.program_id(1)
    key_dims = tl.arange(0, TILE_KEYS)
    value_dims = tl.program_id(2) * TILE_VALUES + tl.arange(0, TILE_VALUES)
    is_key = key_dims < KEY_SIZE
    is_value = value_dims < VALUE_SIZE
    first_row = tl.load(rows + sequence * length).to(tl.int64)
    slot = tl.load(slots + sequence).to(tl.int64)
    places = (slot * HEADS + head) * (KEY_SIZE * VALUE_SIZE)
    places += key_dims[:, None] * KEY_STRIDE + value_dims[None, :] * VALUE_STRIDE
    is_real = is_key[:, None] & is_value[None, :]
    state = tl.load(states + places, mask=is_real, other=0.0)

    for token in range(length):
        row = first_row + token
        own = row * HEADS + head
        shared = (row * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_SIZE + key_dims
        query = tl.load(queries + shared, mask=is_key, other=0.0).to(tl.float32)
        key = tl.load(keys + shared, mask=is_key, other=0.0).to(tl.float32)
        value = tl.load(values + own * VALUE_SIZE + value_dims, mask=is_value, other=0.0).to(tl.float32)
        state *= tl.exp(tl.load(log_decays + own).to(tl.float32))
        if rates is not None:
            query *= tl.rsqrt(tl.sum(query * query, 0) + EPSILON) * QUERY_SCALE
            key *= tl.rsqrt(tl.sum(key * key, 0) + EPSILON)
            value = (value - tl.sum(state * key[:, None], 0)) * tl.load(rates + own).to(tl.float32)
        state += key[:, None] * value[None, :]
        answer = tl.sum(state * query[:, None], 0)
        tl.store(output + own * VALUE_SIZE + value_dims, answer.to(output.dtype.element_ty), mask=is_value)
    tl.store(states + places, state, mask=is_real)
