"""Time single forward passes on the CPU, with no server, scheduler or sampler around them."""

import argparse
import random
import statistics
import time

import psutil
import torch

from raysponse.backend.load import load_forward
from raysponse.backend.model.forward import Forward
from raysponse.core.engine_options import EngineOptions
from raysponse.core.job import Job
from raysponse.core.source.model_source import ModelSource
from raysponse.engine.interface import Span

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_CASES = ["1x1@128", "1x6@128", "4x1@1800", "16x1@256", "1x150@1650", "1x510@0", "1x2000@0"]


def plan_steps(forward: Forward, vocabulary: int, sequences: int, new: int, cached: int) -> list[list[Span]]:
    """Each sequence has blocks of its own, and a long prompt takes several steps."""
    capacity = forward.capacity
    total = cached + new
    blocks = -(-total // capacity.block_size)
    chunk = capacity.step_tokens // sequences
    prompts = [random.Random(key).choices(range(vocabulary), k=total) for key in range(sequences)]
    return [
        [
            Span(
                key,
                Job(prompt, 1),
                prompt,
                start,
                min(start + chunk, total),
                range(key * blocks, (key + 1) * blocks),
                state=key,
            )
            for key, prompt in enumerate(prompts)
        ]
        for start in range(cached, total, chunk)
    ]


def write_every_block(forward: Forward, spans: list[Span]) -> None:
    """Unwritten pages all map to one page of zeros, and reading those would flatter attention."""
    for span in spans:
        forward.logits([Span(0, span.job, span.tokens, 0, 1, [block]) for block in span.blocks])


def median_seconds(forward: Forward, steps: list[list[Span]], budget: float) -> float:
    times: list[float] = []
    while sum(times) < budget:
        start = time.perf_counter()
        for spans in steps:
            forward.logits(spans)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=DEFAULT_CASES, help="SEQUENCESxNEW_TOKENS@CACHED_TOKENS")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub name, a folder or a GGUF file")
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--dtype", choices=["auto", "bfloat16"], default="auto")
    parser.add_argument("--seconds", type=float, default=1.5, help="to spend on each case")
    args = parser.parse_args()

    source = ModelSource.fetch(args.model, weights=True)
    options = EngineOptions(device="cpu", threads=args.threads, quantize=args.quantize, dtype=args.dtype, draft="none")
    start = time.perf_counter()
    forward, path, torch_threads, _ = load_forward(source, options)
    torch.set_num_threads(torch_threads)
    print(f"{path}, {args.threads} threads, loaded in {time.perf_counter() - start:.1f} s")
    for case in args.cases:
        sequences, new, cached = map(int, case.replace("@", "x").split("x"))
        steps = plan_steps(forward, source.config["vocab_size"], sequences, new, cached)
        write_every_block(forward, steps[0])
        seconds = median_seconds(forward, steps, args.seconds)
        print(f"{case:>12} {seconds * 1000:9.1f} ms {sequences * new / seconds:8.1f} tokens/s", flush=True)


if __name__ == "__main__":
    main()
