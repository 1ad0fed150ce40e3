"""The Triton kernels compile for real GPUs, as the paged path calls them. This needs Triton, but no GPU."""

import os
from types import SimpleNamespace

import pytest
import torch

from raysponse.backend.paged.attention import Layer
from raysponse.core.job import Job
from raysponse.engine.interface import Span

triton = pytest.importorskip("triton")
SHARED_BYTES = {90: 227 * 1024, 86: 99 * 1024}  # The most for one program.


@pytest.mark.skipif(bool(os.getenv("TRITON_INTERPRET")), reason="The interpreter compiles nothing.")
@pytest.mark.parametrize(
    ("capability", "features"), [(90, [None]), (86, [512, 50.0, torch.zeros(32, dtype=torch.bfloat16)])]
)
def test_every_kernel_compiles(capability, features, monkeypatch):
    from raysponse.backend.cuda import triton_attention, triton_layers

    compiled = []

    def compile_only(kernel, grid):
        return lambda *inputs, **named: compiled.append(kernel.run(*inputs, grid=grid, warmup=True, **named))

    gpu = SimpleNamespace(
        get_current_device=lambda: f"absent {capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: triton.backends.compiler.GPUTarget("cuda", capability, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", gpu)
    monkeypatch.setattr(triton.runtime.JITFunction, "__getitem__", compile_only)

    def zeros(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16)

    spans = [Span(0, Job([], 1), [], 0, 2, [0]), Span(1, Job([], 1), [], 5, 6, [1])]
    query = zeros(3, 32, 128)
    key = zeros(3, 8, 128)
    cache = zeros(2, 32, 8, 128)
    triton_attention.TritonAttention(spans, query.device)(Layer(32, 8, 128, 0.1, *features), query, *cache)
    triton_layers.rms_norm(zeros(1, 3, 4096), zeros(4096), 1e-5, 0.0)
    triton_layers.swiglu(*zeros(2, 1, 3, 14336))
    triton_layers.rotate(query[None].transpose(1, 2), key[None].transpose(1, 2), *zeros(2, 1, 3, 128))
    triton_layers.store(cache, torch.arange(3), key, key)

    assert [each.name for each in compiled] == [
        "_attend",
        "_merge",
        "_attend",
        "_rms_norm",
        "_swiglu",
        "_rotate",
        "_store",
    ]
    assert all(each.asm["cubin"] and each.metadata.shared <= SHARED_BYTES[capability] for each in compiled)
