"""Writes a program for the kernels, one operation at a time, and adds up the memory that it needs."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import torch

from raysponse.backend.cpu.program import structs
from raysponse.backend.cpu.program.arena import Arena, padded
from raysponse.backend.cpu.program.processor import InstructionSet
from raysponse.backend.cpu.program.structs import Activation, Columns, Kind, Layout, Matrix

NO_COLUMNS = Columns()
CACHED_SCALE_SIZE = 2  # In 16-bit values.


class RmsNorm(NamedTuple):
    weights: torch.Tensor
    epsilon: float


class Gating(NamedTuple):
    """How a gate's result is activated."""

    activation: Activation = Activation.SILU
    alpha: float = 0
    limit: float = 0


class Product(NamedTuple):
    """A matrix and where its results go. Over slots, there is a matrix and a gate for each expert."""

    matrices: Sequence[Matrix]
    output: Columns
    gates: Sequence[Matrix] = ()


class ProgramBuilder:
    """native/program.h says what each operation computes."""

    def __init__(self, arena: Arena, instruction_set: InstructionSet, rows: int) -> None:
        self.sizes = structs.Sizes(rows=rows, slots=rows)
        self.pass_bytes = 0  # About how much one token reads of the weights.
        self._experts_chosen = 1
        self._arena = arena
        self._instruction_set = instruction_set
        self._operations: list[tuple[Kind, ctypes.Structure]] = []
        self._buffers: dict[tuple[str, int], Columns] = {}
        self._cached: list[structs.Attention] = []
        self._sharing: list[tuple[structs.Attention, structs.Attention]] = []

    def finish(self, has_fixed_cache: bool) -> int:
        """Lays out the cache, and returns the program's address."""
        self._lay_out_cache(has_fixed_cache)
        keep = self._arena.keep_structs
        operations = [structs.Operation(kind, keep(arguments)) for kind, arguments in self._operations]
        return keep(structs.Program(keep(*operations), len(operations)))

    def buffer(self, role: str, count: int, layout: Layout = Layout.ROWS) -> Columns:
        """Every layer gets the same buffer for a role and a width."""
        if (role, count) not in self._buffers:
            rows = self.sizes.rows if layout is Layout.ROWS else self.sizes.slots
            memory = self._arena.reserve(4 * rows * padded(count))
            self._buffers[role, count] = Columns(memory.data_ptr(), padded(count), count)
        return self._buffers[role, count]

    def floats(self, tensor: torch.Tensor | None) -> int | None:
        return None if tensor is None else self._arena.keep_floats(tensor)

    def embed(self, table: Matrix, output: Columns, scale: float, *, takes_media: bool = False) -> None:
        self.sizes.vocabulary = max(self.sizes.vocabulary, table.outputs)
        self._add(Kind.EMBED, structs.Embed(self._arena.keep_structs(table), output, scale, takes_media))

    def rotate(self, frequencies: torch.Tensor, scale: float, output: Columns) -> None:
        self._add(Kind.ROTATE, structs.Rotate(self.floats(frequencies), output, scale))

    def norm(
        self, input: Columns, norm: RmsNorm, output: Columns, addend: Columns = NO_COLUMNS, scale: float = 1
    ) -> None:
        weights = self.floats(norm.weights)
        self._add(Kind.NORM, structs.Norm(input, addend, output, weights, len(norm.weights), norm.epsilon, scale))

    def linear(
        self,
        input: Columns,
        products: Sequence[Product],
        norm: RmsNorm | None = None,
        gating: Gating = Gating(),  # noqa: B008
        layout: Layout = Layout.ROWS,
        *,
        scale: float = 1,
        cap: float = 0,
        adds: bool = False,
    ) -> None:
        linear = structs.Linear(input, layout=layout, scale=scale, cap=cap, adds=adds, **gating._asdict())
        if norm:
            linear.norm = self.floats(norm.weights)
            linear.epsilon = norm.epsilon
        linear.product_count = len(products)
        for index, product in enumerate(products):
            gates = self._arena.keep_structs(*product.gates) if product.gates else None
            linear.products[index] = structs.Product(self._arena.keep_structs(*product.matrices), gates, product.output)
            for matrix in (*product.matrices, *product.gates):
                share = 1 if layout is Layout.ROWS else self._experts_chosen / len(product.matrices)
                self.pass_bytes += int(share * _bytes_of(matrix))
                assert matrix.inputs == padded(input.count) and matrix.outputs == padded(product.output.count)
                linear.formats |= 1 << matrix.format
        self.sizes.inputs = max(self.sizes.inputs, padded(input.count))
        self._add(Kind.LINEAR, linear)

    def gate(
        self, gates: Columns, activation: Activation, values: Columns, output: Columns, *, adds: bool = False
    ) -> None:
        self._add(Kind.GATE, structs.Gate(gates, values, output, activation, adds))

    def cache(self, attention: structs.Attention) -> None:
        self._cached.append(attention)
        self._add(Kind.CACHE, attention)

    def attend(self, attention: structs.Attention, cached: structs.Attention) -> None:
        """`cached` is the attention whose keys and values it reads, which is most often itself."""
        self.sizes.heads = max(self.sizes.heads, attention.heads)
        self._sharing.append((attention, cached))
        self._add(Kind.ATTEND, attention)

    def route(self, routing: structs.Routing) -> None:
        padding = routing.scores.count * self._instruction_set.tile_rows
        self.sizes.slots = max(self.sizes.slots, self.sizes.rows * routing.choices + padding)
        self._experts_chosen = routing.choices
        self._add(Kind.ROUTE, routing)

    def combine(self, routing: structs.Routing) -> None:
        self._add(Kind.COMBINE, routing)

    def convolve(self, values: Columns, weights: torch.Tensor) -> None:
        """`weights` is [width, column]."""
        state = self._reserve_state((len(weights) - 1) * values.count)
        self._add(Kind.CONVOLVE, structs.Convolution(values, self.floats(weights), state, len(weights)))

    def delta_rule(self, rule: structs.DeltaRule) -> None:
        rule.state_offset = self._reserve_state(rule.heads * rule.key_size * rule.value_size)
        self._add(Kind.DELTA_RULE, rule)

    def keep_outputs(self, buffers: Sequence[Columns]) -> None:
        self._add(Kind.KEEP_OUTPUTS, structs.KeepOutputs(self._arena.keep_structs(*buffers), len(buffers)))

    def _add(self, kind: Kind, arguments: ctypes.Structure) -> None:
        self._operations.append((kind, arguments))

    def _reserve_state(self, floats: int) -> int:
        self.sizes.state_stride += floats
        return int(self.sizes.state_stride - floats)

    def _lay_out_cache(self, is_fixed: bool) -> None:
        self.sizes.has_fixed_cache = is_fixed
        head_stride = 0
        for attention in self._cached:
            head_stride = 2 * (attention.head_size + is_fixed * CACHED_SCALE_SIZE) * self._instruction_set.side
            attention.cache_offset = self.sizes.block_stride
            self.sizes.block_stride += attention.kv_heads * head_stride
        # With an odd number of heads, one head's blocks don't all fall in the same sets of the processor's cache.
        if sum(attention.kv_heads for attention in self._cached) % 2 == 0:
            self.sizes.block_stride += head_stride
        for attention, cached in self._sharing:
            attention.cache_offset = cached.cache_offset


def _bytes_of(matrix: Matrix) -> float:
    scale_bits = 16 * (1 + matrix.has_offsets) / matrix.group if matrix.scales else 0
    bits = structs.WEIGHT_BITS[matrix.format] + scale_bits + (0.5 if matrix.fine else 0)
    return float(matrix.inputs * matrix.outputs * bits / 8)
