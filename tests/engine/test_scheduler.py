"""The scheduler against a runner whose next token is a hash of what it reads back through the block table."""

import random
import zlib

import pytest

from raysponse.core.errors import ApiError
from raysponse.core.job import Job, Logprobs
from raysponse.engine import scheduler
from raysponse.engine.interface import Capacity, Sampled
from raysponse.engine.scheduler import Scheduler
from raysponse.engine.sequence import Sequence
from support.checkpoints import byte_tokenizer

TOKENIZER = byte_tokenizer()


def next_token(tokens):
    return zlib.crc32(bytes(tokens)) % 3


def expected(job):
    tokens = list(job.prompt)
    for _ in range(job.max_tokens):
        tokens.append(next_token(tokens))
    return tokens[len(job.prompt) :]


class Bench:
    drafter = None
    pages = {}

    def __init__(self, block_count=64, step_tokens=16, max_sequences=8, free_rows=0):
        self.capacity = Capacity(4, block_count, step_tokens, context_tokens=4 * block_count, free_rows=free_rows)
        self.scheduler = Scheduler(self, max_sequences, speculate=False)
        self.cache, self.outputs, self.cached, self.computed = {}, [], {}, 0
        self.scores = []

    def run(self, spans):
        assert 0 < sum(span.end - span.start for span in spans) <= self.capacity.step_tokens
        for span in spans:
            self.cache |= {(span.blocks[p // 4], p % 4): span.tokens[p] for p in range(span.start, span.end)}
            self.computed += span.end - span.start
        assert sum(span.scored for span in spans) <= scheduler.MAX_SCORED_POSITIONS
        return [self.row(span, position) for span in spans for position in range(span.end - span.logit_count, span.end)]

    def row(self, span, position):
        """Its logprob is its position."""
        assert position >= span.start
        seen = [self.cache[span.blocks[p // 4], p % 4] for p in range(position + 1)]
        return Sampled(next_token(seen), Logprobs(position))

    def release(self, key):
        pass

    def add(self, job):
        self.scheduler.add(Sequence(len(self.outputs), job, TOKENIZER, self.capacity))
        self.outputs.append([])
        self.scores.append([])

    def step(self):
        spans = self.scheduler.plan()
        for key, chunk in self.scheduler.commit(spans, self.run(spans)).items():
            self.outputs[key] += [piece.token for piece in chunk.pieces]
            self.scores[key] += [score.own for score in chunk.prompt_logprobs]
            self.cached[key] = chunk.cached_tokens

    def finish(self, *jobs):
        for job in jobs:
            self.add(job)
        while self.scheduler.sequences:
            self.step()


@pytest.mark.parametrize("seed", range(60))
def test_output_survives_batching_sharing_chunking_preemption_and_departures(seed):
    rng = random.Random(seed)
    bench = Bench(rng.randint(13, 30), rng.choice([1, 5, 16, 64]), rng.randint(1, 8))
    stem, jobs, departed = rng.choices(range(3), k=24), [], set()
    for _ in range(20):
        prompt = stem[: rng.randint(0, 24)] + rng.choices(range(3), k=rng.randint(1, 8))
        jobs.append(Job(prompt, rng.randint(1, 20), is_batch=rng.random() < seed % 2 / 2))
        bench.add(jobs[-1])
        for _ in range(rng.randint(0, 3)):
            if bench.scheduler.sequences:
                bench.step()
        if rng.random() < 0.1:
            departed.add(key := rng.randrange(len(jobs)))
            bench.scheduler.remove(key)
    bench.finish()
    stayed = [key for key in range(20) if key not in departed]
    assert [bench.outputs[key] for key in stayed] == [expected(jobs[key]) for key in stayed]
    assert bench.scheduler.stats.cache_use == 0


def test_requests_that_arrive_together_compute_their_prefix_once():
    bench = Bench(step_tokens=200)
    bench.finish(*(Job([1] * 40 + [end], 1) for end in range(3)))
    assert (bench.computed, bench.cached) == (43, {0: 0, 1: 40, 2: 40})


def test_tenants_share_no_prefix():
    bench = Bench()
    bench.finish(*(Job([1] * 9, 1, tenant=tenant) for tenant in "aba"))
    assert bench.cached == {0: 0, 1: 0, 2: 8}


def test_a_long_prompt_does_not_pause_a_decode():
    bench = Bench(step_tokens=8)
    bench.add(Job([0], 50))
    bench.step()
    bench.add(Job([1] * 100, 1))
    for _ in range(5):
        bench.step()
    assert [len(output) for output in bench.outputs] == [6, 0]


def test_batch_jobs_take_small_steps_none_of_a_live_prompts_and_the_free_rows_of_its_decodes():
    bench = Bench(block_count=256, step_tokens=256, max_sequences=64, free_rows=4)

    def tokens_in_next_step():
        before = bench.computed
        bench.step()
        return bench.computed - before

    for _ in range(20):
        bench.add(Job([1, 2, 0], 50, is_batch=True))
    assert [tokens_in_next_step() for _ in range(10)] == [8] * 10
    bench.add(Job([0] * 30, 3))
    assert [tokens_in_next_step() for _ in range(4)] == [30, 4, 4, 8]


def test_a_short_prompt_overtakes_a_long_one_and_no_budget_is_wasted():
    bench = Bench()
    bench.add(Job([1] * 100, 1))
    bench.step()
    bench.add(Job([0] * 3, 1))
    bench.step()
    assert ([len(output) for output in bench.outputs], bench.computed) == ([0, 1], 32)


@pytest.mark.parametrize("seed", range(20))
def test_a_prompt_is_scored_once_in_bounded_steps_through_caching_and_preemption(seed, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_SCORED_POSITIONS", 3)
    rng = random.Random(seed)
    bench = Bench(14, rng.choice([2, 16, 64]))
    stem = rng.choices(range(3), k=30)
    jobs = [Job(stem[: rng.randint(1, 30)], rng.randint(0, 20), scores_prompt=rng.random() < 0.7) for _ in range(12)]
    bench.finish(*jobs)
    assert bench.outputs == [expected(job) for job in jobs]
    assert bench.scores == [list(range(len(job.prompt) - 1)) if job.scores_prompt else [] for job in jobs]


def test_a_prompt_that_the_cache_cannot_hold_is_refused():
    with pytest.raises(ApiError, check=lambda error: error.code == "context_length_exceeded"):
        Bench(block_count=2).add(Job([1] * 8, 1))
