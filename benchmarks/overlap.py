"""The engine's own work for each step, and how many steps overlap, around a device that only waits.

python benchmarks/overlap.py
"""

import asyncio
import gc
import json
import random
import time
from collections.abc import Collection, Sequence
from pathlib import Path

from tokenizers import Tokenizer

from raysponse.core.job import Budget, ConstraintSpec, Job, Sampling
from raysponse.engine.engine import Engine, collect_garbage_rarely
from raysponse.engine.interface import Capacity, Sampled, Span

TOKENIZER = Tokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
PROSE = " ".join(page.read_text() for page in sorted(Path(__file__).parents[1].glob("docs/*.md")))
WORDS = TOKENIZER.encode(" ".join(word for word in PROSE.split() if word.isalpha())).ids
STEP_S = 0.008
PROMPT_TOKENS = 500
OUTPUT_TOKENS = 600
CLOSER = TOKENIZER.id_to_token(2)
THINKING = ConstraintSpec(budget=Budget(4096, ("<think>",), (CLOSER,), (CLOSER,), {CLOSER: 2}, is_open=True))
SCHEMA = {"type": "object", "properties": {"notes": {"type": "string"}}, "required": ["notes"]}
STRUCTURED = ConstraintSpec(f"start: %json {json.dumps(SCHEMA)}")
OPENING = TOKENIZER.encode('{"notes":"').ids
DRAWS = [Sampled(token) for token in WORDS]


class WaitingStep:
    def __init__(self, spans: Sequence[Span], ends_at: float) -> None:
        self._spans = spans
        self._ends_at = ends_at

    def draw(self, late: Collection[int] = ()) -> None:
        pass

    def result(self) -> list[Sampled]:
        drawn = [say(draw) for span in self._spans for draw in span.draws()]
        time.sleep(max(0, self._ends_at - time.monotonic()))
        return drawn


def say(span: Span) -> Sampled:
    written = span.end - len(span.job.prompt)
    if written < len(OPENING) and span.job.constraints.grammar:
        return Sampled(OPENING[written])
    return DRAWS[(span.job.seed + written) % len(DRAWS)]


class WaitingRunner:
    """Its steps take a fixed time, one after another."""

    capacity = Capacity(16, 1 << 15, 8192, 8192, free_rows=64, overlaps_steps=True)
    vocabulary_size = TOKENIZER.get_vocab_size()
    media = None
    drafter = None
    pages = {}

    def __init__(self) -> None:
        self.steps = 0
        self.overlapped = 0
        self._busy_until = 0.0

    def start(self, spans: Sequence[Span], after: WaitingStep | None = None) -> WaitingStep:
        self.steps += 1
        self.overlapped += after is not None
        self._busy_until = max(self._busy_until, time.monotonic()) + STEP_S
        return WaitingStep(spans, self._busy_until)

    def release(self, key: int) -> None:
        pass


def make_job(number: int, mix: str) -> Job:
    rng = random.Random(number)
    start = rng.randrange(len(WORDS) - PROMPT_TOKENS)
    constraints = ConstraintSpec() if mix == "plain" else THINKING
    sampling = Sampling()
    if mix == "mixed" and number % 8 == 0:
        constraints = STRUCTURED
    if mix == "mixed" and number % 8 == 1:
        sampling = Sampling(presence_penalty=1.5)
    prompt = WORDS[start : start + PROMPT_TOKENS]
    seed = rng.randrange(len(WORDS))
    return Job(prompt, OUTPUT_TOKENS, sampling, seed, frozenset({0}), constraints=constraints)


async def measure(streams: int, mix: str) -> str:
    runner = WaitingRunner()
    engine = Engine(runner, TOKENIZER, streams)

    async def read(job: Job) -> None:
        async for _ in engine.generate(job):
            pass

    await read(Job(WORDS[:9], 1, end_tokens=frozenset({0}), constraints=STRUCTURED))  # Builds the grammars' table.
    jobs = [make_job(number, mix) for number in range(streams)]
    began = time.process_time()
    await asyncio.gather(*map(read, jobs))
    host_ms = 1000 * (time.process_time() - began) / runner.steps
    engine.close()
    share = runner.overlapped / runner.steps
    return f"{streams:3} streams, {mix:8}  {host_ms:5.2f} ms of processor a step  {share:4.0%} overlapped"


if __name__ == "__main__":
    gc.freeze()  # As Serve does in a replica.
    collect_garbage_rarely()
    for streams in (64, 256):
        for mix in ("plain", "thinking", "mixed"):
            print(asyncio.run(measure(streams, mix)), flush=True)
