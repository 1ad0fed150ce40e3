"""Drafts and overlapped steps change no output. The model mostly copies what it reads through the block table."""

import random
import zlib
from dataclasses import replace
from types import SimpleNamespace

import pytest

from raysponse.core.job import Budget, ConstraintSpec, Job, Logprobs, Sampling
from raysponse.engine.constraints import ConstraintFactory, GrammarPool
from raysponse.engine.engine import Stepper
from raysponse.engine.interface import Capacity, ExtendedTokens, Sampled
from raysponse.engine.scheduler import Scheduler
from raysponse.engine.sequence import Sequence
from support.checkpoints import byte_tokenizer

TOKENIZER = byte_tokenizer()
CONSTRAINTS = ConstraintFactory(TOKENIZER)
END = TOKENIZER.token_to_id("<|im_end|>")
LETTERS = TOKENIZER.encode("abcdefghijklmnopqrstuvwxyz").ids
PERIOD = 13
BUDGET = Budget(17, ("<think>",), ("</think>",), ("</think>:",), {}, is_open=True)
CONTROLS = [
    ConstraintSpec(),
    ConstraintSpec("start: /[a-w]{30}/"),
    ConstraintSpec(None, BUDGET),
    ConstraintSpec('start: /[a-z]{9}/ "1" /[a-z]+/'),
]


