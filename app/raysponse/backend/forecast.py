"""What loading a model would lead to, judged from its config and its weights' headers."""

from bisect import bisect_left
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch._subclasses import FakeTensorMode
from transformers import PreTrainedModel

from raysponse.backend.cpu.forward import Costs, foreseen_costs
from raysponse.backend.cpu.program.processor import best_instruction_set
from raysponse.backend.cuda.load import gpu_weight_bytes
from raysponse.backend.drafting import copy_pays
from raysponse.backend.load import choose_device, choose_dtype, find_obstacles
from raysponse.backend.model.checks import check_format
from raysponse.backend.model.forward import GIB, Unsupported, Window, free_memory, gpu_margin, plan_capacity
from raysponse.backend.model.hf_model import context_tokens, empty_model, read_config
from raysponse.backend.model.rope import pin_longrope
from raysponse.backend.packed.memory import BITS_WITH_SCALES, weight_bytes
from raysponse.backend.paged.attention import BLOCK_SIZE
from raysponse.backend.paged.probe import probe
from raysponse.backend.weights.fill import staging_bytes
from raysponse.backend.weights.open import open_checkpoint
from raysponse.core.engine_options import EngineOptions
from raysponse.core.errors import StartupError
from raysponse.core.source.model_source import ModelSource
from raysponse.core.source.room import token_values
from raysponse.engine.interface import Capacity

_CUDA = torch.device("cuda")


@dataclass(frozen=True)
class FusedForecast:
    """What a replica on the fused CPU path does with the memory that its weights leave."""

    costs: Costs
    model_context: int
    is_wide: bool  # Whether its weights have 16 bits or more.
    options: EngineOptions

    def capacity(self, spare_bytes: int) -> Capacity:
        """Raises the StartupError that loading would, if no cache fits."""
        side = best_instruction_set().side
        cpu = torch.device("cpu")
        costs = self.costs
        context = self.model_context
        return plan_capacity(cpu, costs.token_bytes, side, context, self.options, costs.state_bytes, spare_bytes)

    def copy_bytes(self, spare_bytes: int) -> int:
        """The size of its draft copy, or 0 if it makes none."""
        if not self.options.speculate or self.costs.state_bytes:
            return 0
        size = int(self.costs.pass_bytes * BITS_WITH_SCALES[4] / 16)
        left_bytes = spare_bytes - self.costs.cache_bytes(self.capacity(spare_bytes))
        is_default = self.options.draft == "auto" and self.is_wide and copy_pays(self.costs, size, left_bytes)
        return size if is_default or self.options.draft == "self" else 0


@dataclass(frozen=True)
class Forecast:
    path: str
    stored_as: str | None  # The weights' format, once they are downloaded.
    weight_bytes: int
    int4_bytes: int  # With `quantize: int4`. The same, where that can't be used.
    free_bytes: int
    is_gpu: bool
    fused: FusedForecast | None
    staging_bytes: int  # Of the host's memory, while weights are on their way to a GPU.


