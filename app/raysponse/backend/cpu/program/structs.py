"""The structs of native/program.h, which says what their fields mean. A pointer is an address, or None."""

from ctypes import Structure, c_bool, c_float, c_int, c_size_t, c_uint, c_void_p
from enum import IntEnum
from typing import Any

GROUP = 256
PLANES = 4
MAX_HEAD_SIZE = 512
MAX_PRODUCTS = 4
MAX_EXPERTS = 1024

Format = IntEnum("Format", "BFLOAT16 FLOAT16 FLOAT32 INT16 INT8 CODES4 CODES5 CODES6 CODES8 FP4", start=0)
WEIGHT_BITS = dict(zip(Format, (16, 16, 32, 16, 8, 4, 5, 6, 8, 4), strict=True))
Activation = IntEnum("Activation", "SILU GELU_TANH SIGMOID CLAMPED_SILU", start=0)
Layout = IntEnum("Layout", "ROWS ROWS_TO_SLOTS SLOTS", start=0)
Kind = IntEnum(
    "Kind", "EMBED ROTATE NORM LINEAR GATE CACHE ATTEND ROUTE COMBINE CONVOLVE DELTA_RULE KEEP_OUTPUTS", start=0
)


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, c_type) for c_type, names in groups for name in names.split()]


class Matrix(Structure):
    _fields_ = _fields(
        (c_void_p, "weights scales fine bias"),
        (c_int, "inputs outputs format group"),
        (c_float, "factor"),
        (c_bool, "has_offsets"),
    )


class Columns(Structure):
    _fields_ = _fields((c_void_p, "values"), (c_int, "stride count"))

    def part(self, first: int, count: int) -> "Columns":
        return Columns(self.values + 4 * first, self.stride, count)


class Embed(Structure):
    _fields_ = _fields((c_void_p, "table"), (Columns, "output"), (c_float, "scale"), (c_bool, "takes_media"))


class Rotate(Structure):
    _fields_ = _fields((c_void_p, "frequencies"), (Columns, "output"), (c_float, "scale"))


class Norm(Structure):
    _fields_ = _fields(
        (Columns, "input addend output"), (c_void_p, "weights"), (c_int, "size"), (c_float, "epsilon scale")
    )


class Product(Structure):
    _fields_ = _fields((c_void_p, "matrix gate"), (Columns, "output"))


class Linear(Structure):
    _fields_ = _fields(
        (Columns, "input"),
        (c_void_p, "norm"),
        (c_float, "epsilon"),
        (c_int, "product_count"),
        (Product * MAX_PRODUCTS, "products"),
        (c_uint, "formats"),
        (c_int, "layout activation"),
        (c_float, "alpha limit scale cap"),
        (c_bool, "adds"),
    )


class Gate(Structure):
    _fields_ = _fields((Columns, "gates values output"), (c_int, "activation"), (c_bool, "adds"))


class Attention(Structure):
    _fields_ = _fields(
        (Columns, "queries keys values output rotations"),
        (c_void_p, "query_norm key_norm value_norm sinks"),
        (c_size_t, "cache_offset"),
        (c_int, "heads kv_heads head_size window"),
        (c_float, "epsilon scale position_beta"),
        (c_int, "position_period"),
        (c_bool, "has_gates"),
    )


class Routing(Structure):
    _fields_ = _fields(
        (Columns, "scores results output"),
        (c_void_p, "expert_scales"),
        (c_int, "choices"),
        (c_float, "scale"),
        (c_bool, "renormalizes adds"),
    )


class Convolution(Structure):
    _fields_ = _fields((Columns, "values"), (c_void_p, "weights"), (c_size_t, "state_offset"), (c_int, "width"))


class DeltaRule(Structure):
    _fields_ = _fields(
        (Columns, "queries keys values betas decays output"),
        (c_void_p, "decay_rates decay_biases"),
        (c_size_t, "state_offset"),
        (c_int, "key_heads heads key_size value_size"),
    )


class KeepOutputs(Structure):
    _fields_ = _fields((c_void_p, "buffers"), (c_int, "count"))


class Operation(Structure):
    _fields_ = _fields((c_int, "kind"), (c_void_p, "arguments"))


class Program(Structure):
    _fields_ = _fields((c_void_p, "operations"), (c_int, "count"))


class Sizes(Structure):
    _fields_ = _fields(
        (c_int, "rows slots inputs heads vocabulary block_count state_count"),
        (c_size_t, "block_stride state_stride"),
        (c_bool, "has_fixed_cache"),
    )
