"""Checks the CUDA path against transformers on random weights, then times both. It downloads nothing.

PYTHONPATH=app python benchmarks/gpu.py
"""

import argparse
import asyncio
import sys
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from unittest.mock import MagicMock

import torch
from transformers import PreTrainedModel

if not find_spec("llguidance"):
    sys.modules["llguidance"] = MagicMock()  # The engine imports it, but calls it only for grammars.

from raysponse.backend.checkup.models import SHAPES, random_model
from raysponse.backend.checkup.report import Plan, check, time_streams
from raysponse.backend.checkup.speed import SAMPLING, TimedEngine, Workload, memory_bandwidth, warm_seconds

TARGETS = "75% of memory bandwidth for one stream, and 95% busy time for 256, with the 8b shape on an H100"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--shape", choices=SHAPES, default="8b")
    arguments = parser.parse_args()
    device = torch.device(arguments.device)
    if not check(device, arguments.shape, show):
        raise SystemExit(1)
    if arguments.shape == "tiny":
        plan = Plan("tiny", Workload(1, 8, 16), Workload(256, 4, 16), steady_s=1, bandwidth_bytes=1 << 23)
        batches = [Workload(64, 8, 16), Workload(2, 256, 1)]
    else:
        plan = Plan(arguments.shape, Workload(1, 128, 256), Workload(256, 512, 1024), 20, bandwidth_bytes=1 << 31)
        batches = [Workload(64, 128, 256), Workload(2, 4096, 1)]
    asyncio.run(compare_speed(random_model("llama", plan.shape, device), plan, [plan.one, *batches]))
    show("Targets", TARGETS)


def show(topic: str, finding: str) -> None:
    print(f"{topic}: {finding}", flush=True)


async def compare_speed(model: PreTrainedModel, plan: Plan, workloads: list[Workload]) -> None:
    # These go first, since our cache takes the memory that is left.
    bandwidth = memory_bandwidth(model.device, plan.bandwidth_bytes)
    theirs = {workload: warm_seconds(partial(generate, model, workload)) for workload in workloads}
    with closing(TimedEngine(model)) as engine:
        for workload, their_s in theirs.items():
            our_s = await engine.seconds(workload)
            tokens = workload.streams * (workload.output if workload.output > 1 else workload.prompt)
            speeds = f"{tokens / our_s:,.0f} tokens/s, transformers {tokens / their_s:,.0f}; {their_s / our_s:.2f}x"
            show(f"{workload.streams} at once, {workload.prompt} tokens in and {workload.output} out", speeds)
        await time_streams(engine, plan, bandwidth, show)


def generate(model: PreTrainedModel, workload: Workload) -> None:
    ids = torch.tensor(workload.prompts(model.config.vocab_size), device=model.device)
    settings = {name: getattr(SAMPLING, name) for name in ("temperature", "top_k", "top_p", "min_p")}
    model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=workload.output, do_sample=True, **settings
    ).cpu()


if __name__ == "__main__":
    main()
