"""`raysponse doctor`: what serving a model would do, found without a server, and without loading any weights."""

import json
import shutil
from collections.abc import Iterator

import transformers
from rich.console import Console
from rich.table import Table

from raysponse.backend.forecast import FusedForecast, forecast, gpu_forecast
from raysponse.core.errors import StartupError
from raysponse.core.free_memory import free_host_memory
from raysponse.core.request.settings import Settings
from raysponse.core.source.adapter import ADAPTER_CONFIG
from raysponse.core.source.files import read_json
from raysponse.core.source.model_source import ModelSource
from raysponse.core.source.room import stored_bytes
from raysponse.core.wire import JsonDict
from raysponse.formats.detect import evidence
from raysponse.formats.spelling.builtin_syntaxes import REASONING_PARSERS, TOOL_PARSERS
from raysponse.prompt.capabilities import remedies
from raysponse.service.models.served_model import ServedModel

from ..config.lora import Adapter
from ..config.schema import AppConfig, ModelConfig
from ..config.tasks import with_task
from ..config.vllm import check_source
from ..served_models import served_model
from .encoder_doctor import examine_encoder
from .preflight import GIB, check_vllm, checked_apps, host_bytes

Findings = Iterator[tuple[str, str]]
CUDA_LIBRARY_BYTES = 2 * GIB  # An estimate of the host memory that CUDA, cuBLAS and Triton's compiler take.


def examine(document: JsonDict, console: Console, gpu_gib: float | None = None) -> bool:
    """Prints a report on each model, and returns whether all fit this machine, or GPUs of the given size.

    What would stop the start is raised as the StartupError that the start would give.
    """
    all_fit = True
    transformers.logging.set_verbosity_error()  # Building a model warns of kernels that only running it would need.
    for app in checked_apps(document):
        for config in app.models:
            source = ModelSource.fetch(config.model, config.revision, weights=False)
            check_source(config, source)
            _check_files(source)
            detected = with_task(config, source)
            if detected.is_encoder:
                findings, fits = examine_encoder(detected, source)
            else:
                findings, fits = _examine_generator(config, app, source, gpu_gib)
            table = Table("", "", title=config.served_name, title_justify="left", box=None, show_header=False)
            for topic, finding in findings:
                table.add_row(topic, finding)
            console.print(table, "")
            all_fit &= fits
    return all_fit


def _examine_generator(
    config: ModelConfig, app: AppConfig, source: ModelSource, gpu_gib: float | None
) -> tuple[list[tuple[str, str]], bool]:
    if _needs_other_gpu(config, gpu_gib):
        engine_findings, fits = _on_gpu(config, source, gpu_gib)
    else:
        engine_findings, fits = _engine(config, source)
    model = served_model(config, app, source)
    return [*_files(source), *_format(config, model), *_defaults(model), *engine_findings], fits


def _check_files(source: ModelSource) -> None:
    """Opens the tokenizer and the weights' headers, which any engine needs whole."""
    source.load_tokenizer()
    if source.has_weights:
        _ = source.tensor_files


def _files(source: ModelSource) -> Findings:
    if source.gguf:
        gguf = source.gguf
        size = f"{gguf.weight_bytes / GIB:.1f} GiB"
        yield "GGUF", f"{gguf.files[0].name} ({gguf.architecture}, {gguf.file_type}, {size})"
    if source.adapter:
        base = read_json(source.adapter / ADAPTER_CONFIG)["base_model_name_or_path"]
        yield "Adapter", f"merged into {base} at load"


def _format(config: ModelConfig, model: ServedModel) -> Findings:
    prompter = model.prompter
    family = model.format.family
    yield "Family", f"{family.name}, since {evidence(family, prompter.template)}"
    parsers = (
        ("Reasoning", config.reasoning_parser, family.reasoning, REASONING_PARSERS),
        ("Tool calls", config.tool_parser, family.calls, TOOL_PARSERS),
    )
    for topic, named, syntax, known in parsers:
        likeliest = (family.name, "hermes", *known)  # Most syntaxes have several names.
        name = named or next((name for name in likeliest if syntax and known.get(name) == syntax), None)
        markers = " ".join(marker.strip() for marker in syntax.markers) if syntax else ""
        origin = "named in the config" if named else "the family's"
        yield topic, f"{name or family.name} ({origin}) {markers}" if syntax or named else "none"
    yield "Template lacks", "\n".join(remedies(prompter.capabilities, family)) or "nothing"


def _defaults(model: ServedModel) -> Findings:
    resolved = model.defaults.resolve(Settings())
    lines = [
        f"{name}: {json.dumps(setting['value'])[:80]} ({setting['source']})"
        for name, setting in resolved.explained().items()
        if setting["source"] != "fallback"
    ]
    lines.append(f"{'all others' if lines else 'all'}: the fallbacks in docs/settings.md")
    yield "Defaults", "\n".join(lines)
    yield "Profile", resolved.profile or "none"
    yield "Context", f"{model.context_tokens} tokens"


