"""The paged path's kernels for a GPU: Triton for the layers, and CUDA graphs for decodes."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from raysponse.backend.paged.forward import TORCH_KERNELS, Kernels
from raysponse.backend.paged.fusion import FusedLayers
from raysponse.backend.paged.graphs import Capture, Graphing


def kernels_for(device: torch.device) -> Kernels:
    return triton_kernels(CudaCapture()) if device.type == "cuda" else TORCH_KERNELS


def triton_kernels(capture: Capture) -> Kernels:
    from raysponse.backend.cuda import triton_attention, triton_layers  # Only CUDA builds of torch bring Triton.

    return Kernels(
        attention=triton_attention.TritonAttention,
        store=triton_layers.store,
        fused=FusedLayers(triton_layers.rms_norm, triton_layers.swiglu, triton_layers.rotate),
        graphing=Graphing(capture, triton_attention.decode_attention),
    )


class CudaCapture:
    """Records work as CUDA graphs. They share one memory pool, so they run one at a time and leave no results in it."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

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
