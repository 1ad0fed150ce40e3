"""A filled model is the one that transformers would load."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

from backend.tiny_models import tiny_model
from backend.weights.models import WITH_EXPERTS
from raysponse.backend.model.hf_model import empty_model, load_model, read_config
from raysponse.backend.weights.fill import fill_model, staging_bytes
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


class LargestOnHost(TorchFunctionMode):
    size = 0

    def __torch_function__(self, function, types, arguments=(), named=None):
        result = function(*arguments, **named or {})
        if torch.is_tensor(result) and result.is_cpu:
            self.size = max(self.size, result.nbytes)
        return result


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe", "granitemoe", "gpt_oss"])
def test_on_the_way_to_another_device_the_host_holds_no_more_than_one_expert(tmp_path, model_type, monkeypatch):
    monkeypatch.setattr("raysponse.backend.weights.matrix.CHUNK_WEIGHTS", 256)
    tiny_model(model_type, num_hidden_layers=1, **WITH_EXPERTS[model_type]).save_pretrained(tmp_path)
    source = ModelSource(tmp_path)
    model = empty_model(source, read_config(source), torch.float16)
    checkpoint = open_checkpoint(source, model)
    with LargestOnHost() as largest:
        fill_model(model, checkpoint, torch.device("meta"))
    one_expert = max(weight[0].numel() for weight in model.parameters() if weight.ndim == 3)
    assert 0 < largest.size <= 4 * one_expert <= staging_bytes(model)
