"""Which positions of which sequences the next forward pass computes, and what follows from its results."""

import itertools
from collections import Counter
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from functools import partial

from raysponse.core.errors import ApiError, server_error
from raysponse.core.job import Chunk
from raysponse.core.logs import log_failure
from raysponse.engine.cache import BlockPool, CacheManager
from raysponse.engine.constraints import GrammarPool, Lane
from raysponse.engine.interface import EngineStats, Runner, Sampled, Span
from raysponse.engine.sequence import Sequence, Status
from raysponse.engine.speculation import OVERLAP_GAIN, Allotment, DrafterPolicy, allot_drafts

MAX_SCORED_POSITIONS = 256  # In one step. Each takes a row of logits, as wide as the vocabulary.

Outputs = dict[int, Chunk | ApiError]  # By key.


@dataclass(slots=True)
class _Step:
    """A step while it is being planned."""

    prefill_budget: int
    scoring_budget: int
    spans: list[Span] = field(default_factory=list)
    underway: set[bytes] = field(default_factory=set)  # The hashes of the blocks that it fills.


class Scheduler:
    """Plans steps and commits their results. Decodes go first, and prompts share the tokens that are left.

    The queue has each tenant's oldest sequence, then each one's second oldest, and so on. A sequence that lacks room
    in the cache preempts those behind it. One whose grammar has not yet given its next mask sits the step out.
    """

    def __init__(
        self, runner: Runner, max_sequences: int, speculate: bool = True, grammars: GrammarPool | None = None
    ) -> None:
        capacity = runner.capacity
        self._runner = runner
        self._capacity = capacity
        self._max_sequences = min(max_sequences, capacity.step_tokens, capacity.state_count or max_sequences)
        self._speculates = speculate and capacity.free_rows > 0
        self._drafting = runner.drafter and DrafterPolicy(runner.drafter, capacity.free_rows)
        self._drafted: dict[int, list[int]] = {}  # What the drafter guessed for the step that was planned last.
        self._grammars = grammars or GrammarPool()
        self.pool = BlockPool(capacity.block_count)
        self.cache = CacheManager(capacity, self.pool)
        self.sequences: dict[int, Sequence] = {}  # Oldest first.
        self._queue: list[Sequence] | None = None  # Sorted anew when it is next needed.
        self._quarantined: set[int] = set()
        # Sequences whose last draws are with the grammar pool. Until those are back, their output is not ours to read.
        self._sitting_out: dict[int, Future[Chunk]] = {}
        self._preemptions = 0

    @property
    def stats(self) -> EngineStats:
        """Any thread may ask."""
        sequences = list(self.sequences.values())
        running = sum(sequence.status is Status.RUNNING for sequence in sequences)
        backlog = sum(len(sequence.tokens) - 1 - sequence.placement.computed for sequence in sequences)
        backlog_steps = max(0, backlog / self._capacity.step_tokens)
        return EngineStats(running, len(sequences) - running, self.cache.usage, backlog_steps, self._preemptions)

    def add(self, sequence: Sequence) -> None:
        self.sequences[sequence.key] = sequence
        self._queue = None
        if self._speculates:
            sequence.start_proposing()

    def remove(self, key: int) -> None:
        sequence = self.sequences.pop(key, None)
        if sequence is None:
            return
        if key in self._sitting_out:
            self._sitting_out.pop(key).cancel()
        self._free(sequence)
        sequence.status = Status.FINISHED
        self._quarantined.discard(key)
        self._queue = None

    def quarantine(self, keys: list[int]) -> None:
        """These were in a step that failed. Each is computed again by itself, as far as its next token."""
        for key in self.sequences.keys() & keys:
            self._free(self.sequences[key])
            self._quarantined.add(key)
        self._queue = None

    # Planning

    def plan(self) -> list[Span]:
        """The next step. It is empty if every sequence that could run is sitting out."""
        batch = self._batch()
        decode_count = sum(sequence.is_decoding for sequence in batch)
        step = _Step(prefill_budget=self._capacity.step_tokens - decode_count, scoring_budget=MAX_SCORED_POSITIONS)
        for sequence in batch:
            is_decoding = sequence.is_decoding  # One before it may just have preempted it.
            was_running = sequence.status is Status.RUNNING
            if not (is_decoding or self._may_prefill(sequence, step)):
                continue
            if not self._allocate(sequence):
                break
            if is_decoding:
                self._schedule(sequence, len(sequence.tokens), step)
            else:
                self._schedule_prefill(sequence, was_running, step)
        self._spend_leftover(step)
        return self._add_drafts(step.spans) if self._speculates else step.spans

    def plan_ahead(self, running: list[Span]) -> list[Span]:
        """The step after one that isn't committed yet, if all it takes is one more token for each. Else nothing.

        So admission, preemption and drafts happen in `plan` alone, while no step runs.
        """
        drawing = {span.key for span in running if span.samples and not span.draft_count}
        batch = self._batch()
        if any(sequence.key not in drawing or sequence.needs_last_token for sequence in batch):
            return []
        batch = [sequence for sequence in batch if sequence.output.room > 1]
        if self._speculates and self._allot_drafts(batch, len(batch)).counts:
            return []
        if not all(self._reserve(sequence, 1) for sequence in batch):
            return []
        return [sequence.span_ahead() for sequence in batch]

    def _batch(self) -> list[Sequence]:
        """The sequences that may be in the next step, in the order of the queue."""
        queue = self._sorted_queue()
        if self._sitting_out:
            queue = [sequence for sequence in queue if sequence.key not in self._sitting_out]
        return queue[: 1 if self._quarantined else self._max_sequences]

    def _sorted_queue(self) -> list[Sequence]:
        if self._queue is None:
            seen: Counter[str] = Counter()
            priority = {}
            for key, sequence in self.sequences.items():
                seen[sequence.job.tenant] += 1
                priority[key] = (key not in self._quarantined, seen[sequence.job.tenant])
            self._queue = sorted(self.sequences.values(), key=lambda sequence: priority[sequence.key])
        return self._queue

    def _may_prefill(self, sequence: Sequence, step: _Step) -> bool:
        """Whether the step has room for some of its prompt. If so, one that is not running takes its cached prefix."""
        if not step.prefill_budget or (sequence.output.unscored and not step.scoring_budget):
            return False
        if sequence.status is Status.RUNNING:
            return True
        return self.cache.adopt_prefix(sequence.placement, sequence.first_logit_position, step.underway)

    def _allocate(self, sequence: Sequence) -> bool:
        """Makes room for all of its tokens, so that no prompt is begun that can't be finished."""
        if not self._reserve(sequence, 0):
            for victim in reversed(self._sorted_queue()):
                self._preempt(victim)
                if victim is sequence:  # None behind it holds anything, so it is the one to wait.
                    return False
                if self._reserve(sequence, 0):
                    break
        sequence.status = Status.RUNNING
        return True

    def _schedule_prefill(self, sequence: Sequence, was_running: bool, step: _Step) -> None:
        start = sequence.placement.computed
        end = min(len(sequence.tokens), start + step.prefill_budget)
        if was_running and end < len(sequence.tokens):
            end -= step.prefill_budget // 2  # A long prompt leaves room for those behind it.
        if sequence.output.unscored > step.scoring_budget:
            end = min(end, sequence.first_logit_position + step.scoring_budget)
        if sequence.output.cached_tokens is None:  # After a preemption it would find its own work.
            sequence.output.cached_tokens = start
        self._schedule(sequence, end, step)
        step.prefill_budget -= end - start
        step.scoring_budget -= step.spans[-1].scored

    def _schedule(self, sequence: Sequence, end: int, step: _Step) -> None:
        span = sequence.span(end)
        step.spans.append(span)
        step.underway.update(self.cache.shared_hashes(sequence.placement, span.start, end))

    def _spend_leftover(self, step: _Step) -> None:
        """Long prompts get back the room that they left, if nothing else took it."""
        for index, span in enumerate(step.spans):
            extra = min(step.prefill_budget, len(span.tokens) - span.end)
            if extra and not self.sequences[span.key].output.unscored:
                step.spans[index] = self.sequences[span.key].span(span.end + extra)
                step.prefill_budget -= extra

    def _add_drafts(self, spans: list[Span]) -> list[Span]:
        """Draft tokens get only the rows and the blocks that nothing else wants."""
        scheduled = [self.sequences[span.key] for span in spans]
        decoding = [sequence for sequence in scheduled if sequence.is_decoding]
        counts, speedup = self._allot_drafts(decoding, sum(span.end - span.start for span in spans))
        self._drafted = self._run_drafter(decoding, spans, speedup)
        drafts = self._drafted or {
            sequence.key: sequence.proposer.propose(counts[sequence.key])
            for sequence in decoding
            if sequence.proposer and counts[sequence.key] and self._reserve(sequence, counts[sequence.key])
        }
        if not drafts:
            return spans
        masks = self._draft_masks(drafts)
        return [
            sequence.draft_span(drafts[span.key], masks[span.key]) if span.key in masks else span
            for sequence, span in zip(scheduled, spans, strict=True)
        ]

    def _run_drafter(self, decoding: list[Sequence], spans: list[Span], speedup_to_beat: float) -> dict[int, list[int]]:
        """Its drafts by key, if it would do better than the sequences' own text. It is for steps of a few decodes."""
        if not (self._drafting and spans and sum(sequence.may_draft for sequence in decoding) == len(spans)):
            return {}
        most = min(self._capacity.step_tokens // len(spans), *(sequence.output.room for sequence in decoding)) - 1
        count = self._drafting.count_for(spans, most, speedup_to_beat)
        if not count or not all(self._reserve(sequence, count) for sequence in decoding):
            return {}
        try:
            drafts = self._drafting.drafter.draft(spans, count)
        except Exception as error:  # If a sequence is to blame, the step itself will find out which.
            log_failure("A draft failed", error)
            return {}
        return {span.key: draft for span, draft in zip(spans, drafts, strict=True)}

    def _allot_drafts(self, decoding: list[Sequence], rows: int) -> Allotment:
        chances = {}
        for sequence in decoding:
            if sequence.proposer and sequence.may_draft:
                chances[sequence.key] = itertools.islice(sequence.proposer.chances(), sequence.output.room - 1)
        capacity = self._capacity
        if not capacity.overlaps_steps:
            return allot_drafts(chances, rows, capacity.step_tokens, capacity.free_rows)
        graphed_rows = max(self._max_sequences, capacity.free_rows)  # A larger decode would run eagerly.
        return allot_drafts(chances, rows, min(capacity.step_tokens, graphed_rows), capacity.free_rows, OVERLAP_GAIN)

    def _draft_masks(self, drafts: dict[int, list[int]]) -> dict[int, list[bytes | None]]:
        """The masks of each draft, but for those that a grammar doesn't give in time."""
        masks: dict[int, list[bytes | None]] = {}
        futures = {}
        for key, draft in drafts.items():
            output = self.sequences[key].output
            if output.constraint is None:
                masks[key] = [None] * len(draft)
            elif output.grammar is None:
                masks[key] = output.constraint.draft_masks(draft)
            else:  # The step's draws will queue in this lane too, so one that is late never runs beside them.
                work = partial(output.constraint.draft_masks, draft)
                futures[key] = self._grammars.submit(output.job.tenant, Lane.QUICK, work)
        self._grammars.wait_briefly(futures.values())
        for key, future in futures.items():
            if future.done() and not future.exception():
                masks[key] = future.result()
            future.cancel()
        return masks

    # Committing

    def commit(self, spans: list[Span], sampled: list[Sampled]) -> Outputs:
        """Takes a step's results. Returns what its sequences wrote, and what those wrote whose masks have come."""
        outputs: Outputs = {}
        quick = []
        row = 0
        for span in spans:
            rows = sampled[row : row + span.logit_count]
            row += len(rows)
            sequence = self.sequences.get(span.key)
            if sequence is None:
                continue  # It ended after this step was started.
            drawn = self._record(sequence, span, rows)
            if not drawn:
                continue
            if self._drafting and span.key in self._drafted:
                self._drafting.learn(self._drafted[span.key], [one.token for one in drawn])
            accept = partial(sequence.accept, span, drawn)
            grammar = sequence.output.grammar
            if grammar is None:
                outputs[span.key] = self._settle(sequence, accept)
                continue
            lane = Lane.of(grammar)
            self._sitting_out[span.key] = self._grammars.submit(span.job.tenant, lane, accept)
            if lane is Lane.QUICK:
                quick.append(self._sitting_out[span.key])
        if self._sitting_out:
            self._grammars.wait_briefly(quick)
            outputs |= self._collect_masks()
        return outputs

    def wait_for_masks(self) -> Outputs:
        """Stands in for a step when there is none to run. It returns soon, so that a new job needn't wait."""
        wait(self._sitting_out.values(), self._grammars.wait_s, FIRST_COMPLETED)
        return self._collect_masks()

    def _record(self, sequence: Sequence, span: Span, rows: list[Sampled]) -> list[Sampled]:
        """Notes what the step computed, and returns its draws."""
        self.cache.advance(sequence.placement, span.end - span.draft_count)
        if span.scored:
            sequence.output.add_prompt_logprobs([row.logprobs for row in rows[: span.scored] if row.logprobs])
            rows = rows[span.scored :]
        if rows and span.key in self._quarantined:
            self._quarantined.remove(span.key)
            self._queue = None
        return rows

    def _collect_masks(self) -> Outputs:
        ready = [key for key, future in self._sitting_out.items() if future.done()]
        return {key: self._settle(self.sequences[key], self._sitting_out.pop(key).result) for key in ready}

    def _settle(self, sequence: Sequence, accept: Callable[[], Chunk]) -> Chunk | ApiError:
        """Acts on what `accept` made of a sequence's draws. A failure ends that sequence alone."""
        try:
            chunk = accept()
        except Exception as error:
            self.remove(sequence.key)
            if isinstance(error, ApiError):
                return error
            log_failure("A sequence failed", error)
            return server_error("The model failed.")
        verified = len(sequence.tokens) - 1  # Draft tokens that were right are in the cache already.
        if verified > sequence.placement.computed and sequence.status is Status.RUNNING:
            self.cache.advance(sequence.placement, verified)
        if chunk.finish:
            self.remove(sequence.key)
        return chunk

    # The cache

    def _reserve(self, sequence: Sequence, extra_tokens: int) -> bool:
        return self.cache.reserve(sequence.placement, len(sequence.tokens) + extra_tokens)

    def _preempt(self, sequence: Sequence) -> None:
        self._preemptions += sequence.status is Status.RUNNING
        self._free(sequence)

    def _free(self, sequence: Sequence) -> None:
        self.cache.free(sequence.placement)
        self._runner.release(sequence.key)
        if sequence.status is Status.RUNNING:
            sequence.status = Status.PREEMPTED
