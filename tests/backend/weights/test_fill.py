"""A filled model is the one that transformers would load."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from backend.tiny_models import tiny_model
from raysponse.backend.model.hf_model import empty_model, load_model, read_config
from raysponse.backend.weights.fill import fill_model
from raysponse.backend.weights.open import open_checkpoint
from raysponse.core.source.model_source import ModelSource

CPU = torch.device("cpu")
MODELS = {
    "gemma3_text": {"head_dim": 8},  # Its embedding is tied, and has a scale that no checkpoint holds.
    "gpt_oss": {"head_dim": 8, "num_local_experts": 4},  # Its norms stay in float32.
    "glm4_moe": {"n_routed_experts": 4, "moe_intermediate_size": 16},  # So does a stored buffer.
    "hrm_text": {"head_dim": 8},  # Its stored matrices are split.
}


def tensors_of(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("model_type", MODELS)
def test_values_types_and_ties_are_those_of_transformers(tmp_path, model_type, dtype):
    tiny_model(model_type, **MODELS[model_type]).save_pretrained(tmp_path)
    source = ModelSource(tmp_path)
    ours = load_model(source, read_config(source), CPU, dtype)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
    torch.testing.assert_close(tensors_of(ours), tensors_of(theirs), rtol=0, atol=0)


def test_skipped_modules_take_no_memory(tmp_path):
    original = tiny_model("llama", tie_word_embeddings=True)
    original.save_pretrained(tmp_path)
    source = ModelSource(tmp_path)
    model = empty_model(source, read_config(source), torch.float32)
    fill_model(model, open_checkpoint(source, model), CPU, skipped={"lm_head", "model.layers.1.mlp.up_proj"})
    empty = {name for name, tensor in tensors_of(model).items() if tensor.is_meta}
    assert empty == {"lm_head.weight", "model.layers.1.mlp.up_proj.weight"}
    assert torch.equal(model.model.embed_tokens.weight, original.model.embed_tokens.weight)
