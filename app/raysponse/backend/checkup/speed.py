"""Times the engine's own loop, and the memory that bounds it."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterable
from contextlib import aclosing
from functools import partial
from typing import NamedTuple

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch._C._profiler import _ExperimentalConfig
from torch.profiler import ProfilerActivity, profile
from transformers import PreTrainedModel

from raysponse.backend.checkup.models import random_tokens
from raysponse.backend.cuda.kernels import kernels_for
from raysponse.backend.paged.forward import PagedForward, paged_forward
from raysponse.backend.profiling import with_measured_cache
from raysponse.backend.runner import ModelRunner
from raysponse.core.engine_options import EngineOptions
from raysponse.core.errors import StartupError
from raysponse.core.job import Budget, Chunk, ConstraintSpec, Job, Sampling
from raysponse.engine.engine import Engine

SAMPLING = Sampling(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05)  # The server's fallbacks.
_MARKERS = {"<think>": 1, "</think>": 2}
_REASONING_SHARE = 0.75  # Of a stream's output. The budget then ends the reasoning.
_PROFILED_SHARE = 0.1  # Of a measurement's time. A profile of every kernel is slow to read.


class Workload(NamedTuple):
    streams: int
    prompt: int  # In tokens, as is the output.
    output: int

    def prompts(self, vocabulary_size: int) -> list[list[int]]:
        """New each time, or the engine would find them in its cache."""
        return [random_tokens(self.prompt, vocabulary_size) for _ in range(self.streams)]


class Steady(NamedTuple):
    """What the engine does while each stream that ends is replaced."""

    tokens_per_s: float
    arrivals_per_s: float
    busy_share: float | None  # Of the time, in which the device runs a kernel or a copy. None if torch can't tell.

    def __str__(self) -> str:
        busy = "not measured" if self.busy_share is None else f"{self.busy_share:.0%}"
        return f"{self.tokens_per_s:,.0f} tokens/s with {self.arrivals_per_s:.1f} arrivals/s; busy time {busy}"


class TimedEngine:
    """An engine, loaded as a replica's is. It doesn't speculate, which could write several tokens for one pass."""

    def __init__(self, model: PreTrainedModel) -> None:
        def build(options: EngineOptions) -> PagedForward:
            return paged_forward(model, options, kernels_for(model.device))

        self._model = model
        self._vocabulary_size: int = model.config.vocab_size
        is_cuda = model.device.type == "cuda"
        options = (
            with_measured_cache(build, model.device, EngineOptions()) if is_cuda else EngineOptions(cache_gib=0.25)
        )
        self.forward = build(options)
        words = {f"t{token}": token for token in range(self._vocabulary_size) if token not in _MARKERS.values()}
        tokenizer = Tokenizer(WordLevel(words | _MARKERS, "t0"))
        runner = ModelRunner(self.forward, torch.get_num_threads())
        self._engine = Engine(runner, tokenizer, options.max_sequences, speculate=False)
        self._seeds = itertools.count()
        self._written = 0
        self._arrivals = 0

    def close(self) -> None:
        self._engine.close()

    async def seconds(self, workload: Workload) -> float:
        """For streams that all start at once, after a round to warm up."""
        for _ in range(2):
            prompts = workload.prompts(self._vocabulary_size)
            began = time.perf_counter()
            await asyncio.gather(*(self._stream(prompt, workload.output, ConstraintSpec()) for prompt in prompts))
        return time.perf_counter() - began

    def bandwidth_share(self, one: Workload, seconds: float, bandwidth: float) -> float:
        """For one stream. A decode must read the cache, and all weights but the input embedding."""
        config = self._model.config
        token_values = config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim
        values = self._model.num_parameters(exclude_embeddings=True) + (one.prompt + one.output // 2) * token_values
        return float(one.output * values * self._model.dtype.itemsize / seconds / bandwidth)

    async def steady(self, workload: Workload, seconds: float) -> Steady:
        """Streams that reason under a budget. The first ones have every length, so that arrivals are evenly spread."""
        limit = int(workload.output * _REASONING_SHARE)
        budget = Budget(limit, ("<think>",), ("</think>",), ("</think>",), _MARKERS, is_open=True)

        async def client(index: int) -> None:
            length = 1 + index * workload.output // workload.streams
            while True:
                prompt = random_tokens(workload.prompt, self._vocabulary_size)
                await self._stream(prompt, length, ConstraintSpec(budget=budget))
                length = workload.output

        async def run_for(duration_s: float) -> None:
            for failed in (await asyncio.wait(clients, timeout=duration_s, return_when=asyncio.FIRST_COMPLETED))[0]:
                failed.result()

        warm = self._arrivals + workload.streams + workload.streams // 4  # The first burst of prompts is then over.
        clients = [asyncio.create_task(client(index)) for index in range(workload.streams)]
        try:
            while self._arrivals < warm:
                await run_for(0.05)
            written = self._written
            arrivals = self._arrivals
            began = time.perf_counter()
            await run_for(seconds)
            elapsed = time.perf_counter() - began
            rates = (self._written - written) / elapsed, (self._arrivals - arrivals) / elapsed
            with _profiler(self._model.device) as profiled:
                await run_for(seconds * _PROFILED_SHARE)
        finally:
            for task in clients:
                task.cancel()
            await asyncio.wait(clients)
        kind = self._model.device.type.upper()
        work = [event.time_range for event in profiled.events() or () if event.device_type.name == kind]
        return Steady(*rates, covered_share((each.start, each.end) for each in work))

    async def _stream(self, prompt: list[int], length: int, constraints: ConstraintSpec) -> None:
        self._arrivals += 1
        count = 0
        job = Job(prompt, length, SAMPLING, next(self._seeds), constraints=constraints)
        async with aclosing(self._engine.generate(job)) as messages:
            async for message in messages:
                if isinstance(message, Chunk):
                    count += len(message.pieces)
                    self._written += len(message.pieces)
        if count != length:
            raise StartupError(f"A stream ended after {count} of {length} tokens, since the cache is too small.")


def covered_share(intervals: Iterable[tuple[float, float]]) -> float | None:
    """How much of the time from the first start to the last end lies in some interval. They may overlap."""
    ordered = sorted(intervals)
    if not ordered:
        return None
    covered = 0.0
    reached = ordered[0][0]
    for start, end in ordered:
        covered += max(0, end - max(start, reached))
        reached = max(reached, end)
    return covered / (reached - ordered[0][0]) if covered else None


def memory_bandwidth(device: torch.device, size_bytes: int) -> float:
    """In bytes a second: the better of reading a large tensor and copying it."""
    source, target = torch.ones(2, size_bytes // 4, device=device)

    def repeat(work: Callable[[], torch.Tensor]) -> None:
        results = [work() for _ in range(20)]
        results[-1].flatten()[0].item()  # Reading the last result waits for them all.

    read, copied = (warm_seconds(partial(repeat, work)) for work in (source.sum, partial(target.copy_, source)))
    return 20 * size_bytes / min(read, copied / 2)


def warm_seconds(work: Callable[[], None]) -> float:
    work()  # Compiles kernels and warms the allocator.
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _profiler(device: torch.device) -> profile:
    """A GPU's kernels are recorded whichever thread launches them. On a CPU, the engine's thread must be asked for."""
    if device.type == "cuda":
        return profile(activities=[ProfilerActivity.CUDA])
    return profile(activities=[ProfilerActivity.CPU], experimental_config=_ExperimentalConfig(profile_all_threads=True))
