"""A model with an adapter gives the logits that peft computes for it."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from backend.tiny_models import drive, own_logits, tiny_model
from backend.weights.models import WITH_EXPERTS, assert_holds, edit_weights, tiny_wrapper
from raysponse.backend.forecast import forecast
from raysponse.backend.load import load_forward
from raysponse.backend.model.hf_model import empty_model, load_model, read_config
from raysponse.backend.weights.open import open_checkpoint
from raysponse.backend.weights.weight import read_whole
from raysponse.core.engine_options import EngineOptions
from raysponse.core.errors import StartupError
from raysponse.core.source.model_source import ModelSource
from support.quantized import FORMATS, quantize_folder

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

OPTIONS = EngineOptions(device="cpu", threads=1, cache_gib=0.01)
TOKENS = [5, 17, 40, 9, 66, 3]
TIED = {"tie_word_embeddings": True}
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
ADAPTERS = {
    "every linear": ("llama", {}, {"target_modules": "all-linear"}),
    "rslora and patterns": (
        "llama",
        {},
        {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"layers\.1\..*q_proj": 20}},
    ),
    "dora": ("qwen2", {}, {"use_dora": True}),
    "biases": ("qwen2", {}, {"bias": "all", "lora_bias": True}),
    "whole modules": ("llama", TIED, {"modules_to_save": ["embed_tokens", "input_layernorm"]}),
    "a scaled embedding": ("gemma3_text", {"head_dim": 8}, {"target_modules": ["embed_tokens"]}),
    "only the head": ("llama", TIED, {"target_modules": ["lm_head"]}),
    "tied updates": ("llama", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied modules": ("llama", TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "conv1d": ("gpt2", {}, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
}


def train(model, folder, **settings):
    """Saves the model, and an adapter of random weights for it."""
    model.save_pretrained(folder / "base")
    config = LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]} | settings)
    adapted = get_peft_model(model, config).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(folder / "adapter")
    return ModelSource(folder / "base", adapter=folder / "adapter"), adapted


def opened(source):
    return open_checkpoint(source, empty_model(source, read_config(source)))


def loaded(source):
    return load_model(source, read_config(source), torch.device("cpu"), torch.float32)


@pytest.mark.parametrize("name", ADAPTERS)
def test_the_logits_are_those_of_peft(tmp_path, name):
    model_type, model_settings, settings = ADAPTERS[name]
    source, adapted = train(tiny_model(model_type, **model_settings), tmp_path, **settings)
    torch.testing.assert_close(own_logits(loaded(source), TOKENS), own_logits(adapted, TOKENS), atol=1e-4, rtol=0)


def test_the_default_path_applies_the_adapter(tmp_path):
    source, adapted = train(tiny_model("llama", head_dim=32).bfloat16(), tmp_path, target_modules="all-linear")
    results = list(drive(load_forward(source, OPTIONS).forward, prompt_lengths=(3, 20), steps=3))
    expected = torch.stack([own_logits(adapted.float(), tokens) for tokens, _ in results])
    assert (torch.stack([logits for _, logits in results]) - expected).norm() / expected.norm() < 0.05


def test_the_sum_is_rounded_only_for_a_model_in_bfloat16(tmp_path):
    source, adapted = train(tiny_model("llama").bfloat16(), tmp_path)
    assert_holds(opened(source), adapted.merge_and_unload().state_dict())
    base = AutoModelForCausalLM.from_pretrained(source.folder, dtype=torch.float32)
    finer = PeftModel.from_pretrained(base, source.adapter).merge_and_unload()
    torch.testing.assert_close(loaded(source).state_dict(), finer.state_dict(), atol=1e-6, rtol=0)


def test_the_base_may_be_quantized(tmp_path):
    source, adapted = train(tiny_model("llama", intermediate_size=64), tmp_path)
    meant = quantize_folder(source.folder, FORMATS["awq"])
    for name, parameter in adapted.base_model.model.named_parameters():
        parameter.data = meant.get(name.replace(".base_layer", ""), parameter.data)
    torch.testing.assert_close(own_logits(loaded(source), TOKENS), own_logits(adapted, TOKENS), atol=1e-4, rtol=0)


def test_an_adapter_of_a_wrapper_applies_without_its_towers(tmp_path):
    source, adapted = train(tiny_wrapper("qwen3_5_moe").eval(), tmp_path, target_modules=["q_proj", "qkv"])
    torch.testing.assert_close(own_logits(loaded(source), TOKENS), own_logits(adapted, TOKENS), atol=1e-4, rtol=0)


def test_an_update_may_name_one_expert(tmp_path):
    model = tiny_model("mixtral", **WITH_EXPERTS["mixtral"])
    expected = model.model.layers[1].mlp.experts.gate_up_proj.data.clone()
    source, _ = train(model, tmp_path)
    module = "base_model.model.model.layers.1.block_sparse_moe.experts.2.w3"
    weights = {f"{module}.lora_A.weight": torch.randn(4, 32), f"{module}.lora_B.weight": torch.randn(48, 4)}
    save_file(weights, source.adapter / "adapter_model.safetensors")
    expected[2, 48:] += 6 / 4 * weights[f"{module}.lora_B.weight"] @ weights[f"{module}.lora_A.weight"]
    checkpoint = opened(source)
    torch.testing.assert_close(checkpoint.tensor("model.layers.1.mlp.experts.gate_up_proj"), expected)
    torch.testing.assert_close(read_whole(checkpoint.expert("model.layers.1.mlp.experts", 2).up), expected[2, 48:])


@pytest.mark.parametrize(
    ("settings", "tensors", "expected"),
    [
        ({"peft_type": "IA3"}, {}, "(its peft_type is IA3)"),
        ({"init_lora_weights": "pissa"}, {}, "(its init_lora_weights is pissa, which may alter the base)"),
        ({"alora_invocation_tokens": [5]}, {}, "(it sets alora_invocation_tokens)"),
        ({"target_parameters": ["experts.down_proj"]}, {}, "(it sets target_parameters)"),
        ({"use_dora": True}, {}, "(it lacks model.layers.0.self_attn.q_proj.lora_magnitude_vector)"),
        ({"r": 8}, {}, "imply floats of (8, 32)"),
        ({"lora_alpha": None}, {}, "(its rank or alpha is malformed"),
        ({}, {f"{QUERY}.lora_B.bias": torch.ones(32)}, "has an extra model.layers.0.self_attn.q_proj.lora_B.bias"),
        ({}, {"base_model.model.score.weight": torch.ones(1, 32)}, "score.weight, which its base model doesn't have"),
        ({}, {"base_model.model.lm_head.weight": torch.ones(99, 32)}, "imply floats of (97, 32)"),
    ],
)
def test_doctor_finds_an_adapter_that_would_be_misapplied(tmp_path, settings, tensors, expected):
    source, _ = train(tiny_model("llama"), tmp_path)
    file = source.adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    edit_weights(source.adapter / "adapter_model.safetensors", lambda weights: weights.update(tensors))
    with pytest.raises(StartupError) as caught:
        forecast(source, OPTIONS)
    assert expected in str(caught.value)
