"""The findings of `raysponse doctor --gpu`, one at a time, since each takes some seconds."""

import asyncio
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

import torch

from raysponse.backend.checkup.correctness import check_logits, check_sampler
from raysponse.backend.checkup.models import random_model
from raysponse.backend.checkup.speed import TimedEngine, Workload, memory_bandwidth
from raysponse.backend.model.forward import GIB, free_memory
from raysponse.core.errors import StartupError

Show = Callable[[str, str], None]  # A topic and its finding.
_LEAST_FREE_BYTES = 8 * GIB


class Plan(NamedTuple):
    shape: str
    one: Workload
    reasoning: Workload
    steady_s: float
    bandwidth_bytes: int


QUICK = Plan("1b", Workload(1, 128, 256), Workload(256, 128, 256), 5, GIB)


def check_gpu(show: Show) -> bool:
    """Whether the first GPU computes rightly."""
    if not torch.cuda.is_available():
        cause = "sees no GPU" if torch.backends.cuda.is_built() else "was built without CUDA"
        raise StartupError(f"torch {torch.__version__} {cause}.")
    device = torch.device("cuda")
    free = free_memory(device)
    if free < _LEAST_FREE_BYTES:
        raise StartupError(f"The check needs {_LEAST_FREE_BYTES // GIB} GiB of the GPU, and {free / GIB:.1f} is free.")
    try:
        return examine(device, QUICK, show)
    except torch.OutOfMemoryError:
        raise StartupError("The GPU ran out of memory during the check. Is something else using it?") from None


def examine(device: torch.device, plan: Plan, show: Show) -> bool:
    """Checks the device, and times it if it passes."""
    if not check(device, plan.shape, show):
        return False
    bandwidth = memory_bandwidth(device, plan.bandwidth_bytes)

    async def run() -> None:
        with closing(TimedEngine(random_model("llama", plan.shape, device))) as engine:
            await time_streams(engine, plan, bandwidth, show)

    asyncio.run(run())
    return True


def check(device: torch.device, shape: str, show: Show) -> bool:
    show("Device", f"{_describe(device)}, torch {torch.__version__}")
    torch.manual_seed(0)
    has_passed = True
    for run in (check_logits, check_sampler):
        result = run(shape, device)
        show(result.name, result.verdict)
        has_passed &= result.has_passed
    return has_passed


async def time_streams(engine: TimedEngine, plan: Plan, bandwidth: float, show: Show) -> None:
    forward = engine.forward
    show("Model", f"a Llama of the {plan.shape} shape, with random weights")
    show("Fused", ", ".join(forward.fused_layers) or "nothing")
    show("Graphs", f"for up to {max(forward.graphs.sizes)} rows" if forward.graphs else "none")
    show("Bandwidth", f"{bandwidth / 1e9:,.0f} GB/s")
    seconds = await engine.seconds(plan.one)
    share = engine.bandwidth_share(plan.one, seconds, bandwidth)
    show("One stream", f"{plan.one.output / seconds:,.0f} tokens/s; {share:.0%} of memory bandwidth")
    show(f"{plan.reasoning.streams} reasoning streams", str(await engine.steady(plan.reasoning, plan.steady_s)))


def _describe(device: torch.device) -> str:
    if device.type != "cuda":
        return "CPU"
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}, {gpu.total_memory / GIB:.0f} GiB"
