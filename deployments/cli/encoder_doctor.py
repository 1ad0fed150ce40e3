"""What `raysponse doctor` says of an embedder or a reranker."""

from raysponse.core.free_memory import free_host_memory
from raysponse.core.source.encoder import read_encoder
from raysponse.core.source.model_source import ModelSource

from ..config.schema import ModelConfig
from ..encoder import task_of
from .preflight import GIB, host_bytes

TASKS = {"embed": "embeddings, at /v1/embeddings", "rerank": "reranking, at /v1/rerank"}


def examine_encoder(config: ModelConfig, source: ModelSource) -> tuple[list[tuple[str, str]], bool]:
    """The findings, and whether it fits in this machine's memory."""
    from raysponse.backend.encoder.runner import weight_bytes  # It loads torch.

    spec = read_encoder(source, task_of(config))
    findings = [("Task", TASKS[spec.task])]
    if spec.pooling:
        findings.append(("Pooling", ", then ".join([" and ".join(spec.pooling), *(one.kind for one in spec.stages)])))
    prompts = [f"{role or 'default'}: {prompt!r}" for role, prompt in spec.prompts.items() if prompt]
    findings.append(("Prompts", "\n".join(prompts) or "none"))
    findings.append(("Context", f"{min(spec.context_tokens, config.context_tokens or spec.context_tokens)} tokens"))

    size = weight_bytes(source, spec.task, config.engine_options)
    if config.device == "cuda" or config.ray_actor_options.get("num_gpus"):
        return [*findings, ("GPU", f"its weights take {size / GIB:.1f} GiB")], True
    needed = host_bytes((max(1, config.warm_replicas), size))
    free = free_host_memory()
    verdict = "fits" if needed <= free else "DOES NOT FIT"
    findings.append(("Memory", f"{verdict}: it needs {needed / GIB:.1f} GiB, and {free / GIB:.1f} GiB is free"))
    return findings, needed <= free
