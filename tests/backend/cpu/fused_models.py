"""Small models of every fused architecture, with random weights."""

import random

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from raysponse.backend.cpu.forward import FusedForward
from raysponse.backend.cpu.program.packing import Packer
from raysponse.backend.cpu.program.processor import best_instruction_set
from raysponse.backend.model.hf_model import empty_model, read_config
from raysponse.backend.weights.open import open_checkpoint
from raysponse.core.engine_options import EngineOptions
from raysponse.core.job import Job
from raysponse.core.source.model_source import ModelSource
from raysponse.engine.interface import Span

OPTIONS = EngineOptions(threads=2, cache_gib=0.05)
VOCABULARY = 211
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 72,
    "intermediate_size": 139,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SCALED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 256}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [2.0] * 12, "long_factor": [2.0] * 12, **SCALED}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 43}
QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 43}
MULTIPLIERS = {
    "embedding_multiplier": 5.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.1,
    "logits_scaling": 3.0,
}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"], "sliding_window": 37}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 37,
    "global_head_dim": 64,
    "final_logit_softcapping": 2.0,
}
DELTA_RULE = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
}
MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6}),
    "llama3-rope": (
        "llama",
        {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}},
    ),
    "linear-rope": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}}),
    "mistral-window": ("mistral", {"sliding_window": 45, "head_dim": 96}),
    "qwen2-window": ("qwen2", {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1}),
    "qwen2-one-kv-head": ("qwen2", {"num_attention_heads": 13, "num_key_value_heads": 1}),
    "qwen3-yarn": ("qwen3", {"head_dim": 128, "rope_parameters": {"rope_type": "yarn", **SCALED}}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "head_dim": 64}),
    "ministral": ("ministral", ALTERNATING),
    "ministral3": ("ministral3", {"rope_parameters": {"rope_type": "yarn", "llama_4_scaling_beta": 0.5, **SCALED}}),
    "mixtral": ("mixtral", EXPERTS),
    "phi4": ("phi3", {"hidden_size": 192, "rope_parameters": LONG_ROPE | {"partial_rotary_factor": 0.75}}),
    "qwen3-moe": ("qwen3_moe", QWEN_EXPERTS | {"mlp_only_layers": [1]}),
    "qwen3-moe-renormalized": ("qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": True}),
    "qwen3.5": ("qwen3_5_text", DELTA_RULE),
    "qwen3.5-moe": (
        "qwen3_5_moe_text",
        DELTA_RULE
        | QWEN_EXPERTS
        | {"shared_expert_intermediate_size": 50, "layer_types": ["linear_attention"] * 2 + ["full_attention"]},
    ),
    "granite": ("granite", MULTIPLIERS),
    "granite-moe": ("granitemoe", MULTIPLIERS | EXPERTS),
    "granite-shared": ("granitemoeshared", MULTIPLIERS | EXPERTS | {"shared_intermediate_size": 50}),
    "granite4": (
        "granitemoehybrid",
        MULTIPLIERS | {"layer_types": ["attention"] * 3, "num_local_experts": 0, "mamba_n_heads": 4},
    ),
    "gemma3": ("gemma3_text", ALTERNATING | {"query_pre_attn_scalar": 20}),
    "gemma4-small": (
        "gemma4_text",
        GEMMA4
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma4-moe": (
        "gemma4_text",
        GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 43},
    ),
    "gemma4-unified": ("gemma4_unified_text", GEMMA4 | {"global_head_dim": 512}),
    "gpt-oss": ("gpt_oss", EXPERTS | ALTERNATING | {"swiglu_limit": 1.0}),
}


def configure(model_type="llama", **changes):
    return AutoConfig.for_model(model_type, **SHAPE | changes)


def random_model(config):
    """Its weights keep activations near 1, so that every part shows in the logits. All are exact in bfloat16."""
    torch.manual_seed(0)
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, **plain).eval()
    for name, weight in model.requires_grad_(False).state_dict().items():
        if weight.ndim > 1 and "conv" not in name:
            weight.normal_(0, weight.shape[-1] ** -0.5)
        else:
            weight.normal_(1 if "norm" in name or "scal" in name else 0, 0.3)
        if name.endswith("A_log"):  # Or a recurrent state would fade within a token or two.
            weight -= 3
        if name.endswith("q_norm.weight") and "gemma4" in config.model_type:  # It has no other scale on its scores.
            weight *= 0.1
        weight.copy_(weight.bfloat16())
    return model


def load(folder, options=OPTIONS):
    """With no trial."""
    source = ModelSource(folder)
    model = empty_model(source, read_config(source))
    return FusedForward(model, open_checkpoint(source, model), Packer(best_instruction_set(), options), options)


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=count)


def span(tokens, start=0, end=None, blocks=range(128), key=0):
    return Span(key, Job([], 1), tokens, start, len(tokens) if end is None else end, blocks, state=key)


def logits_after(forward, tokens, cuts):
    """The logits after each prefix, computed as a conversation that grows."""
    return torch.cat(
        [forward.logits([span(tokens[:end], start)]) for start, end in zip([0, *cuts], cuts, strict=False)]
    )


def relative_error(actual, expected):
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max()
