"""The paged path's kernels for a GPU: Triton for the layers, and CUDA graphs for steps."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial

import torch

from raysponse.backend.cuda.experts import float_experts
from raysponse.backend.cuda.products import Products
from raysponse.backend.cuda.weights import join_weights
from raysponse.backend.paged.fusion import FusedLayers
from raysponse.backend.paged.graphs.replay import MIXED_SIZES, Capture, Graphing
from raysponse.backend.paged.kernels import TORCH_KERNELS, Kernels

Capability = tuple[int, int]
_AMPERE = (8, 0)  # Before it, Triton uses no tensor cores.
_HOPPER = (9, 0)
_GROUPED_PRODUCT_MAJORS = (9, 10)  # Elsewhere, and in other types than bfloat16, torch's loops on the host.


def kernels_for(device: torch.device) -> Kernels:
    if device.type != "cuda":
        return TORCH_KERNELS
    return triton_kernels(CudaCapture(), torch.cuda.get_device_capability(device))


def products_for(device: torch.device, dtype: torch.dtype) -> Products | None:
    """What multiplies packed weights on a GPU. None for any other device."""
    return triton_products(dtype, torch.cuda.get_device_capability(device)) if device.type == "cuda" else None


def triton_kernels(capture: Capture, capability: Capability = _HOPPER) -> Kernels:
    # Only CUDA builds of torch bring Triton.
    from raysponse.backend.cuda import prompts, triton_attention, triton_layers, triton_recurrence

    @cache
    def expert_products(dtype: torch.dtype) -> Products | None:
        is_native = capability[0] in _GROUPED_PRODUCT_MAJORS and dtype == torch.bfloat16
        return None if is_native else triton_products(dtype, capability)

    has_tensor_cores = capability >= _AMPERE
    delegate = prompts.flash_for_long_chunks if has_tensor_cores else prompts.torch_for_all_chunks
    fused = FusedLayers(
        rms_norm=triton_layers.rms_norm,
        swiglu=triton_layers.swiglu,
        rotate=triton_layers.rotate,
        add_rms_norm=triton_layers.add_rms_norm,
        join=join_weights,
        experts=partial(float_experts, expert_products),
        recur=triton_recurrence.recur,
    )
    return Kernels(
        attention=partial(triton_attention.TritonAttention, delegate=delegate),
        second_attention=triton_attention.TritonAttention,
        store=triton_layers.store,
        fused=fused,
        graphing=Graphing(capture, triton_attention.tiled_attention, MIXED_SIZES if has_tensor_cores else ()),
    )


def triton_products(dtype: torch.dtype, capability: Capability = _HOPPER) -> Products:
    from raysponse.backend.cuda import triton_matmul

    most_rows = 512 if capability >= _AMPERE else 16
    return Products(dtype, triton_matmul.multiply, triton_matmul.expand, most_rows)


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
                capturing = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
                with _collection_paused(), capturing:
                    work()
        finally:
            torch.cuda.synchronize()
        return graph.replay


@contextmanager
def _collection_paused() -> Iterator[None]:
    """An earlier model's graphs may be garbage in a cycle, and to destroy a graph spoils a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _waits_refused() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"):  # torch warns that this mode is a prototype.
        own = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(own)
