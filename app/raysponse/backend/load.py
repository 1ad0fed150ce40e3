"""From a model's files to a Runner, on the fastest path that is right for the model and the machine."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from raysponse.backend.cpu.forward import FusedForward
from raysponse.backend.cpu.forward import unsupported_reason as why_not_fused
from raysponse.backend.cpu.program.packing import Packer
from raysponse.backend.cpu.program.processor import best_instruction_set
from raysponse.backend.cpu.reference import streaming_model, trial_tolerance
from raysponse.backend.cuda.kernels import kernels_for, products_for
from raysponse.backend.cuda.load import load_packed
from raysponse.backend.drafting import ModelDrafter, check_no_drafter, load_drafter
from raysponse.backend.model.checks import check_finite, check_fit, check_format
from raysponse.backend.model.forward import Forward, Unsupported, free_memory
from raysponse.backend.model.hf_model import empty_model, is_multimodal, load_model, read_config
from raysponse.backend.model.progress import log_phase
from raysponse.backend.model.rope import pin_longrope
from raysponse.backend.model.trial import TOLERANCE, Trial
from raysponse.backend.packed.memory import weight_bytes
from raysponse.backend.packed.model import (
    compute_towers_in_bfloat16,
    packed_model,
    why_not_packed,
)
from raysponse.backend.packed.threads import ThreadedForward
from raysponse.backend.paged.forward import paged_forward, with_cache_rounding
from raysponse.backend.paged.kernels import Kernels
from raysponse.backend.profiling import with_measured_cache
from raysponse.backend.runner import ModelRunner
from raysponse.backend.safe import safe_forward
from raysponse.backend.weights.checkpoint import Checkpoint
from raysponse.backend.weights.open import open_checkpoint
from raysponse.core.engine_options import EngineOptions, usable_cores
from raysponse.core.errors import StartupError
from raysponse.core.logs import logger
from raysponse.core.source.model_source import ModelSource
from raysponse.engine.interface import Runner

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_CPU = torch.device("cpu")


@dataclass
class Obstacles:
    """What keeps a model from the CPU kernels. Each is a phrase for the log, or None."""

    to_fusing: str | None
    to_packing: str | None  # Without packed weights, it runs in plain torch.

    def __str__(self) -> str:
        """What follows the name of a slower path."""
        phrase = f"; not on the fused CPU path: {self.to_fusing}"
        if self.to_packing in (None, self.to_fusing):
            return phrase
        return f"{phrase}; its linear layers are not on the kernels: {self.to_packing}"


class Loaded(NamedTuple):
    forward: Forward
    path: str  # A phrase that names it, and says why each faster one was passed over.
    torch_threads: int
    drafter: ModelDrafter | None = None


def load_runner(source: ModelSource, options: EngineOptions) -> Runner:
    loaded = load_forward(source, options)
    capacity = loaded.forward.capacity
    cache_tokens = capacity.block_count * capacity.block_size
    logger.info(
        f"This model runs on {loaded.path}. "
        f"Its context is {capacity.context_tokens} tokens, and its cache holds {cache_tokens}."
    )
    return ModelRunner(loaded.forward, loaded.torch_threads, loaded.drafter)


def load_forward(source: ModelSource, options: EngineOptions) -> Loaded:
    """Checks the checkpoint, then tries the fused CPU path, the paged path and the safe path, in that order.

    On a CPU, the last two are tried with packed weights, and then in plain torch.
    """
    check_format(source)
    config = read_config(source)
    pin_longrope(config, options)
    device = choose_device(options)
    threads = options.threads or usable_cores()
    options = replace(options, threads=threads)
    torch.set_num_threads(threads)
    empty = empty_model(source, config)
    checkpoint = open_checkpoint(source, empty)

    obstacles = find_obstacles(empty, device, options)
    if not obstacles.to_packing:
        loaded = _PackedLoader(source, config, empty, checkpoint, options).load(obstacles)
        if loaded:
            return loaded
        _refuse_quantizing(options, obstacles)
        gc.collect()  # A model's modules refer to each other, and would keep the packed weights alive.

    dtype = choose_dtype(config, device, options)
    if device.type == "cpu":
        check_fit(empty.num_parameters() * dtype.itemsize, device, f" to hold them as floats{obstacles}")
    setting = f"{device.type}, {str(dtype).removeprefix('torch.')}"
    products = products_for(device, dtype)
    model = load_packed(source, config, device, products) if products else None
    if model is None:
        log_phase(source, "reading its weights as floats")
        model = load_model(source, config, device, dtype)
    else:
        setting += f", weights kept as {checkpoint.description}"
    for name, weight in model.named_parameters():
        check_finite(name, weight.detach())
    takes_media = is_multimodal(source, config)
    if device.type == "cuda" and not options.cache_gib:
        log_phase(source, "measuring the memory of its largest step")
        options = _with_cache_size(model, options, takes_media)
    forward, path = _paged_or_safe(model, options, kernels_for(device), setting, TOLERANCE[dtype])
    if takes_media:
        forward = _with_media(forward, model, source, options, TOLERANCE[dtype])
    return Loaded(forward, f"{path}{obstacles}" if device.type == "cpu" else path, threads)


def find_obstacles(empty: PreTrainedModel, device: torch.device, options: EngineOptions) -> Obstacles:
    """As far as a model's config shows them. It refuses `quantize` and `draft` if they rule those out."""
    if device.type == "cpu":
        not_fused = "cache_dtype is int8" if options.cache_dtype == "int8" else why_not_fused(empty, options)
        obstacles = Obstacles(not_fused, not_fused and why_not_packed(empty, options))
    else:
        reason = f"the device is {device.type}"
        obstacles = Obstacles(reason, reason)
    _refuse_quantizing(options, obstacles)
    if obstacles.to_fusing:
        check_no_drafter(options, obstacles.to_fusing)
    return obstacles


