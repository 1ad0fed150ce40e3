"""The CUDA path. Without a GPU, `TRITON_INTERPRET=1` runs the kernel's logic where Triton is installed."""

import gc
import os
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch

from backend import gpu_stand_ins
from backend.tiny_models import tiny_model
from raysponse.backend.cuda.kernels import CudaCapture, triton_kernels
from raysponse.backend.cuda.prompts import torch_for_all_chunks
from raysponse.backend.paged.attention import BLOCK_SIZE, Layer, TorchAttention, gather, slots, store
from raysponse.backend.paged.forward import paged_forward
from raysponse.backend.paged.step import StateGroup
from raysponse.core.engine_options import EngineOptions
from raysponse.core.job import Job
from raysponse.engine.interface import Span

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
needs_triton = pytest.mark.skipif(
    DEVICE.type == "cpu" and not os.getenv("TRITON_INTERPRET"), reason="Needs a GPU or TRITON_INTERPRET=1."
)


LAYERS = [
    Layer(heads=4, kv_heads=2, head_size=16, scale=0.25, window=None),
    Layer(heads=6, kv_heads=2, head_size=24, scale=0.3, window=20),
    Layer(heads=1, kv_heads=1, head_size=256, scale=0.06, window=5),
    Layer(heads=19, kv_heads=1, head_size=8, scale=0.3, window=None),
    Layer(heads=2, kv_heads=1, head_size=144, scale=0.1, window=None, is_latent=True),
    Layer(heads=2, kv_heads=1, head_size=80, scale=0.1, window=None, sinks=torch.tensor([-2.0, 6.0]).to(DEVICE)),
    Layer(heads=2, kv_heads=1, head_size=16, scale=0.25, window=9, cap=1.5, sinks=torch.arange(2.0).to(DEVICE)),
]


def scattered_step(layer, dtype, cache_dtype):
    """Spans, and attention's inputs. What no span has written is NaN."""
    torch.manual_seed(0)
    blocks = random.Random(0).sample(range(60), 60)
    ranges = [(0, 1), (150, 151), (0, 21), (15, 16), (16, 17), (61, 131)]
    spans = [Span(key, Job([], 1), [], start, end, blocks[key::6]) for key, (start, end) in enumerate(ranges)]
    shape = (2, 60 * BLOCK_SIZE, *layer.slot_shape(cache_dtype))
    cache = torch.full(shape, -1 if cache_dtype == torch.int8 else torch.nan, dtype=cache_dtype)
    for span in spans:
        key, value = torch.randn(2, span.end, layer.kv_heads, layer.head_size).to(dtype)
        places = torch.from_numpy(slots(span, torch.arange(span.end).numpy()))
        store(cache, places, key, key if layer.is_latent else value)
    query = torch.randn(sum(end - start for start, end in ranges), layer.heads, layer.head_size)
    return spans, (layer, query.to(DEVICE, dtype), *cache.to(DEVICE))


