"""Small models with experts or towers, and what the tests of every format do with a checkpoint."""

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForMultimodalLM

from backend.tiny_models import SHAPE
from raysponse.backend.model.hf_model import empty_model, read_config
from raysponse.backend.weights.open import open_checkpoint
from raysponse.backend.weights.weight import read_whole
from raysponse.core.source.model_source import ModelSource

EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LOCAL_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
GEMMA4 = {"head_dim": 8, "global_head_dim": 8, "vocab_size_per_layer_input": 97, "hidden_size_per_layer_input": 8}
QWEN3_5 = {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 2}
QWEN3_5 |= {"linear_num_key_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
NEMOTRON = {"layers_block_type": ["attention", "moe"], "n_routed_experts": 3, "moe_intermediate_size": 16}
WITH_EXPERTS = {
    "mixtral": LOCAL_EXPERTS | {"num_local_experts": 11},
    "qwen3_moe": EXPERTS,
    "qwen3_5_moe_text": QWEN3_5 | EXPERTS,
    "granitemoe": LOCAL_EXPERTS,
    "gemma4_text": GEMMA4 | EXPERTS | {"enable_moe_block": True, "top_k_experts": 2},
    "gpt_oss": LOCAL_EXPERTS | {"head_dim": 8},
    "nemotron_h": NEMOTRON | {"moe_shared_expert_intermediate_size": 16, "head_dim": 8},
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WRAPPERS = {
    "gemma3": ({"head_dim": 8}, TOWER),
    "gemma4": (GEMMA4, TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}),
    "mistral3": ({"model_type": "mistral", "head_dim": 8}, TOWER | {"model_type": "pixtral", "image_size": 32}),
    "qwen3_5_moe": (QWEN3_5 | EXPERTS, {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}),
}


def opened(folder):
    source = ModelSource(folder)
    model = empty_model(source, read_config(source))
    return open_checkpoint(source, model), model


def assert_holds(checkpoint, expected):
    for name, tensor in expected.items():
        assert torch.equal(checkpoint.tensor(name), tensor), name
        if tensor.ndim == 2:
            assert torch.equal(read_whole(checkpoint.matrix(name)), tensor), name


def tiny_wrapper(model_type, **settings):
    torch.manual_seed(0)
    text, vision = WRAPPERS[model_type]
    config = AutoConfig.for_model(model_type, text_config=SHAPE | text | settings, vision_config=vision)
    return AutoModelForMultimodalLM.from_config(config)


def edit_weights(file, edit):
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    edit(weights)
    save_file(weights, file)
