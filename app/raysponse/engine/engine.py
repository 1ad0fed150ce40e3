"""The engine: one thread that steps the batch, and a stream of chunks for each job."""

import asyncio
import itertools
import math
import threading
import time
from collections.abc import AsyncGenerator, Mapping
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import cast

from tokenizers import Tokenizer

from raysponse.core.errors import ReplicaLost, server_error
from raysponse.core.job import Accepted, Chunk, Job
from raysponse.core.logs import log_failure
from raysponse.engine.constraints import Constraint, ConstraintFactory
from raysponse.engine.interface import AheadRunner, EngineStats, Pending, Runner, Sampled, Span
from raysponse.engine.mailbox import Mailbox
from raysponse.engine.media_encoding import MediaIntake
from raysponse.engine.scheduler import Scheduler
from raysponse.engine.sequence import Sequence


class Stepper:
    def __init__(self, runner: Runner, scheduler: Scheduler) -> None:
        self._runner, self._scheduler = runner, scheduler
        self._started: tuple[list[Span], Pending] | None = None  # The next step, if it is running already.
        self.failures_in_a_row = 0

    def step(self) -> Mapping[int, Chunk | Exception]:
        spans, pending = self._started or (self._scheduler.plan(), None)
        self._started = None
        try:
            sampled = (
                self._run_ahead(spans, pending) if self._runner.capacity.overlaps_steps else self._runner.run(spans)
            )
            news = self._scheduler.commit(spans, sampled)
        except Exception as error:
            log_failure("A step failed", error)
            self.failures_in_a_row += 1
            self._started = None  # It holds no other sequence than these.
            if len(spans) != 1:
                self._scheduler.isolate([span.key for span in spans])
                return {}
            self._scheduler.remove(spans[0].key)
            may_be_our_fault = self.failures_in_a_row > 1
            return {spans[0].key: ReplicaLost() if may_be_our_fault else server_error("The model failed.")}
        self.failures_in_a_row = 0
        return news

    def _run_ahead(self, spans: list[Span], pending: Pending | None) -> list[Sampled]:
        runner = cast(AheadRunner, self._runner)
        pending = pending or runner.start(spans)
        if following := self._scheduler.plan_ahead(spans):
            self._started = following, runner.start(following, after=pending)
        return pending.result()


# A chunk costs milliseconds of CPU on its way through Ray, so the more streams there are, the more each one merges.
LINGER_PER_STREAM_S, MIN_LINGER_S, MAX_LINGER_S = 0.015, 0.05, 0.25
MAX_FAILURES_IN_A_ROW = 8  # After some CUDA errors every step fails, until the process is replaced.


class Engine:
    """Make it, and call it, on one event loop. Only its own thread touches the scheduler and the runner."""

    def __init__(self, runner: Runner, tokenizer: Tokenizer, max_sequences: int, *, speculate: bool = True) -> None:
        self._runner, self._tokenizer = runner, tokenizer
        self.context_tokens = runner.capacity.context_tokens
        self.scheduler = Scheduler(runner, max_sequences, speculate)
        self._stepper = Stepper(runner, self.scheduler)
        self._guides = ConstraintFactory(tokenizer)
        self._compiler = ThreadPoolExecutor(1, "grammars")  # One, so that equal grammars are compiled once.
        self._intake = MediaIntake(getattr(runner, "media", None), runner.capacity.context_tokens)
        self._keys = itertools.count()
        self._mailboxes: dict[int, Mailbox] = {}
        self._orders: SimpleQueue[Sequence | int | None] = SimpleQueue()  # Add this, drop that key, or stop.
        self._step_began = math.inf
        self._loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._work, name="engine", daemon=True)
        self._thread.start()

    @property
    def load(self) -> EngineStats:
        return self.scheduler.load

    def is_healthy(self, stuck_after_s: float) -> bool:
        is_stuck = time.monotonic() - self._step_began > stuck_after_s
        return self._thread.is_alive() and not is_stuck and self._stepper.failures_in_a_row < MAX_FAILURES_IN_A_ROW

    def close(self) -> None:
        self._orders.put(None)
        self._thread.join()
        self._compiler.shutdown(cancel_futures=True)
        self._intake.close()

    async def generate(self, job: Job) -> AsyncGenerator[Accepted | Chunk, None]:
        job, media = await self._intake.expand(job) if job.media else (job, ())
        guide = await self._guide(job)
        sequence = Sequence(next(self._keys), job, self._tokenizer, self._runner.capacity, guide, media)
        mailbox = self._mailboxes[sequence.key] = Mailbox()
        if not media:
            self._orders.put(sequence)
        try:
            chunk = Chunk()
            yield Accepted(len(job.prompt))
            if media:
                await self._intake.encode(job.tenant, media, self._cached_tokens(sequence))
                self._orders.put(sequence)
            has_spoken = False  # The first words leave at once.
            while not chunk.finish:
                yield (chunk := await mailbox.take(self._linger_s() if has_spoken else 0))
                has_spoken = has_spoken or any(piece.text.strip() for piece in chunk.pieces)
        finally:
            del self._mailboxes[sequence.key]
            self._orders.put(sequence.key)

    async def _guide(self, job: Job) -> Constraint | None:
        if job.constraints.grammar or job.resumed:
            return await self._loop.run_in_executor(self._compiler, self._guides.start, job)
        return self._guides.start(job)

    def _cached_tokens(self, sequence: Sequence) -> int:
        found = self.scheduler.pool.find(sequence.block_names(0, len(sequence.tokens) - 1))
        return len(found) * self._runner.capacity.block_size

    def _linger_s(self) -> float:
        return min(max(MIN_LINGER_S, LINGER_PER_STREAM_S * len(self._mailboxes)), MAX_LINGER_S)

    def _deliver(self, news: Mapping[int, Chunk | Exception]) -> None:
        for key, one in news.items():
            if mailbox := self._mailboxes.get(key):
                mailbox.put(one)

    def _work(self) -> None:
        while self._take_orders():
            self._step_began = time.monotonic()
            if news := self._stepper.step():
                self._loop.call_soon_threadsafe(self._deliver, news)
            self._step_began = math.inf

    def _take_orders(self) -> bool:
        while not (self.scheduler.sequences and self._orders.empty()):
            match self._orders.get():
                case Sequence() as sequence:
                    self.scheduler.add(sequence)
                case int(key):
                    self.scheduler.remove(key)
                case None:
                    return False
        return True
