"""Tiny models, written as llama.cpp's converter writes them and under the `gguf` package's names, are read back."""

import re

import gguf
import numpy as np
import pytest
import torch

from backend.tiny_models import drive, needs_kernels, own_logits, tiny_model
from raysponse.backend.load import load_forward
from raysponse.backend.model.hf_model import empty_model, load_model, read_config
from raysponse.backend.packed.memory import weight_bytes
from raysponse.backend.weights.matrix import as_floats
from raysponse.backend.weights.open import open_checkpoint
from raysponse.core.engine_options import EngineOptions
from raysponse.core.errors import StartupError
from raysponse.core.source.model_source import ModelSource
from support.gguf_files import llama_tensors, write_gguf

pytestmark = pytest.mark.usefixtures("own_cache")

Type = gguf.GGMLQuantizationType
SHAPE = {"hidden_size": 64, "intermediate_size": 96, "rms_norm_eps": 1e-5}
SIZES = {
    "context_length": 256,
    "embedding_length": 64,
    "feed_forward_length": 96,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.layer_norm_rms_epsilon": 1e-5,
}
# Each is transformers' settings, and the same as GGUF's metadata.
EXPERTS = ({"num_local_experts": 4, "num_experts_per_tok": 2}, {"expert_count": 4, "expert_used_count": 2})
QWEN_EXPERTS = (
    {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    EXPERTS[1] | {"expert_feed_forward_length": 32},
)
HEADS = ({"head_dim": 32}, {"attention.key_length": 32})
WINDOW = ({"sliding_window": 4}, {"attention.sliding_window": 4})
GRANITE = (
    {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.0, "attention_multiplier": 0.2},
    {"embedding_scale": 3.0, "residual_scale": 0.4, "logit_scale": 2.0, "attention.scale": 0.2},
)
MAMBA = {
    "ssm.inner_size": 128,
    "ssm.time_step_rank": 8,
    "ssm.group_count": 2,
    "ssm.state_size": 8,
    "ssm.conv_kernel": 4,
}
GRANITE_MAMBA = (
    {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 32, "position_embedding_type": "nope"}
    | {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_n_groups": 2},
    MAMBA
    | {"attention.head_count_kv": [0, 2], "expert_shared_feed_forward_length": 32, "rope.scaling.finetuned": False},
)
NEMOTRON = (
    {"layers_block_type": ["mamba", "moe", "attention"], "num_hidden_layers": 3, "head_dim": 16}
    | {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 2, "routed_scaling_factor": 2.5}
    | {"n_routed_experts": 4, "moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 96},
    MAMBA
    | QWEN_EXPERTS[1]
    | {"attention.head_count_kv": [0, 0, 2], "feed_forward_length": [0, 32, 0], "expert_weights_norm": True}
    | {"expert_weights_scale": 2.5, "expert_shared_feed_forward_length": 96},
)
DELTA = (
    {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 32}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 6},
    MAMBA
    | {"ssm.inner_size": 192, "ssm.time_step_rank": 6, "full_attention_interval": 2}
    | {"rope.dimension_count": 8, "rope.dimension_sections": [2, 1, 1, 0]},
)
SHARED_EXPERT = ({"shared_expert_intermediate_size": 32}, {"expert_shared_feed_forward_length": 32})
GEMMA = ({}, {"rope.freq_base": 1e6})
GEMMA4 = (
    {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "final_logit_softcapping": 5.0}
    | {"head_dim": 16, "global_head_dim": 32, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 97}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    QWEN_EXPERTS[1]
    | {"attention.sliding_window_pattern": [True, False] * 2, "final_logit_softcapping": 5.0}
    | {"attention.key_length": 32, "attention.key_length_swa": 16, "attention.head_count_kv": [2, 1] * 2}
    | {"attention.shared_kv_layers": 2, "feed_forward_length": [96, 96, 192, 192]}
    | {"embedding_length_per_layer_input": 32},
)
LFM2 = (
    {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    {"attention.head_count_kv": [0, 2], "shortconv.l_cache": 3, "rope.freq_base": 1e6},
)


def rope(kind, keys=None, **settings):
    parameters = {"rope_type": kind, "rope_theta": 1e4, "original_max_position_embeddings": 16} | settings
    stated = {"original_context_length": 16} | (keys or {})
    return {"rope_parameters": parameters}, {f"rope.scaling.{key}": value for key, value in stated.items()}


def yarn(keys=None, **settings):
    return rope("yarn", {"type": "yarn", "factor": 16.0} | (keys or {}), factor=16.0, **settings)


LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
LONGROPE = rope("longrope", {"attn_factor": 2**0.5}, long_factor=[2.0] * 8, short_factor=[1.5] * 8)
MINISTRAL = yarn({"yarn_log_multiplier": 1.0}, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.5)
CASES = {
    "llama": ("llama", LLAMA3, ({"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, {})),
    "mixtral": ("llama", EXPERTS, ({}, {"rope.freq_base": 1e6})),
    "ministral3": ("mistral3", HEADS, MINISTRAL, ({}, {"attention.temperature_scale": 0.5})),
    "smollm3": ("smollm3", ({"num_hidden_layers": 4}, {"rope.freq_base": 2e6})),
    "granite": ("granite", GRANITE),
    "granitemoe": ("granitemoe", GRANITE, EXPERTS),
    "granitemoehybrid": ("granitehybrid", GRANITE, EXPERTS, GRANITE_MAMBA),
    "qwen2": ("qwen2", yarn()),
    "qwen3": ("qwen3", HEADS),
    "qwen3_moe": ("qwen3moe", QWEN_EXPERTS, ({"norm_topk_prob": True}, {})),
    "qwen3_5_text": ("qwen35", HEADS, DELTA),
    "qwen3_5_moe_text": ("qwen35moe", HEADS, DELTA, QWEN_EXPERTS, SHARED_EXPERT),
    "phi3": ("phi3", LONGROPE, WINDOW, ({"original_max_position_embeddings": 16}, {})),
    "gemma3_text": ("gemma3", GEMMA, HEADS, WINDOW, ({"num_hidden_layers": 6, "query_pre_attn_scalar": 32}, {})),
    "gemma4_text": ("gemma4", GEMMA, WINDOW, GEMMA4),
    "gpt_oss": ("gpt-oss", HEADS, WINDOW, EXPERTS, yarn(truncate=False), ({}, {"expert_feed_forward_length": 96})),
    "lfm2": ("lfm2", LFM2),
    "nemotron_h": ("nemotron_h_moe", NEMOTRON),
}
RENAMED = {  # To names that the `gguf` package knows.
    "dt_bias": "dt_proj.bias",
    "sinks": "sinks.weight",
    "layer_scalar": "layer_scalar.weight",
    "e_score_correction_bias": "e_score_correction.bias",
}
OWN_NAMES = {
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "block_sparse_moe.router.weight": "ffn_gate_inp.weight",
    "shared_mlp.output_linear.weight": "ffn_down_shexp.weight",
    "mixer.dt_bias": "ssm_dt.bias",
}


def tiled(values, dimension, head_size):
    """The last six heads, which are three for each of two key heads, taking turns."""
    before, heads = values.split([values.shape[dimension] - 6 * head_size, 6 * head_size], dimension)
    moved = heads.unflatten(dimension, (2, 3, head_size)).transpose(dimension, dimension + 1)
    return torch.cat([before, moved.flatten(dimension, dimension + 2)], dimension)


def changed(architecture, name, values, config):
    if architecture.startswith(("llama", "mistral3", "smollm3", "granite")) and re.search(r"[qk]_proj", name):
        heads = config.num_attention_heads if "q_proj" in name else config.num_key_value_heads
        values = values.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
    if "linear_attn" in name and "norm" not in name:
        values = tiled(values, int("out_proj" in name), 32 if re.search("qkv|_z|conv|out", name) else 1)
    elif architecture.startswith(("gemma3", "qwen35")) and name.endswith("norm.weight") and "linear_attn" not in name:
        values = values + 1
    if name.endswith("A_log"):
        values = -values.exp()
    return values.squeeze(1) if "conv" in name and values.ndim == 3 else values


def layer_tensors(architecture, name, values):
    """The tensors that one of a layer's parameters becomes, if the `gguf` package has no one name for it."""
    experts = re.search(r"\bexperts\.(\w+)_proj(_bias)?$", name)
    if experts:
        parts = experts[1].split("_")
        if architecture == "gpt-oss":
            split = [values[..., index :: len(parts)].transpose(1, -1) for index in range(len(parts))]
        else:
            parts = [experts[1]] if architecture == "gemma4" else parts
            split = values.chunk(len(parts), dim=1)
        kind = "bias" if experts[2] else "weight"
        return {f"ffn_{part}_exps.{kind}": own for part, own in zip(parts, split, strict=True)}
    if "shared_mlp.input_linear" in name:
        return dict(zip(("ffn_gate_shexp.weight", "ffn_up_shexp.weight"), values.chunk(2), strict=True))
    return {OWN_NAMES[name]: values} if name in OWN_NAMES else {}


def converted(architecture, model):
    (kind,) = [kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names = gguf.get_tensor_name_map(kind, model.config.num_hidden_layers)
    tensors = {}
    for name, values in model.state_dict().items():
        if name in model.all_tied_weights_keys:
            continue
        values = changed(architecture, name, values, model.config)
        layer = re.fullmatch(r"model\.layers\.(\d+)\.(.+)", name)
        special = layer and layer_tensors(architecture, layer[2], values)
        if special:
            tensors |= {f"blk.{layer[1]}.{own}": part for own, part in special.items()}
            continue
        module, _, last = name.rpartition(".")
        name = f"{module}.{RENAMED.get(last, last)}"
        if architecture.startswith("nemotron"):
            name = name.replace("model.", "backbone.")
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias")) or name] = values
    return {name: values.numpy() for name, values in (tensors | rope_tensors(architecture, model)).items()}


def rope_tensors(architecture, model):
    parameters = getattr(model.config, "rope_parameters", None) or {}
    if parameters.get("rope_type") == "llama3":
        return {"rope_freqs.weight": 1e4 ** (torch.arange(8) / -8) / model.model.rotary_emb.inv_freq}
    if parameters.get("rope_type") == "longrope":
        return {f"rope_factors_{each}.weight": torch.tensor(parameters[f"{each}_factor"]) for each in ("long", "short")}
    return {"rope_freqs.weight": torch.tensor([1.0] * 4 + [1e30] * 12)} if architecture == "gemma4" else {}


def written(folder, model_type, edit=dict):
    architecture, *parts = CASES[model_type]
    settings = dict(SHAPE)
    sizes = dict(SIZES)
    for own_settings, own_sizes in parts:
        settings |= own_settings
        sizes |= own_sizes
    model = tiny_model(model_type, **settings)
    sizes["block_count"] = model.config.num_hidden_layers
    file = write_gguf(folder / "m.gguf", architecture, sizes, tensors=edit(converted(architecture, model)))
    return model, ModelSource.fetch(str(file), weights=True)


def loaded(source):
    return load_model(source, read_config(source), torch.device("cpu"), torch.float32)


def checkpoint(source):
    return open_checkpoint(source, empty_model(source, read_config(source)))


def assert_same_logits(model, original):
    tokens = list(range(3, 40))
    torch.testing.assert_close(own_logits(model, tokens), own_logits(original, tokens), atol=1e-4, rtol=0)


@pytest.mark.parametrize("model_type", CASES)
def test_each_architecture_has_the_original_s_logits(tmp_path, model_type):
    original, source = written(tmp_path, model_type)
    assert_same_logits(loaded(source), original)


@pytest.mark.parametrize(
    ("model_type", "fused", "parts"),
    [
        ("llama", "attn_qkv", ("attn_q", "attn_k", "attn_v")),
        ("qwen3_5_text", "attn_qkv_gate", ("attn_qkv", "attn_gate")),
        ("qwen3_5_text", "ssm_beta_alpha", ("ssm_beta", "ssm_alpha")),
        ("qwen3_moe", "ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps")),
    ],
)
def test_tensors_that_the_converter_fused_are_split(tmp_path, model_type, fused, parts):
    def fuse(tensors):
        joined = np.concatenate([tensors.pop(f"blk.0.{part}.weight") for part in parts], axis=-2)
        return tensors | {f"blk.0.{fused}.weight": joined}

    original, source = written(tmp_path, model_type, fuse)
    assert_same_logits(loaded(source), original)


def in_q8_0(tensors):
    matrices = {name: values for name, values in tensors.items() if values.ndim > 1 and values.shape[-1] % 32 == 0}
    weights = {name: values for name, values in matrices.items() if name.endswith(".weight")}
    return tensors | {name: (gguf.quants.quantize(values, Type.Q8_0), Type.Q8_0) for name, values in weights.items()}


@pytest.mark.parametrize("model_type", ["llama", "granitemoe", "qwen3_5_text"])
def test_the_engine_computes_a_quantized_file_as_transformers_does_its_values(tmp_path, model_type):
    _, source = written(tmp_path, model_type, in_q8_0)
    model = loaded(source)
    forward = load_forward(source, EngineOptions(device="cpu", dtype="float32", threads=1, cache_gib=0.01)).forward
    for tokens, logits in drive(forward, prompt_lengths=(3, 20), steps=3):
        torch.testing.assert_close(logits.float(), own_logits(model, tokens), atol=1e-3, rtol=0)


@needs_kernels
@pytest.mark.parametrize("quantize", [None, "int4"])
def test_memory_is_foreseen_from_the_header_alone(tmp_path, quantize):
    _, source = written(tmp_path, "llama", in_q8_0)
    model = empty_model(source, read_config(source))
    options = EngineOptions(quantize=quantize)
    foreseen = weight_bytes(source, model, None, options)
    assert 0.7 < foreseen / weight_bytes(source, model, checkpoint(source), options) < 1.05


def test_an_expert_is_three_packed_matrices_as_linear_layers_would_hold_them(tmp_path):
    original, source = written(tmp_path, "gpt_oss", in_q8_0)
    experts = original.model.layers[1].mlp.experts
    expected = [experts.gate_up_proj[2, :, 0::2].T, experts.gate_up_proj[2, :, 1::2].T, experts.down_proj[2].T]
    rows = [matrix.read(0, matrix.outputs) for matrix in checkpoint(source).expert("model.layers.1.mlp.experts", 2)]
    assert [each.bits for each in rows] == [8, 8, 8]
    torch.testing.assert_close([as_floats(each) for each in rows], expected, atol=0.005, rtol=0)


def llama(folder, changes):
    tensors = {name: values for name, values in (llama_tensors() | changes).items() if values is not None}
    return checkpoint(ModelSource.fetch(str(write_gguf(folder / "m.gguf", tensors=tensors)), weights=True))


def test_a_file_without_a_head_ties_it_to_the_embedding(tmp_path):
    tied = llama(tmp_path, {})
    assert tied.matrix("lm_head.weight") is tied.matrix("model.embed_tokens.weight")


def test_the_log_says_once_what_is_converted(tmp_path, caplog):
    zeros = (np.zeros((32, 18), np.uint8), Type.IQ4_NL)
    for _ in range(2):
        llama(tmp_path, {"blk.0.attn_q.weight": zeros, "blk.0.attn_k.weight": zeros})
    assert len([message for message in caplog.messages if "(2 in IQ4_NL) are converted to Q8_0" in message]) == 1


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"blk.0.attn_v.weight": None}, r"it lacks blk\.0\.attn_v\.weight"),
        ({"blk.0.attn_v.scale": np.ones(1, np.float32)}, r"its blk\.0\.attn_v\.scale would go unapplied"),
        ({"blk.1.attn_norm.weight": np.ones(32, np.float32)}, r"its blk\.1\.attn_norm\.weight would go unapplied"),
        ({"blk.0.ffn_up.weight": np.ones((32, 64), np.float32)}, r"is \(32, 64\), and its metadata implies \(64, 32\)"),
        ({"blk.0.attn_v.weight": np.ones((32, 32), np.int8)}, "is I8, which can't be decoded"),
    ],
)
def test_tensors_that_are_not_the_model_s_stop_the_start(tmp_path, changes, expected):
    with pytest.raises(StartupError, match=expected):
        llama(tmp_path, changes)
