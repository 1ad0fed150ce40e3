"""Which tokens a sequence may draw next, under its grammar and its reasoning budget, and the threads that find out.

All of a constraint's state follows from the output, so replaying the output rebuilds it.
"""

import asyncio
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from enum import Enum, auto
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

from raysponse.core.errors import ApiError
from raysponse.core.job import Budget, Job
from raysponse.engine.detokenizer import TextStream
from raysponse.engine.reasoning import Phase, ReasoningTracker

Result = TypeVar("Result")

CACHED_GRAMMARS = 64
CHARACTER_GRACE_TOKENS = 3  # The most that it takes to finish a character.
SLOW_MASK_S = 0.002  # A JSON schema's usual mask takes a twentieth of this.
MASK_WAIT_S = 0.004  # How long a batch waits for its masks,
WAIT_PER_MASK_S = 0.0003  # and how much longer for each of them.
SLOW_LANE_NICENESS = 10
MAX_BUSY_LANES = 1024


class MaskDeadline(NamedTuple):
    """The processor time that a job's masks may take. A busy machine doesn't use it up."""

    longest_s: float = 1.0
    sustained_s: float = 1.0  # For each token. What a run of masks takes beyond this counts towards `longest_s`.


class Grammar:
    """One job's llguidance matcher, with an account of what its masks cost."""

    def __init__(self, matcher: LLMatcher, table: LLTokenizer, deadline: MaskDeadline) -> None:
        self._matcher = matcher
        self._table = table
        self._deadline = deadline
        self._overrun_s = 0.0
        self._last_cost_s: float | None = None
        self.is_slow = False  # Whether the last two masks were. Any grammar has a slow one now and then.

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._table, self._deadline)

    @property
    def was_just_slow(self) -> bool:
        return self._last_cost_s is not None and self._last_cost_s > SLOW_MASK_S

    def is_accepting(self) -> bool:
        return self._matcher.is_accepting()

    def admits(self, tokens: list[int]) -> bool:
        return self._matcher.validate_tokens(tokens) == len(tokens)

    def consume(self, token: int) -> None:
        """Costs up to as much as the mask before it, which had to try this token too."""
        if not self.was_just_slow:
            self._matcher.consume_token(token)
            return
        # llguidance holds the GIL while it consumes a token, unless it is given two matchers at once.
        idle = LLMatcher(self._table, 'start: ""', log_level=0)
        LLExecutor(1).consume_token_par([(self._matcher, token), (idle, token)])

    def replay(self, token: int) -> None:
        """Consumes a token that no mask was computed for."""
        started = time.perf_counter()
        self.consume(token)
        self._last_cost_s = time.perf_counter() - started

    def read_prefill(self, text: str, cancelled: threading.Event | None) -> None:
        """Any tokens with these bytes will do, so they need not be the prompt's."""
        for token in self._table.greedy_tokenize(text):
            if cancelled and cancelled.is_set():
                raise CancelledError
            self.replay(token)
            if self._matcher.is_error():
                message = "The prefill, which the answer is to continue, is not a start of its schema or grammar."
                raise ApiError(message, code="invalid_value")

    def compute_mask(self) -> bytes:
        started = time.thread_time()
        mask = self._matcher.compute_bitmask()
        cost_s = time.thread_time() - started
        _raise_if_failed(self._matcher)
        self.is_slow = cost_s > SLOW_MASK_S and (self._last_cost_s is None or self.was_just_slow)
        self._last_cost_s = cost_s
        if self._overrun_s + cost_s > self._deadline.longest_s:
            raise _grammar_failed("finding its next token takes too long. An ambiguous grammar can cause this.")
        self._overrun_s = max(0.0, self._overrun_s + cost_s - self._deadline.sustained_s)
        return mask