def choose_device(options: EngineOptions) -> torch.device:
    has_gpu = options.device != "cpu" and torch.cuda.is_available()
    if options.device == "cuda" and not has_gpu:
        cause = "sees no GPU" if torch.backends.cuda.is_built() else "sees no GPU, as it was built without CUDA"
        raise StartupError(
            f"The model is to run on a GPU, but torch {torch.__version__} {cause}; `device: cpu` runs it on the CPU."
        )
    return torch.device("cuda" if has_gpu else "cpu")


def choose_dtype(config: PreTrainedConfig, device: torch.device, options: EngineOptions) -> torch.dtype:
    if options.dtype != "auto":
        return _DTYPES[options.dtype]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    features = torch.cpu.get_capabilities()
    is_native = features.get("avx512_bf16") or features.get("bf16")  # Emulated, it is slower than float32.
    return torch.bfloat16 if is_native and config.dtype == torch.bfloat16 else torch.float32


class _PackedLoader:
    """Tries the paths that run on the CPU kernels. They share one packed copy of the weights."""

    def __init__(
        self,
        source: ModelSource,
        config: PreTrainedConfig,
        empty: PreTrainedModel,
        checkpoint: Checkpoint,
        options: EngineOptions,
    ) -> None:
        self._source = source
        self._empty = empty
        self._checkpoint = checkpoint
        self._options = options
        self._threads = options.threads or 1
        self._width = next(empty.get_input_embeddings().parameters()).shape[-1]
        self._torch_dtype = choose_dtype(config, _CPU, options)  # For attention, its cache and the towers.
        self._takes_media = is_multimodal(source, config)
        self._packer = Packer(best_instruction_set(), options)

    def load(self, obstacles: Obstacles) -> Loaded | None:
        """None if every trial fails. It adds each failure to `obstacles`.

        torch is left one thread, since idle OpenMP threads spin on the cores that the kernels' own threads need.
        """
        self._check_fit()
        if not obstacles.to_fusing:
            try:
                with _as_unsupported():
                    return self._load_fused()
            except Unsupported as error:
                obstacles.to_fusing = str(error)
                check_no_drafter(self._options, obstacles.to_fusing)
        try:
            with _as_unsupported():
                forward, path = self._load_paged_or_safe()
        except Unsupported as error:
            obstacles.to_packing = str(error)
            return None
        return Loaded(ThreadedForward(forward, self._width, self._threads), f"{path}{obstacles}", torch_threads=1)

    def _check_fit(self) -> None:
        needed = weight_bytes(self._source, self._empty, self._checkpoint, self._options)
        free = free_memory(_CPU)
        if needed > free:
            in_int4 = weight_bytes(self._source, self._empty, self._checkpoint, replace(self._options, quantize="int4"))
            check_fit(needed, _CPU, "; they would fit with --quantize int4" if in_int4 <= free else "")

    @cached_property
    def _trial(self) -> Trial:
        log_phase(self._source, "running once for a self-test")
        return Trial(streaming_model(self._empty, self._checkpoint), _CPU)

    def _check(self, trial: Trial, forward: Forward) -> None:
        reason = trial.disagreement(forward, trial_tolerance(self._empty, self._packer))
        if reason:
            raise Unsupported(reason)

    def _load_fused(self) -> Loaded:
        trial = self._trial  # Before the weights, to keep the peak low.
        log_phase(self._source, "packing its weights for the fused path")
        model = self._model() if self._takes_media else None  # First, since the cache is sized by what is left.
        fused = FusedForward(self._empty, self._checkpoint, self._packer, self._options)
        self._check(trial, fused)
        forward: Forward = fused
        if model:
            tolerance = trial_tolerance(self._empty, self._packer, shares_weights=True)
            forward = _with_media(fused, model, self._source, self._options, tolerance, is_fused=True)
        if forward.media and not forward.media.is_batched:
            forward = ThreadedForward(forward, self._width, self._threads, text_is_fused=True)
        drafter = load_drafter(fused, self._source, self._empty, self._checkpoint, self._options)
        drafts = f", with drafts from {drafter.description}" if drafter else ""
        return Loaded(forward, f"the fused CPU path ({fused.description}){drafts}", torch_threads=1, drafter=drafter)

    def _load_paged_or_safe(self) -> tuple[Forward, str]:
        trial = self._trial
        log_phase(self._source, "packing its linear layers")
        model = self._model()
        tolerance = trial_tolerance(self._empty, self._packer, shares_weights=True)
        setting = f"cpu, linear layers in {self._packer.instruction_set.name}, {self._packer.description}"
        kernels = Kernels(cache_dtype=self._torch_dtype)
        forward, path = _paged_or_safe(model, self._options, kernels, setting, tolerance)
        self._check(trial, forward)
        if self._takes_media:
            forward = _with_media(forward, model, self._source, self._options, tolerance)
        return forward, path

    def _model(self) -> PreTrainedModel:
        model = packed_model(self._empty, self._checkpoint, self._packer, self._threads)
        if self._takes_media and self._torch_dtype == torch.bfloat16:
            compute_towers_in_bfloat16(model)
        return model


