"""transformers' config for each architecture, from the file's metadata.

What llama.cpp's converter leaves out, llama.cpp itself fixes for the architecture, and so do these.
"""

from raysponse.core.gguf.metadata import Metadata
from raysponse.core.gguf.rope import DEFAULT_THETA, FREQUENCY_DIVISORS, rope_parameters
from raysponse.core.model_config import Config

FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR = "linear_attention"
_GEMMA3_27B_LAYERS = 62
_UNROTATED = 1e20  # Gemma 4 stops a frequency by dividing it by more than this.


def llama(metadata: Metadata) -> Config:
    config = _decoder(metadata)
    experts = _experts(metadata)
    if experts:
        return config | experts | {"model_type": "mixtral"}
    return config | _biases(metadata) | {"model_type": "llama"}


def mistral3(metadata: Metadata) -> Config:
    config = _decoder(metadata)
    query_scale = metadata.get("attention.temperature_scale", 0)
    if not query_scale:
        return config | {"model_type": "mistral", "sliding_window": None}
    config["rope_parameters"]["llama_4_scaling_beta"] = query_scale
    return config | {"model_type": "ministral3"}


def smollm3(metadata: Metadata) -> Config:
    every_fourth_lacks = [(layer + 1) % 4 != 0 for layer in range(metadata.layer_count)]
    has_rope = metadata.per_layer("attention.rope_pattern", every_fourth_lacks)
    own = {"model_type": "smollm3", "no_rope_layers": [int(each) for each in has_rope]}
    return _decoder(metadata) | _biases(metadata) | own


def granite(metadata: Metadata) -> Config:
    """Granite with attention in every layer. The converter writes Mamba's keys for some of those too."""
    metadata.ignore("ssm.", "deepstack_mapping")
    metadata.expect("rope.scaling.finetuned", True)
    config = _granite(metadata)
    shared_size = config.pop("shared_intermediate_size")
    if not config.get("num_local_experts"):
        return config | {"model_type": "granite", "intermediate_size": shared_size or config["intermediate_size"]}
    if shared_size:
        return config | {"model_type": "granitemoeshared", "shared_intermediate_size": shared_size}
    return config | {"model_type": "granitemoe"}


def granite_hybrid(metadata: Metadata) -> Config:
    config = {"num_local_experts": 0, "num_experts_per_tok": 0} | _granite(metadata)
    inner_size = metadata.get("ssm.inner_size")
    heads = metadata.get("ssm.time_step_rank")
    return config | {
        "model_type": "granitemoehybrid",
        "shared_intermediate_size": config["shared_intermediate_size"] or config["intermediate_size"],
        "layer_types": [FULL if count else LINEAR for count in metadata.per_layer("attention.head_count_kv")],
        "position_embedding_type": "rope" if metadata.get("rope.scaling.finetuned", True) else "nope",
        "mamba_n_heads": heads,
        "mamba_d_head": inner_size // heads,
        "mamba_expand": inner_size // config["hidden_size"],
        "mamba_n_groups": metadata.get("ssm.group_count"),
        "mamba_d_state": metadata.get("ssm.state_size"),
        "mamba_d_conv": metadata.get("ssm.conv_kernel"),
        "mamba_conv_bias": metadata.has_tensor("ssm_conv1d.bias"),
    }


def qwen2(metadata: Metadata) -> Config:
    return _decoder(metadata) | {"model_type": "qwen2"}


def qwen3(metadata: Metadata) -> Config:
    return _decoder(metadata) | {"model_type": "qwen3"}


def qwen3_moe(metadata: Metadata) -> Config:
    metadata.expect("expert_shared_feed_forward_length", 0)
    return _decoder(metadata) | _qwen_experts(metadata) | {"model_type": "qwen3_moe", "norm_topk_prob": True}