def _engine(config: ModelConfig, source: ModelSource) -> tuple[list[tuple[str, str]], bool]:
    """The findings on a model's engine, and whether it fits in memory."""
    check_vllm(config)
    if config.engine == "vllm":
        return [("Engine", "vLLM, which plans its own memory")], True
    found = forecast(source, config.engine_options)
    replicas = max(1, config.warm_replicas)
    needed = found.weight_bytes if found.is_gpu else host_bytes((replicas, found.weight_bytes))
    fits = needed <= found.free_bytes
    verdict = "fits" if fits else "DOES NOT FIT"
    memory = f"it needs {needed / GIB:.1f} GiB before its cache, and {found.free_bytes / GIB:.1f} GiB is free"
    if not fits and not found.is_gpu and host_bytes((replicas, found.int4_bytes)) <= found.free_bytes:
        memory += "; it would fit with --quantize int4"
    findings = [("Engine", found.path), ("Memory", f"{verdict}: {memory}")]
    if found.stored_as and not source.gguf:
        findings.insert(0, ("Weights", found.stored_as))
    if found.is_gpu:
        host_needed = _host_bytes_beside_gpu(config, found.staging_bytes)
        host_free = free_host_memory()
        verdict = "fits" if host_needed <= host_free else "DOES NOT FIT"
        sizes = f"it needs {host_needed / GIB:.1f} GiB while it loads, and {host_free / GIB:.1f} GiB is free"
        return [*findings, ("Host memory", f"{verdict}: {sizes}")], fits and host_needed <= host_free
    if fits and found.fused:
        try:
            findings += _fused(found.fused, (found.free_bytes - needed) // replicas)
        except StartupError as error:
            return [*findings, ("Cache", f"DOES NOT FIT: {error}")], False
    return findings, fits


def _host_bytes_beside_gpu(config: ModelConfig, staging_bytes: int) -> int:
    return host_bytes((max(1, config.warm_replicas), staging_bytes + CUDA_LIBRARY_BYTES))


def _needs_other_gpu(config: ModelConfig, gpu_gib: float | None) -> bool:
    """Whether a model is to be judged for a GPU that this machine doesn't have."""
    gpus = config.ray_actor_options.get("num_gpus")
    if config.device == "cpu" or (gpus == 0 and config.device == "auto"):
        return False
    wants_gpu = config.device == "cuda" or bool(gpus) or config.tensor_parallel > 1
    return bool(gpu_gib) or (wants_gpu and not shutil.which("nvidia-smi"))


def _on_gpu(config: ModelConfig, source: ModelSource, gpu_gib: float | None) -> tuple[list[tuple[str, str]], bool]:
    share = min(1, config.ray_actor_options.get("num_gpus") or 1)
    share_bytes = int(gpu_gib * share * GIB) if gpu_gib else None
    place = "a GPU to itself" if share == 1 else f"{share:g} of a GPU"
    if config.engine == "vllm":
        return _vllm_on_gpu(config, source, share_bytes)
    found = gpu_forecast(source, config.engine_options)
    least_gib = found.least_share_bytes() / share / GIB
    needs = f"its weights take {found.weight_bytes / GIB:.1f} GiB; with {place}, one of {least_gib:.1f} GiB is enough"
    host_gib = _host_bytes_beside_gpu(config, found.staging_bytes) / GIB
    findings = [("Engine", found.path), ("Host memory", f"it needs {host_gib:.1f} GiB while it loads"), ("GPU", needs)]
    if not share_bytes:
        return findings, True
    capacity = found.capacity(share_bytes)
    if not capacity:
        return [*findings, ("Memory", f"DOES NOT FIT in {share_bytes / GIB:.1f} GiB with a cache")], False
    findings.append(("Memory", f"fits in {share_bytes / GIB:.1f} GiB"))
    if found.token_bytes:
        tokens = capacity.block_count * capacity.block_size
        findings.append(
            ("Cache", f"it has room for a context of {capacity.context_tokens} tokens, and {tokens} in all")
        )
    return findings, True


def _vllm_on_gpu(
    config: ModelConfig, source: ModelSource, share_bytes: int | None
) -> tuple[list[tuple[str, str]], bool]:
    """vLLM keeps weights as they are stored, unless it is told to round them. It need not be installed here."""
    for adapter in config.adapters.values():
        Adapter.fetch(adapter)
    findings = [("Engine", "vLLM, which plans its own cache")]
    needed = stored_bytes(source) / config.tensor_parallel
    if not needed or config.vllm_args.keys() & {"quantization", "cpu_offload_gb"}:
        return findings, True
    findings.append(("GPU", f"its weights take {needed / GIB:.1f} GiB of each"))
    if not share_bytes:
        return findings, True
    fits = needed < share_bytes
    return [
        *findings,
        ("Memory", f"{'its weights fit' if fits else 'DOES NOT FIT'} in {share_bytes / GIB:.1f} GiB"),
    ], fits


def _fused(fused: FusedForecast, spare_bytes: int) -> Findings:
    yield "Cache", f"it has room for a context of {fused.capacity(spare_bytes).context_tokens} tokens"
    copy_bytes = fused.copy_bytes(spare_bytes)
    yield "Draft copy", f"in 4 bits, which takes {copy_bytes / GIB:.1f} GiB more" if copy_bytes else "none"
