"""Checks the CUDA path against transformers on random weights, then times both. It downloads nothing.

PYTHONPATH=app python benchmarks/gpu.py
"""

import argparse
import asyncio
import copy
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple
from unittest.mock import MagicMock

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from raysponse.backend.cuda.kernels import kernels_for
from raysponse.backend.model.forward import Forward
from raysponse.backend.paged.forward import paged_forward
from raysponse.backend.runner import ModelRunner
from raysponse.backend.sampling.sampler import sample
from raysponse.core.engine_options import EngineOptions
from raysponse.core.job import Chunk, Job, Sampling
from raysponse.engine.interface import Capacity, Runner, Span

if not find_spec("llguidance"):
    sys.modules["llguidance"] = MagicMock()  # The engine imports it, but calls it only for grammars.

from raysponse.engine.engine import Engine

SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SHAPES = {
    "8b": (128256, 4096, 14336, 32, 32, 8),
    "1b": (128256, 2048, 8192, 16, 32, 8),
    "tiny": (512, 64, 128, 2, 4, 2),
}
SAMPLING = Sampling(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05)


class Workload(NamedTuple):
    streams: int
    prompt: int  # In tokens, as is the output.
    output: int

    def prompts(self, vocabulary_size: int) -> list[list[int]]:
        """New each time, or the engine would find them in its cache."""
        return [random_tokens(self.prompt, vocabulary_size) for _ in range(self.streams)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--shape", choices=SHAPES, default="8b")
    arguments = parser.parse_args()
    device = torch.device(arguments.device)
    sizes = dict(zip(SIZES, SHAPES[arguments.shape], strict=True))
    print(f"{torch.cuda.get_device_name() if device.type == 'cuda' else 'CPU'}, torch {torch.__version__}")

    torch.manual_seed(0)
    with torch.inference_mode():
        # Two layers, one with a window, leave room for a float32 copy to judge by.
        layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
        check_logits(random_model("qwen2", device, sizes | layers | {"use_sliding_window": True, "sliding_window": 48}))
        check_sampler(device, sizes["vocab_size"])
        compare_speed(random_model("llama", device, sizes), scale=1 if arguments.shape == "tiny" else 16)


def random_model(model_type: str, device: torch.device, settings: dict[str, object]) -> PreTrainedModel:
    config = AutoConfig.for_model(model_type, max_position_embeddings=8192, eos_token_id=None, **settings)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def check_logits(model: PreTrainedModel) -> None:
    """Our rounding error may be twice that of transformers in bfloat16, both measured against float32."""
    exact = copy.deepcopy(model).float()
    forward = paged_forward(model, EngineOptions(cache_gib=0.25), kernels_for(model.device))
    ours = []
    theirs = []
    for tokens, logits in mixed_batches(forward, model.config.vocab_size):
        ids = torch.tensor([tokens], device=model.device)
        truth, own = (each(ids, logits_to_keep=1).logits[0, 0].float() for each in (exact, model))
        ours.append((logits - truth).norm() / truth.norm())
        theirs.append((own - truth).norm() / truth.norm())
    our_error = torch.stack(ours).max().item()
    their_error = torch.stack(theirs).max().item()
    verdict(f"logits, {our_error:.2%} from float32 (transformers {their_error:.2%})", our_error <= 2 * their_error)


def mixed_batches(forward: Forward, vocabulary_size: int) -> Iterator[tuple[list[int], torch.Tensor]]:
    """Prompts in chunks beside decodes, and from the sixth step decodes alone, which replay a padded graph."""
    jobs = [Job(random_tokens(length, vocabulary_size), 8) for length in (1, 15, 16, 100, 333)]
    spans = first_spans(jobs, forward.capacity, chunk=77)
    for _ in range(8):
        sampling = [span for span in spans if span.samples]
        for span, logits in zip(sampling, forward.logits(spans), strict=True):
            yield list(span.tokens), logits
            span.tokens.append(int(logits.argmax()))
        spans = [following(span, chunk=77) for span in spans]


def check_sampler(device: torch.device, vocabulary_size: int) -> None:
    settings = [Sampling(temperature=0), Sampling(), Sampling(top_p=0.9), SAMPLING] * 16
    jobs = [Job([0], 1, each, seed, frozenset({1}), ignore_eos=True) for seed, each in enumerate(settings)]
    spans = [Span(key, job, [0], 0, 1, []) for key, job in enumerate(jobs)]
    logits = 3 * torch.randn(len(spans), vocabulary_size)
    verdict("draws equal to the CPU's", sample(logits.to(device, copy=True), spans) == sample(logits, spans))


def verdict(check: str, has_passed: bool) -> None:
    if not has_passed:
        raise SystemExit(f"{check}: FAILED")
    print(f"{check}: ok")


def compare_speed(model: PreTrainedModel, scale: int) -> None:
    one = Workload(1, 8 * scale, 16 * scale)
    many = Workload(64, 8 * scale, 16 * scale)
    prefill = Workload(2, 256 * scale, 1)
    # These go first, since our cache takes the memory that is left.
    bandwidth = memory_bandwidth(model.device, size_bytes=scale**2 << 23)
    theirs = {each: seconds(partial(generate, model, each)) for each in (one, many, prefill)}
    forward = paged_forward(model, EngineOptions(), kernels_for(model.device))
    print(f"fused: {forward.fused_layers or 'nothing'}")
    print(f"graphs: {forward.graphs.sizes if forward.graphs else 'none'}")
    runner = ModelRunner(forward, torch.get_num_threads())
    ours = asyncio.run(engine_seconds(runner, model.config.vocab_size, list(theirs)))

    def speeds(workload: Workload, tokens_each: int) -> str:
        tokens = workload.streams * tokens_each
        return f"{tokens / ours[workload]:,.0f} tokens/s, transformers {tokens / theirs[workload]:,.0f}"

    share = one.output * step_bytes(model, one.prompt + one.output // 2) / ours[one] / bandwidth
    print(f"memory bandwidth: {bandwidth / 1e9:,.0f} GB/s")
    print(f"one stream: {speeds(one, one.output)}; {share:.0%} of memory bandwidth (target 70%)")
    print(f"64 streams: {speeds(many, many.output)}; {theirs[many] / ours[many]:.2f}x (target 3x)")
    print(f"prefill: {speeds(prefill, prefill.prompt)}")


def memory_bandwidth(device: torch.device, size_bytes: int) -> float:
    """In bytes a second: the better of reading a large tensor and copying it."""
    source, target = torch.ones(2, size_bytes // 4, device=device)

    def repeat(work: Callable[[], torch.Tensor]) -> None:
        results = [work() for _ in range(20)]
        results[-1].flatten()[0].item()  # Reading the last result waits for them all.

    read, copied = (seconds(partial(repeat, work)) for work in (source.sum, partial(target.copy_, source)))
    return 20 * size_bytes / min(read, copied / 2)


def step_bytes(model: PreTrainedModel, context_tokens: int) -> int:
    """What a decode must read: the cache, and all weights but the input embedding."""
    config = model.config
    cached = context_tokens * config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim
    return (model.num_parameters(exclude_embeddings=True) + cached) * model.dtype.itemsize


def generate(model: PreTrainedModel, workload: Workload) -> None:
    ids = torch.tensor(workload.prompts(model.config.vocab_size), device=model.device)
    settings = {name: getattr(SAMPLING, name) for name in ("temperature", "top_k", "top_p", "min_p")}
    model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=workload.output, do_sample=True, **settings
    ).cpu()


async def engine_seconds(runner: Runner, vocabulary_size: int, workloads: list[Workload]) -> dict[Workload, float]:
    """Without speculation, with which a step could write several tokens for one read of the weights."""
    tokenizer = Tokenizer(WordLevel({f"t{token}": token for token in range(vocabulary_size)}, "t0"))
    engine = Engine(runner, tokenizer, EngineOptions().max_sequences, speculate=False)

    async def stream(job: Job) -> None:
        count = 0
        async for message in engine.generate(job):
            if isinstance(message, Chunk):
                count += len(message.pieces)
        if count != job.max_tokens:
            raise SystemExit(f"A stream ended after {count} of {job.max_tokens} tokens: choose a smaller --shape.")

    times = {}
    try:
        for workload in workloads:
            for _ in "warm-up", "timed":
                prompts = workload.prompts(vocabulary_size)
                began = time.perf_counter()
                jobs = [Job(prompt, workload.output, SAMPLING, seed) for seed, prompt in enumerate(prompts)]
                await asyncio.gather(*map(stream, jobs))
                times[workload] = time.perf_counter() - began
    finally:
        engine.close()
    return times


def first_spans(jobs: list[Job], capacity: Capacity, chunk: int) -> list[Span]:
    """The sequences' blocks interleave, as they do in a busy server."""
    width = max(len(job.prompt) + job.max_tokens for job in jobs) // capacity.block_size + 1
    if width * len(jobs) > capacity.block_count:
        raise SystemExit("The cache is too small for this workload: choose a smaller --shape.")
    blocks = list(range(width * len(jobs)))
    return [
        Span(key, job, list(job.prompt), 0, min(chunk, len(job.prompt)), blocks[key :: len(jobs)])
        for key, job in enumerate(jobs)
    ]


def following(span: Span, chunk: int) -> Span:
    return Span(span.key, span.job, span.tokens, span.end, min(span.end + chunk, len(span.tokens)), span.blocks)


def random_tokens(count: int, vocabulary_size: int) -> list[int]:
    return torch.randint(vocabulary_size, (count,)).tolist()


def seconds(work: Callable[[], None]) -> float:
    work()  # Compiles kernels and warms the allocator.
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


if __name__ == "__main__":
    main()
