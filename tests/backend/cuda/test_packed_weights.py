"""Quantized checkpoints stay packed on the GPU's path, and give the logits of their weights as floats."""

from dataclasses import replace

import pytest
import torch

from backend import gpu_stand_ins
from backend.tiny_models import drive, own_logits, tiny_model
from backend.weights.models import WITH_EXPERTS, edit_weights
from raysponse.backend.cuda.load import gpu_weight_bytes, load_packed
from raysponse.backend.cuda.weights import DeviceWeight
from raysponse.backend.load import load_forward
from raysponse.backend.model.hf_model import empty_model, load_model, read_config
from raysponse.backend.paged.forward import paged_forward
from raysponse.backend.weights.open import open_checkpoint
from raysponse.core.engine_options import EngineOptions
from raysponse.core.errors import StartupError
from raysponse.core.source.model_source import ModelSource
from support.quantized import FORMATS, MXFP4, fp8_writer, quantize_folder

CPU = torch.device("cpu")
WIDE = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32, "moe_intermediate_size": 32}
PRODUCTS = gpu_stand_ins.products(torch.float32)


def write(folder, writer, model_type="llama", **settings):
    tiny_model(model_type, **settings | WIDE).bfloat16().save_pretrained(folder)
    quantize_folder(folder, writer)


def load(folder, products=PRODUCTS):
    source = ModelSource(folder)
    return load_packed(source, read_config(source), CPU, products)


def foreseen_bytes(folder):
    source = ModelSource(folder)
    empty = empty_model(source, read_config(source))
    return gpu_weight_bytes(source, empty, open_checkpoint(source, empty), torch.float32)


def assert_gives_the_floats_logits(model, folder):
    source = ModelSource(folder)
    floats = load_model(source, read_config(source), CPU, torch.float32)
    forward = paged_forward(model, EngineOptions(cache_gib=0.01, max_sequences=2), gpu_stand_ins.STAND_INS)
    results = list(drive(forward, prompt_lengths=(3, 20), steps=3))
    expected = torch.stack([own_logits(floats, tokens) for tokens, _ in results])
    error = torch.stack([logits for _, logits in results]) - expected
    assert error.norm() / expected.norm() < 0.02  # Scales are rounded to 16 bits.
    assert forward.graphs and not forward.graphs.failures
    return forward


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("awq", "int4"), ("gptq", "int4"), ("compressed-int8", "int8"), ("fp8", "fp8"), ("modelopt-nvfp4", "fp4")],
)
def test_linear_layers_stay_packed(name, encoding, tmp_path):
    write(tmp_path, FORMATS[name], attention_bias=True)
    model = load(tmp_path)
    weights = [module.weight for name, module in model.named_modules() if name.endswith("_proj")]
    held = [*model.parameters(), *(each for weight in weights for each in weight.matrix.tensors.values())]
    assert foreseen_bytes(tmp_path) == sum(each.nbytes for each in held)

    forward = assert_gives_the_floats_logits(model, tmp_path)
    assert {(type(weight), weight.matrix.encoding) for weight in weights} == {(DeviceWeight, encoding)}
    assert not any("_floats" in vars(weight) for weight in weights)
    assert forward.fused_layers["joined projections"] == 4


@pytest.mark.parametrize(("model_type", "writer"), [("gpt_oss", MXFP4), ("qwen3_moe", fp8_writer())])
def test_experts_stay_packed(model_type, writer, tmp_path):
    write(tmp_path, writer, model_type, **WITH_EXPERTS[model_type])
    model = load(tmp_path)
    assert not [name for name, weight in model.named_parameters() if weight.ndim == 3]
    assert_gives_the_floats_logits(model, tmp_path)


def test_a_replica_loads_them_packed_and_says_so(tmp_path, monkeypatch):
    write(tmp_path, FORMATS["awq"])
    monkeypatch.setattr("raysponse.backend.load.products_for", lambda device, dtype: PRODUCTS)
    loaded = load_forward(ModelSource(tmp_path), EngineOptions(dtype="float32", threads=1, cache_gib=0.01))
    assert loaded.path.startswith("the paged path (cpu, float32, weights kept as AWQ")


def test_floats_have_nothing_to_keep_packed(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    assert load(tmp_path) is None


def test_a_kernel_that_is_wrong_is_left_out(tmp_path, caplog):
    write(tmp_path, FORMATS["awq"])
    wrong = replace(PRODUCTS, multiply=lambda *inputs: gpu_stand_ins.multiply(*inputs).flip(1), _verdicts={})
    assert_gives_the_floats_logits(load(tmp_path, wrong), tmp_path)
    assert "int4 matrices are multiplied slowly" in caplog.text


def test_a_nan_among_fp8_weights_is_refused(tmp_path):
    def spoil(weights):
        weights["model.layers.1.mlp.up_proj.weight"].view(torch.uint8)[5, 7] = 255

    write(tmp_path, fp8_writer())
    edit_weights(tmp_path / "model.safetensors", spoil)
    with pytest.raises(StartupError, match="NaN or infinite"):
        load(tmp_path)
