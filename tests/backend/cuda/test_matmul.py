"""The kernel for packed weights and experts. Without a GPU, `TRITON_INTERPRET=1` runs its logic."""

import os

import pytest
import torch

from raysponse.backend.cuda.matrix import DeviceMatrix, Routing, pack
from raysponse.backend.weights.matrix import Quantized
from raysponse.backend.weights.rounding import round_to

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
needs_triton = pytest.mark.skipif(
    DEVICE.type == "cpu" and not os.getenv("TRITON_INTERPRET"), reason="Needs a GPU or TRITON_INTERPRET=1."
)
KINDS = ["fine int4", "fine int6", "int8", "int4 by row", "fp4", "nvfp4", "fp8"]


def quantized(kind, outputs=40, inputs=544):
    torch.manual_seed(0)
    if kind == "fine int4":  # As a GGUF's Q4_K.
        codes = torch.randint(16, (outputs, inputs), dtype=torch.uint8)
        scales, offsets = 2.0 ** torch.randint(-12, -9, (2, outputs, -(-inputs // 256)))
        fine_scales, fine_offsets = torch.randint(64, (2, outputs, inputs // 32), dtype=torch.int8)
        return Quantized(codes, 4, 256, scales, -8 * offsets, fine_scales, fine_offsets)
    if kind in ("fine int6", "int8"):
        return round_to(int(kind[-1]), torch.randn(outputs, inputs))
    bits = 8 if kind == "fp8" else 4
    group = {"int4 by row": inputs, "fp4": 32, "nvfp4": 16, "fp8": 128}[kind]
    codes = torch.randint(1 << bits, (outputs, inputs), dtype=torch.uint8)
    codes[codes & 127 == 127] = 1
    scales = 2.0 ** torch.randint(-9, -5, (outputs, -(-inputs // group)))
    return Quantized(codes, bits, group, scales, is_fp4=kind.endswith("fp4"), is_fp8=kind == "fp8")


def assert_near(actual, expected):
    assert (actual.cpu().float() - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.parametrize("kind", KINDS)
def test_packing_keeps_the_weights(kind):
    rows = quantized(kind)
    matrix = pack(rows)
    assert matrix.codes.nbytes == rows.codes.numel() // (2 if rows.bits == 4 else 1)
    assert_near(matrix.floats(torch.float32)[0], rows.floats())


@needs_triton
@pytest.mark.parametrize("kind", KINDS)
def test_packed_products_equal_torch(kind):
    from raysponse.backend.cuda.triton_matmul import expand, multiply

    rows = quantized(kind)
    matrix = pack(rows).map(lambda each: each.to(DEVICE))
    assert_near(expand(matrix, torch.float16), rows.floats())
    for count in 3, 70:
        inputs = torch.randn(count, matrix.inputs).half()
        assert_near(multiply(matrix, inputs.to(DEVICE)), inputs.float() @ rows.floats().T)


@needs_triton
@pytest.mark.parametrize(("kind", "tokens"), [("float", 3), ("transposed", 90), ("fine int4", 20), ("fp8", 90)])
def test_routed_products_equal_torch(kind, tokens):
    from raysponse.backend.cuda.triton_matmul import multiply

    torch.manual_seed(0)
    if kind in KINDS:
        stack = pack(quantized(kind, 5 * 24, 96)).map(lambda each: each.view(5, 24, -1))
    else:
        stack = DeviceMatrix("float", torch.randn(5, 24, 96) if kind == "float" else torch.randn(5, 96, 24).mT)
    chosen = torch.tensor([0, 2, 2, 2, 3])[torch.randint(5, (tokens, 2))]  # Two experts get nothing, and one most.
    weights = stack.floats(torch.float32)[chosen.flatten()]
    routing = Routing.of(chosen.to(DEVICE), 5)
    for inputs in torch.randn(tokens, 96), torch.randn(2 * tokens, 96):
        expected = weights @ inputs.repeat_interleave(2 * tokens // len(inputs), 0)[..., None]
        assert_near(multiply(stack.map(lambda each: each.to(DEVICE)), inputs.to(DEVICE), routing), expected[..., 0])
