"""Packs matrices into the formats that native/program.h describes, a few outputs at a time."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import torch
from torch.nn.functional import pad
from transformers import PreTrainedModel

from raysponse.backend.cpu.program.arena import Arena, padded
from raysponse.backend.cpu.program.panels import Panels, bfloat16_panels, four_bit_panels, int16_panels
from raysponse.backend.cpu.program.processor import InstructionSet
from raysponse.backend.cpu.program.structs import GROUP, PLANES, Format, Matrix
from raysponse.backend.weights.checkpoint import Checkpoint
from raysponse.backend.weights.experts import ExpertLayout
from raysponse.backend.weights.matrix import BLOCK, Quantized, Rows, StoredMatrix, as_floats
from raysponse.backend.weights.modules import matrix_modules
from raysponse.backend.weights.parallel import map_chunks
from raysponse.backend.weights.rounding import TINY, round_to
from raysponse.core.engine_options import EngineOptions
from raysponse.core.errors import StartupError

HEAD_BITS = 6  # The least for the embedding and the head, which suffer most from rounding.
LARGEST_SCALE_EXPONENT = 14

FLOAT_FORMATS = {torch.float16: Format.FLOAT16, torch.float32: Format.FLOAT32}
CODE_FORMATS = {4: Format.CODES4, 5: Format.CODES5, 6: Format.CODES6, 8: Format.CODES8}
FORMAT_NAMES = {Format.CODES4: "int4", Format.CODES5: "int5", Format.CODES6: "int6", Format.CODES8: "int8"}


class Packer:
    """Chooses each matrix's format, and owns the memory. Whoever packs the same matrix again shares the first copy."""

    def __init__(
        self, instruction_set: InstructionSet, options: EngineOptions, original: "Packer | None" = None
    ) -> None:
        """A draft copy names its `original`, and shares that one's tables and exact matrices."""
        self.instruction_set = instruction_set
        self.arena = Arena()
        self.rounded_bits: set[int] = set()  # What `quantize` has really rounded weights to.
        self._original = original
        self._bits = {None: None, "int8": 8, "int4": 4}[options.quantize]
        self._head_bits = self._bits if original else self._bits and max(self._bits, HEAD_BITS)
        self._wants_bfloat16 = options.dtype == "bfloat16"
        self._packed: dict[StoredMatrix, Matrix] = {}
        self._multiplied: set[StoredMatrix] = set()

    @property
    def weight_counts(self) -> Counter[Format]:
        """Of the matrices that are multiplied. A table may be larger than all of those, and is hardly read."""
        counts: Counter[Format] = Counter()
        for stored in self._multiplied:
            counts[Format(self._packed[stored].format)] += stored.outputs * stored.inputs
        return counts

    @property
    def commonest_format(self) -> Format:
        return self.weight_counts.most_common(1)[0][0]

    @property
    def description(self) -> str:
        """How most weights are held, as a phrase for the log."""
        return f"{FORMAT_NAMES.get(self.commonest_format, self.commonest_format.name.lower())} weights"

    def pack(self, stored: StoredMatrix, bias: torch.Tensor | None = None, *, is_head: bool = False) -> Matrix:
        bits = self._head_bits if is_head else self._bits
        matrix = self._pack_once(stored, bias, lambda rows: self._panels(rows, bits))
        self._multiplied.add(stored)
        return matrix

    def pack_table(self, stored: StoredMatrix) -> Matrix:
        """For looking rows up."""
        if self._original:
            return self._original.pack_table(stored)
        return self._pack_once(stored, None, lambda rows: self._panels(rows, self._head_bits))

    def pack_exactly(self, stored: StoredMatrix, bias: torch.Tensor | None = None) -> Matrix:
        """For a small matrix whose results must not be rounded, such as a router."""
        if self._original:
            return self._original.pack_exactly(stored, bias)
        return self._pack_once(stored, bias, lambda rows: self._float_panels(_padded(as_floats(rows))))

    def estimate_bytes(self, model: PreTrainedModel, checkpoint: Checkpoint) -> int:
        """About what all of a model's matrices would take, judged from the first outputs of each."""
        counts: dict[StoredMatrix, int] = {}
        heads = set()
        for name, module in matrix_modules(model).items():
            layout = ExpertLayout.of(module)
            if layout:
                counts |= {matrix: layout.count for matrix in checkpoint.expert(name, 0) if matrix}
                continue
            stored = checkpoint.matrix(f"{name}.weight")
            is_table = isinstance(module, torch.nn.Embedding)
            if is_table or module is model.get_output_embeddings():
                heads.add(stored)
            if not (is_table and self._original):
                counts[stored] = 1
        total = 0
        for stored, count in counts.items():
            bits = self._head_bits if stored in heads else self._bits
            panels = self._panels(stored.read(0, min(BLOCK, stored.outputs)), bits)
            scale_bytes = 0 if panels.scales is None else 2 * panels.scales.numel()
            fine_bytes = 0 if panels.fine is None else panels.fine.numel()
            total += (panels.planes.nbytes + scale_bytes + fine_bytes) * count * padded(stored.outputs) // BLOCK
        return total

    def _pack_once(self, stored: StoredMatrix, bias: torch.Tensor | None, lay_out: Callable[[Rows], Panels]) -> Matrix:
        if stored not in self._packed:
            self._packed[stored] = self._write(stored, lay_out)
        matrix = Matrix.from_buffer_copy(self._packed[stored])
        if bias is not None:
            matrix.bias = self.arena.keep_floats(bias)
        return matrix

    def _write(self, stored: StoredMatrix, lay_out: Callable[[Rows], Panels]) -> Matrix:
        side = self.instruction_set.side
        first = lay_out(_checked(stored.read(0, min(BLOCK, stored.outputs))))
        matrix = Matrix(inputs=padded(stored.inputs), outputs=padded(stored.outputs), format=first.format)
        panel_count = matrix.outputs // side
        shape = (len(first.planes), panel_count, *first.planes.shape[2:])
        planes = self.arena.reserve(math.prod(shape) * first.planes.itemsize).view(first.planes.dtype).view(shape)
        # Allocated whole, since pieces among the chunks' temporaries would keep the heap from shrinking.
        scales = None if first.scales is None else first.scales.new_empty(matrix.outputs, *first.scales.shape[1:])
        fine = None if first.fine is None else first.fine.new_empty(matrix.outputs, *first.fine.shape[1:])

        def write_chunk(start: int, rows: Rows) -> None:
            chunk = lay_out(_checked(rows))
            planes[:, start // side :][:, : chunk.planes.shape[1]] = chunk.planes
            for whole, own in ((scales, chunk.scales), (fine, chunk.fine)):
                if whole is not None and own is not None:
                    whole[start:][: len(own)] = own

        map_chunks(write_chunk, stored, BLOCK)
        matrix.weights = planes.data_ptr()
        matrix.group = first.group
        matrix.factor = 1
        if scales is not None:
            matrix.factor = 2.0 ** (math.frexp(max(TINY, scales.abs().max().item()))[1] - LARGEST_SCALE_EXPONENT)
            matrix.has_offsets = scales.shape[2] == 2
            matrix.scales = self.arena.keep(self._by_panel(scales.div_(matrix.factor).half()))
        if fine is not None:
            matrix.fine = self.arena.keep(self._by_panel(fine))
        return matrix

    def _by_panel(self, factors: torch.Tensor) -> torch.Tensor:
        return torch.unflatten(factors, 0, (-1, self.instruction_set.side)).permute(0, 2, 3, 1)

    def _panels(self, rows: Rows, bits: int | None) -> Panels:
        if isinstance(rows, Quantized) and rows.bits <= (bits or 8) and _has_kernel(rows):
            return self._quantized_panels(_padded_codes(rows))
        if bits:
            self.rounded_bits.add(bits)
            floats = _padded(as_floats(rows))
            if bits == 4:
                return four_bit_panels(floats, self.instruction_set.side)
            return self._quantized_panels(round_to(bits, floats))
        floats = _padded(rows.floats().bfloat16() if isinstance(rows, Quantized) else rows)
        if self._wants_bfloat16:
            return self._float_panels(floats.bfloat16())
        if floats.dtype == torch.bfloat16 and self.instruction_set.name == "avx2":  # It is faster at integers.
            return int16_panels(floats, self.instruction_set.side)
        return self._float_panels(floats)

    def _float_panels(self, weights: torch.Tensor) -> Panels:
        side = self.instruction_set.side
        if weights.dtype == torch.bfloat16:
            return bfloat16_panels(weights, side)
        return Panels(FLOAT_FORMATS[weights.dtype], torch.unflatten(weights, 0, (-1, side)).mT[None])

    def _fixed_planes(self, pairs: torch.Tensor) -> torch.Tensor:
        side = self.instruction_set.side
        return pairs.view(len(pairs) // side, side, -1, PLANES, side // PLANES // 2).permute(3, 0, 2, 4, 1)

    def _quantized_panels(self, rows: Quantized) -> Panels:
        codes = rows.codes.contiguous()
        if rows.bits == 8 and not self.instruction_set.multiplies_bytes:
            group = math.gcd(rows.group, GROUP)
            scales = rows.scales.repeat_interleave(rows.group // group, 1)[:, : math.ceil(codes.shape[1] / group)]
            return Panels(Format.INT8, self._fixed_planes((codes ^ 128).view(torch.int16)), group, scales[..., None])
        quads = codes.view(torch.int32).view(len(codes), -1, BLOCK // 4).permute(2, 0, 1).contiguous()
        planes = _bit_planes(quads, rows.bits).unflatten(1, (-1, self.instruction_set.side)).mT
        factors = [rows.scales / 2 if rows.is_fp4 else rows.scales]  # The kernels double FP4's values.
        if rows.offsets is not None:
            factors.append(rows.offsets)
        weight_format = Format.FP4 if rows.is_fp4 else CODE_FORMATS[rows.bits]
        return Panels(weight_format, planes, rows.group, torch.stack(factors, dim=2), _fine_pairs(rows))


def _has_kernel(rows: Quantized) -> bool:
    inputs = rows.codes.shape[1]
    if rows.bits not in CODE_FORMATS or rows.is_fp8 or rows.group % BLOCK:
        return False
    if rows.bits == 8:
        return rows.offsets is None and rows.fine_scales is None
    if rows.bits == 6:
        return rows.offsets is None and rows.fine_scales is not None and rows.fine_scales.shape[1] * 16 == inputs
    if rows.fine_scales is None:
        return rows.fine_offsets is None
    return rows.fine_offsets is not None and rows.fine_scales.shape[1] * BLOCK == inputs


def _bit_planes(quads: torch.Tensor, bits: int) -> torch.Tensor:
    """The planes of native/products/codes.h, from [quad, output, block] with four codes in each int32."""
    if bits == 8:
        return quads
    planes = list(quads[:4] & 0x0F0F0F0F | (quads[4:] & 0x0F0F0F0F) << 4)
    top_bits = bits - 4
    for own_quads in quads.chunk(top_bits) if top_bits else ():
        plane = torch.zeros_like(quads[0])
        for index, tops in enumerate(own_quads >> 4 & 0x03030303):
            plane |= tops << top_bits * index
        planes.append(plane)
    return torch.stack(planes)


def _fine_pairs(rows: Quantized) -> torch.Tensor | None:
    if rows.fine_scales is None:
        return None
    if rows.fine_offsets is None:
        return torch.unflatten(rows.fine_scales, 1, (-1, 2))
    return torch.stack([rows.fine_scales, rows.fine_offsets], dim=2)


def _checked(rows: Rows) -> Rows:
    """A trial would miss a value in an embedding or an expert that its tokens don't use."""
    if isinstance(rows, Quantized) and rows.is_fp8:  # Some of its codes are NaN, and no kernel takes it as it is.
        rows = rows.floats().bfloat16()
    for floats in (rows.scales, rows.offsets) if isinstance(rows, Quantized) else (rows,):
        if floats is not None and not torch.stack(floats.aminmax()).isfinite().all():
            raise StartupError("The model's logits would be NaN or infinite, since its weights hold such values.")
    return rows


def _padded(weights: torch.Tensor) -> torch.Tensor:
    outputs, inputs = weights.shape
    return pad(weights, (0, -inputs % BLOCK, 0, -outputs % BLOCK)) if outputs % BLOCK or inputs % BLOCK else weights


def _padded_codes(rows: Quantized) -> Quantized:
    """Outputs that are added have a scale of zero, and inputs that are added only ever meet zeros."""
    margin = -len(rows.codes) % BLOCK
    factors = {name: value for name, value in vars(rows).items() if isinstance(value, torch.Tensor)}
    grown = {name: pad(value, (0, 0, 0, margin)) for name, value in factors.items() if margin}
    return replace(rows, **grown | {"codes": _padded(rows.codes)})  # type: ignore[arg-type]
