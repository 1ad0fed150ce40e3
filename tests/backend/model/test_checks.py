"""On every path, a checkpoint is computed whole or doesn't start."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from backend.tiny_models import tiny_model
from raysponse.backend.load import load_forward
from raysponse.core.engine_options import EngineOptions
from raysponse.core.errors import StartupError
from raysponse.core.source.model_source import ModelSource

OPTIONS = EngineOptions(device="cpu", threads=1, cache_gib=0.01)
PATHS = {
    "fused": ("llama", {"head_dim": 32}),
    "paged": ("mixtral", {}),
    "safe": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
}
QUERY = "model.layers.0.self_attn.q_proj"
EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture(params=PATHS)
def folder(request, tmp_path):
    model_type, settings = PATHS[request.param]
    tiny_model(model_type, **settings).bfloat16().save_pretrained(tmp_path)
    return tmp_path


def edit_weights(folder, edit):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(weights)
    save_file(weights, folder / "model.safetensors")


def edit_config(folder, **settings):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def refusal(folder, options=OPTIONS):
    with pytest.raises(StartupError) as caught:
        load_forward(ModelSource(folder), options)
    message = str(caught.value)
    assert "\n" not in message and ". " not in message
    return message


def add(name):
    return lambda weights: weights.update({name: torch.ones(32)})


def cast(name, dtype):
    return lambda weights: weights.update({name: weights[name].to(dtype)})


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (add(f"{QUERY}.weight_scale"), f"hold {QUERY}.weight_scale, which"),
        (add(f"{QUERY}.bias"), f"hold {QUERY}.bias, which"),
        (add(f"{QUERY}.lora_A.weight"), f"hold {QUERY}.lora_A.weight, which"),
        (add("model.layers.2.input_layernorm.weight"), "hold model.layers.2.input_layernorm.weight, which"),
        (cast(f"{QUERY}.weight", torch.float8_e4m3fn), f"({QUERY}.weight is F8_E4M3, with no scales"),
        (cast(f"{QUERY}.weight", torch.int8), f"({QUERY}.weight is I8, with no scales"),
        (lambda weights: weights.pop("lm_head.weight"), "lack lm_head.weight"),
        (lambda weights: weights["model.norm.weight"].fill_(torch.nan), "NaN or infinite"),
        (lambda weights: weights[f"{QUERY}.weight"][0].fill_(torch.inf), "NaN or infinite"),
        (lambda weights: weights[EMBEDDING][1].fill_(torch.nan), "NaN or infinite"),
    ],
)
def test_tensors_that_would_be_misread_stop_the_start(folder, edit, expected):
    edit_weights(folder, edit)
    assert expected in refusal(folder)


@pytest.mark.parametrize("name", ["w1.weight_scale", "w2.input_scale", "w3.weight_scale_inv"])
def test_the_scales_of_experts_are_not_merged_in(tmp_path, name):
    tiny_model("mixtral").save_pretrained(tmp_path)
    edit_weights(tmp_path, add(f"model.layers.0.block_sparse_moe.experts.1.{name}"))
    assert f"experts.1.{name}, which the native engine wouldn't apply" in refusal(tmp_path)


def test_a_missing_expert_stops_the_start(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path)
    edit_weights(tmp_path, lambda weights: weights.pop("model.layers.0.block_sparse_moe.experts.1.w2.weight"))
    assert "lack part of model.layers.0.mlp.experts.down_proj" in refusal(tmp_path)


def test_an_mlx_checkpoint_stops_the_start(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"quantization": {"bits": 4}}))
    assert "(its config sets quantization, as MLX does)" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("file", "expected"), [("hf_quant_config.json", "is quantized"), ("adapter_config.json", "holds a LoRA adapter")]
)
def test_a_file_that_would_be_ignored_stops_the_start(folder, file, expected):
    (folder / file).write_text("{}")
    assert expected in refusal(folder)


def test_an_overflow_in_float16_is_named(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    edit_weights(tmp_path, lambda weights: weights["model.norm.weight"].fill_(6e4))
    assert "it overflows float16" in refusal(tmp_path, replace(OPTIONS, dtype="float16"))


@pytest.mark.parametrize("stored", [[EMBEDDING], ["lm_head.weight"], [EMBEDDING, "lm_head.weight"]])
def test_tensors_that_no_logit_depends_on_change_nothing(folder, stored):
    path = load_forward(ModelSource(folder), OPTIONS).path
    unused = [
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "mtp.fc.weight",
        "model.layers.2.eh_proj.weight",
        "vision_tower.encoder.weight",
    ]

    def edit(weights):
        table = weights.pop(EMBEDDING)
        del weights["lm_head.weight"]
        weights.update({name: table.clone() for name in stored + unused})

    edit_weights(folder, edit)
    edit_config(folder, tie_word_embeddings=True, num_nextn_predict_layers=1)
    assert load_forward(ModelSource(folder), OPTIONS).path == path
