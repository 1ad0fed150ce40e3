"""States, sliding windows and tiers, against a runner whose next token is a hash of what it reads from its pages."""

import random
import zlib
from types import SimpleNamespace

import numpy as np
import pytest

from raysponse.core.job import Job
from raysponse.engine.cache.folder import PageFolder
from raysponse.engine.cache.tiers import Tiers
from raysponse.engine.engine import Stepper
from raysponse.engine.interface import Capacity, PageKind, Sampled
from raysponse.engine.scheduler import Scheduler
from raysponse.engine.sequence import Sequence
from support.checkpoints import byte_tokenizer

TOKENIZER = byte_tokenizer()
WINDOW = 10
HYBRID = {"state_count": 8}
SLIDING = {"window_tokens": WINDOW, "window_block_count": 24}
KINDS = {"plain": {}, "hybrid": HYBRID, "sliding": SLIDING, "both": HYBRID | SLIDING}


def next_token(seen, window, state):
    return zlib.crc32(bytes([*seen, 9, *window]), state) % 3


def expected(job, kind):
    tokens = list(job.prompt)
    for _ in range(job.max_tokens):
        window = tokens[-WINDOW:] if "window_tokens" in kind else []
        tokens.append(next_token(tokens, window, zlib.crc32(bytes(tokens)) if "state_count" in kind else 0))
    return tokens[len(job.prompt) :]


class ArrayPages:
    page_bytes = 4

    def __init__(self, count):
        self.memory = np.full((count, 4), 7, np.uint8)

    def copy(self, source, target):
        self.memory[target] = self.memory[source]

    def read(self, indices):
        contents = list(self.memory[indices])
        return lambda: contents

    def write(self, indices, contents):
        self.memory[indices] = contents


