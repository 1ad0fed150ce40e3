"""Which replica should take a job, for the sake of its prefix cache."""

import hashlib
import math
import zlib
from array import array
from collections.abc import Mapping

from cachetools import LRUCache

from raysponse.core.job import Job

MARK_TOKENS, REMEMBERED_MARKS = 64, 1 << 17
LOAD_FACTOR, LOAD_SLACK = 1.25, 2  # Past this much of the mean load, a replica is overloaded.


class Affinity:
    """Each ingress remembers where it sent which prefix. For keys and new prefixes they all agree, by hashing."""

    def __init__(self) -> None:
        self._holders: LRUCache[int, str] = LRUCache(REMEMBERED_MARKS)

    def rank(self, job: Job, loads: Mapping[str, int], full: float = math.inf) -> list[str]:
        """`loads` has the requests that each replica is running. At `full`, it would refuse."""
        marks = [] if job.cache_key or len(loads) == 1 else _marks(job)
        if not (job.cache_key or marks):
            return sorted(loads, key=loads.__getitem__)
        key = f"{job.tenant} {job.adapter} {job.cache_key or marks[0]}"
        holder = next((name for mark in reversed(marks) if (name := self._holders.get(mark)) in loads), None)
        limit = min(full, LOAD_FACTOR * sum(loads.values()) / len(loads) + LOAD_SLACK)
        return sorted(loads, key=lambda name: (loads[name] >= limit, name != holder, _weight(key, name)))

    def note(self, job: Job, replica: str) -> None:
        marks = _marks(job)
        for mark in marks[:: len(marks) // 32 + 1] + marks[-4:]:  # Enough to find a long prompt, or most of it.
            self._holders[mark] = replica


def _marks(job: Job) -> list[int]:
    """A number for each longer prefix. A collision costs no more than a cache miss."""
    tokens, marks, mark = array("I", job.prompt), [], zlib.crc32(f"{job.tenant} {job.adapter}".encode())
    for medium in reversed(job.media):  # A mark's length, so that one ends inside it, whatever is asked after it.
        tokens[medium.position : medium.position + 1] = array("I", medium.digest[:4]) * MARK_TOKENS
    for end in range(MARK_TOKENS, len(tokens) + 1, MARK_TOKENS):
        marks.append(mark := zlib.crc32(tokens[end - MARK_TOKENS : end], mark))
    return marks


def _weight(key: str, replica: str) -> bytes:
    return hashlib.blake2b(f"{key} {replica}".encode(), digest_size=8).digest()