@dataclass(frozen=True)
class GpuForecast:
    """What a replica would take of a GPU. Making one needs no GPU."""

    path: str
    weight_bytes: int
    token_bytes: int  # 0 where only a load can tell.
    state_bytes: int
    context_tokens: int
    options: EngineOptions
    staging_bytes: int
    window: Window | None = None

    def capacity(self, share_bytes: int) -> Capacity | None:
        """With this much of a GPU's memory. None if no cache fits."""
        free_bytes = share_bytes - self.weight_bytes
        cache_gib = self.options.cache_gib or (free_bytes - gpu_margin(share_bytes)) / GIB
        if cache_gib <= 0:
            return None
        options = replace(self.options, cache_gib=cache_gib)
        with suppress(StartupError):
            token_bytes = max(1, self.token_bytes)
            context = self.context_tokens
            state_bytes = self.state_bytes
            return plan_capacity(_CUDA, token_bytes, BLOCK_SIZE, context, options, state_bytes, free_bytes, self.window)
        return None

    def least_share_bytes(self) -> int:
        """The least memory, to a tenth of a GiB, with which its context is as long as any memory would make it."""

        def context_with(tenths: int) -> int:
            capacity = self.capacity(tenths * GIB // 10)
            return capacity.context_tokens if capacity else 0

        sizes = range(1 << 24)
        return bisect_left(sizes, context_with(sizes[-1]), key=context_with) * GIB // 10


@torch.inference_mode()
def gpu_forecast(source: ModelSource, options: EngineOptions) -> GpuForecast:
    """It raises the StartupError that loading would, as far as the config and the weights' headers show that."""
    check_format(source)
    config = read_config(source)
    pin_longrope(config, options)
    model = empty_model(source, config)
    checkpoint = open_checkpoint(source, model) if source.has_weights else None
    find_obstacles(model, _CUDA, options)
    dtype = "bfloat16" if options.dtype == "auto" else options.dtype
    cache_dtype = torch.int8 if options.cache_dtype == "int8" else getattr(torch, dtype)
    token_bytes = token_values(source.config) * cache_dtype.itemsize
    state_bytes = 0
    window = None
    with suppress(Unsupported), FakeTensorMode(allow_non_fake_inputs=True):
        layout = probe(model)
        token_bytes = layout.token_bytes(cache_dtype)
        state_bytes = layout.state_bytes
        window = layout.window(cache_dtype)
    path = _paged_or_safe(model, f"cuda, {dtype}")
    weights = gpu_weight_bytes(source, model, checkpoint, getattr(torch, dtype))
    context = context_tokens(config)
    return GpuForecast(path, weights, token_bytes, state_bytes, context, options, staging_bytes(model), window)


@torch.inference_mode()
def forecast(source: ModelSource, options: EngineOptions) -> Forecast:
    """Raises the StartupError that loading would, as far as that can be told from each matrix's first outputs."""
    check_format(source)
    config = read_config(source)
    pin_longrope(config, options)
    device = choose_device(options)
    model = empty_model(source, config)
    checkpoint = open_checkpoint(source, model) if source.has_weights else None
    obstacles = find_obstacles(model, device, options)
    if obstacles.to_packing:
        dtype = choose_dtype(config, device, options)
        setting = f"{device.type}, {str(dtype).removeprefix('torch.')}"
        needed = model.num_parameters() * dtype.itemsize
        if device.type == "cuda":
            needed = gpu_weight_bytes(source, model, checkpoint, dtype)
        int4_bytes = needed
    else:
        setting = f"cpu, linear layers in {best_instruction_set().name}"
        needed = weight_bytes(source, model, checkpoint, options)
        int4_bytes = weight_bytes(source, model, checkpoint, replace(options, quantize="int4"))

    fused = None
    if not obstacles.to_fusing:
        path = f"the fused CPU path ({best_instruction_set().name})"
        is_wide = needed >= 2 * model.num_parameters()
        fused = FusedForecast(foreseen_costs(model), context_tokens(config), is_wide, options)
    elif device.type == "cpu":
        path = f"{_paged_or_safe(model, setting)}{obstacles}"
    else:
        path = _paged_or_safe(model, setting)
    stored_as = checkpoint.description if checkpoint else None
    is_gpu = device.type == "cuda"
    return Forecast(path, stored_as, needed, int4_bytes, free_memory(device), is_gpu, fused, staging_bytes(model))


def _paged_or_safe(model: PreTrainedModel, setting: str) -> str:
    try:
        with FakeTensorMode(allow_non_fake_inputs=True):  # transformers then skips its checks of values.
            probe(model)
    except Unsupported as error:
        if error.__cause__:  # Some models can't run without values.
            return f"the paged path or else the safe path ({setting}), which only a trial with its weights can tell"
        return f"the safe path ({setting}); not on the paged path: {error}"
    return f"the paged path ({setting}), if a trial at load agrees"