@contextmanager
def _as_unsupported() -> Iterator[None]:
    """A model may fail in any way once its weights aren't tensors. Plain torch can still run it."""
    try:
        yield
    except (StartupError, Unsupported):
        raise
    except Exception as error:
        raise Unsupported(f"a trial failed with {error!r}") from error


def _refuse_quantizing(options: EngineOptions, obstacles: Obstacles) -> None:
    if options.quantize and obstacles.to_packing:
        raise StartupError(f"quantize is {options.quantize}, which needs the CPU kernels, but {obstacles.to_packing}.")


def _with_cache_size(model: PreTrainedModel, options: EngineOptions, takes_media: bool) -> EngineOptions:
    def build(smaller: EngineOptions) -> Forward:
        return paged_forward(model, smaller, kernels_for(model.device))

    try:
        return with_measured_cache(build, model.device, options, takes_media)
    except Unsupported:  # The safe path's memory grows as it runs, so no one step shows it.
        pass
    gc.collect()
    return options


def _paged_or_safe(
    model: PreTrainedModel, options: EngineOptions, kernels: Kernels, setting: str, tolerance: float
) -> tuple[Forward, str]:
    try:
        return paged_forward(model, options, kernels, tolerance), f"the paged path ({setting})"
    except Unsupported as error:
        not_paged = str(error)
    if options.cache_dtype == "int8":
        raise StartupError(f"cache_dtype is int8, which needs the paged path, but {not_paged}.")
    safe = safe_forward(model, options, tolerance)  # Outside the handler, whose traceback keeps the paged cache alive.
    return safe, f"the safe path ({setting}, {safe.description}); not on the paged path: {not_paged}"


def _with_media(
    text: Forward,
    model: PreTrainedModel,
    source: ModelSource,
    options: EngineOptions,
    tolerance: float,
    *,
    is_fused: bool = False,
) -> Forward:
    # Imported here, so that text needs no imaging library.
    from raysponse.backend.media.batched import BatchedMediaForward, FusedMediaForward
    from raysponse.backend.media.probe import with_media

    log_phase(source, "trying its encoders of media")
    batched = FusedMediaForward if is_fused else BatchedMediaForward
    return with_media(text, model, source.folder, options, with_cache_rounding(tolerance, options), batched)