class Bench:
    drafter = None
    media = None

    def __init__(self, kind, block_count=200, step_tokens=16, host_bytes=0, folder=None, **capabilities):
        self.capacity = Capacity(4, block_count, step_tokens, 4 * block_count, **kind | capabilities)
        counts = [block_count, self.capacity.window_block_count, self.capacity.state_count]
        self.pages = {kind: ArrayPages(count) for kind, count in zip(PageKind, counts, strict=True) if count}
        self.tiers = Tiers(self.pages, host_bytes, folder) if host_bytes else None
        self.scheduler = Scheduler(self, 8, tiers=self.tiers)
        self.stepper = Stepper(self, self.scheduler)
        self.outputs, self.cached, self.spans = [], {}, []

    def start(self, spans, after=None):
        self.spans.append([(span.key, span.end - span.start) for span in spans])
        tokens = {span.key: self.compute(span, after) for span in spans}
        drawn = [Sampled(tokens[span.key]) for span in spans if span.samples]
        return SimpleNamespace(tokens=tokens, draw=lambda late: None, result=lambda: drawn)

    def compute(self, span, after):
        new = [after.tokens[span.key]] if span.is_carried else span.tokens[span.start : span.end]
        seen = self.attend(PageKind.BLOCK, span.blocks, span, new, span.end)
        window = []
        if self.capacity.window_tokens:
            window = self.attend(PageKind.WINDOW_BLOCK, span.window_blocks, span, new, WINDOW)
        if not self.capacity.state_count:
            return next_token(seen, window, 0)
        state = self.pages[PageKind.STATE].memory[span.state].view(np.uint32)
        state[0] = zlib.crc32(bytes(new), int(state[0]) if span.start else 0)
        return next_token(seen, window, int(state[0]))

    def attend(self, kind, table, span, new, window):
        memory = self.pages[kind].memory
        earlier = [memory[table[p // 4], p % 4] for p in range(max(0, span.start + 1 - window), span.start)]
        assert 7 not in earlier
        for p, token in enumerate(new, span.start):
            memory[table[p // 4], p % 4] = token
        return [*earlier, *new][-window:]

    def release(self, key):
        pass

    def add(self, job):
        sequence = Sequence(len(self.outputs), job, TOKENIZER, self.capacity)
        if self.scheduler.cache.has_folder:
            self.scheduler.cache.fetch(sequence.placement, sequence.first_logit_position)
        self.scheduler.add(sequence)
        self.outputs.append([])

    def step(self):
        for key, chunk in self.stepper.step().items():
            self.outputs[key] += [piece.token for piece in chunk.pieces]
            self.cached[key] = chunk.cached_tokens
        if self.tiers:
            self.tiers.wait()

    def finish(self, *jobs):
        for job in jobs:
            self.add(job)
        while self.scheduler.sequences:
            self.step()

    def ask(self, job):
        """Its output, and how much of its prompt was cached."""
        self.finish(job)
        return self.outputs[-1], self.cached[len(self.outputs) - 1]


def text(count, seed=0):
    return random.Random(seed).choices(range(3), k=count)


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_output_survives_reuse_eviction_preemption_overlap_and_departures(kind, tmp_path):
    reused = 0
    for seed in range(18):
        rng = random.Random(seed)
        folder = PageFolder(tmp_path, 9000, repr(kind).encode()) if seed % 3 == 2 else None
        sizes = {"block_count": rng.randint(32, 70), "step_tokens": rng.choice([3, 16, 32])}
        bench = Bench(kind, **sizes, host_bytes=seed % 3 * 150, folder=folder, overlaps_steps=seed % 2)
        jobs, departed = [], set()
        for _ in range(14):
            stem = text(60)
            if jobs and rng.random() < 0.6:
                key = rng.randrange(len(jobs))
                stem = jobs[key].prompt + expected(jobs[key], kind)
            prompt = stem[: rng.choice([rng.randint(0, 60), 90])] + rng.choices(range(3), k=rng.randint(1, 8))
            jobs.append(Job(prompt, rng.randint(1, 25), is_stored=rng.random() < 0.7, is_batch=rng.random() < 0.2))
            bench.add(jobs[-1])
            for _ in range(rng.randint(0, 20)):
                if bench.scheduler.sequences:
                    bench.step()
            if rng.random() < 0.1:
                departed.add(key := rng.randrange(len(jobs)))
                bench.scheduler.remove(key)
        bench.finish()
        stayed = [key for key in range(14) if key not in departed]
        assert [bench.outputs[key] for key in stayed] == [expected(jobs[key], kind) for key in stayed]
        whole = Job(text(4 * sizes["block_count"] - 2, seed=1), 2)  # It fits only if no page was leaked.
        assert bench.ask(whole)[0] == expected(whole, kind)
        reused += sum(bench.cached.values())
    assert reused > 2500


@pytest.mark.parametrize(("name", "cached"), [("plain", 136), ("sliding", 136), ("hybrid", 128), ("both", 128)])
def test_the_next_turn_reuses_the_prompt_and_the_output(name, cached):
    bench = Bench(KINDS[name])
    first = Job(text(100), 40)
    second = Job(first.prompt + bench.ask(first)[0] + text(9), 5)
    assert bench.ask(second) == (expected(second, KINDS[name]), cached)


def test_a_hybrid_keeps_a_state_before_the_prompts_tail_and_where_two_prompts_part():
    bench = Bench(HYBRID)
    system = text(80)
    prompts = [system + [user] * 40 for user in range(3)]
    respelled = prompts[0][:-5] + [1] * 20
    assert [bench.ask(Job(prompt, 1))[1] for prompt in [*prompts, respelled]] == [0, 0, 80, 112]


def test_a_sliding_layer_holds_only_its_window():
    bench = Bench(SLIDING | {"window_block_count": 13})
    job = Job(text(500), 200)
    assert bench.ask(job) == (expected(job, SLIDING), 0)


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_evicted_pages_come_back_from_the_host_for_their_tenant_alone(kind):
    bench = Bench(kind, block_count=30, host_bytes=4000)
    job = Job(text(105), 3)
    bench.ask(job)
    for seed in range(1, 10):
        bench.ask(Job(text(105, seed), 3))
    assert bench.ask(Job(job.prompt, 3, tenant="other")) == (expected(job, kind), 0)
    assert bench.ask(job) == (expected(job, kind), 96 if "state_count" in kind else 104)


def test_the_host_keeps_to_its_size():
    bench = Bench({}, block_count=30, host_bytes=42)
    bench.finish(*(Job(text(105, seed), 3) for seed in range(3)))
    assert bench.tiers.host.used_bytes == 40


def woken(kind, path, identity=b"model", limit=1 << 20):
    return Bench(kind, host_bytes=4000, folder=PageFolder(path, limit, identity))


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_another_replica_finds_a_prefix_in_the_folder_unless_tenant_or_model_differ(kind, tmp_path):
    job = Job(text(105), 3, is_stored=True)
    woken(kind, tmp_path).ask(job)
    assert woken(kind, tmp_path).ask(job) == (expected(job, kind), 96 if "state_count" in kind else 104)
    assert woken(kind, tmp_path).ask(Job(job.prompt, 3, tenant="other"))[1] == 0
    assert woken(kind, tmp_path, b"other weights").ask(job)[1] == 0


def test_what_is_not_stored_reaches_no_disk_until_a_stored_request_has_the_same_text(tmp_path):
    bench = Bench(KINDS["both"], block_count=30, host_bytes=4000, folder=PageFolder(tmp_path, 1 << 20, b"model"))
    for seed in range(3):
        bench.ask(Job(text(90, seed), 20))
    assert list(tmp_path.iterdir()) == []
    job = Job(text(90, seed=2), 1, is_stored=True)
    assert bench.ask(job)[1] == woken(KINDS["both"], tmp_path).ask(job)[1] == 80


@pytest.mark.parametrize("damage", [lambda data: data[:-1] + bytes([data[-1] ^ 1]), lambda data: data[:9]])
def test_a_damaged_file_is_a_miss_and_is_written_again(damage, tmp_path):
    job = Job(text(41), 1, is_stored=True)
    woken({}, tmp_path).ask(job)
    file = min(tmp_path.iterdir())
    file.write_bytes(damage(file.read_bytes()))
    output, cached = woken({}, tmp_path).ask(job)
    assert (output, cached < 40) == (expected(job, {}), True)
    assert woken({}, tmp_path).ask(job)[1] == 40


def test_the_folder_keeps_to_its_size_and_to_its_own_files(tmp_path):
    (tmp_path / "notes.txt").touch()
    bench = woken({}, tmp_path, limit=1000)
    jobs = [Job(text(41, seed), 1, is_stored=True) for seed in range(9)]
    for job in jobs:
        bench.ask(job)
        assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 1000
    assert [woken({}, tmp_path, limit=1000).ask(job)[1] for job in (jobs[-1], jobs[0])] == [40, 0]
    assert (tmp_path / "notes.txt").exists()


def test_a_batch_job_takes_little_of_a_step_and_none_of_one_that_reads_a_live_prompt():
    bench = Bench({}, step_tokens=64)
    bench.add(Job(text(100), 1, is_batch=True))
    bench.step()
    bench.add(Job(text(9, seed=1), 2))
    bench.step()
    bench.step()
    assert bench.spans == [[(0, 2)], [(1, 9)], [(1, 1), (0, 1)]]
