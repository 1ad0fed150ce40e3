"""A plain checkpoint gives the model's own tensors, however it names and lays them out."""

import pytest
import torch

from backend.tiny_models import tiny_model
from backend.weights.models import WITH_EXPERTS, WRAPPERS, assert_holds, opened, tiny_wrapper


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
    model = tiny_wrapper(model_type)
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
