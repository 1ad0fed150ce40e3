"""The engine: one thread that steps the batch, and a stream of chunks for each job."""

import asyncio
import gc
import itertools
import math
import threading
import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from queue import SimpleQueue

from tokenizers import Tokenizer

from raysponse.core.errors import ReplicaLost, server_error
from raysponse.core.job import Accepted, Chunk, Job
from raysponse.core.logs import log_failure
from raysponse.engine.cache.tiers import Tiers
from raysponse.engine.constraints import ConstraintFactory, GrammarPool
from raysponse.engine.interface import EngineStats, Pending, PlacedMedium, Runner, Span
from raysponse.engine.mailbox import Mailbox
from raysponse.engine.media_encoding import MediaEncoder
from raysponse.engine.output import check_job
from raysponse.engine.scheduler import Scheduler
from raysponse.engine.sequence import Sequence

MAX_FAILURES_IN_A_ROW = 8  # After some CUDA errors every step fails, until the process is replaced.
YOUNG_OBJECTS = 20_000  # More than a step of a full batch makes.


def collect_garbage_rarely() -> None:
    """For a process that runs an engine. By default Python would search every step's objects for cycles."""
    gc.set_threshold(YOUNG_OBJECTS)


class Stepper:
    """Runs one step: plan, forward pass, draw, commit. If a step fails, it finds the sequence that is to blame.

    On a GPU the next forward pass starts before the commit, and takes the drawn tokens on the device. Only its draw
    needs them on the host, so masks, penalties and text are all computed while that pass runs.
    """

    def __init__(self, runner: Runner, scheduler: Scheduler) -> None:
        self._runner = runner
        self._scheduler = scheduler
        self._started: tuple[list[Span], Pending] | None = None  # The next step, if it is running already.
        self.failures_in_a_row = 0

    def step(self) -> Mapping[int, Chunk | Exception]:
        """What each sequence wrote, or why it failed, by key."""
        spans, pending = self._started or (self._scheduler.plan(), None)
        self._started = None
        if not spans:
            return self._scheduler.wait_for_masks()
        following: list[Span] = []
        try:
            pending = pending or self._start(spans)
            pending.draw(late=self._scheduler.complete(spans))
            if self._runner.capacity.overlaps_steps:
                following = self._scheduler.plan_ahead(spans)
            if following:
                self._started = (following, self._start(following, after=pending))
            outputs = self._scheduler.commit(spans, pending.result())
        except Exception as error:
            log_failure("A step failed", error)
            return self._recover({span.key for span in spans + following})
        self.failures_in_a_row = 0
        return outputs

    def _start(self, spans: list[Span], after: Pending | None = None) -> Pending:
        pending = self._runner.start(spans, after)
        self._scheduler.start(spans)
        return pending

    def _recover(self, keys: set[int]) -> dict[int, Exception]:
        self.failures_in_a_row += 1
        self._started = None
        if len(keys) > 1:
            self._scheduler.quarantine(keys)
            return {}
        [key] = keys
        self._scheduler.remove(key)
        may_be_our_fault = self.failures_in_a_row > 1
        return {key: ReplicaLost() if may_be_our_fault else server_error("The model failed.")}


class Engine:
    """Generates for many jobs at once, over one runner.

    Make it, and call it, on one event loop. Only its own thread touches the scheduler and the runner.
    """

    def __init__(
        self,
        runner: Runner,
        tokenizer: Tokenizer,
        max_sequences: int,
        *,
        speculate: bool = True,
        tiers: Tiers | None = None,
    ) -> None:
        self._runner = runner
        self._tokenizer = tokenizer
        self._constraints = ConstraintFactory(tokenizer)
        self._grammars = GrammarPool()
        self.context_tokens = runner.capacity.context_tokens
        self.scheduler = Scheduler(runner, max_sequences, speculate, self._grammars, tiers)
        self._tiers = tiers
        self._stepper = Stepper(runner, self.scheduler)
        self._media = MediaEncoder(runner.media, self.context_tokens)
        self._keys = itertools.count()
        self._mailboxes: dict[int, Mailbox] = {}
        self._commands: SimpleQueue[Sequence | int | None] = SimpleQueue()  # Add this, remove that key, or stop.
        self._step_began = math.inf
        self._loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @property
    def stats(self) -> EngineStats:
        return self.scheduler.stats

    def is_healthy(self, stuck_after_s: float) -> bool:
        is_stuck = time.monotonic() - self._step_began > stuck_after_s
        is_failing = self._stepper.failures_in_a_row >= MAX_FAILURES_IN_A_ROW
        return self._thread.is_alive() and not is_stuck and not is_failing

    def close(self) -> None:
        self._commands.put(None)
        self._thread.join()
        self._grammars.close()
        self._media.close()
        if self._tiers:
            self._tiers.wait()

    async def generate(self, job: Job) -> AsyncGenerator[Accepted | Chunk, None]:
        """Accepted, and then chunks up to one with a finish. Closing it ends the work."""
        check_job(job, self._runner.vocabulary_size)
        job, media = await self._media.expand(job)
        constraint = await self._constraints.start_in(self._grammars, job)
        sequence = Sequence(next(self._keys), job, self._tokenizer, self._runner.capacity, constraint, media)
        mailbox = Mailbox()
        self._mailboxes[sequence.key] = mailbox
        is_ready = not (media or self.scheduler.cache.has_folder)
        if is_ready:
            self._commands.put(sequence)
        try:
            yield Accepted(len(job.prompt))
            if not is_ready:
                await self._prepare(sequence, media)
                self._commands.put(sequence)
            async with aclosing(mailbox.stream(self._mailboxes)) as chunks:
                async for chunk in chunks:
                    yield chunk
        finally:
            del self._mailboxes[sequence.key]
            self._commands.put(sequence.key)

    async def _prepare(self, sequence: Sequence, media: tuple[PlacedMedium, ...]) -> None:
        """Does the slow work that a sequence needs before its first step."""
        cache = self.scheduler.cache
        end = sequence.first_logit_position
        if cache.has_folder:
            await asyncio.to_thread(cache.fetch, sequence.placement, end)
        if media:
            await self._media.encode(sequence.job.tenant, media, cache.cached_tokens(sequence.placement, end))

    def _deliver(self, outputs: Mapping[int, Chunk | Exception]) -> None:
        for key, output in outputs.items():
            mailbox = self._mailboxes.get(key)
            if mailbox:
                mailbox.put(output)

    def _run(self) -> None:
        while self._take_commands():
            self._step_began = time.monotonic()
            outputs = self._stepper.step()
            if outputs:
                self._loop.call_soon_threadsafe(self._deliver, outputs)
            self._step_began = math.inf

    def _take_commands(self) -> bool:
        """Takes all that have come, and waits for more while there is nothing to run. False once it is closed."""
        while not (self.scheduler.sequences and self._commands.empty()):
            match self._commands.get():
                case Sequence() as sequence:
                    self.scheduler.add(sequence)
                case int(key):
                    self.scheduler.remove(key)
                case None:
                    return False
        return True