class SlippingDrafter:
    """Draws as its bench does, through the same cache, but for a share of `slips`."""

    def __init__(self, bench, slips):
        self.bench = bench
        self.slips = slips
        self.rng = random.Random(0)
        self.passes = 0

    def cost(self, spans, count):
        return 0.2 * count

    def draft(self, spans, count):
        self.passes += count
        return [self.draft_one(span, count) for span in spans]

    def draft_one(self, span, count):
        tokens = [span.tokens[span.start]]
        for position in range(span.start, span.start + count):
            self.bench.cache[span.blocks[position // 4], position % 4] = tokens[-1]
            right = self.bench.draw(replace(span, end=position + 1, mask=None)).token
            tokens.append(self.rng.choice(LETTERS) if self.rng.random() < self.slips else right)
        return tokens[1:]


class Bench:
    """Says what it said `PERIOD` tokens ago, but for a share of `slips`."""

    pages = {}
    media = None

    def __init__(
        self, slips=0.1, block_count=200, step_tokens=64, speculate=True, wait_s=60, draft_slips=None, **capabilities
    ):
        self.drafter = None if draft_slips is None else SlippingDrafter(self, draft_slips)
        self.capacity = Capacity(4, block_count, step_tokens, 4 * block_count, **capabilities)
        self.scheduler = Scheduler(self, 8, speculate, GrammarPool(wait_s))
        self.stepper = Stepper(self, self.scheduler)
        self.slips, self.cache, self.outputs = slips, {}, []
        self.steps = self.guessed = self.carried = self.late = 0

    def start(self, spans, after=None):
        assert spans and sum(span.end - span.start for span in spans) <= self.capacity.step_tokens
        self.steps += 1
        self.guessed += sum(span.draft_count for span in spans)
        self.carried += bool(after)
        for span in spans:
            for p in range(span.start, span.end):
                self.cache[span.blocks[p // 4], p % 4] = after.tokens[span.key] if span.is_carried else span.tokens[p]
        pending = SimpleNamespace()

        def draw(late):
            self.late += len(late)
            drawn = [(each.key, self.draw(each)) for span in spans for each in span.draws()]
            pending.tokens = {key: one.token for key, one in drawn if key not in late}
            pending.result = lambda: [one for _, one in drawn]

        pending.draw = draw
        return pending

    def draw(self, span):
        seen = [self.cache[span.blocks[p // 4], p % 4] for p in range(span.end)]
        rng = random.Random(zlib.crc32(repr(seen).encode()))
        token = rng.choice([*LETTERS, END]) if rng.random() < self.slips else seen[-PERIOD:][0]
        if span.mask is not None and not (bits := int.from_bytes(span.mask, "little")) >> token & 1:
            token = (bits & -bits).bit_length() - 1
        return Sampled(token, Logprobs(-rng.random()))

    def release(self, key):
        pass

    def add(self, job):
        self.scheduler.add(Sequence(len(self.outputs), job, TOKENIZER, self.capacity, CONSTRAINTS.start(job)))
        self.outputs.append([])

    def step(self):
        for key, chunk in self.stepper.step().items():
            self.outputs[key] += chunk.pieces + [chunk.finish] * bool(chunk.finish)

    def finish(self, *jobs):
        for job in jobs:
            self.add(job)
        while self.scheduler.sequences:
            self.step()
        return self.outputs


def plain_output(job, slips=0.1):
    return Bench(slips).finish(job)[0]


def tokens_of(output):
    return [piece.token for piece in output if not isinstance(piece, str)]


@pytest.mark.parametrize(
    "capabilities",
    [
        {"free_rows": 32},
        {"free_rows": 32, "draft_slips": 0.2},
        {"overlaps_steps": True},
        {"free_rows": 3, "overlaps_steps": True},
        {"free_rows": 32, "wait_s": -60},  # No mask is waited for.
        {"overlaps_steps": True, "wait_s": -60},
    ],
)
def test_output_is_the_same_through_stops_grammars_preemption_departures_and_reuse(capabilities):
    guessed = carried = 0
    for seed in range(25):
        rng = random.Random(seed)
        bench = Bench(0.1, rng.randint(40, 60), rng.choice([5, 16, 64]), **capabilities)
        jobs, departed = [], set()
        for _ in range(10):
            prompt = rng.choices(LETTERS, k=PERIOD) * 2
            if jobs and rng.random() < 0.5:  # It finds whatever an earlier one left in the cache.
                key = rng.randrange(len(jobs))
                prompt = (jobs[key].prompt + tokens_of(plain_output(jobs[key])))[:90]
            control = rng.choice(CONTROLS) if seed % 2 else ConstraintSpec()
            stop = rng.choice([(), ("q",), ("a", "zz")])
            jobs.append(Job(prompt, rng.randint(1, 60), end_tokens=frozenset({END}), stop=stop, constraints=control))
            bench.add(jobs[-1])
            for _ in range(rng.randint(0, 12)):
                if bench.scheduler.sequences:
                    bench.step()
            if rng.random() < 0.2:
                departed.add(key := rng.randrange(len(jobs)))
                bench.scheduler.remove(key)
        outputs, stayed = bench.finish(), [key for key in range(10) if key not in departed]
        assert [outputs[key] for key in stayed] == [plain_output(jobs[key]) for key in stayed]
        assert bench.scheduler.stats.cache_use == 0
        guessed, carried = guessed + bench.guessed, carried + bench.carried
    assert (guessed > 100, carried > 100) == ("free_rows" in capabilities, "overlaps_steps" in capabilities)


@pytest.mark.parametrize("control", [ConstraintSpec(), ConstraintSpec("start: /[a-z]+/"), ConstraintSpec(None, BUDGET)])
def test_copying_takes_few_steps(control):
    job, bench = Job(LETTERS[:PERIOD] * 2, 100, constraints=control), Bench(slips=0, free_rows=4)
    assert bench.finish(job) == [plain_output(job, slips=0)]
    assert bench.steps < 45


@pytest.mark.parametrize(
    ("settings", "sampling", "count"),
    [
        ({"speculate": False}, Sampling(), 1),
        ({}, Sampling(mirostat_mode=2), 1),
        ({"slips": 0.9}, Sampling(), 8),
    ],
)
def test_it_is_off_where_told_or_unable_or_unprofitable(settings, sampling, count):
    bench = Bench(**{"slips": 0, "free_rows": 2} | settings)
    bench.finish(*(Job(LETTERS[start : start + PERIOD], 60, sampling) for start in range(count)))
    assert bench.guessed == 0


def test_a_drafter_saves_steps_on_new_text_and_is_given_up_where_it_is_wrong():
    job = Job(LETTERS, 600, ignore_eos=True)
    good = Bench(slips=1, free_rows=6, draft_slips=0.1)
    bad = Bench(slips=1, free_rows=6, draft_slips=1)
    assert good.finish(job) == bad.finish(job) == [plain_output(job, slips=1)]
    assert good.steps < 220
    assert bad.drafter.passes < 200


def test_a_drafter_is_left_out_of_a_full_batch_and_where_the_text_repeats():
    full = Bench(slips=1, free_rows=2, draft_slips=0)
    full.finish(*(Job(LETTERS[start : start + 5], 30, ignore_eos=True) for start in range(8)))
    repeating = Bench(slips=0, free_rows=6, draft_slips=0)
    repeating.finish(Job(LETTERS[:PERIOD] * 3, 100))
    assert (full.drafter.passes, repeating.drafter.passes) == (0, 0)


def test_every_step_overlaps_under_budgets_grammars_penalties_and_arrivals():
    jobs = [Job(LETTERS[start:], 25, constraints=control) for start, control in enumerate(CONTROLS)]
    jobs.append(Job(LETTERS[5:], 25, Sampling(presence_penalty=1, mirostat_mode=2)))
    bench = Bench(slips=0, overlaps_steps=True)
    for job in jobs:
        bench.add(job)
        bench.step()
    assert bench.finish() == [plain_output(job, slips=0) for job in jobs]
    assert (bench.carried, bench.late) == (bench.steps - 1, 0)


def test_reasoning_without_a_limit_costs_no_mask_and_no_overlap():
    job = Job(LETTERS, 9, stop=("!",), constraints=ConstraintSpec(None, replace(BUDGET, tokens=None)))
    bench = Bench(slips=0, overlaps_steps=True)
    bench.finish(job)
    assert (CONSTRAINTS.start(job), bench.steps, bench.carried) == (None, 9, 8)


def test_a_failure_while_running_ahead_ends_its_requests_and_not_the_next(monkeypatch):
    bench, job = Bench(overlaps_steps=True), Job(LETTERS, 9)
    bench.add(job)
    bench.step()
    with monkeypatch.context() as patch:
        patch.setattr(bench, "draw", None)
        assert [str(error) for error in bench.stepper.step().values()] == ["The model failed."]
    assert bench.finish(job)[1] == plain_output(job)


def test_extended_tokens_read_like_the_list_that_they_were():
    known, whole = [1, 2, 3], [1, 2, 3, 4, 5]
    tokens = ExtendedTokens(known, [4, 5])
    known.append(9)
    cuts = [slice(start, stop, step) for start in range(-6, 7) for stop in range(-6, 7) for step in (1, -1)]
    assert (list(tokens), [tokens[cut] for cut in cuts]) == (whole, [whole[cut] for cut in cuts])