class ReasoningLimit:
    """Counts the reasoning's tokens, and at the limit makes the model write one of the budget's endings."""

    def __init__(self, limit: int, budget: Budget, tokenizer: Tokenizer, prompt: list[int]) -> None:
        self._limit = limit
        self._tokenizer = tokenizer
        self._tracker = ReasoningTracker(budget, tokenizer, prompt)
        self._stream = TextStream(tokenizer)
        self._is_inside_character = False
        self._endings = [tokenizer.encode(ending, add_special_tokens=False).ids for ending in budget.endings]
        self._forced: list[list[int]] = []  # What is left of each ending, once the limit is reached.

    @property
    def is_forcing(self) -> bool:
        return bool(self._forced)

    def add(self, token: int) -> None:
        text = self._stream.step(token)
        self._is_inside_character = not text
        self._tracker.add(token, text)
        if self._forced:
            self._forced = [ending[1:] for ending in self._forced if ending[0] == token and ending[1:]]

    def enforce(self, grammar: Grammar | None) -> None:
        """At the limit, begins those endings that the grammar admits."""
        if self._tracker.reasoning_tokens < self._limit:
            return
        grace = CHARACTER_GRACE_TOKENS if self._is_inside_character else 0
        is_spent = self._tracker.phase is Phase.REASONING and self._tracker.reasoning_tokens >= self._limit + grace
        if is_spent and not self._forced:
            self._forced = [ending for ending in self._endings if grammar is None or grammar.admits(ending)]

    def forced_mask(self) -> bytes:
        mask_bytes = self._tokenizer.get_vocab_size() // 8 + 1
        return _bits(ending[0] for ending in self._forced).to_bytes(mask_bytes, "little")


class Constraint:
    """A job's grammar and reasoning limit, as a mask over the next token. One thread uses it at a time."""

    def __init__(self, end_tokens: Iterable[int], grammar: Grammar | None, limit: ReasoningLimit | None) -> None:
        self.grammar = grammar
        self._limit = limit
        self._end_bits = _bits(end_tokens)
        self.mask: bytes | None = None

    @property
    def is_finished(self) -> bool:
        """Whether the grammar is satisfied and leaves nothing more to write."""
        if not (self.mask and self.grammar and self.grammar.is_accepting()):
            return False
        return not int.from_bytes(self.mask, "little") & ~self._end_bits

    def begin(self, resumed: Iterable[int], cancelled: threading.Event | None) -> None:
        """Replays another replica's output, and computes the first mask."""
        for token in resumed:
            if cancelled and cancelled.is_set():
                raise CancelledError
            if self._limit:
                self._limit.enforce(self.grammar)
                self._limit.add(token)
            if self.grammar:
                self.grammar.replay(token)
        self.mask = self._next_mask()

    def add(self, token: int) -> None:
        """Raises ApiError if the grammar can't go on."""
        if self.grammar:
            self.grammar.consume(token)
        if self._limit:
            self._limit.add(token)
        self.mask = self._next_mask()

    def draft_masks(self, draft: list[int]) -> list[bytes | None]:
        """The grammar's mask after each draft token, as far as it admits them and is quick about it.

        A reasoning limit that is reached within the draft may overrule these.
        """
        if self._limit and self._limit.is_forcing:
            return []
        if not (self.grammar and self.mask):
            return [None] * len(draft)
        masks: list[bytes | None] = []
        mask = self.mask
        grammar = self.grammar.copy()  # Some grammars can't roll back, and a draft must not fail the real one.
        with suppress(ApiError):
            for token in draft:
                if grammar.was_just_slow or not _allows(mask, token):
                    break
                grammar.consume(token)
                mask = grammar.compute_mask()
                masks.append(mask)
        return masks

    def _next_mask(self) -> bytes | None:
        if self._limit:
            self._limit.enforce(self.grammar)
            if self._limit.is_forcing:
                return self._limit.forced_mask()
        return self.grammar.compute_mask() if self.grammar else None


