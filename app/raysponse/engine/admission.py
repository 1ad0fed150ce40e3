"""How many requests a replica takes, and whose."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from raysponse.core.errors import overloaded
from raysponse.core.job import Job

OVERDRAFT = 2  # Times the limit, which tenants below their share and resumed jobs may reach.


class Admission:
    """Counts each tenant's jobs on a replica, so that one that fills the queue leaves the others their share.

    Batch jobs get in only while the replica is less than half full, and take no place from the others.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._held: Counter[str] = Counter()
        self._batch_jobs = 0

    def admit(self, job: Job) -> AbstractContextManager[None]:
        """Holds a place for the job, or raises a 429."""
        return self._admit_batch() if job.is_batch else self._admit_live(job)

    @contextmanager
    def _admit_batch(self) -> Iterator[None]:
        if self._held.total() + self._batch_jobs >= self._limit / 2:
            raise overloaded()
        self._batch_jobs += 1
        try:
            yield
        finally:
            self._batch_jobs -= 1

    @contextmanager
    def _admit_live(self, job: Job) -> Iterator[None]:
        share = self._limit / len({*self._held, job.tenant})
        is_owed_room = job.resumed or self._held[job.tenant] < share
        limit = self._limit * OVERDRAFT - self._batch_jobs if is_owed_room else self._limit
        if self._held.total() >= limit:
            raise overloaded()
        self._held[job.tenant] += 1
        try:
            yield
        finally:
            self._held -= Counter([job.tenant])
