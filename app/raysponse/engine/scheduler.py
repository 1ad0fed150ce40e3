"""Which positions of which sequences the next forward pass computes, and what follows from its results."""

import itertools
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from functools import partial

from raysponse.core.errors import ApiError, server_error
from raysponse.core.job import Chunk
from raysponse.core.logs import log_failure
from raysponse.engine.cache.manager import CacheManager
from raysponse.engine.cache.tiers import Tiers
from raysponse.engine.constraints import GrammarPool, Lane
from raysponse.engine.interface import EngineStats, Runner, Sampled, Span
from raysponse.engine.sequence import RUNNING, Sequence, Status
from raysponse.engine.speculation import OVERLAP_GAIN, Allotment, DrafterPolicy, allot_drafts

MAX_SCORED_POSITIONS = 256  # In one step. Each takes a row of logits, as wide as the vocabulary.
BATCH_STEP_SHARE = 32  # Batch jobs get at most one in so many of a step's tokens, so that an arrival waits little.
CROWDED_SHARE = 0.75  # Of the free rows. A batch this large can't gain enough by drafts to forgo overlap.

Outputs = dict[int, Chunk | ApiError]  # By key.


@dataclass(slots=True)
class _Step:
    """A step while it is being planned."""

    prefill_budget: int
    scoring_budget: int
    batch_budget: int  # What batch jobs may take of the budget for prompts.
    is_ahead: bool  # Whether another step is running.
    spans: list[Span] = field(default_factory=list)
    underway: set[bytes] = field(default_factory=set)  # The hashes of the blocks that prompts are filling.


def _live_count(batch: list[Sequence]) -> int:
    """How many come before the batch jobs."""
    return bisect_left(batch, True, key=lambda sequence: sequence.job.is_batch)