class ConstraintFactory:
    """Makes the constraints of one model's jobs, and keeps the grammars that it compiled lately."""

    def __init__(self, tokenizer: Tokenizer, deadline: MaskDeadline | None = None) -> None:
        self._tokenizer = tokenizer
        self._deadline = deadline or MaskDeadline()
        self._table_lock = threading.Lock()  # A table is large, and several tenants may want it at once.
        self._table = lru_cache(maxsize=2)(self._build_table)
        self._matcher = lru_cache(maxsize=CACHED_GRAMMARS)(_compile)

    def start(self, job: Job, cancelled: threading.Event | None = None) -> Constraint | None:
        """The job's constraint, if anything limits its tokens. This may take long."""
        grammar = None
        if job.constraints.grammar:
            with self._table_lock:
                table = self._table(job.end_tokens)
            grammar = Grammar(self._matcher(table, job.constraints.grammar).deep_copy(), table, self._deadline)
            grammar.read_prefill(job.constraints.prefill, cancelled)
        limit = None
        budget = job.constraints.budget
        if budget and budget.tokens is not None:
            limit = ReasoningLimit(budget.tokens, budget, self._tokenizer, job.prompt)
        if not (grammar or limit):
            return None
        constraint = Constraint(job.end_tokens, grammar, limit)
        constraint.begin(job.resumed, cancelled)
        return constraint

    async def start_in(self, pool: "GrammarPool", job: Job) -> Constraint | None:
        """As `start`, off the event loop. Cancelling it stops the work."""
        if not (job.constraints.grammar or job.resumed):
            return self.start(job)
        cancelled = threading.Event()
        try:
            return await asyncio.wrap_future(pool.submit(job.tenant, Lane.COMPILE, partial(self.start, job, cancelled)))
        finally:
            cancelled.set()

    def _build_table(self, end_tokens: frozenset[int]) -> LLTokenizer:
        known = sorted(token for token in end_tokens if self._tokenizer.id_to_token(token) is not None)
        return LLTokenizer(self._tokenizer.to_str(), eos_token=known or None)


class Lane(Enum):
    """A kind of grammar work. A tenant's quick masks never queue behind its slow ones, or behind its compiling."""

    COMPILE = auto()
    QUICK = auto()
    SLOW = auto()

    @staticmethod
    def of(grammar: Grammar) -> "Lane":
        return Lane.SLOW if grammar.is_slow else Lane.QUICK


class GrammarPool:
    """The threads that do grammar work, whose cost a client decides.

    Each tenant has one queue for each lane, and each queue that holds work has one thread. So a tenant's work waits
    only for its own, and however much of it there is, it takes a bounded share of the processor.
    """

    def __init__(self, wait_s: float = MASK_WAIT_S) -> None:
        self.wait_s = wait_s
        self._lock = threading.Lock()
        self._queues: dict[tuple[str, Lane], deque[tuple[Future[Any], Callable[[], Any]]]] = {}
        self._threads = ThreadPoolExecutor(MAX_BUSY_LANES, "grammars")
        self._slow_threads = ThreadPoolExecutor(MAX_BUSY_LANES, "slow-grammars", initializer=_lower_priority)

    def submit(self, tenant: str, lane: Lane, work: Callable[[], Result]) -> Future[Result]:
        """Cancelling the future drops work that has not begun."""
        future: Future[Result] = Future()
        key = (tenant, lane)
        with self._lock:
            if key not in self._queues:
                threads = self._slow_threads if lane is Lane.SLOW else self._threads
                threads.submit(self._drain, key)
                self._queues[key] = deque()
            self._queues[key].append((future, work))
        return future

    def wait_briefly(self, futures: Collection[Future[Any]]) -> None:
        """Waits for as long as quick masks take."""
        if futures:
            wait(futures, self.wait_s + WAIT_PER_MASK_S * len(futures))

    def close(self) -> None:
        with self._lock:
            queued = [future for queue in self._queues.values() for future, _ in queue]
        for future in queued:
            future.cancel()
        self._threads.shutdown()
        self._slow_threads.shutdown()

    def _drain(self, key: tuple[str, Lane]) -> None:
        while True:
            with self._lock:
                if not self._queues[key]:
                    del self._queues[key]
                    return
                future, work = self._queues[key].popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except BaseException as error:  # A panic in llguidance is no Exception.
                    future.set_exception(error if isinstance(error, Exception) else RuntimeError(type(error).__name__))


def _lower_priority() -> None:
    """Lets the forward pass have the cores first. Only Linux gives a thread a priority of its own."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.nice(SLOW_LANE_NICENESS)


def _compile(table: LLTokenizer, grammar: str) -> LLMatcher:
    # llguidance's default limits bound the work of compiling, and of each mask.
    matcher = LLMatcher(table, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    _raise_if_failed(matcher)
    return matcher


def _raise_if_failed(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise _grammar_failed(matcher.get_error().partition("\n")[0])


def _grammar_failed(reason: str) -> ApiError:
    return ApiError(f"The output's schema or grammar can't be enforced: {reason}", code="grammar_failed", status=400)


def _allows(mask: bytes, token: int) -> bool:
    return token // 8 < len(mask) and bool(mask[token // 8] >> token % 8 & 1)


def _bits(tokens: Iterable[int]) -> int:
    return sum(1 << token for token in set(tokens))
