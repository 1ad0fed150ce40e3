"""Tokens a second with and without speculation, from an engine in this process."""

import argparse
import asyncio
import random
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from tokenizers import Tokenizer

from raysponse.backend.load import load_runner
from raysponse.core.engine_options import EngineOptions
from raysponse.core.job import Chunk, Job, Sampling
from raysponse.core.source.model_source import ModelSource
from raysponse.engine.engine import Engine
from raysponse.engine.interface import Runner

FILE = '''import csv
from dataclasses import dataclass


@dataclass
class Order:
    customer: str
    quantity: int
    price: float


def read_orders(path):
    """Read one order from each row of a CSV file."""
    with open(path, newline="") as file:
        return [Order(row["customer"], int(row["quantity"]), float(row["price"])) for row in csv.DictReader(file)]


def totals(orders):
    """Add up what each customer owes."""
    owed = {}
    for order in orders:
        owed[order.customer] = owed.get(order.customer, 0) + order.quantity * order.price
    return owed


def report(path):
    for customer, amount in sorted(totals(read_orders(path)).items()):
        print(f"{customer}: {amount:.2f}")
'''
NOUNS = "apple castle cloud desert farmer glass horse lantern meadow ocean paper queen road shadow tower valley wolf"
GREEDY = Sampling(temperature=0)
USUAL = Sampling(temperature=0.8, top_k=40, top_p=0.95)


def small_edit(rng: random.Random) -> str:
    return f"```python\n{FILE}```\nReplace `owed` with `debts` in this code."


def many_edits(rng: random.Random) -> str:
    return f"```python\n{FILE}```\nRewrite the whole file, with the class `Order` renamed to `Purchase`."


def story(rng: random.Random) -> str:
    words = rng.choices(NOUNS.split(), k=68)
    return f"Notes: {' '.join(words[8:])}\n\nTell a long story about these things: {' '.join(words[:8])}"


# The prompt, how the reply begins, streams, tokens for each, and sampling.
WORKLOADS: dict[str, tuple[Callable[[random.Random], str], str, int, int, Sampling]] = {
    "small-edit": (small_edit, "Here is the code with `owed` replaced by `debts`:\n```python\n", 1, 256, GREEDY),
    "many-edits": (many_edits, "```python\n", 1, 256, USUAL),
    "story": (story, "Once upon a time", 1, 128, USUAL),
    "story-4": (story, "Once upon a time", 4, 64, USUAL),
    "story-16": (story, "Once upon a time", 16, 48, USUAL),
}


def make_jobs(workload: str, tokenizer: Tokenizer, seed: int, tenant: str) -> list[Job]:
    """A workload's jobs, in ChatML. A tenant of their own keeps them from finding another run's cached prompts."""
    ask, opening, streams, length, sampling = WORKLOADS[workload]
    rng = random.Random(seed)
    ends = frozenset(tokenizer.encode("<|im_end|>", add_special_tokens=False).ids)
    texts = [f"<|im_start|>user\n{ask(rng)}<|im_end|>\n<|im_start|>assistant\n{opening}" for _ in range(streams)]
    prompts = [tokenizer.encode(text).ids for text in texts]
    return [
        Job(prompt, length, sampling, rng.getrandbits(32), ends, stop=("```",), tenant=tenant) for prompt in prompts
    ]


class Run(NamedTuple):
    overall: float  # Tokens a second.
    after_first: float  # The same, from the first token on.
    text: str


async def measure(runner: Runner, tokenizer: Tokenizer, jobs: list[Job], speculate: bool) -> Run:
    engine = Engine(runner, tokenizer, len(jobs), speculate=speculate)
    arrivals: list[float] = []

    async def read(job: Job) -> list[str]:
        texts = []
        async for message in engine.generate(job):
            if isinstance(message, Chunk):
                texts += [piece.text for piece in message.pieces]
                arrivals.extend([time.perf_counter()] * len(message.pieces))
        return texts

    start = time.perf_counter()
    replies = await asyncio.gather(*map(read, jobs))
    engine.close()
    after_first = (len(arrivals) - 1) / (arrivals[-1] - arrivals[0])
    return Run(len(arrivals) / (arrivals[-1] - start), after_first, "".join(map("".join, replies)))


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--draft", default="auto", help="self, none, or a smaller model")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    source = ModelSource.fetch(args.model, weights=True)
    runner = load_runner(source, EngineOptions(quantize=args.quantize, draft=args.draft))
    tokenizer = source.load_tokenizer()
    await measure(runner, tokenizer, [Job(list(range(100)), 4)], False)

    print(f"{'':16} {'without':>8} {'with':>8} {'ratio':>6} {'after first token':>18} {'same text':>10}")
    for workload in args.workloads:
        rounds = []
        same = 0
        for seed in range(args.rounds):
            runs = {}
            for speculate in (False, True) if seed % 2 else (True, False):
                jobs = make_jobs(workload, tokenizer, seed, f"{workload} {seed} {speculate}")
                runs[speculate] = await measure(runner, tokenizer, jobs, speculate)
            off = runs[False]
            on = runs[True]
            rounds.append((off.overall, on.overall, on.overall / off.overall, on.after_first / off.after_first))
            same += off.text == on.text
        without, with_, ratio, later = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{workload:16} {without:8.1f} {with_:8.1f} {ratio:6.2f} {later:18.2f} {same:>8}/{args.rounds}", flush=True
        )


if __name__ == "__main__":
    asyncio.run(main())
