"""From a model's files to a Runner, on the fastest path that is right for the model and the machine."""

from dataclasses import replace
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from raysponse.backend.cpu.forward import fused_forward, unsupported_reason
from raysponse.backend.cpu.packing import Packer
from raysponse.backend.cpu.processor import best_instruction_set
from raysponse.backend.cuda.kernels import kernels_for
from raysponse.backend.model.checks import check_finite, check_fit, check_format
from raysponse.backend.model.forward import Forward, Unsupported
from raysponse.backend.model.hf_model import empty_model, is_multimodal, load_model, read_config
from raysponse.backend.model.rope import pin_longrope
from raysponse.backend.paged.forward import paged_forward
from raysponse.backend.runner import ModelRunner
from raysponse.backend.safe import safe_forward
from raysponse.backend.weights.open import open_checkpoint
from raysponse.core.engine_options import EngineOptions, usable_cores
from raysponse.core.errors import StartupError
from raysponse.core.logs import logger
from raysponse.core.model_source import ModelSource
from raysponse.engine.interface import Runner

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


class Loaded(NamedTuple):
    forward: Forward
    path: str  # A phrase that names it, and says why each faster one was passed over.
    torch_threads: int


def load_runner(source: ModelSource, options: EngineOptions) -> Runner:
    loaded = load_forward(source, options)
    capacity = loaded.forward.capacity
    cache_tokens = capacity.block_count * capacity.block_size
    logger.info(
        f"This model runs on {loaded.path}. "
        f"Its context is {capacity.context_tokens} tokens, and its cache holds {cache_tokens}."
    )
    return ModelRunner(loaded.forward, loaded.torch_threads)


def load_forward(source: ModelSource, options: EngineOptions) -> Loaded:
    """Checks the checkpoint, then tries the fused CPU path, the paged path and the safe path, in that order."""
    check_format(source)
    config = read_config(source)
    pin_longrope(config, options)
    device = choose_device(options)
    threads = options.threads or usable_cores()
    options = replace(options, threads=threads)
    torch.set_num_threads(threads)
    model = empty_model(source, config)
    checkpoint = open_checkpoint(source, model)

    not_fused = why_not_fused(source, model, device, options)
    if not_fused is None:
        packer = Packer(best_instruction_set(), options)
        check_fit(packer.estimate_bytes(model, checkpoint), device)
        try:
            fused = fused_forward(model, checkpoint, packer, options)
        except Unsupported as error:
            not_fused = str(error)
            _refuse_quantizing(options, not_fused)
        else:
            # Idle OpenMP threads spin, on the cores that the kernels' own threads need.
            return Loaded(fused, f"the fused CPU path ({fused.description})", torch_threads=1)

    forward, path = _load_torch_forward(source, config, device, options)
    if device.type == "cpu":
        path += f"; not on the fused CPU path: {not_fused}"
    return Loaded(forward, path, threads)


def why_not_fused(
    source: ModelSource, model: PreTrainedModel, device: torch.device, options: EngineOptions
) -> str | None:
    """What keeps a model off the fused CPU path, as far as its config shows."""
    reason = unsupported_reason(model, options) if device.type == "cpu" else f"the device is {device.type}"
    if not reason and is_multimodal(source, model.config):
        reason = "the model takes media"
    if reason:
        _refuse_quantizing(options, reason)
    return reason


def choose_device(options: EngineOptions) -> torch.device:
    has_gpu = options.device != "cpu" and torch.cuda.is_available()
    if options.device == "cuda" and not has_gpu:
        raise StartupError(f"The device is set to cuda, but torch {torch.__version__} sees no GPU.")
    return torch.device("cuda" if has_gpu else "cpu")


def choose_dtype(config: PreTrainedConfig, device: torch.device, options: EngineOptions) -> torch.dtype:
    if options.dtype != "auto":
        return _DTYPES[options.dtype]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    features = torch.cpu.get_capabilities()
    is_native = features.get("avx512_bf16") or features.get("bf16")  # Emulated, it is slower than float32.
    return torch.bfloat16 if is_native and config.dtype == torch.bfloat16 else torch.float32


def _refuse_quantizing(options: EngineOptions, not_fused: str) -> None:
    if options.quantize:
        raise StartupError(f"quantize is {options.quantize}, which needs the fused CPU path, but {not_fused}.")


def _load_torch_forward(
    source: ModelSource, config: PreTrainedConfig, device: torch.device, options: EngineOptions
) -> tuple[Forward, str]:
    dtype = choose_dtype(config, device, options)
    model = load_model(source, config, device, dtype)
    for name, weight in model.named_parameters():
        check_finite(name, weight.detach())
    forward, path = _paged_or_safe(model, options)
    if is_multimodal(source, config):
        from raysponse.backend.media.probe import with_media  # Here, so that text needs no imaging library.

        forward = with_media(forward, model, source.folder, options)
    return forward, path


def _paged_or_safe(model: PreTrainedModel, options: EngineOptions) -> tuple[Forward, str]:
    setting = f"{model.device.type}, {str(model.dtype).removeprefix('torch.')}"
    kernels = kernels_for(model.device)
    try:
        return paged_forward(model, options, kernels), f"the paged path ({setting})"
    except Unsupported as error:
        not_paged = str(error)
    safe = safe_forward(model, options)  # Outside the handler, whose traceback would keep the paged cache alive.
    return safe, f"the safe path ({setting}, {safe.description}); not on the paged path: {not_paged}"
