"""Which positions of which sequences the next forward pass computes."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from raysponse.core.errors import ApiError, server_error
from raysponse.core.job import Chunk
from raysponse.core.logs import log_failure
from raysponse.engine.blocks import BlockPool
from raysponse.engine.interface import EngineStats, Runner, Sampled, Span
from raysponse.engine.sequence import Sequence
from raysponse.engine.speculation import AHEAD_GAIN, allot


class Scheduler:
    """Decodes go first and prompts share what is left. Sequences take blocks from those behind them in the line.

    The line has each tenant's oldest, then each one's second oldest, and so on.
    """

    def __init__(self, runner: Runner, max_sequences: int, speculate: bool = True) -> None:
        self._runner, self._capacity = runner, runner.capacity
        self._state_count = self._capacity.state_count or None
        self._max_sequences = min(max_sequences, self._capacity.step_tokens, self._state_count or max_sequences)
        self._speculates = speculate and self._capacity.free_rows > 0
        self.pool = BlockPool(self._capacity.block_count)
        self.sequences: dict[int, Sequence] = {}  # Oldest first.
        self._line: list[Sequence] | None = None  # Made anew when they change.
        self._suspects: set[int] = set()
        self._preemptions = 0

    @property
    def load(self) -> EngineStats:
        """Any thread may ask."""
        sequences = list(self.sequences.values())
        running = sum(bool(one.blocks) for one in sequences)
        backlog = sum(len(one.tokens) - 1 - one.computed for one in sequences) / self._capacity.step_tokens
        cache_use = 1 - self.pool.free / self._capacity.block_count
        return EngineStats(running, len(sequences) - running, cache_use, max(0, backlog), self._preemptions)

    def add(self, sequence: Sequence) -> None:
        self.sequences[sequence.key], self._line = sequence, None
        if self._speculates:
            sequence.start_guessing()

    def remove(self, key: int) -> None:
        if sequence := self.sequences.pop(key, None):
            self._evict(sequence)
            self._suspects.discard(key)
            self._line = None

    def isolate(self, keys: list[int]) -> None:
        """They were in a step that failed. Each is computed again by itself, as far as its next token."""
        for key in self.sequences.keys() & keys:
            self._evict(self.sequences[key])
            self._suspects.add(key)
        self._line = None

    def plan(self) -> list[Span]:
        batch = self._batch()
        prefill_budget = self._capacity.step_tokens - sum(sequence.is_decoding for sequence in batch)
        spans: list[Span] = []
        underway: set[bytes] = set()
        for sequence in batch:
            decoding, has_begun = sequence.is_decoding, bool(sequence.blocks)
            if not (decoding or prefill_budget):
                continue
            if not has_begun and not self._adopt_prefix(sequence, underway):
                continue
            if not self._grow(sequence):
                self._preemptions += has_begun
                self._evict(sequence)  # None behind it holds a block, so it is the one to wait.
                break
            start = sequence.computed
            end = min(len(sequence.tokens), start + (1 if decoding else prefill_budget))
            if has_begun and end < len(sequence.tokens):
                end -= prefill_budget // 2  # A long prompt leaves room for those behind it.
            if not decoding:
                prefill_budget -= end - start
            if sequence.cached_tokens is None:
                sequence.cached_tokens = start
            underway.update(self._shared_names(sequence, start, end))
            spans.append(sequence.span(start, end))
        for index, span in enumerate(spans):  # What they didn't need goes back.
            if extra := min(prefill_budget, len(span.tokens) - span.end):
                spans[index] = replace(span, end=span.end + extra)
                prefill_budget -= extra
        return self._with_guesses(spans) if self._speculates else spans

    def plan_ahead(self, running: list[Span]) -> list[Span]:
        """The step after one that isn't committed yet, if all it takes is one more token for each. Else nothing.

        So admission, preemption and guessing happen in `plan` alone, while no step runs.
        """
        drawing = {span.key for span in running if span.samples and not span.guessed}
        batch = self._batch()
        if any(sequence.key not in drawing or sequence.needs_last_token for sequence in batch):
            return []
        batch = [sequence for sequence in batch if sequence.room > 1]
        if self._allot_guesses(batch, len(batch)) or not all(self._reserve(sequence, 1) for sequence in batch):
            return []
        return [sequence.span_ahead() for sequence in batch]

    def commit(self, spans: list[Span], sampled: list[Sampled]) -> dict[int, Chunk | ApiError]:
        news: dict[int, Chunk | ApiError] = {}
        rows = iter(sampled)
        for span in spans:
            drawn = [next(rows) for _ in range(span.logit_count)]
            if not (sequence := self.sequences.get(span.key)):
                continue  # It ended after this step was started.
            sequence.computed = span.end - span.guessed
            try:
                chunk = sequence.accept(span, drawn) if drawn else None
            except Exception as error:
                if not isinstance(error, ApiError):
                    log_failure("A sequence failed", error)
                news[span.key] = error if isinstance(error, ApiError) else server_error("The model failed.")
                self.remove(span.key)
                continue
            self._publish(sequence, span.start)
            if chunk:
                news[span.key] = chunk
                if span.key in self._suspects:
                    self._suspects.remove(span.key)
                    self._line = None
                if chunk.finish:
                    self.remove(span.key)
        return news

    def _batch(self) -> list[Sequence]:
        return self._lined_up()[: 1 if self._suspects else self._max_sequences]

    def _lined_up(self) -> list[Sequence]:
        if self._line is None:
            turns: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
            place = {key: next(turns[one.job.tenant]) for key, one in self.sequences.items()}
            self._line = sorted(
                self.sequences.values(), key=lambda one: (one.key not in self._suspects, place[one.key])
            )
        return self._line

    def _with_guesses(self, spans: list[Span]) -> list[Span]:
        """Guesses get only the rows and the blocks that nothing else wants."""
        decoding = [sequence for span in spans if (sequence := self.sequences[span.key]).is_decoding]
        counts = self._allot_guesses(decoding, sum(span.end - span.start for span in spans))
        guessing = {
            sequence.key: sequence.guessing_span(count)
            for sequence in decoding
            if (count := counts.get(sequence.key)) and self._reserve(sequence, count)
        }
        return [guessing.get(span.key, span) for span in spans]

    def _allot_guesses(self, decoding: list[Sequence], rows: int) -> Counter[int]:
        chances = {one.key: itertools.islice(one.guesser.chances(), one.room - 1) for one in decoding if one.guesser}
        capacity, most_rows = self._capacity, self._capacity.step_tokens
        if not capacity.overlaps_steps:
            return allot(chances, rows, most_rows, capacity.free_rows)
        graphed_rows = max(self._max_sequences, capacity.free_rows)  # A larger decode would run eagerly.
        return allot(chances, rows, min(most_rows, graphed_rows), capacity.free_rows, AHEAD_GAIN)

    def _publish(self, sequence: Sequence, start: int) -> None:
        first = start // self._capacity.block_size
        for index, name in enumerate(self._shared_names(sequence, start, sequence.computed), first):
            self.pool.publish(sequence.blocks[index], name)

    def _shared_names(self, sequence: Sequence, start: int, end: int) -> list[bytes]:
        return sequence.block_names(start, end) if self._capacity.shares_blocks else []

    def _adopt_prefix(self, sequence: Sequence, underway: set[bytes]) -> bool:
        """False where this very step computes more of the prefix: waiting one step is cheaper than repeating it."""
        names = self._shared_names(sequence, 0, len(sequence.tokens) - 1)  # The last position yields the logits.
        found = self.pool.find(names)
        if len(found) < len(names) and names[len(found)] in underway:
            return False
        self.pool.hold(found)
        sequence.blocks, sequence.computed = found, len(found) * self._capacity.block_size
        return True

    def _grow(self, sequence: Sequence) -> bool:
        """Give it blocks for all its tokens, so that no prompt is begun that can't be finished."""
        last_first = reversed(self._lined_up())
        while self._lacks_state(sequence) or not self._reserve(sequence, 0):
            if (last := next(last_first)) is sequence:
                return False
            self._preemptions += bool(last.blocks)
            self._evict(last)
        return True

    def _lacks_state(self, sequence: Sequence) -> bool:
        """States go with blocks, so a sequence that was passed in the line may still hold one."""
        if sequence.blocks or self._state_count is None:
            return False
        return sum(bool(one.blocks) for one in self.sequences.values()) >= self._state_count

    def _reserve(self, sequence: Sequence, extra_tokens: int) -> bool:
        """Blocks for its tokens and some more, if enough are free."""
        missing = -(-(len(sequence.tokens) + extra_tokens) // self._capacity.block_size) - len(sequence.blocks)
        if missing > self.pool.free:
            return False
        sequence.blocks += [self.pool.allocate() for _ in range(missing)]
        return True

    def _evict(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        self._runner.release(sequence.key)
        sequence.blocks, sequence.computed = [], 0
