"""The Triton kernels compile for real GPUs, at real models' shapes. This needs Triton, but no GPU."""

import os
from types import SimpleNamespace

import pytest
import torch

from raysponse.backend.cuda.matrix import DeviceMatrix, Routing
from raysponse.backend.paged.attention import Layer
from raysponse.core.job import Job
from raysponse.engine.interface import Span

pytestmark = pytest.mark.skipif(not os.getenv("COMPILE_FOR_GPUS"), reason="`make test-cuda` runs it.")
# By compute capability, the most for one program: T4, A100, L4, H100 and B200.
SHARED_KIB = {75: 64, 80: 163, 89: 99, 90: 227, 100: 227}
DECODE = Span(0, Job([], 1), [], 5, 6, [0])
CHUNK = Span(1, Job([], 1), [], 0, 2, [1])


class AbsentGpu:
    """Stands in for Triton's driver. A launch only compiles its kernel."""

    def __init__(self, capability):
        self.capability = capability
        self.dtype = torch.bfloat16 if capability >= 80 else torch.float16
        self.compiled = []

    def launcher(self, kernel, grid):
        return lambda *inputs, **named: self.compiled.append(kernel.run(*inputs, grid=grid, warmup=True, **named))

    def empty(self, *shape):
        return torch.empty(shape, dtype=self.dtype)

    def assert_runs(self, *names):
        """These kernels were compiled, they fit in shared memory, and from Ampere on they multiply on tensor cores."""
        assert {kernel.name for kernel in self.compiled} == set(names)
        for kernel in self.compiled:
            assert kernel.asm["cubin"]
            assert kernel.metadata.shared <= SHARED_KIB[self.capability] * 1024
            if kernel.name in ("_attend", "_multiply") and self.capability >= 80:
                assert "mma" in kernel.asm["ptx"]


@pytest.fixture(params=SHARED_KIB)
def gpu(request, monkeypatch):
    import triton

    gpu = AbsentGpu(request.param)
    driver = SimpleNamespace(
        get_current_device=lambda: f"absent {gpu.capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: triton.backends.compiler.GPUTarget("cuda", gpu.capability, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.runtime.JITFunction, "__getitem__", lambda kernel, grid: gpu.launcher(kernel, grid))
    return gpu


@pytest.mark.parametrize(
    ("layer", "is_int8"),
    [
        pytest.param(Layer(32, 8, 128, 0.1, None), False, id="llama"),
        pytest.param(Layer(16, 8, 256, 0.1, 512, 50.0, torch.zeros(16)), True, id="every option"),
        pytest.param(Layer(16, 1, 576, 0.1, None, is_latent=True), False, id="latent"),
    ],
)
def test_attention(gpu, layer, is_int8):
    from raysponse.backend.cuda.triton_attention import TritonAttention
    from raysponse.backend.cuda.triton_layers import store

    if layer.is_latent and gpu.capability == 75:
        pytest.skip("A latent exceeds a T4's shared memory, so the check at load chooses torch's attention.")
    spans = [DECODE, CHUNK] if gpu.capability >= 80 else [DECODE]  # Before Ampere, chunks go to torch.
    query = gpu.empty(3, layer.heads, layer.head_size)
    key = gpu.empty(3, layer.kv_heads, layer.head_size)
    cache_dtype = torch.int8 if is_int8 else gpu.dtype
    cache = torch.empty(2, 32, *layer.slot_shape(cache_dtype), dtype=cache_dtype)
    store(cache, torch.arange(3), key, key)
    TritonAttention(spans, query.device)(layer, query, *cache)
    gpu.assert_runs("_store", "_attend", "_merge")


def test_the_small_layers(gpu):
    from raysponse.backend.cuda import triton_layers

    states = gpu.empty(1, 3, 4096)
    query, key = gpu.empty(1, 3, 40, 128).transpose(1, 2).split([32, 8], 1)
    triton_layers.rms_norm(states, gpu.empty(4096), 1e-5, 0.0)
    triton_layers.add_rms_norm(states, states, 1.0, gpu.empty(4096), 1e-5, 0.0)
    triton_layers.swiglu(*gpu.empty(2, 1, 3, 14336))
    triton_layers.rotate(query, key, *gpu.empty(2, 1, 3, 128))
    gpu.assert_runs("_rms_norm", "_swiglu", "_rotate")


@pytest.mark.parametrize(("encoding", "run", "rows"), [("int4", 32, 1), ("fp8", 128, 64)])
def test_packed_matrices(gpu, encoding, run, rows):
    from raysponse.backend.cuda.triton_matmul import expand, multiply

    codes = torch.empty(1, 1024, 4096 if encoding == "fp8" else 2048, dtype=torch.uint8)
    scales = torch.empty(1, 1024, 4096 // run)
    matrix = DeviceMatrix(encoding, codes, scales, offsets=scales if encoding == "int4" else None)
    multiply(matrix, gpu.empty(rows, 4096))
    expand(matrix, gpu.dtype)
    gpu.assert_runs("_multiply", "_expand")


def test_experts(gpu):
    from raysponse.backend.cuda.triton_matmul import multiply

    floats = DeviceMatrix("float", gpu.empty(8, 768, 2048))
    packed = DeviceMatrix("fp4", torch.empty(8, 768, 1024, dtype=torch.uint8), gpu.empty(8, 768, 64))
    for stack, tokens in (floats, 256), (packed, 2):
        multiply(stack, gpu.empty(tokens, 2048), Routing.of(torch.zeros(tokens, 2, dtype=torch.int64), 8))
    gpu.assert_runs("_multiply")
