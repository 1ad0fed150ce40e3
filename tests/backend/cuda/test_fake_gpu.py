"""The CUDA path on fake tensors, which have a device and a shape but no values.

torch then refuses to mix devices, and to read a value, which on a GPU would wait for all the work that is queued.
"""

import ctypes
import os
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode

from backend.gpu_stand_ins import plain_call
from backend.test_architectures import HYBRID, LATENT, PAGED
from backend.tiny_models import tiny_model
from raysponse.backend.cuda.kernels import triton_kernels
from raysponse.backend.paged.forward import PagedForward
from raysponse.backend.paged.probe import probe
from raysponse.backend.runner import ModelRunner
from raysponse.core.engine_options import EngineOptions
from raysponse.core.job import Job, Sampling
from raysponse.engine.interface import Span

pytestmark = pytest.mark.skipif(not os.getenv("TRITON_INTERPRET"), reason="`make test-cuda` runs it.")
GPU = torch.device("cuda", 0)
FAKE_TENSORS = FakeTensorMode(allow_non_fake_inputs=True)  # One for all tests, since the sampler keeps some tensors.
SAMPLINGS = [
    Sampling(temperature=0),
    Sampling(0.8, 40, 0.95, 0.05, logit_bias=((3, 1.0),)),
    Sampling(top_p=0.9, typical_p=0.9, top_nsigma=2, dynatemp_range=0.5, xtc_probability=1),
    Sampling(repeat_penalty=1.1, presence_penalty=1, dry_multiplier=1),
    Sampling(top_k=5, repeat_penalty=1.1, order=("top_k", "penalties")),
    Sampling(mirostat_mode=1),
    Sampling(mirostat_mode=2),
]


class NoBlockingCopies(TorchFunctionMode):
    """A copy between the host and a GPU waits for the GPU, unless it is told not to and the host's memory is pinned."""

    def __torch_function__(self, function, types, arguments=(), named=None):
        named = named or {}
        result = function(*arguments, **named)
        if function in (torch.Tensor.to, torch.Tensor.cpu, torch.Tensor.copy_):
            source = arguments[function is torch.Tensor.copy_]
            assert source.device == result.device or named.get("non_blocking"), "A copy waits."
            assert source.is_cuda or not result.is_cuda or hasattr(source, "was_pinned"), "A copy may wait."
        if function in (torch.tensor, torch.as_tensor) and not torch.is_tensor(arguments[0]):
            assert not result.is_cuda, "A copy waits."
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and arguments[0].is_cuda:
            for index in arguments[1] if isinstance(arguments[1], tuple) else [arguments[1]]:
                assert not isinstance(index, list) and getattr(index, "device", GPU) == GPU, "An index's copy waits."
        return result


def pin(tensor):
    tensor.was_pinned = True
    return tensor


def unmasked_attention(queries, keys, values, mask, scale):
    return (scale * queries @ keys.mT).softmax(-1) @ values


@pytest.fixture
def launches(monkeypatch):
    """Stands in for CUDA, and gathers the Triton kernels that are launched."""
    import triton

    launched = set()

    def launcher(kernel, grid):
        def launch(*inputs, **named):
            tensors = filter(torch.is_tensor, (*inputs, *named.values()))
            assert {tensor.device for tensor in tensors} == {GPU}
            launched.add(kernel.fn.__name__)

        return launch

    monkeypatch.setattr(triton.runtime.jit.KernelInterface, "__getitem__", launcher)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1 << 30, 1 << 30))
    monkeypatch.setattr(torch.cuda, "current_stream", Mock())
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)  # Fake tensors lack it.
    monkeypatch.setattr(torch, "frombuffer", lambda data, dtype: torch.tensor(list(data), dtype=dtype))  # Never fake.
    monkeypatch.setattr(FakeTensorMode, "may_turn_const", lambda *_: False)  # Else one of one element has a value.
    # torch's causal mask is a subclass of Tensor, which can't be fake.
    monkeypatch.setattr("raysponse.backend.cuda.prompts.causal_lower_right", Mock())
    monkeypatch.setattr("raysponse.backend.cuda.prompts.scaled_dot_product_attention", unmasked_attention)
    # These checks at load compare values.
    monkeypatch.setattr("raysponse.backend.paged.fusion._agree", lambda *_: True)
    monkeypatch.setattr("raysponse.backend.paged.forward.drop_wrong_graphs", lambda *_: None)
    monkeypatch.setattr("raysponse.backend.cuda.products.Products.kernels_serve", lambda *_: True)
    # Indexing selects the tensor's device, which a build without CUDA can't. So CUDA borrows the CPU's empty selector.
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    selectors = (ctypes.c_void_p * 2).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    own = selectors[1]
    selectors[1] = own or selectors[0]
    yield launched
    selectors[1] = own


def move_to_gpu(model):
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            for name, tensor in tensors.items():
                tensors[name] = None if tensor is None else torch.empty(tensor.shape, dtype=tensor.dtype, device=GPU)


def steps():
    """Prompts in two chunks, one of them scored, and then two steps of decodes."""
    jobs = [Job([1, 2, 1, 2, 1], 9, each, ignore_eos=True, end_tokens=frozenset({4})) for each in SAMPLINGS]
    jobs[0] = replace(jobs[0], top_logprobs=2, scores_prompt=True)
    for start, end in (0, 2), (2, 5), (5, 6), (6, 7):
        tokens = [1, 2, 1, 2, 1, 2, 1][: max(end, 5)]
        spans = [
            Span(key, job, tokens, start, end, [key], state=key, window_blocks=[key]) for key, job in enumerate(jobs)
        ]
        spans[0] = replace(spans[0], scored=2 * (end <= 5))
        spans[1] = replace(spans[1], mask=b"\x0f")
        yield spans


def run_steps(runner):
    *earlier, last = steps()
    for spans in earlier:
        pending = runner.start(spans)
        pending.draw()
    runner.start([replace(span, is_carried=True) for span in last], after=pending).draw(late=[1])


@pytest.mark.parametrize(
    ("model_type", "capability", "cache_dtype"),
    [
        ("llama", (9, 0), None),
        ("llama", (7, 5), None),
        ("gemma2", (8, 0), torch.int8),
        ("qwen3_moe", (8, 9), None),
        ("deepseek_v3", (8, 0), None),
        ("qwen3_5_text", (9, 0), None),
        ("granitemoehybrid", (8, 0), None),
        ("lfm2", (9, 0), None),
    ],
)
@torch.inference_mode()
def test_steps_keep_to_the_gpu_and_never_wait_for_it(model_type, capability, cache_dtype, launches):
    dtype = torch.bfloat16 if capability >= (8, 0) else torch.float16
    model = tiny_model(model_type, **(PAGED | LATENT | HYBRID)[model_type]).to(dtype)
    layout = probe(model)
    kernels = replace(triton_kernels(plain_call, capability), cache_dtype=cache_dtype)
    graphing = kernels.graphing._replace(mixed_sizes=kernels.graphing.mixed_sizes[:1])
    with FAKE_TENSORS:
        move_to_gpu(model)
        forward = PagedForward(model, layout, kernels, EngineOptions(cache_gib=0.01, max_sequences=8))
        runner = ModelRunner(forward, 1)
        with NoBlockingCopies():
            run_steps(runner)
            assert forward.capture(graphing, 8, tolerance=0) is None
            run_steps(runner)
    assert launches >= {"_attend", "_store", "_rms_norm"}
