"""From a model's folder to a Runner, on the fastest path that is right for the model and the machine."""

from dataclasses import replace
from pathlib import Path

import torch
import transformers
from transformers import PreTrainedConfig

from raysponse.backend.cpu import forward as tuned
from raysponse.backend.model.forward import Forward
from raysponse.backend.model.hf_model import check_fit, is_multimodal, load_model, read_config
from raysponse.backend.paged.forward import paged_forward
from raysponse.backend.paged.probe import Unsupported
from raysponse.backend.runner import ModelRunner
from raysponse.backend.safe import safe_forward
from raysponse.core.engine_options import EngineOptions, usable_cores
from raysponse.core.errors import StartupError
from raysponse.core.logs import logger
from raysponse.engine.interface import Runner


def load_runner(folder: Path, options: EngineOptions) -> Runner:
    config = read_config(folder)
    device = choose_device(options)
    threads = options.threads or usable_cores()
    options = replace(options, threads=threads)
    torch.set_num_threads(threads)

    unsupported_reason = tuned_obstacle(config, device, options)
    forward: Forward
    if unsupported_reason is None:
        check_fit(folder, config, device, torch.int8 if options.quantize else torch.bfloat16)
        forward = tuned.FusedForward(folder, config, options)
        path = f"the tuned CPU path ({forward.description})"
        threads = 1  # Idle OpenMP threads spin, on the cores that the kernels' own threads need.
    else:
        forward, path = general_forward(folder, config, device, options)
        if device.type == "cpu":
            path += f"; not on the tuned CPU path: {unsupported_reason}"

    capacity = forward.capacity
    cache_tokens = capacity.block_count * capacity.block_size
    logger.info(
        f"This {config.model_type} model runs on {path}. "
        f"Its context is {capacity.context_tokens} tokens, and its cache holds {cache_tokens}."
    )
    return ModelRunner(forward, threads)


def tuned_obstacle(config: PreTrainedConfig, device: torch.device, options: EngineOptions) -> str | None:
    unsupported_reason = (
        tuned.unsupported_reason(config, options) if device.type == "cpu" else f"the device is {device.type}"
    )
    if options.quantize and unsupported_reason:
        raise StartupError(f"quantize is {options.quantize}, which needs the tuned CPU path, but {unsupported_reason}.")
    return unsupported_reason


def general_forward(
    folder: Path, config: PreTrainedConfig, device: torch.device, options: EngineOptions
) -> tuple[Forward, str]:
    """The paged path or else the safe one, with a phrase that says which."""
    dtype = choose_dtype(config, device, options)
    check_fit(folder, config, device, dtype)
    model = load_model(folder, config, device, dtype)
    forward, path = _text_forward(model, f"{device.type}, {str(dtype).removeprefix('torch.')}", options)
    if is_multimodal(folder, config):
        from raysponse.backend.media.probe import with_media  # Here, so that text needs no imaging library.

        forward = with_media(forward, model, folder, options)
    return forward, path


def _text_forward(model: "transformers.PreTrainedModel", setting: str, options: EngineOptions) -> tuple[Forward, str]:
    try:
        return paged_forward(model, options), f"the paged path ({setting})"
    except Unsupported as error:
        reason = str(error)
    safe = safe_forward(model, options)  # Outside the handler, whose traceback would keep the paged cache alive.
    return safe, f"the safe path ({setting}, {safe.description}); not on the paged path: {reason}"


def choose_device(options: EngineOptions) -> torch.device:
    has_gpu = options.device != "cpu" and torch.cuda.is_available()
    if options.device == "cuda" and not has_gpu:
        raise StartupError(f"The device is set to cuda, but torch {torch.__version__} sees no GPU.")
    return torch.device("cuda" if has_gpu else "cpu")


def choose_dtype(config: PreTrainedConfig, device: torch.device, options: EngineOptions) -> torch.dtype:
    if options.dtype != "auto":
        return {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}[options.dtype]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    features = torch.cpu.get_capabilities()
    is_native = features.get("avx512_bf16") or features.get("bf16")  # Emulated, it is slower than float32.
    return torch.bfloat16 if is_native and config.dtype == torch.bfloat16 else torch.float32
