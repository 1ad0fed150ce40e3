"""Works on several chunks of a matrix at once. torch's own threads gain little on chunks as small as these."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import torch

from raysponse.backend.weights.matrix import Rows, StoredMatrix

T = TypeVar("T")

MOST_THREADS = 8  # More would wait for Python's lock.


def map_chunks(work: Callable[[int, Rows], T], stored: StoredMatrix, multiple: int = 1) -> list[T]:
    """The results of `work`, which gets each chunk's first output and its rows."""

    def work_on(bounds: tuple[int, int]) -> T:
        return work(bounds[0], stored.read(*bounds))

    threads = min(torch.get_num_threads(), MOST_THREADS)
    chunks = stored.chunk_bounds(multiple)
    if threads == 1 or len(chunks) == 1:
        return list(map(work_on, chunks))
    stored.read(0, 1)  # A matrix that can only be expanded whole is then expanded once.
    return list(_pool(threads).map(torch.inference_mode()(work_on), chunks))


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "weights", initializer=_use_one_thread)


def _use_one_thread() -> None:
    torch.get_num_threads()  # A thread's first use of torch would undo the next line.
    torch.set_num_threads(1)
