"""Which of a model's keys go with which engine."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from raysponse.backend.vllm.arguments import FIXED, OWN_KEYS, OWN_SAMPLER_FIXED
from raysponse.backend.vllm.sampling import unsupported_setting
from raysponse.core.errors import StartupError
from raysponse.core.source.model_source import ModelSource
from raysponse.core.wire import JsonDict
from raysponse.service.defaults.resolve import check_defaults, sampling_of

if TYPE_CHECKING:
    from .schema import ModelConfig

SAMPLING_ARGS = ("generation_config", "override_generation_config", "structured_outputs_config", "reasoning_parser")


def check_engines(models: "list[ModelConfig]") -> None:
    names = [name for model in models for name in (model.served_name, *model.adapters)]
    for model in models:
        for name in model.adapters:
            if not name or names.count(name) > 1:
                raise ValueError(f"The adapter {name!r} needs a name of its own")
        if model.engine == "vllm":
            _check_vllm(model)
            continue
        for key in ("tensor_parallel", "vllm_args", "adapters", "sampler"):
            if getattr(model, key) != type(model).model_fields[key].default:
                raise ValueError(f"`{key}` needs `engine: vllm`")


def check_installed() -> None:
    if not find_spec("vllm"):
        raise StartupError("`engine: vllm` needs vLLM, which Raysponse's `vllm` extra brings.")


def has_first_runner() -> bool:
    """Whether the installed vLLM still has its first model runner. Importing it to ask would fix its variables."""
    package = find_spec("vllm")
    return bool(package and package.origin and (Path(package.origin).parent / "v1/sample/logits_processor").is_dir())


def check_source(model: "ModelConfig", source: ModelSource) -> None:
    """Refuses files that only the native engine reads."""
    if model.engine != "vllm":
        return
    if source.gguf:
        raise StartupError(f"{model.model} is a GGUF, which only the native engine reads: leave out `engine: vllm`.")
    if source.adapter:
        raise StartupError(
            f"{model.model} is an adapter: with `engine: vllm`, serve its base and name the adapter under `adapters`."
        )


def unsupported_default(model: "ModelConfig", defaults: JsonDict) -> str | None:
    """A complaint, if the model's engine can't honour one of these defaults."""
    if model.engine != "vllm":
        return None
    sampling = sampling_of(check_defaults(defaults), ())
    if sampling.mirostat_mode:
        return "vLLM can't honour `defaults.mirostat_mode`"
    setting = unsupported_setting(sampling) if model.sampler == "vllm" else None
    return setting and f"vLLM's sampler can't honour `defaults.{setting}`; set `sampler: raysponse`"


def _check_vllm(model: "ModelConfig") -> None:
    if model.quantize:
        raise ValueError("vLLM can't honour `quantize`; serve a quantized checkpoint, or set `vllm_args.quantization`")
    if model.cache_dtype != "auto":
        raise ValueError("vLLM can't honour `cache_dtype`; set `vllm_args.kv_cache_dtype`")
    if model.draft not in ("auto", "none"):
        raise ValueError("vLLM can't honour `draft`")
    for key in ("host_cache_gib", "cache_folder"):
        if getattr(model, key):
            raise ValueError(f"vLLM can't honour `{key}`; set `vllm_args.kv_transfer_config`")
    if model.threads:
        raise ValueError("vLLM can't honour `threads`; set the variable VLLM_CPU_OMP_THREADS_BIND")
    complaint = unsupported_default(model, model.defaults)
    if complaint:
        raise ValueError(complaint)
    if model.tensor_parallel > 1 and "num_gpus" in model.ray_actor_options:
        raise ValueError("`tensor_parallel` reserves the GPUs, so leave out `num_gpus`")
    for name, value in model.vllm_args.items():
        if name in OWN_KEYS:
            raise ValueError(f"`vllm_args.{name}` follows from the model's `{OWN_KEYS[name]}`")
        if name in SAMPLING_ARGS:
            raise ValueError(
                f"`vllm_args.{name}` would have no effect, since each request brings its own settings; use `defaults`"
            )
        if value != FIXED.get(name, value):
            raise ValueError(f"`vllm_args.{name}` can't be changed")
        if model.sampler == "raysponse" and value != OWN_SAMPLER_FIXED.get(name, value):
            raise ValueError(f"`vllm_args.{name}` needs vLLM's own sampler, so leave out `sampler`")
