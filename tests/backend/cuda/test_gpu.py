"""The CUDA path. Without a GPU, `TRITON_INTERPRET=1` runs the kernel's logic where Triton is installed."""

import os
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from backend import gpu_stand_ins
from backend.tiny_models import tiny_model
from raysponse.backend.cuda.kernels import CudaCapture, triton_kernels
from raysponse.backend.paged.attention import BLOCK_SIZE, Layer, TorchAttention, slots, store
from raysponse.backend.paged.forward import paged_forward
from raysponse.core.engine_options import EngineOptions
from raysponse.core.job import Job
from raysponse.engine.interface import Span

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
needs_triton = pytest.mark.skipif(
    DEVICE.type == "cpu" and not os.getenv("TRITON_INTERPRET"), reason="Needs a GPU or TRITON_INTERPRET=1."
)


@needs_triton
@pytest.mark.parametrize(("dtype", "tolerance", "splits"), [(torch.float32, 1e-5, 2), (torch.float16, 4e-3, 8)])
@pytest.mark.parametrize(
    "layer",
    [
        Layer(heads=4, kv_heads=2, head_size=16, scale=0.25, window=None),
        Layer(heads=6, kv_heads=2, head_size=24, scale=0.3, window=20),
        Layer(heads=2, kv_heads=2, head_size=256, scale=0.06, window=5),
        Layer(heads=71, kv_heads=1, head_size=8, scale=0.3, window=None),
        Layer(heads=6, kv_heads=2, head_size=16, scale=0.25, window=None, sinks=torch.linspace(-2, 6, 6).to(DEVICE)),
        Layer(heads=2, kv_heads=1, head_size=16, scale=0.25, window=9, cap=1.5, sinks=torch.arange(2.0).to(DEVICE)),
    ],
)
def test_the_triton_kernel_equals_torch(layer, dtype, tolerance, splits, monkeypatch):
    from raysponse.backend.cuda.triton_attention import TritonAttention

    # With two, a share spans several tiles of keys; with eight, some are empty.
    monkeypatch.setattr("raysponse.backend.cuda.triton_attention._MOST_SPLITS", splits)
    torch.manual_seed(0)
    blocks = random.Random(0).sample(range(60), 60)
    ranges = [(0, 1), (150, 151), (0, 37), (15, 16), (16, 17), (61, 131)]
    spans = [Span(key, Job([], 1), [], start, end, blocks[key::6]) for key, (start, end) in enumerate(ranges)]
    cache = torch.full((2, 60 * BLOCK_SIZE, layer.kv_heads, layer.head_size), torch.nan)
    for span in spans:
        cache[:, slots(span, torch.arange(span.end).numpy())] = torch.randn(2, span.end, *cache.shape[2:])
    query = torch.randn(sum(end - start for start, end in ranges), layer.heads, layer.head_size)
    inputs = [tensor.to(DEVICE, dtype) for tensor in (query, *cache)]
    expected = TorchAttention(spans, DEVICE)(layer, *inputs)
    torch.testing.assert_close(TritonAttention(spans, DEVICE)(layer, *inputs), expected, atol=tolerance, rtol=0)


@needs_triton
def test_the_fused_layers_equal_torch():
    from raysponse.backend.cuda import triton_layers

    torch.manual_seed(0)
    wide, up = torch.randn(2, 1, 3, 1100)
    query = torch.randn(1, 6, 3, 24)
    key = torch.randn(1, 2, 3, 24)
    (cos, sin) = torch.randn(2, 1, 3, 24)
    calls = {"rms_norm": (wide, up[0, 0], 0.1, 1.0), "swiglu": (wide, up), "rotate": (query, key, cos, sin)}
    for name, inputs in calls.items():
        actual = getattr(triton_layers, name)(*(x.to(DEVICE) if torch.is_tensor(x) else x for x in inputs))
        torch.testing.assert_close(actual, getattr(gpu_stand_ins, name)(*inputs), check_device=False)

    actual, expected = torch.zeros(2, 2, 9, 5, 220, device=DEVICE)
    inputs = torch.tensor([8, 0, 3], device=DEVICE), *torch.randn(2, 3, 5, 220, device=DEVICE)
    triton_layers.store(actual, *inputs)
    store(expected, *inputs)
    assert torch.equal(actual, expected)


@needs_triton
def test_a_model_passes_its_trials_with_every_kernel(monkeypatch):
    monkeypatch.setattr("raysponse.backend.cuda.triton_attention._MOST_SPLITS", 2)  # The interpreter is slow.
    kernels = triton_kernels(CudaCapture() if DEVICE.type == "cuda" else gpu_stand_ins.plain_call)
    model = tiny_model("llama", num_hidden_layers=1).to(DEVICE)
    forward = paged_forward(model, EngineOptions(cache_gib=0.001, max_sequences=8), kernels)
    assert forward.fused_layers == {"gated MLPs": 1, "norms": 3, "rotary embeddings": 1}
    assert forward.graphs.sizes[:4] == [1, 2, 4, 8]


@needs_triton
def test_sinks_pass_the_trial_with_every_kernel(monkeypatch):
    monkeypatch.setattr("raysponse.backend.cuda.triton_attention._MOST_SPLITS", 2)
    kernels = replace(triton_kernels(gpu_stand_ins.plain_call), graphing=None)
    model = tiny_model("gpt_oss", num_hidden_layers=1, head_dim=8, sliding_window=4, num_local_experts=4).to(DEVICE)
    forward = paged_forward(model, EngineOptions(cache_gib=0.001), kernels)
    assert forward.fused_layers == {"norms": 3}


def test_the_gpu_check_passes_without_the_server_s_packages():
    script = Path(__file__).parents[3] / "benchmarks" / "gpu.py"
    absent = dict.fromkeys(["ray", "pydantic", "fastapi", "llguidance"])
    code = f"import runpy, sys; sys.modules.update({absent}); runpy.run_path({str(script)!r}, run_name='__main__')"
    command = [sys.executable, "-c", code, "--device", DEVICE.type, "--shape", "tiny"]
    report = subprocess.check_output(command, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert report.count(": ok") == 2 and report.count("tokens/s") == 5
    assert "% of memory bandwidth" in report and "256 reasoning streams" in report and "busy time" in report