@needs_triton
@pytest.mark.parametrize(
    ("layer", "dtype", "cache_dtype", "splits"),
    [
        *((layer, torch.float32, torch.float32, 2) for layer in LAYERS),  # A share spans several tiles of keys.
        (LAYERS[6], torch.float16, torch.float16, 3),  # Some shares are empty.
        (LAYERS[1], torch.float16, torch.int8, 1),
        (LAYERS[4], torch.float32, torch.int8, 1),
    ],
)
def test_the_triton_kernel_equals_torch(layer, dtype, cache_dtype, splits, monkeypatch):
    from raysponse.backend.cuda.triton_attention import TritonAttention

    monkeypatch.setattr("raysponse.backend.cuda.triton_attention._MOST_SPLITS", splits)
    spans, inputs = scattered_step(layer, dtype, cache_dtype)
    expected = TorchAttention(spans, DEVICE)(*inputs)
    tolerance = 1e-5 if dtype == torch.float32 else 4e-3
    torch.testing.assert_close(TritonAttention(spans, DEVICE)(*inputs), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("cache_dtype", [torch.float32, torch.int8])
@pytest.mark.parametrize("layer", [LAYERS[0], LAYERS[1], LAYERS[5]])
def test_torch_s_kernels_give_a_chunk_the_same_attention(layer, cache_dtype):
    spans, (_, query, *cache) = scattered_step(layer, torch.float32, cache_dtype)
    expected = TorchAttention(spans, DEVICE)(layer, query, *cache)[-70:]
    actual = torch_for_all_chunks(layer, spans[-1], DEVICE)(layer, query[-70:], *cache)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


@needs_triton
def test_the_fused_layers_equal_torch():
    from raysponse.backend.cuda import triton_layers

    torch.manual_seed(0)
    wide, up = torch.randn(1, 3, 2200, device=DEVICE).chunk(2, -1)  # As a joined projection leaves them.
    query, key = torch.randn(1, 3, 8, 24, device=DEVICE).transpose(1, 2).split([6, 2], 1)
    (cos, sin) = torch.randn(2, 1, 3, 24, device=DEVICE)
    calls = [
        ("rms_norm", wide, up[0, 0], 0.1, 1.0),
        ("rms_norm", key, cos[0, 0], 0.1, 0.0),
        ("add_rms_norm", wide, up, 0.3, up[0, 0], 0.1, 0.0),
        ("swiglu", wide, up),
        ("rotate", query, key, cos, sin),
    ]
    for name, *inputs in calls:
        expected = getattr(gpu_stand_ins, name)(*(each.cpu() if torch.is_tensor(each) else each for each in inputs))
        torch.testing.assert_close(getattr(triton_layers, name)(*inputs), expected, check_device=False)


@needs_triton
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
def test_the_write_to_the_cache_equals_torch(dtype):
    from raysponse.backend.cuda import triton_layers

    torch.manual_seed(0)
    layer = Layer(heads=5, kv_heads=5, head_size=22, scale=1, window=None)
    key, value = torch.randn(3, 10, 22, device=DEVICE).chunk(2, 1)
    value[1, 2] = 0
    places = torch.tensor([8, 0, 3], device=DEVICE)
    caches = torch.zeros(2, 2, 9, *layer.slot_shape(dtype), dtype=dtype, device=DEVICE)
    triton_layers.store(caches[0], places, key, value)
    store(caches[1], places, key, value)
    every = torch.arange(9, device=DEVICE)[None]
    actual, expected = ([gather(layer, half, every, torch.float32) for half in cache] for cache in caches)
    torch.testing.assert_close(actual, expected)


@needs_triton
@pytest.mark.parametrize("is_delta_rule", [True, False])
def test_the_recurrence_equals_torch(is_delta_rule):
    from raysponse.backend.cuda.triton_recurrence import recur

    torch.manual_seed(0)
    states = torch.randn(4, 4, 6, 40) if is_delta_rule else torch.randn(4, 4, 40, 6).mT
    query, key = torch.randn(7, 4, 6).chunk(2, 1)
    inputs = [query, key, torch.randn(7, 4, 40), -torch.rand(7, 4), torch.rand(7, 4) if is_delta_rule else None]
    results = []
    for function, device in (recur, DEVICE), (gpu_stand_ins.recur, "cpu"):
        spans = [([[0], [6]], [3, 0]), ([[1, 2, 3, 4, 5]], [2])]
        groups = [StateGroup(*(torch.tensor(each, device=device) for each in span)) for span in spans]
        own = states.to(device, copy=True)
        results.append([function(own, groups, *(None if each is None else each.to(device) for each in inputs)), own])
    torch.testing.assert_close(*results, check_device=False)


@needs_triton
def test_a_model_passes_its_trials_with_every_kernel(monkeypatch, caplog):
    monkeypatch.setattr("raysponse.backend.cuda.triton_attention._MOST_SPLITS", 1)  # The interpreter is slow.
    kernels = triton_kernels(CudaCapture() if DEVICE.type == "cuda" else gpu_stand_ins.plain_call)
    kernels = replace(kernels, graphing=kernels.graphing._replace(mixed_sizes=[16]))
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    model = tiny_model("mixtral", num_hidden_layers=1, num_local_experts=2, **heads).to(DEVICE)
    forward = paged_forward(model, EngineOptions(cache_gib=0.001, max_sequences=8), kernels)
    assert forward.fused_layers == {
        "joined projections": 1,
        "layers of experts": 1,
        "layers' residual sums": 1,
        "norms": 3,
        "rotary embeddings": 1,
    }
    assert (forward.graphs.sizes[:4], forward.graphs.mixed_sizes, caplog.text) == ([1, 2, 4, 8], [16], "")


@needs_triton
def test_on_hopper_a_few_tokens_take_the_grouped_product_too(monkeypatch):
    monkeypatch.setattr("transformers.integrations.moe.get_best_experts_implementation", lambda *_: "batched_mm")
    experts = tiny_model("mixtral", num_hidden_layers=1).to(DEVICE, torch.bfloat16).model.layers[0].mlp.experts
    states = torch.randn(1, experts.hidden_dim).to(DEVICE, torch.bfloat16)
    inputs = states, torch.tensor([[1, 0]], device=DEVICE), states.new_tensor([[0.75, 0.25]])
    with torch.inference_mode():
        expected = experts(*inputs)
        monkeypatch.delattr("transformers.integrations.moe.batched_mm_experts_forward")
        forward = triton_kernels(gpu_stand_ins.plain_call, (9, 0)).fused.experts(experts)
        torch.testing.assert_close(forward(*inputs), expected, atol=0.02 * expected.abs().max().item(), rtol=0)


def test_no_garbage_is_collected_during_a_capture(monkeypatch):
    monkeypatch.setattr(torch, "cuda", MagicMock())
    collecting = []
    CudaCapture()(lambda: collecting.append(gc.isenabled()))
    assert (collecting, gc.isenabled()) == ([True, True, False], True)


def test_the_gpu_check_passes_without_the_server_s_packages():
    script = Path(__file__).parents[3] / "benchmarks" / "gpu.py"
    absent = dict.fromkeys(["ray", "pydantic", "fastapi", "llguidance"])
    code = f"import runpy, sys; sys.modules.update({absent}); runpy.run_path({str(script)!r}, run_name='__main__')"
    command = [sys.executable, "-c", code, "--device", DEVICE.type, "--shape", "tiny"]
    report = subprocess.check_output(command, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert report.count(": ok") == 2 and report.count("tokens/s") == 5
    assert "% of memory bandwidth" in report and "256 reasoning streams" in report and "busy time" in report
