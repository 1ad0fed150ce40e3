from contextlib import ExitStack

import pytest

from raysponse.core.errors import ApiError
from raysponse.core.job import Job
from raysponse.engine.admission import Admission
from raysponse.engine.engine import Stepper
from raysponse.engine.scheduler import Scheduler
from raysponse.engine.sequence import Sequence
from support.reciter import Reciter


def test_a_tenant_that_fills_the_queue_leaves_others_their_share():
    admission = Admission(limit=8)

    def admitted(stack, tenant):
        for count in range(99):
            try:
                stack.enter_context(admission.admit(Job([1], 1, tenant=tenant)))
            except ApiError:
                return count

    with ExitStack() as stack:
        assert [admitted(stack, tenant) for tenant in ("greedy", "late", "greedy", "later")] == [8, 4, 0, 3]
    with ExitStack() as stack:
        assert admitted(stack, "late") == 8


@pytest.mark.parametrize("max_sequences", [2, 64], ids=["short of places", "short of blocks"])
def test_a_late_tenant_goes_before_the_backlog_of_another(max_sequences):
    runner = Reciter()
    scheduler = Scheduler(runner, max_sequences)
    stepper, ended = Stepper(runner, scheduler), []

    def add(key, tenant, tokens):
        prompt = runner.tokenizer.encode(f"{key} SAY " + "x" * 3000).ids
        scheduler.add(Sequence(key, Job(prompt, tokens, tenant=tenant), runner.tokenizer, runner.capacity))

    for key in range(12):
        add(key, "greedy", 200)
    for step in range(10_000):
        if step == 80:
            add(99, "late", 10)
        ended += [key for key, chunk in stepper.step().items() if chunk.finish]
        if not scheduler.sequences:
            break
    assert (ended[0], len(ended), scheduler.stats.cache_use) == (99, 13, 0)
