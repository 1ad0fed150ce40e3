"""Records work as CUDA graphs."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch


class CudaCapture:
    """Its graphs share one memory pool, so they must run one at a time and leave their results outside it."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def __call__(self, work: Callable[[], None]) -> Callable[[], None]:
        """Returns what replays `work`, or raises if it can't be captured."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(self._stream):  # `torch.cuda.graph` doesn't restore the stream if it fails.
                work()  # Compiles kernels, and gives cuBLAS its workspace for this stream.
                with _waits_refused():
                    work()  # A wait found here is a plain exception; during a capture it is a CUDA error.
                with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                    work()
        finally:
            torch.cuda.synchronize()
        return graph.replay


@contextmanager
def _waits_refused() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"):  # torch warns that this mode is a prototype.
        own = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(own)
