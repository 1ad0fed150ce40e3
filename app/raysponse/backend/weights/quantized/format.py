"""What a quantized format provides, and how it refuses what it can't decode."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from raysponse.backend.weights.files import FileTensor
from raysponse.backend.weights.weight import Weight
from raysponse.core.errors import StartupError

Tensors = dict[str, FileTensor]

# The other methods that every supported release of vLLM has built in. It takes more, such as bitsandbytes, as plugins.
_VLLM_METHODS = ("experts_int8", "fbgemm_fp8", "humming", "inc", "moe_wna16", "quark", "torchao")


class Format(NamedTuple):
    """A format goes by the tensors that it finds, so a module that the quantizer skipped needs no list."""

    name: str
    # Takes out the tensors that it applies, and gives their weights by the names that they would have as floats.
    decode: Callable[[Tensors], dict[str, Weight]]
    # What the CPU kernels hold, as far as the settings tell. 16 is for a format that is expanded.
    held_bits: int = 16
    is_for_experts: bool = False  # Whether all other matrices are floats.


def refusal(folder: Path, cause: str, *, vllm_may_run: bool = True) -> StartupError:
    advice = "or try `engine: vllm`, which may run it" if vllm_may_run else "since vLLM won't run it either"
    return StartupError(
        f"The checkpoint in {folder} is quantized in a way that the native engine can't decode ({cause}): "
        f"serve another copy, {advice}."
    )


def method_refusal(folder: Path, method: str) -> StartupError:
    """For a `quant_method` that the native engine doesn't know."""
    if method not in _VLLM_METHODS:
        return refusal(folder, f"its quant_method is {method}")
    return StartupError(f"The checkpoint in {folder} is quantized with {method}, which only `engine: vllm` can run.")


def misfit(tensor: FileTensor) -> StartupError:
    cause = f"{tensor.name} is {tensor.dtype} {tensor.shape}, which doesn't fit its config and the tensors beside it"
    return refusal(tensor.file.parent, cause)


def expect(tensor: FileTensor, dtypes: tuple[str, ...], shape: tuple[int, ...]) -> None:
    if tensor.dtype not in dtypes or tensor.shape != shape:
        raise misfit(tensor)


def take_beside(tensors: Tensors, name: str, main: FileTensor) -> FileTensor:
    """Takes out a tensor that `main` can't be decoded without."""
    if name not in tensors:
        raise refusal(main.file.parent, f"it has {main.name} without {name}", vllm_may_run=False)
    return tensors.pop(name)


def prefixes_before(suffix: str, tensors: Tensors) -> list[str]:
    return [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]