class Scheduler:
    """Plans steps and commits their results. Decodes go first, and prompts share the tokens that are left.

    The queue has each tenant's oldest sequence, then each one's second oldest, and so on, with batch jobs last. A
    sequence that lacks room in the cache preempts those behind it. One whose grammar has not yet given its next mask
    sits the step out.
    """

    def __init__(
        self,
        runner: Runner,
        max_sequences: int,
        speculate: bool = True,
        grammars: GrammarPool | None = None,
        tiers: Tiers | None = None,
    ) -> None:
        capacity = runner.capacity
        self._runner = runner
        self._capacity = capacity
        self._max_sequences = min(max_sequences, capacity.step_tokens, capacity.state_count or max_sequences)
        self._speculates = speculate and capacity.free_rows > 0
        self._is_crowded = False
        self._drafting = runner.drafter and DrafterPolicy(runner.drafter, capacity.free_rows)
        self._drafted: dict[int, list[int]] = {}  # What the drafter guessed for the step that was planned last.
        self._grammars = grammars or GrammarPool()
        self.cache = CacheManager(capacity, runner.pages, tiers)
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
        running = sum(sequence.status is RUNNING for sequence in sequences)
        backlog = sum(len(sequence.tokens) - 1 - sequence.placement.computed for sequence in sequences)
        backlog_steps = max(0, backlog / self._capacity.step_tokens)
        return EngineStats(running, len(sequences) - running, self.cache.usage, backlog_steps, self._preemptions)

    def add(self, sequence: Sequence) -> None:
        self.sequences[sequence.key] = sequence
        self._queue = None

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
        self.cache.flush(everything=True)

    def quarantine(self, keys: set[int]) -> None:
        """These were in a step that failed. Each is computed again by itself, as far as its next token."""
        for key in self.sequences.keys() & keys:
            self._free(self.sequences[key])
            self._quarantined.add(key)
        self._queue = None

    # Planning

    def plan(self) -> list[Span]:
        """The next step, while none runs. It is empty if every sequence that could run is sitting out."""
        batch = self._batch()
        spans = self._plan(batch, running=None)
        if self._may_speculate(batch):
            spans = self._add_drafts(spans)
        self.cache.flush()
        return spans

    def plan_ahead(self, running: list[Span]) -> list[Span]:
        """The step after one that isn't committed yet. It is empty if that must wait.

        Preemption, quarantine and drafts happen in `plan` alone, since they need to know every token.
        """
        batch = self._batch()
        if self._quarantined or any(span.draft_count for span in running):
            return []
        if self._runner.media and any(sequence.is_unbatched for sequence in batch):
            return []
        if self._may_speculate(batch) and self._allot_drafts(batch, len(batch)).counts:
            return []
        spans = self._plan(batch, running)
        self.cache.flush()
        return spans

    def _plan(self, batch: list[Sequence], running: list[Span] | None) -> list[Span]:
        decoding = [sequence.is_decoding for sequence in batch]
        budget = self._capacity.step_tokens - sum(decoding)
        live = _live_count(batch)
        batch_budget = self._spare_rows(batch[:live]) - sum(decoding[live:]) if live < len(batch) else 0
        step = _Step(budget, MAX_SCORED_POSITIONS, batch_budget, is_ahead=running is not None)
        if running and not all(decoding):
            for span in running:
                self._note_underway(span, step)
        for sequence, is_decoding in zip(batch, decoding, strict=True):
            if sequence.output.unscored and sequence.in_flight:
                continue  # What it scores next depends on what the running step delivers.
            if is_decoding and sequence.status is RUNNING:  # One before it may just have preempted it.
                has_room = self._plan_decode(sequence, step)
            else:
                has_room = self._plan_prefill(sequence, step)
            if not has_room:
                if step.is_ahead and self._would_preempt(sequence):
                    return []
                break
        self._spend_leftover(step)
        return step.spans

    def start(self, spans: list[Span]) -> None:
        """Notes that the runner has started this step."""
        has_states = self._capacity.state_count
        for span in spans:
            sequence = self.sequences[span.key]
            sequence.in_flight = span
            sequence.holds_logits = False
            if has_states and span.start < span.end:
                self.cache.snapshot(sequence.placement, span.end, span.end > len(span.job.prompt))

    def complete(self, spans: list[Span]) -> set[int]:
        """Readies a step's carried spans for drawing. Returns the keys of those whose masks have not come."""
        late = set()
        for span in spans:
            sequence = self.sequences.get(span.key)
            if sequence is None or not span.is_carried:
                continue
            if span.key in self._sitting_out:
                sequence.holds_logits = True
                late.add(span.key)
            else:
                sequence.complete(span)
        return late

    def _batch(self) -> list[Sequence]:
        """The sequences that may be in the next step, in the order of the queue."""
        queue = self._sorted_queue()
        if self._sitting_out:
            queue = [sequence for sequence in queue if sequence.key not in self._sitting_out]
        if self._quarantined:
            return queue[:1]
        batch = queue[: self._max_sequences]
        live = _live_count(batch)
        return batch[: live + self._spare_rows(batch[:live])] if live < len(batch) else batch

    def _spare_rows(self, live: list[Sequence]) -> int:
        """How many tokens batch jobs may add to a step of these sequences."""
        most = self._capacity.step_tokens // BATCH_STEP_SHARE
        if not all(sequence.is_decoding for sequence in live):
            return 0  # Somebody waits for a first token.
        if live:
            most = min(most, self._capacity.free_rows - len(live))
        return max(1, most)

    def _sorted_queue(self) -> list[Sequence]:
        if self._queue is None:
            seen: Counter[tuple[str, bool]] = Counter()
            priority = {}
            for key, sequence in self.sequences.items():
                owner = (sequence.job.tenant, sequence.job.is_batch)
                seen[owner] += 1
                priority[key] = (key not in self._quarantined, sequence.job.is_batch, seen[owner])
            self._queue = sorted(self.sequences.values(), key=lambda sequence: priority[sequence.key])
        return self._queue

    def _plan_decode(self, sequence: Sequence, step: _Step) -> bool:
        """False if the cache has no room for it."""
        length = len(sequence.tokens)
        is_carried = sequence.in_flight is not None and sequence.in_flight.end == length
        length += is_carried
        if is_carried and length >= sequence.output.max_length:
            return True  # The running step draws its last token.
        if length > sequence.placement.reserved and not self._allocate(sequence, length, step):
            return False
        step.spans.append(sequence.carried_span() if is_carried else sequence.span(length))
        return True

    def _plan_prefill(self, sequence: Sequence, step: _Step) -> bool:
        """Gives it what the step has left, if anything. False if the cache has no room for it."""
        budget = min(step.prefill_budget, step.batch_budget) if sequence.job.is_batch else step.prefill_budget
        if budget <= 0 or (sequence.output.unscored and not step.scoring_budget):
            return True
        placement = sequence.placement
        was_running = sequence.status is RUNNING
        if not was_running and self.cache.is_worth_waiting(placement, sequence.first_logit_position, step.underway):
            return True
        # Room is made for all of its tokens, so that no prompt is begun that can't be finished.
        if not self._allocate(sequence, len(sequence.tokens), step):
            return False
        if sequence.output.cached_tokens is None:  # After a preemption it would find its own work.
            sequence.output.cached_tokens = placement.computed

        start = sequence.next_position
        stop = self._next_stop(sequence)
        end = min(stop, start + budget)
        if was_running and end < stop and not sequence.job.is_batch:
            end -= budget // 2  # A long prompt leaves room for those behind it.
        if sequence.output.unscored > step.scoring_budget:
            end = min(end, sequence.first_logit_position + step.scoring_budget)
        span = sequence.span(end)
        step.spans.append(span)
        self._note_underway(span, step)
        step.prefill_budget -= end - start
        step.scoring_budget -= span.scored
        step.batch_budget -= end - start
        return True

    def _next_stop(self, sequence: Sequence) -> int:
        """How far its next span may reach. A snapshot of its state can be taken only where a span ends."""
        start = sequence.next_position
        return next((stop for stop in sequence.placement.snapshot_stops if stop > start), len(sequence.tokens))

    def _note_underway(self, span: Span, step: _Step) -> None:
        sequence = self.sequences.get(span.key)
        if sequence:
            step.underway.update(self.cache.shared_hashes(sequence.placement, span.start, span.end))

    def _spend_leftover(self, step: _Step) -> None:
        """Long prompts get back the room that they left, if nothing else took it."""
        for index, span in enumerate(step.spans):
            if span.is_carried or span.samples:
                continue
            sequence = self.sequences[span.key]
            extra = min(step.prefill_budget, self._next_stop(sequence) - span.end)
            if extra > 0 and not (sequence.output.unscored or span.job.is_batch):
                step.spans[index] = sequence.span(span.end + extra)
                step.prefill_budget -= extra

    def _allocate(self, sequence: Sequence, token_count: int, step: _Step) -> bool:
        """Makes room for this many of its tokens, at the cost of those behind it if no step is running."""
        if self._take_pages(sequence, token_count):
            return True
        if step.is_ahead:
            return False
        for victim in reversed(self._sorted_queue()):
            held_pages = victim.status is RUNNING
            self._preempt(victim)
            if victim is sequence:  # None behind it holds anything, so it is the one to wait.
                break
            if held_pages and self._take_pages(sequence, token_count):
                return True
        return False

    def _take_pages(self, sequence: Sequence, token_count: int) -> bool:
        if sequence.status is RUNNING:
            return self.cache.reserve(sequence.placement, token_count)
        if not self.cache.admit(sequence.placement, sequence.first_logit_position, token_count):
            return False
        sequence.status = RUNNING
        return True

    def _would_preempt(self, sequence: Sequence) -> bool:
        """Whether it, or one behind it, would lose its pages if it found no room."""
        queue = self._sorted_queue()
        return any(each.status is RUNNING for each in queue[queue.index(sequence) :])

    def _may_speculate(self, batch: list[Sequence]) -> bool:
        """Proposers cost time for every token, so a batch too large to gain by drafts on a GPU goes without."""
        if not self._speculates:
            return False
        share = CROWDED_SHARE / 2 if self._is_crowded else CROWDED_SHARE
        was_crowded = self._is_crowded
        self._is_crowded = self._capacity.overlaps_steps and len(batch) > max(2, share * self._capacity.free_rows)
        if self._is_crowded and not was_crowded:
            for sequence in self.sequences.values():
                sequence.proposer = None
        if not self._is_crowded:
            for sequence in batch:
                sequence.start_proposing()
        return not self._is_crowded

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
        self.cache.flush()  # The drafter writes to the blocks.
        try:
            drafts = self._drafting.drafter.draft(spans, count)
        except Exception as error:  # If a sequence is to blame, the step itself will find out which.
            log_failure("A draft failed", error)
            return {}
        return {span.key: draft for span, draft in zip(spans, drafts, strict=True)}

    def _allot_drafts(self, decoding: list[Sequence], rows: int) -> Allotment:
        chances = {}
        for sequence in decoding:
            if sequence.proposer and sequence.may_draft and sequence.is_decoding:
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
            drawn = sampled[row : row + span.logit_count]
            row += len(drawn)
            sequence = self.sequences.get(span.key)
            if sequence is None:
                continue  # It ended after this step was started.
            if sequence.in_flight is span:
                sequence.in_flight = None
            if sequence.holds_logits and span.is_carried:
                continue  # Its mask was late, so it drew nothing.
            self.cache.advance(sequence.placement, span.end - span.draft_count)
            if not span.is_carried:
                drawn = self._record(sequence, span, drawn)
            if not drawn:
                continue
            grammar = sequence.output.grammar
            if grammar is None:
                outputs[span.key] = self._settle(sequence, sequence.accept, span, drawn)
                continue
            accept = partial(sequence.accept, span, drawn)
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
        """Notes what the step scored and verified, and returns its draws."""
        if span.scored:
            sequence.output.add_prompt_logprobs([row.logprobs for row in rows[: span.scored] if row.logprobs])
            rows = rows[span.scored :]
        if rows and span.key in self._quarantined:
            self._quarantined.remove(span.key)
            self._queue = None
        if self._drafting and span.key in self._drafted:
            self._drafting.learn(self._drafted[span.key], [row.token for row in rows])
        return rows

    def _collect_masks(self) -> Outputs:
        ready = [key for key, future in self._sitting_out.items() if future.done()]
        return {key: self._settle(self.sequences[key], self._sitting_out.pop(key).result) for key in ready}

    def _settle(self, sequence: Sequence, accept: Callable[..., Chunk], *arguments: object) -> Chunk | ApiError:
        """Acts on what `accept` made of a sequence's draws. A failure ends that sequence alone."""
        try:
            chunk = accept(*arguments)
        except Exception as error:
            self.remove(sequence.key)
            if isinstance(error, ApiError):
                return error
            log_failure("A sequence failed", error)
            return server_error("The model failed.")
        # Draft tokens that were right are in the cache already, and so is a token whose mask was late.
        verified = len(sequence.tokens) - (not sequence.holds_logits)
        if verified > sequence.placement.computed and sequence.status is RUNNING:
            self.cache.advance(sequence.placement, verified)
        if chunk.finish:
            self.remove(sequence.key)
        return chunk

    # The cache

    def _reserve(self, sequence: Sequence, extra_tokens: int) -> bool:
        return self.cache.reserve(sequence.placement, len(sequence.tokens) + extra_tokens)

    def _preempt(self, sequence: Sequence) -> None:
        self._preemptions += sequence.status is RUNNING
        self._free(sequence)

    def _free(self, sequence: Sequence) -> None:
        self.cache.free(sequence.placement)
        self._runner.release(sequence.key)
        sequence.in_flight = None
        sequence.holds_logits = False
        if sequence.status is RUNNING:
            sequence.status = Status.PREEMPTED
