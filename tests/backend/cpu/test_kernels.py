"""Each format's product and lookup, against the same sums in torch."""

from dataclasses import replace

import pytest
import torch

from raysponse.backend.cpu.kernels import Kernels
from raysponse.backend.cpu.program.packing import Packer
from raysponse.backend.cpu.program.processor import best_instruction_set
from raysponse.backend.weights.matrix import BLOCK, Quantized, StoredMatrix, as_floats
from raysponse.core.engine_options import EngineOptions

OUTPUTS = 75
INPUTS = 608  # Its last group is short.


def quantized(bits, group, has_offsets=False, fine_group=None, is_fp4=False):
    def factors():
        return (torch.randn(OUTPUTS, -(-INPUTS // group)) / 100).half().float()

    def fine():
        return torch.randint(-128, 128, (OUTPUTS, INPUTS // fine_group), dtype=torch.int8) if fine_group else None

    codes = torch.randint(1 << bits, (OUTPUTS, INPUTS), dtype=torch.uint8)
    offsets = (factors(), fine()) if has_offsets else (None, None)
    return Quantized(codes, bits, group, factors(), offsets[0], fine(), offsets[1], is_fp4)


FORMATS = {
    "bfloat16": lambda: torch.randn(OUTPUTS, INPUTS - 3).bfloat16(),
    "float16": lambda: torch.randn(OUTPUTS, INPUTS - 3).half(),
    "float32": lambda: torch.randn(OUTPUTS, INPUTS - 3),
    "Q4_0": lambda: quantized(4, 32),
    "AWQ": lambda: quantized(4, 128, has_offsets=True),
    "Q4_K": lambda: quantized(4, 256, has_offsets=True, fine_group=32),
    "Q4_K with its heads reordered": lambda: quantized(4, 128, has_offsets=True, fine_group=32),
    "Q6_K with its heads reordered": lambda: quantized(6, 128, fine_group=16),
    "MXFP4": lambda: quantized(4, 32, is_fp4=True),
    "Q5_0": lambda: quantized(5, 32),
    "Q5_K": lambda: quantized(5, 256, has_offsets=True, fine_group=32),
    "Q6_K": lambda: quantized(6, 256, fine_group=16),
    "Q8_0": lambda: quantized(8, 32),
    "8 bits by output": lambda: quantized(8, INPUTS),
}


def stored(rows):
    if isinstance(rows, Quantized):
        return StoredMatrix(*rows.codes.shape, lambda start, end: rows.select(slice(start, end)))
    return StoredMatrix.of(rows)


def exact_inputs(count, width):
    """Small integers with a 127 in every block, which survive rounding to bytes and to bfloat16."""
    inputs = torch.randint(-127, 128, (count, width)).float()
    inputs[:, ::BLOCK] = 127
    return inputs


@pytest.fixture
def packer(instruction_set, monkeypatch):
    monkeypatch.setattr("raysponse.backend.weights.matrix.CHUNK_WEIGHTS", 1)
    torch.manual_seed(0)
    return Packer(best_instruction_set(), EngineOptions())


@pytest.mark.parametrize("name", FORMATS)
def test_products_and_rows_are_those_of_the_decoded_matrix_whatever_the_batch(packer, name):
    rows = FORMATS[name]()
    weights = as_floats(rows)
    bias = torch.randn(OUTPUTS)
    matrix = packer.pack(stored(rows), bias)
    kernels = Kernels(packer.instruction_set, threads=3)
    inputs = exact_inputs(500, weights.shape[1])

    products = kernels.linear(matrix, inputs)
    expected = inputs @ weights.T + bias
    torch.testing.assert_close(products[:, :OUTPUTS], expected, rtol=0, atol=3e-3 * expected.std().item())
    for count in (1, 2, 7, 13):
        assert torch.equal(kernels.linear(matrix, inputs[-count:]), products[-count:])
    embedded = kernels.embed(matrix, torch.arange(OUTPUTS))[:, : weights.shape[1]]
    torch.testing.assert_close(embedded, weights, rtol=0, atol=5e-4 * weights.std().item())


@pytest.mark.parametrize("name", [name for name in FORMATS if "float" not in name])
@pytest.mark.parametrize("sign", [1, -1])
def test_sums_do_not_overflow_at_the_extremes(packer, name, sign):
    rows = FORMATS[name]()
    extremes = [7, 15] if rows.is_fp4 else [0, (1 << rows.bits) - 1]
    codes = torch.tensor(extremes, dtype=torch.uint8)[torch.arange(OUTPUTS) % 2, None].expand(-1, INPUTS)
    rows = replace(rows, codes=codes)
    inputs = torch.full((2, INPUTS), 127.0 * sign)
    products = Kernels(packer.instruction_set, threads=1).linear(packer.pack(stored(rows)), inputs)
    expected = inputs @ rows.floats().T
    torch.testing.assert_close(products[:, :OUTPUTS], expected, rtol=0, atol=1e-3 * expected.std().item())


def test_a_format_that_has_no_kernel_is_expanded(packer):
    rows = quantized(8, 128, has_offsets=True)
    embedded = Kernels(packer.instruction_set, threads=1).embed(packer.pack(stored(rows)), torch.arange(OUTPUTS))
    torch.testing.assert_close(embedded, rows.floats(), rtol=2**-8, atol=1e-3)


@pytest.mark.parametrize(
    ("quantize", "is_head", "error"), [("int8", False, 0.008), ("int4", True, 0.02), ("int4", False, 0.08)]
)
def test_rounding_at_load_loses_what_its_bits_must(packer, quantize, is_head, error):
    weights = torch.randn(OUTPUTS, INPUTS)
    rounding = Packer(packer.instruction_set, EngineOptions(quantize=quantize))
    matrix = rounding.pack(StoredMatrix.of(weights), is_head=is_head)
    embedded = Kernels(packer.instruction_set, threads=1).embed(matrix, torch.arange(OUTPUTS))
    assert error / 2 < (embedded - weights).std() < error


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_several_threads_pack_what_one_does(packer, monkeypatch, quantize):
    weights = FORMATS["bfloat16"]()

    def packed_by(threads):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        own = Packer(packer.instruction_set, EngineOptions(quantize=quantize))
        return Kernels(packer.instruction_set, threads=1).embed(own.pack(stored(weights)), torch.arange(OUTPUTS))

    assert torch.equal(packed_by(3), packed_by(1))