def qwen35(metadata: Metadata) -> Config:
    config = _decoder(metadata, rotates_part=True)
    sections = metadata.get("rope.dimension_sections")
    config["rope_parameters"] |= {"mrope_section": sections[:3], "mrope_interleaved": True}
    interval = metadata.get("full_attention_interval", 4)
    by_interval = [(layer + 1) % interval != 0 for layer in range(metadata.layer_count)]
    is_recurrent = metadata.per_layer("attention.recurrent_layers", by_interval)
    value_heads = metadata.get("ssm.time_step_rank")
    return config | {
        "model_type": "qwen3_5_text",
        "layer_types": [LINEAR if each else FULL for each in is_recurrent],
        "linear_conv_kernel_dim": metadata.get("ssm.conv_kernel"),
        "linear_key_head_dim": metadata.get("ssm.state_size"),
        "linear_num_key_heads": metadata.get("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": metadata.get("ssm.inner_size") // value_heads,
    }


def qwen35_moe(metadata: Metadata) -> Config:
    config = qwen35(metadata) | _qwen_experts(metadata)
    del config["intermediate_size"]
    shared_size = metadata.get("expert_shared_feed_forward_length")
    return config | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": shared_size}


def phi3(metadata: Metadata) -> Config:
    config = _decoder(metadata, rotates_part=True)
    return config | {
        "model_type": "phi3",
        "original_max_position_embeddings": metadata.get(
            "rope.scaling.original_context_length", config["max_position_embeddings"]
        ),
        "sliding_window": metadata.get("attention.sliding_window", 0) or None,
    }


def gemma3(metadata: Metadata) -> Config:
    config = _decoder(metadata)
    is_27b = metadata.layer_count == _GEMMA3_27B_LAYERS
    query_scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    own = {"model_type": "gemma3_text", "query_pre_attn_scalar": query_scalar}
    return config | _gemma(metadata, config["rope_parameters"]) | own


def gemma4(metadata: Metadata) -> Config:
    """Its two kinds of layer differ in their heads, and the layers that share keys may have twice the MLP."""
    full_head_size = metadata.get("attention.key_length")
    head_size = metadata.get("attention.key_length_swa")
    for key in ("attention.value_length", "rope.dimension_count"):
        metadata.expect(key, full_head_size)
        metadata.expect(f"{key}_swa", head_size)

    divisors = metadata.floats(FREQUENCY_DIVISORS) or [1.0]
    rotated = divisors.count(1.0)
    if min(divisors[rotated:], default=_UNROTATED) < _UNROTATED:
        raise metadata.refusal(f"its {FREQUENCY_DIVISORS} is not Gemma 4's proportional rope")
    rope = {
        "rope_type": "proportional",
        "partial_rotary_factor": rotated / len(divisors),
        "rope_theta": metadata.get("rope.freq_base"),
    }
    config = _sizes(metadata) | _gemma(metadata, rope)
    kv_heads = dict(zip(config["layer_types"], metadata.per_layer("attention.head_count_kv"), strict=True))
    mlp_sizes = metadata.per_layer("feed_forward_length")
    first_full = f"blk.{config['layer_types'].index(FULL)}"
    has_values = any(f"{first_full}.{name}.weight" in metadata.tensors for name in ("attn_v", "attn_qkv"))
    config |= {
        "model_type": "gemma4_text",
        "head_dim": head_size,
        "global_head_dim": full_head_size,
        "num_key_value_heads": kv_heads.get(SLIDING, kv_heads[FULL]),
        "num_global_key_value_heads": kv_heads[FULL],
        "attention_k_eq_v": not has_values,
        "num_kv_shared_layers": metadata.get("attention.shared_kv_layers", 0),
        "intermediate_size": mlp_sizes[0],
        "use_double_wide_mlp": mlp_sizes[-1] != mlp_sizes[0],
        "hidden_size_per_layer_input": metadata.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
    }
    if metadata.get("expert_count", 0):
        config |= {
            "enable_moe_block": True,
            "num_experts": metadata.get("expert_count"),
            "top_k_experts": metadata.get("expert_used_count"),
            "moe_intermediate_size": metadata.uniform("expert_feed_forward_length"),
        }
    return config


def gpt_oss(metadata: Metadata) -> Config:
    config = _decoder(metadata) | _experts(metadata) | _windows(metadata, period=2)
    rope = config["rope_parameters"]
    metadata.expect("rope.freq_base_swa", rope["rope_theta"])
    if rope["rope_type"] == "yarn":
        rope.setdefault("truncate", False)  # As the model was published. Older converters leave the key out.
    return config | {"model_type": "gpt_oss", "intermediate_size": metadata.uniform("expert_feed_forward_length")}


def lfm2(metadata: Metadata) -> Config:
    config = _decoder(metadata)
    config["norm_eps"] = config.pop("rms_norm_eps")
    return config | {
        "model_type": "lfm2",
        "layer_types": [FULL if count else "conv" for count in metadata.per_layer("attention.head_count_kv")],
        "conv_L_cache": metadata.get("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
    }


def nemotron_h(metadata: Metadata) -> Config:
    """Each layer is one of Mamba, attention, an MLP and experts. Its attention has no rope."""
    config = _decoder(metadata, rotates_part=True)
    del config["rope_parameters"], config["num_hidden_layers"]
    has_experts = metadata.get("expert_count", 0) > 0
    sizes = zip(metadata.per_layer("feed_forward_length"), metadata.per_layer("attention.head_count_kv"), strict=True)
    mlp = "moe" if has_experts else "mlp"
    heads = metadata.get("ssm.time_step_rank")
    config |= {
        "model_type": "nemotron_h",
        "layers_block_type": [mlp if mlp_size else FULL if kv_heads else LINEAR for mlp_size, kv_heads in sizes],
        "layer_norm_epsilon": config.pop("rms_norm_eps"),
        "mamba_num_heads": heads,
        "mamba_head_dim": metadata.get("ssm.inner_size") // heads,
        "n_groups": metadata.get("ssm.group_count"),
        "ssm_state_size": metadata.get("ssm.state_size"),
        "conv_kernel": metadata.get("ssm.conv_kernel"),
        "use_conv_bias": metadata.has_tensor("ssm_conv1d.bias"),
    }
    if not has_experts:
        return config
    metadata.expect("expert_shared_count", 1)
    return config | {
        "n_routed_experts": metadata.get("expert_count"),
        "num_experts_per_tok": metadata.get("expert_used_count"),
        "moe_intermediate_size": metadata.uniform("expert_feed_forward_length"),
        "moe_shared_expert_intermediate_size": metadata.get("expert_shared_feed_forward_length"),
        "moe_latent_size": metadata.get("moe_latent_size", None),
        "norm_topk_prob": metadata.get("expert_weights_norm", False),
        "routed_scaling_factor": metadata.get("expert_weights_scale", 0) or 1.0,
        "n_group": metadata.get("expert_group_count", 1),
        "topk_group": metadata.get("expert_group_used_count", 1),
    }


def _sizes(metadata: Metadata) -> Config:
    """What every architecture states in the same way."""
    embedding = metadata.tensors.get("token_embd.weight")
    if not embedding:
        raise metadata.refusal("it lacks token_embd.weight")
    metadata.ignore("vocab_size", "rope.scaling.finetuned")
    metadata.expect("attention.causal", True)
    other_epsilon = metadata.get("attention.layer_norm_epsilon", None)  # Nemotron has this, and sometimes both.
    epsilon = other_epsilon or metadata.get("attention.layer_norm_rms_epsilon")
    metadata.expect("attention.layer_norm_rms_epsilon", epsilon)
    return {
        "vocab_size": embedding.shape[0],
        "hidden_size": metadata.get("embedding_length"),
        "num_hidden_layers": metadata.layer_count,
        "num_attention_heads": metadata.uniform("attention.head_count"),
        "max_position_embeddings": metadata.get("context_length"),
        "rms_norm_eps": epsilon,
        "tie_word_embeddings": "output.weight" not in metadata.tensors,
    }


def _decoder(metadata: Metadata, *, rotates_part: bool = False) -> Config:
    """A decoder whose attention layers are all of one size."""
    config = _sizes(metadata)
    heads = config["num_attention_heads"]
    head_size = metadata.get("attention.key_length", config["hidden_size"] // heads)
    metadata.expect("attention.value_length", head_size)
    rope = rope_parameters(metadata)
    if rotates_part:
        rope["partial_rotary_factor"] = metadata.get("rope.dimension_count", head_size) / head_size
    else:
        metadata.expect("rope.dimension_count", head_size)
    return config | {
        "intermediate_size": metadata.uniform("feed_forward_length", 0),
        "num_key_value_heads": metadata.uniform("attention.head_count_kv", heads),
        "head_dim": head_size,
        "rope_parameters": rope,
    }


def _biases(metadata: Metadata) -> Config:
    return {"attention_bias": metadata.has_tensor("attn_output.bias"), "mlp_bias": metadata.has_tensor("ffn_up.bias")}


def _experts(metadata: Metadata) -> Config:
    count = metadata.get("expert_count", 0)
    used = metadata.get("expert_used_count", 0)
    return {"num_local_experts": count, "num_experts_per_tok": used} if count else {}


def _qwen_experts(metadata: Metadata) -> Config:
    return {
        "num_experts": metadata.get("expert_count"),
        "num_experts_per_tok": metadata.get("expert_used_count"),
        "moe_intermediate_size": metadata.uniform("expert_feed_forward_length"),
    }


def _granite(metadata: Metadata) -> Config:
    config = _decoder(metadata) | _experts(metadata) | _biases(metadata)
    return config | {
        "attention_multiplier": metadata.get("attention.scale", 0) or config["head_dim"] ** -0.5,
        "embedding_multiplier": metadata.get("embedding_scale", 0) or 1.0,
        "residual_multiplier": metadata.get("residual_scale", 0) or 1.0,
        "logits_scaling": metadata.get("logit_scale", 0) or 1.0,
        "shared_intermediate_size": metadata.get("expert_shared_feed_forward_length", 0),
    }


def _gemma(metadata: Metadata, full_rope: Config) -> Config:
    sliding_rope = {"rope_type": "default", "rope_theta": metadata.get("rope.freq_base_swa", DEFAULT_THETA)}
    return _windows(metadata, period=6) | {
        "rope_parameters": {FULL: full_rope, SLIDING: sliding_rope},
        "final_logit_softcapping": metadata.get("final_logit_softcapping", 0) or None,
    }


def _windows(metadata: Metadata, period: int) -> Config:
    """Which layers have a sliding window: those that the file lists, or all but the last of each period."""
    window = metadata.get("attention.sliding_window", 0)
    pattern = metadata.get("attention.sliding_window_pattern", period)
    if not window:
        return {"layer_types": [FULL] * metadata.layer_count}
    if not isinstance(pattern, list):
        pattern = [not pattern or (layer + 1) % pattern != 0 for layer in range(metadata.layer_count)]
    return {"sliding_window": window, "layer_types": [SLIDING if slides else FULL for slides in pattern]}
