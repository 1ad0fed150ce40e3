"""A plain checkpoint gives the model's own tensors, however it names and lays them out."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForMultimodalLM

from backend.tiny_models import SHAPE, tiny_model
from raysponse.backend.model.hf_model import empty_model, read_config
from raysponse.backend.weights.open import open_checkpoint
from raysponse.backend.weights.weight import read_whole
from raysponse.core.model_source import ModelSource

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


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize("model_type", WITH_EXPERTS)
def test_an_expert_is_the_same_in_every_layout(tmp_path, model_type, original_format):
    model = tiny_model(model_type, **WITH_EXPERTS[model_type])
    model.save_pretrained(tmp_path, save_original_format=original_format)
    checkpoint, _ = opened(tmp_path)
    assert_holds(checkpoint, model.state_dict())

    name, module = next(each for each in model.named_modules() if each[0].endswith(".experts"))
    if model_type == "gpt_oss":
        expected = [module.gate_up_proj[2, :, 0::2].T, module.gate_up_proj[2, :, 1::2].T, module.down_proj[2].T]
    elif model_type == "nemotron_h":
        expected = [None, module.up_proj[2], module.down_proj[2]]
    else:
        expected = [*module.gate_up_proj[2].chunk(2), module.down_proj[2]]
    expert = [matrix and matrix.read(3, 9) for matrix in checkpoint.expert(name, 2)]
    torch.testing.assert_close(expert, [None if each is None else each[3:9] for each in expected], rtol=0, atol=0)


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize("model_type", WRAPPERS)
def test_a_wrapper_opens_with_and_without_its_towers(tmp_path, model_type, original_format):
    text, vision = WRAPPERS[model_type]
    config = AutoConfig.for_model(model_type, text_config=SHAPE | text, vision_config=vision)
    model = AutoModelForMultimodalLM.from_config(config)
    model.save_pretrained(tmp_path, save_original_format=original_format)
    state = model.state_dict()
    checkpoint, for_text = opened(tmp_path)
    wrapped = {name.replace("model.language_model.", "model."): tensor for name, tensor in state.items()} | state
    assert_holds(checkpoint, {name: wrapped[name] for name in for_text.state_dict()})
    (tmp_path / "preprocessor_config.json").write_text("{}")
    assert_holds(opened(tmp_path)[0], state)


def test_a_model_saved_without_its_head_has_one_matrix_for_both_ends(tmp_path):
    model = tiny_model("llama", tie_word_embeddings=True).bfloat16()
    model.model.save_pretrained(tmp_path)
    model.config.architectures = ["LlamaForCausalLM"]
    model.config.save_pretrained(tmp_path)
    checkpoint, _ = opened(tmp_path)
    assert_holds(checkpoint, model.state_dict())
    assert checkpoint.matrix("lm_head.weight") is checkpoint.matrix("model.embed_tokens.weight")
    assert checkpoint.description == "bfloat16"


@pytest.mark.parametrize("differs", [True, False])
def test_a_stored_head_is_tied_only_if_it_is_the_embedding(tmp_path, differs):
    model = tiny_model("llama")
    model.lm_head.weight.data = model.model.embed_tokens.weight.data.clone()
    model.lm_head.weight.data[-1, -1] += differs
    model.save_pretrained(tmp_path)
    model.config.tie_word_embeddings = True
    model.config.save_pretrained(tmp_path)
    checkpoint, _ = opened(tmp_path)
    assert_holds(checkpoint, model.state_dict())
    assert (checkpoint.matrix("lm_head.weight") is not checkpoint.matrix("model.embed_tokens.weight")) == differs
