"""Sizing a GPU's cache, on a CPU whose tensors are counted as torch.cuda would count a GPU's."""

import weakref
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from backend.tiny_models import tiny_model
from raysponse.backend.model.forward import GIB
from raysponse.backend.paged.forward import paged_forward
from raysponse.backend.profiling import largest_step, with_measured_cache
from raysponse.backend.runner import ModelRunner
from raysponse.core.engine_options import EngineOptions
from raysponse.core.errors import StartupError
from raysponse.core.job import Job, Sampling
from raysponse.engine.interface import Capacity, Span

MIB = 1 << 20
VOCABULARY = 4096


class Gpu(TorchDispatchMode):
    """Counts the bytes of the tensors that are made within it, and runs out of them."""

    def __init__(self, total, monkeypatch):
        super().__init__()
        self.total = total
        self.sizes = {}
        self.peak = 0
        monkeypatch.setattr("raysponse.backend.profiling.OUTSIDE_TORCH_BYTES", 0)
        monkeypatch.setattr("raysponse.backend.profiling.free_memory", lambda device: total - self.used)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (total - self.used, total))
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: self.used)
        monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda device: self.peak)
        monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda device: setattr(self, "peak", self.used))

    @property
    def used(self):
        return sum(self.sizes.values())

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        result = function(*arguments, **named or {})
        given = {id(each.untyped_storage()) for each in tree_leaves(arguments) if torch.is_tensor(each)}
        for storage in (each.untyped_storage() for each in tree_leaves(result) if torch.is_tensor(each)):
            if id(storage) not in given:
                self.sizes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.sizes.pop, id(storage), None)
        self.peak = max(self.peak, self.used)
        if self.peak > self.total:
            raise torch.OutOfMemoryError
        return result


@pytest.fixture(scope="module")
def build():
    model = tiny_model("llama", vocab_size=VOCABULARY, num_hidden_layers=1)
    return lambda options: paged_forward(model, options)


def test_the_cache_takes_all_that_a_full_batch_under_top_p_leaves(build, monkeypatch):
    options = EngineOptions(max_sequences=32, step_tokens=64)
    job = Job([1], 1, Sampling(top_p=0.99))
    with Gpu(32 * MIB, monkeypatch) as gpu:
        sized = with_measured_cache(build, torch.device("cpu"), options)
        few = with_measured_cache(build, torch.device("cpu"), replace(options, max_sequences=2))
        runner = ModelRunner(build(sized), 1)
        runner.run([Span(key, job, [1, 2], 0, 2, [key]) for key in range(32)])
        runner.run(largest_step(runner.capacity, 32, VOCABULARY))
    assert 0.95 * gpu.total < gpu.peak <= gpu.total
    assert few.cache_gib > sized.cache_gib + 2 * MIB / GIB


def test_a_replica_keeps_to_its_share_of_the_gpu(build, monkeypatch):
    with Gpu(32 * MIB, monkeypatch):
        sized = with_measured_cache(build, torch.device("cpu"), EngineOptions(step_tokens=8, gpu_share=0.25))
    assert 4 * MIB < sized.cache_gib * GIB < 8 * MIB


def test_a_step_that_cannot_fit_stops_the_start_and_names_the_keys(build, monkeypatch):
    with Gpu(4 * MIB, monkeypatch), pytest.raises(StartupError, match="lower step_tokens or max_sequences"):
        with_measured_cache(build, torch.device("cpu"), EngineOptions(step_tokens=256))


def test_the_largest_step_is_full_however_short_the_context():
    spans = largest_step(Capacity(16, 20, step_tokens=700, context_tokens=300), 4, 50)
    assert [(span.end, span.scored) for span in spans] == [(300, 256), (300, 0), (99, 0), (1, 0)]


def test_a_hybrid_is_measured_with_the_batch_of_its_real_cache_and_not_of_the_small_one():
    spans = largest_step(Capacity(16, 20, step_tokens=64, context_tokens=32, state_count=2), 6, 50)
    assert [span.state for span in spans] == [0, 1, 0, 1, 0, 1]
