"""Which replica should take a job, for the sake of its prefix cache."""

import hashlib
import math
import zlib
from array import array
from collections.abc import Mapping

from cachetools import LRUCache

from raysponse.core.job import Job

PREFIX_STEP = 64  # Prefixes are remembered at multiples of this many tokens.
REMEMBERED_PREFIXES = 1 << 17
# A replica is overloaded past this many times the mean load, plus the slack.
LOAD_FACTOR = 1.25
LOAD_SLACK = 2


class Affinity:
    """Each ingress remembers where it sent which prefix. For keys and new prefixes they all agree, by hashing."""

    def __init__(self) -> None:
        self._holders: LRUCache[int, str] = LRUCache(REMEMBERED_PREFIXES)

    def rank(self, job: Job, loads: Mapping[str, int], full: float = math.inf) -> list[str]:
        """The replicas, best first. `loads` has the requests that each is running. At `full`, it would refuse."""
        hashes = [] if job.cache_key or len(loads) == 1 else _prefix_hashes(job)
        if not (job.cache_key or hashes):
            return sorted(loads, key=loads.__getitem__)
        key = f"{job.tenant} {job.adapter} {job.cache_key or hashes[0]}"
        holders = (self._holders.get(prefix) for prefix in reversed(hashes))
        holder = next((name for name in holders if name in loads), None)
        limit = min(full, LOAD_FACTOR * sum(loads.values()) / len(loads) + LOAD_SLACK)
        return sorted(loads, key=lambda name: (loads[name] >= limit, name != holder, _weight(key, name)))

    def remember(self, job: Job, replica: str) -> None:
        hashes = _prefix_hashes(job)
        spread = hashes[:: len(hashes) // 32 + 1]
        for prefix in spread + hashes[-4:]:  # Enough to find a long prompt, or most of it.
            self._holders[prefix] = replica


def _prefix_hashes(job: Job) -> list[int]:
    """A number for each longer prefix. A collision costs no more than a cache miss."""
    tokens = array("I", job.prompt)
    for medium in reversed(job.media):  # A whole step long, so that a prefix ends inside it, whatever follows it.
        tokens[medium.position : medium.position + 1] = array("I", medium.digest[:4]) * PREFIX_STEP
    hashes = []
    running = zlib.crc32(f"{job.tenant} {job.adapter}".encode())
    for end in range(PREFIX_STEP, len(tokens) + 1, PREFIX_STEP):
        running = zlib.crc32(tokens[end - PREFIX_STEP : end], running)
        hashes.append(running)
    return hashes


def _weight(key: str, replica: str) -> bytes:
    return hashlib.blake2b(f"{key} {replica}".encode(), digest_size=8).digest()
