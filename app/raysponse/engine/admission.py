"""How many requests a replica takes, and whose."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from raysponse.core.errors import overloaded
from raysponse.core.job import Job

OVERDRAFT = 2  # Times the limit, which tenants below their share and resumed jobs may reach.


class Admission:
    """Counts each tenant's jobs on a replica, so that one that fills the queue leaves the others their share."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._held: Counter[str] = Counter()

    @contextmanager
    def admit(self, job: Job) -> Iterator[None]:
        """Holds a place for the job, or raises a 429."""
        share = self._limit / len({*self._held, job.tenant})
        is_owed_room = job.resumed or self._held[job.tenant] < share
        limit = self._limit * OVERDRAFT if is_owed_room else self._limit
        if self._held.total() >= limit:
            raise overloaded()
        self._held[job.tenant] += 1
        try:
            yield
        finally:
            self._held -= Counter([job.tenant])
