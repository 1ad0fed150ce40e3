"""The context that a model's cache will have room for, estimated from its config before any replica has run."""

from raysponse.core.engine_options import EngineOptions
from raysponse.core.model_config import Config
from raysponse.core.source.model_source import SHARD_INDEX, ModelSource

GIB = 1 << 30
REPLICA_BYTES = GIB  # Its libraries and activations.
ROUNDED_SHARES = {None: 1, "int8": 0.55, "int4": 0.33}  # Of a file of 16 bits, in memory.
INT8_VALUE_BYTES = 1.125  # With the scales of heads of 64.
CONTEXT_STEP = 128  # No path has larger blocks.


def expected_context(source: ModelSource, options: EngineOptions, host_bytes: int | None) -> int | None:
    """None where only a replica can tell. `host_bytes` is what a replica's node has free, if it runs on the CPU."""
    value_bytes = INT8_VALUE_BYTES if options.cache_dtype == "int8" else 4 if options.dtype == "float32" else 2
    token_bytes = token_values(source.config) * value_bytes
    if not token_bytes:
        return None
    if options.cache_gib:
        cache_bytes = options.cache_gib * GIB
    elif host_bytes:
        cache_bytes = (host_bytes - REPLICA_BYTES - stored_bytes(source) * ROUNDED_SHARES[options.quantize]) / 2
    else:
        return None
    tokens = int(cache_bytes // token_bytes)
    return max(CONTEXT_STEP, tokens - tokens % CONTEXT_STEP)


def token_values(config: Config) -> int:
    """How many numbers the cache holds for a token, or 0 if the config has other names for its sizes."""
    kinds = config.get("layer_types") or ["attention"] * config.get("num_hidden_layers", 0)
    layers = sum("attention" in kind and "linear" not in kind for kind in kinds)
    if config.get("kv_lora_rank"):
        return int(layers * (config["kv_lora_rank"] + config.get("qk_rope_head_dim", 0)))
    heads = config.get("num_attention_heads")
    kv_heads = config.get("num_key_value_heads") or heads
    if not (isinstance(heads, int) and isinstance(kv_heads, int)):
        return 0
    head_size = config.get("head_dim") or config.get("hidden_size", 0) // heads
    return int(2 * layers * kv_heads * head_size)


def stored_bytes(source: ModelSource) -> int:
    """A model that is large enough to matter has shards, whose index states their size before they are downloaded."""
    stated = source.read_json(SHARD_INDEX).get("metadata") or {}
    return max(source.weight_bytes, int(stated.get("total_size") or 0))
