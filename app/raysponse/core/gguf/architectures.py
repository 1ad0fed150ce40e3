"""The architectures that are read from GGUF, by llama.cpp's names for them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from raysponse.core.gguf import configs
from raysponse.core.gguf.metadata import Metadata
from raysponse.core.model_config import Config

# GGUF's names for transformers' modules, or for parameters that are neither a weight nor a bias. Those of a layer
# are without its prefix. A `+` joins tensors whose outputs follow each other in transformers' parameter.
NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
}
_MAMBA = {
    "in_proj": "ssm_in",
    "conv1d": "ssm_conv1d",
    "dt_bias": "ssm_dt.bias",
    "A_log": "ssm_a",
    "D": "ssm_d",
    "norm": "ssm_norm",
    "out_proj": "ssm_out",
}
_GRANITE = {f"mamba.{name}": stored for name, stored in _MAMBA.items()} | {
    "block_sparse_moe.router": "ffn_gate_inp",
    "shared_mlp.input_linear": "ffn_gate_shexp+ffn_up_shexp",
    "shared_mlp.output_linear": "ffn_down_shexp",
}
_NEMOTRON_H = {f"mixer.{name}": stored for name, stored in _MAMBA.items()} | {
    "model.embeddings": "token_embd",
    "model.norm_f": "output_norm",
    "norm": "attn_norm",
    "mixer.q_proj": "attn_q",
    "mixer.k_proj": "attn_k",
    "mixer.v_proj": "attn_v",
    "mixer.o_proj": "attn_output",
    "mixer.up_proj": "ffn_up",
    "mixer.down_proj": "ffn_down",
    "mixer.gate": "ffn_gate_inp",
    "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mixer.shared_experts.up_proj": "ffn_up_shexp",
    "mixer.shared_experts.down_proj": "ffn_down_shexp",
    "mixer.fc1_latent_proj": "ffn_latent_down",
    "mixer.fc2_latent_proj": "ffn_latent_up",
}
_QWEN35 = {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}
_PHI3 = {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"}
_GEMMA3 = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_GEMMA4 = _GEMMA3 | {
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale.weight",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}
_GPT_OSS = {
    "post_attention_layernorm": "post_attention_norm",
    "self_attn.sinks": "attn_sinks.weight",
    "mlp.router": "ffn_gate_inp",
}
_LFM2 = {
    "model.embedding_norm": "token_embd_norm",
    "operator_norm": "attn_norm",
    "ffn_norm": "ffn_norm",
    "self_attn.q_layernorm": "attn_q_norm",
    "self_attn.k_layernorm": "attn_k_norm",
    "self_attn.out_proj": "attn_output",
    "conv.conv": "shortconv.conv",
    "conv.in_proj": "shortconv.in_proj",
    "conv.out_proj": "shortconv.out_proj",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w2": "ffn_down",
    "feed_forward.w3": "ffn_up",
}


@dataclass(frozen=True)
class Architecture:
    """How one architecture's GGUF differs from transformers' model."""

    config: Callable[[Metadata], Config]
    names: Mapping[str, str] = field(default_factory=dict)  # Laid over NAMES.
    rotates_neighbours: bool = False  # Queries and keys are reordered, since transformers' rope pairs a head's halves.
    norms_plus_one: bool = False  # The file's norms hold the 1 that transformers adds to them.
    tiles_value_heads: bool = False  # Linear attention's value heads take turns among the key heads.
    interleaves_experts: bool = False  # transformers has [experts, inputs, outputs], with gate and up alternating.


ARCHITECTURES = {
    "llama": Architecture(configs.llama, rotates_neighbours=True),
    "mistral3": Architecture(configs.mistral3, rotates_neighbours=True),
    "smollm3": Architecture(configs.smollm3, rotates_neighbours=True),
    "granite": Architecture(configs.granite, _GRANITE, rotates_neighbours=True),
    "granitemoe": Architecture(configs.granite, _GRANITE, rotates_neighbours=True),
    "granitehybrid": Architecture(configs.granite_hybrid, _GRANITE, rotates_neighbours=True),
    "qwen2": Architecture(configs.qwen2),
    "qwen3": Architecture(configs.qwen3),
    "qwen3moe": Architecture(configs.qwen3_moe),
    "qwen35": Architecture(configs.qwen35, _QWEN35, norms_plus_one=True, tiles_value_heads=True),
    "qwen35moe": Architecture(configs.qwen35_moe, _QWEN35, norms_plus_one=True, tiles_value_heads=True),
    "phi3": Architecture(configs.phi3, _PHI3),
    "gemma3": Architecture(configs.gemma3, _GEMMA3, norms_plus_one=True),
    "gemma4": Architecture(configs.gemma4, _GEMMA4),
    "gpt-oss": Architecture(configs.gpt_oss, _GPT_OSS, interleaves_experts=True),
    "lfm2": Architecture(configs.lfm2, _LFM2),
    "nemotron_h": Architecture(configs.nemotron_h, _NEMOTRON_H),
    "nemotron_h_moe": Architecture(configs.nemotron_h, _NEMOTRON_H),
}
