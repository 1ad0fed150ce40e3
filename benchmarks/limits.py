"""Measure this machine's memory bandwidth and arithmetic, and the speeds that they allow a model. Needs `cc`."""

import argparse
import ctypes
import mmap
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
from step import DEFAULT_MODEL
from transformers import AutoConfig, PreTrainedConfig

from raysponse.core.source.model_source import ModelSource

MEMORY_BYTES = 1 << 30
ROUNDS = 5_000_000


def compile_loops() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_suffix(".c")
        library = f"{folder}/limits.so"
        subprocess.run(["cc", "-O2", "-march=native", "-shared", "-fPIC", source, "-o", library], check=True)
        return ctypes.CDLL(library)


def best_rate(work: Callable[[int], float], threads: int) -> float:
    """`work` takes its thread's number, and returns how much it did."""
    rates = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(15):
            start = time.perf_counter()
            rates.append(sum(pool.map(work, range(threads))) / (time.perf_counter() - start))
    return max(rates)


def measure_bandwidth(loops: ctypes.CDLL, threads: int) -> float:
    memory = mmap.mmap(-1, MEMORY_BYTES, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    ctypes.memset(address, 1, MEMORY_BYTES)
    share = MEMORY_BYTES // threads // mmap.PAGESIZE * mmap.PAGESIZE
    loops.read_memory.argtypes = [ctypes.c_size_t] * 3

    def read(streams: int, thread: int) -> float:
        loops.read_memory(address + thread * share, share, streams)
        return share

    return max(best_rate(partial(read, streams), threads) for streams in (2, 4, 8))


def measure_arithmetic(loops: ctypes.CDLL, name: str, threads: int) -> float:
    loop = loops[name]
    loop.argtypes = [ctypes.c_size_t]
    loop.restype = ctypes.c_double
    return best_rate(lambda _: loop(ROUNDS), threads)


@dataclass
class Limit:
    """A step takes as long as its reads or its multiply-adds, whichever is longer."""

    config: PreTrainedConfig
    bandwidth: float
    arithmetic: float
    weight_bytes: int

    def step(self, sequences: int, new: int, cached: int) -> float:
        config = self.config
        width = config.hidden_size
        layers = config.num_hidden_layers
        head_size = getattr(config, "head_dim", None) or width // config.num_attention_heads
        queries = head_size * config.num_attention_heads
        keys = head_size * config.num_key_value_heads
        body = layers * width * (2 * queries + 2 * keys + 3 * config.intermediate_size)
        head = width * config.vocab_size
        reads = (body + head) * self.weight_bytes + sequences * cached * layers * 2 * keys * 2
        products = sequences * (head + new * (body + layers * 2 * queries * (cached + new / 2)))
        return float(max(reads / self.bandwidth, products / self.arithmetic))

    def replies(self, sequences: int, new: int, cached: int, output: int) -> float:
        decoding = sum(self.step(sequences, 1, cached + new + done) for done in range(output - 1))
        return self.step(sequences, new, cached) + decoding

    def workloads(self) -> dict[str, float]:
        turns = sum(self.replies(4, 150, 1500 + turn * (150 + 24), 24) for turn in range(4))
        return {
            "single, tokens/s": 128 / self.replies(1, 30, 24, 128),
            "batch, tokens/s": 16 * 128 / self.replies(16, 175, 24, 128),
            "prefill, tokens/s": 2000 / self.step(1, 2025, 24),
            "agent, turns/s": 16 / (self.step(1, 1500, 0) + turns),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub name or a folder")
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    args = parser.parse_args()

    config = AutoConfig.from_pretrained(ModelSource.fetch(args.model, weights=False).folder)
    loops = compile_loops()
    bandwidth = measure_bandwidth(loops, args.threads)
    print(f"{args.threads} threads read {bandwidth / 1e9:.1f} GB/s. Limits for {args.model}:")
    for name in ("float32", "bfloat16", "int16", "int8"):
        if hasattr(loops, name):
            arithmetic = measure_arithmetic(loops, name, args.threads)
            limits = Limit(config, bandwidth, arithmetic, 1 if name == "int8" else 2).workloads()
            listed = "; ".join(f"{workload} {limit:.4g}" for workload, limit in limits.items())
            print(f"{name:>8} {arithmetic / 1e9:4.0f} billion multiply-adds/s: {listed}")


if __name__ == "__main__":
    main()
