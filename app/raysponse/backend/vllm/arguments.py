"""From a model's config to vLLM's engine arguments."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from raysponse.core.engine_options import EngineOptions

GIB = 1 << 30
CPU_CACHE_GIB = 2
GPU_MEMORY_USE = 0.9
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # The sizes that vLLM can set aside.
MAX_ADAPTERS_IN_A_BATCH = 8

ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "LLGUIDANCE_LOG_LEVEL": "0"}  # llguidance's log quotes grammars.
FIXED: dict[str, Any] = {
    "structured_outputs_config": {"backend": "guidance"},  # Our grammars are written for llguidance.
    "mm_processor_cache_gb": 0,  # Else a processed prompt refers to earlier ones, and can't be refused or sent again.
    "generation_config": "vllm",  # The ingress has applied the checkpoint's.
    "logprobs_mode": "raw_logprobs",
    "max_logprobs": -1,
    "enable_log_requests": False,
    "disable_log_stats": False,  # They are the replica's load.
    "data_parallel_size": 1,  # Replicas do this.
    "pipeline_parallel_size": 1,
}
OWN_SAMPLER_FIXED: dict[str, Any] = {
    "async_scheduling": False,  # A draw needs the token before it.
    "speculative_config": None,
}
# vLLM's argument, and the model's key that sets it.
OWN_KEYS = {
    "model": "model",
    "tokenizer": "model",
    "served_model_name": "name",
    "revision": "revision",
    "dtype": "dtype",
    "max_model_len": "context_tokens",
    "max_num_seqs": "max_sequences",
    "max_num_batched_tokens": "step_tokens",
    "kv_cache_memory_bytes": "cache_gib",
    "tensor_parallel_size": "tensor_parallel",
    "distributed_executor_backend": "tensor_parallel",
    "enable_lora": "adapters",
    "logits_processors": "sampler",
}


def own_sampler_setup(has_first_runner: bool) -> tuple[dict[str, Any], dict[str, str]]:
    """The further arguments and variables that put our sampler in vLLM's workers.

    vLLM's two model runners have different interfaces for it, and only the first runs on every CPU.
    """
    module = "logits_processor_v1" if has_first_runner else "logits_processor"
    arguments = OWN_SAMPLER_FIXED | {"logits_processors": [f"raysponse.backend.vllm.{module}:OwnSampler"]}
    return arguments, {"VLLM_USE_V2_MODEL_RUNNER": "0"} if has_first_runner else {}


def engine_arguments(
    folder: Path,
    options: EngineOptions,
    adapter_ranks: Collection[int],
    tensor_parallel: int,
    further: dict[str, Any],
) -> dict[str, Any]:
    """The keyword arguments of AsyncEngineArgs. The device and the context in `options` have been settled."""
    arguments: dict[str, Any] = {
        "model": str(folder),
        "dtype": options.dtype,
        "max_model_len": options.context_tokens,
        "max_num_seqs": min(options.max_sequences, options.step_tokens or options.max_sequences),
        "max_num_batched_tokens": options.step_tokens,
        "tensor_parallel_size": tensor_parallel,
        "limit_mm_per_prompt": {"audio": 0, "video": 0},  # Else memory is set aside for them.
    }
    cache_gib = options.cache_gib or (CPU_CACHE_GIB if options.device == "cpu" else None)
    if cache_gib:
        arguments["kv_cache_memory_bytes"] = int(cache_gib * GIB)
    if options.device == "cuda":
        arguments["gpu_memory_utilization"] = GPU_MEMORY_USE * options.gpu_share
        if tensor_parallel > 1:
            arguments["distributed_executor_backend"] = "ray"  # It finds the replica's placement group.
    adapters = len(adapter_ranks)
    if adapters:
        rank = max(adapter_ranks)
        arguments |= {
            "enable_lora": True,
            "max_lora_rank": next((size for size in LORA_RANKS if size >= rank), rank),
            "max_loras": min(adapters, MAX_ADAPTERS_IN_A_BATCH),
            "max_cpu_loras": max(adapters, further.get("max_loras", 0)),
        }
    arguments |= further | FIXED
    if adapters and options.device == "cpu":
        # In a mixed batch, vLLM's CPU kernels give the base model's rows the last slot's adapter. So it stays empty.
        slots = max(adapters + 1, arguments["max_loras"])
        arguments |= {"max_loras": slots, "max_cpu_loras": slots}
    return arguments
