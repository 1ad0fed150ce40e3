"""An encoder's batcher, over a runner whose output for a row is its first token."""

import asyncio

import numpy as np

from raysponse.core.encoding import EncodeJob, EncoderInfo, Row
from raysponse.core.errors import ApiError
from raysponse.engine.batcher import Batcher

POISON = 666


class Runner:
    info = EncoderInfo("embed", "ours", 512, 1, 1000, {}, "")
    step_tokens = 100
    may_pad = True

    def __init__(self):
        self.passes = []

    def forward(self, rows):
        firsts = [row.tokens[0] for row in rows]
        self.passes.append(sorted(firsts))
        return np.array([[np.nan if first == POISON else first] for first in firsts], np.float32)


def job(*lengths_by_token, **fields):
    return EncodeJob([Row([token] * length) for token, length in lengths_by_token], fingerprint="ours", **fields)


def run(*jobs):
    """Each job's outputs or error, and the passes."""
    runner = Runner()

    async def answer(batcher, job):
        [message] = [message async for message in batcher.encode(job)]
        return message.outputs[:, 0].tolist()

    async def all_at_once():
        batcher = Batcher(runner)
        return await asyncio.gather(*(answer(batcher, job) for job in jobs), return_exceptions=True)

    return asyncio.run(all_at_once()), runner.passes


def test_rows_of_like_length_share_a_pass_across_jobs():
    outputs, passes = run(job((1, 5), (2, 50)), job((3, 48), (4, 6), tenant="other"))
    assert (outputs, passes) == ([[1, 2], [3, 4]], [[2, 3], [1, 4]])


def test_a_query_does_not_wait_for_another_tenants_bulk():
    _, passes = run(job((1, 90), (1, 90), (1, 90)), job((2, 5), tenant="other"))
    assert passes == [[1], [2], [1], [1]]


def test_a_batchs_rows_wait_for_all_others():
    _, passes = run(job((1, 5), is_batch=True), job((2, 90), (3, 5), tenant="other"), job((4, 50), is_batch=True))
    assert passes == [[2], [3], [4], [1]]


def test_only_the_job_that_is_to_blame_fails():
    (failed, answered), _ = run(job((POISON, 5)), job((2, 5)))
    assert (type(failed), answered) == (ApiError, [2])
