"""A quantized checkpoint gives the weights that its own library decodes, and the logits of those weights."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from backend.tiny_models import drive, needs_kernels, own_logits, tiny_model
from backend.weights.models import WITH_EXPERTS, assert_holds, edit_weights, opened, tiny_wrapper
from raysponse.backend.forecast import forecast
from raysponse.backend.load import load_forward
from raysponse.backend.model.hf_model import load_model, read_config
from raysponse.backend.packed.memory import weight_bytes
from raysponse.backend.weights.matrix import Quantized, as_floats
from raysponse.backend.weights.weight import read_whole
from raysponse.core.engine_options import EngineOptions
from raysponse.core.errors import StartupError
from raysponse.core.source.model_source import ModelSource
from support.quantized import FORMATS, MXFP4, Writer, block_maxima, fp8, fp8_writer, gptq_writer, quantize_folder

OPTIONS = EngineOptions(device="cpu", threads=1, cache_gib=0.01)
WIDE = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32, "moe_intermediate_size": 32}
DOWN = "model.layers.0.mlp.down_proj"
# The bits of those that stay packed, and whether they have offsets.
PACKED = {
    **dict.fromkeys(["fp8", "fp8-static", "modelopt-fp8", "compressed-fp8"], (8, False)),
    "modelopt-nvfp4": (4, False),
    "awq": (4, True),
    "gptq": (4, False),
    "gptq-asymmetric": (4, True),
    "gptq-v2-8bit": (8, True),
    "compressed-int4": (4, False),
    "compressed-int4-asymmetric": (4, True),
    "compressed-int8": (8, False),
}


def write(folder, writer, model_type="llama", skipped=(), **settings):
    tiny_model(model_type, **settings | WIDE).bfloat16().save_pretrained(folder)
    return quantize_folder(folder, writer, skipped)


def float_copy(folder, weights):
    """A folder beside the checkpoint's, with the floats that it stands for."""
    copy = folder / "floats"
    copy.mkdir()
    config = json.loads((folder / "config.json").read_text())
    config.pop("quantization_config", None)
    (copy / "config.json").write_text(json.dumps(config))
    save_file(weights, copy / "model.safetensors")
    return copy


def float_model(folder, weights):
    return AutoModelForCausalLM.from_pretrained(float_copy(folder, weights), dtype=torch.float32)


def assert_same_logits(folder, model, dtype):
    forward = load_forward(ModelSource(folder), replace(OPTIONS, dtype=dtype)).forward
    results = list(drive(forward, prompt_lengths=(3, 20), steps=3))
    expected = torch.stack([own_logits(model, tokens) for tokens, _ in results])
    error = torch.stack([logits for _, logits in results]) - expected
    assert error.norm() / expected.norm() < (1e-4 if dtype == "float32" else 0.05)


@pytest.mark.parametrize("name", FORMATS)
def test_any_rows_are_read_exactly_and_stay_packed_if_they_can(tmp_path, name, monkeypatch):
    monkeypatch.setattr("raysponse.backend.weights.matrix.CHUNK_WEIGHTS", 2000)  # Chunks then start within words.
    meant = write(tmp_path, FORMATS[name], skipped=["layers.1.self_attn"])
    checkpoint, _ = opened(tmp_path)
    assert_holds(checkpoint, meant)
    rows = checkpoint.matrix(f"{DOWN}.weight").read(13, 43)
    assert torch.equal(as_floats(rows), meant[f"{DOWN}.weight"][13:43].float())
    form = (rows.bits, rows.offsets is not None) if isinstance(rows, Quantized) else rows.dtype
    assert form == PACKED.get(name, torch.bfloat16)


@pytest.mark.parametrize("dtype", ["float32", "auto"])
@pytest.mark.parametrize("name", ["fp8", "awq", "gptq", "gptq-v2-8bit", "compressed-int4", "compressed-int8"])
def test_a_quantized_model_gives_the_logits_of_its_weights(tmp_path, name, dtype):
    meant = write(tmp_path, FORMATS[name], skipped=["layers.1.self_attn.k_proj"])
    assert_same_logits(tmp_path, float_model(tmp_path, meant), dtype)


@pytest.mark.parametrize(
    ("model_type", "writer"),
    [
        ("gpt_oss", MXFP4),
        ("mixtral", FORMATS["awq"]),
        ("qwen3_moe", FORMATS["fp8"]),
        ("granitemoe", FORMATS["compressed-int8"]),
        ("granitemoe", FORMATS["fp8"]),
        ("nemotron_h", FORMATS["modelopt-fp8"]),
    ],
)
def test_quantized_experts_give_the_logits_of_their_weights(tmp_path, model_type, writer):
    meant = write(tmp_path, writer, model_type, **WITH_EXPERTS[model_type])
    model = float_model(tmp_path, meant)
    assert_holds(opened(tmp_path)[0], model.state_dict())
    assert_same_logits(tmp_path, model, "float32")
    assert_same_logits(tmp_path, model, "auto")


@pytest.mark.parametrize(
    ("model_type", "name"), [("mistral3", "fp8-static"), ("qwen3_5_moe", "gptq-asymmetric"), ("gemma3", "awq")]
)
def test_a_quantized_wrapper_opens(tmp_path, model_type, name):
    tiny_wrapper(model_type, hidden_size=64, intermediate_size=96, moe_intermediate_size=32).save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text("{}")
    meant = quantize_folder(tmp_path, FORMATS[name], skipped=["vis", "projector", "linear_attn", "shared_expert"])
    shutil.copy(tmp_path / "preprocessor_config.json", float_copy(tmp_path, meant))
    floats, model = opened(tmp_path / "floats")
    assert_holds(opened(tmp_path)[0], {name: floats.tensor(name) for name in model.state_dict()})


def test_experts_may_be_stored_one_by_one_where_the_model_stacks_them(tmp_path):
    model = tiny_model("gemma4_text", **WITH_EXPERTS["gemma4_text"] | WIDE)
    model.save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    for module in ("model.layers.0.experts", "model.layers.1.experts"):
        gates, ups = weights.pop(f"{module}.gate_up_proj").chunk(2, dim=1)
        for role, stack in {"gate": gates, "up": ups, "down": weights.pop(f"{module}.down_proj")}.items():
            weights |= {f"{module}.{index}.{role}_proj.weight": each.clone() for index, each in enumerate(stack)}
    save_file(weights, tmp_path / "model.safetensors")
    assert_holds(opened(tmp_path)[0], model.state_dict())


def powers_of_two(name, weight):
    stored, _ = fp8(name, weight, block=(32, 32))
    stored[f"{name}_scale_inv"] = (stored[f"{name}_scale_inv"].log2().ceil() + 127).to(torch.uint8)
    return stored, weight


@pytest.mark.parametrize(
    "writer", [FORMATS["fp8"], FORMATS["fp8-static"], Writer(fp8_writer().settings, powers_of_two)]
)
def test_fp8_is_what_transformers_decodes(tmp_path, writer):
    write(tmp_path, writer)
    stored = load_file(tmp_path / "model.safetensors")
    theirs = Fp8Dequantize(None)._dequantize_one(
        stored[f"{DOWN}.weight"], stored[f"{DOWN}.weight_scale_inv"], torch.bfloat16
    )
    assert torch.equal(opened(tmp_path)[0].tensor(f"{DOWN}.weight").bfloat16(), theirs)


def test_the_last_blocks_of_fp8_may_be_short(tmp_path):
    meant = write(tmp_path, fp8_writer(block=(40, 40)))
    assert_holds(opened(tmp_path)[0], meant)


def test_mxfp4_is_what_transformers_decodes_and_stays_packed(tmp_path):
    write(tmp_path, MXFP4, "gpt_oss", **WITH_EXPERTS["gpt_oss"])
    stored = load_file(tmp_path / "model.safetensors")
    name = "model.layers.0.mlp.experts.gate_up_proj"
    theirs = convert_moe_packed_tensors(stored[f"{name}_blocks"], stored[f"{name}_scales"])
    checkpoint, _ = opened(tmp_path)
    assert torch.equal(checkpoint.tensor(name), theirs)
    rows = checkpoint.expert("model.layers.0.mlp.experts", 1).up.read(5, 20)
    assert rows.is_fp4 and torch.equal(rows.floats(), theirs[1, :, 1::2].T[5:20])


def calibrate(module):
    """Sets a module's scales from its weights, as LLM Compressor would."""
    stated = module.quantization_scheme.weights
    block = stated.block_structure or (None if stated.strategy == "tensor" else 1, stated.group_size)
    high = block_maxima(module.weight.data, block)[0].view(module.weight_scale.shape)
    low = -high * torch.rand_like(high)
    overall = None
    if hasattr(module, "weight_global_scale"):
        overall = generate_gparam(low.min(), high.max())
        module.weight_global_scale.data.copy_(overall)
    scales, zeros = calculate_qparams(low, high, stated, overall)
    module.weight_scale.data.copy_(scales)
    module.weight_zero_point.data.copy_(zeros)


@pytest.mark.parametrize(
    "preset",
    ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "W4A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8", "MXFP4", "NVFP4"],
)
def test_compressed_tensors_are_what_that_library_writes_and_decodes(tmp_path, preset):
    model = tiny_model("llama", num_hidden_layers=1, hidden_size=128, intermediate_size=256)
    scheme = preset_name_to_scheme(preset, ["Linear"])
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"]))
    modules = {name: module for name, module in model.named_modules() if hasattr(module, "quantization_scheme")}
    for module in modules.values():
        calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)

    checkpoint, _ = opened(tmp_path)
    ours = {name: read_whole(checkpoint.matrix(f"{name}.weight")).float() for name in modules}
    theirs = {name: module.weight.float() for name, module in modules.items()}
    is_rounded = preset.startswith(("FP8", "NVFP4"))
    torch.testing.assert_close(ours, theirs, rtol=2**-7 if is_rounded else 0, atol=0 if is_rounded else 1e-6)


def refusal(check, folder):
    with pytest.raises(StartupError) as caught:
        check(ModelSource(folder), OPTIONS)
    message = str(caught.value)
    assert "\n" not in message and ". " not in message
    return message


def test_what_quantizers_add_without_effect_is_skipped(tmp_path):
    meant = write(tmp_path, FORMATS["gptq"])
    spare = {f"{DOWN}.bias": torch.zeros(64), "model.layers.0.self_attn.k_proj.k_scale": torch.tensor(0.5)}
    edit_weights(tmp_path / "model.safetensors", lambda weights: weights.update(spare))
    assert_holds(opened(tmp_path)[0], meant)


@pytest.mark.parametrize(
    ("file", "settings", "name"),
    [
        ("quantize_config.json", {"bits": 4, "group_size": 32}, "gptq"),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}, "awq"),
    ],
)
def test_early_checkpoints_have_their_settings_in_a_file_of_their_own(tmp_path, file, settings, name):
    meant = write(tmp_path, Writer(settings, FORMATS[name].encode, file))
    assert_holds(opened(tmp_path)[0], meant)


def drop(part):
    return lambda weights: weights.pop(f"{DOWN}.{part}")


def put(part, tensor):
    return lambda weights: weights.update({f"{DOWN}.{part}": tensor})


@pytest.mark.parametrize(
    ("name", "edit", "expected"),
    [
        ("fp8", drop("weight_scale_inv"), f"{DOWN}.weight is F8_E4M3, with no scales"),
        ("fp8", put("weight_scale_inv", torch.ones(3, 2)), "weight_scale_inv is F32 (3, 2), which doesn't fit"),
        ("fp8", put("weight", torch.ones(64, 96)), f"hold {DOWN}.weight_scale_inv, which"),
        ("modelopt-fp8", put("pre_quant_scale", torch.ones(96)), f"hold {DOWN}.pre_quant_scale, which"),
        ("awq", drop("qzeros"), f"it has {DOWN}.qweight without {DOWN}.qzeros"),
        ("awq", put("scales", torch.ones(64, 3)), "scales is F32 (64, 3), which doesn't fit"),
        ("awq", put("weight", torch.ones(64, 96)), "both quantized and as it is"),
        ("gptq", put("bias", torch.ones(64)), f"hold {DOWN}.bias, which"),
        ("gptq", put("qzeros", torch.ones(3, 6, dtype=torch.int32)), "qzeros is I32 (3, 6), which doesn't fit"),
        ("compressed-int4-asymmetric", drop("weight_zero_point"), f"without {DOWN}.weight_zero_point"),
        ("compressed-int4", put("weight_shape", torch.tensor([64, 32])), "weight_packed is I32 (64, 12), which"),
    ],
)
def test_doctor_finds_tensors_that_would_be_misread(tmp_path, name, edit, expected):
    write(tmp_path, FORMATS[name], num_hidden_layers=1)
    edit_weights(tmp_path / "model.safetensors", edit)
    assert expected in refusal(forecast, tmp_path)


def test_gptq_of_another_version_than_it_says_is_refused(tmp_path):
    write(tmp_path, Writer(gptq_writer(version=1).settings, gptq_writer(version=2).encode))
    assert "its config says that it is symmetric" in refusal(load_forward, tmp_path)


COMPRESSED = {"quant_method": "compressed-tensors"}
TRY_VLLM = "or try `engine: vllm`, which may run it"
NOT_VLLM = "since vLLM won't run it either"


@pytest.mark.parametrize(
    ("settings", "cause", "advice"),
    [
        ({"quant_method": "bitsandbytes"}, "its quant_method is bitsandbytes", TRY_VLLM),
        ({"bits": 4}, "it names no quant_method", TRY_VLLM),
        ({"quant_method": "gptq", "bits": 3}, "it is GPTQ of 3 bits", TRY_VLLM),
        ({"quant_method": "gptq", "bits": 4, "format": "marlin"}, "it is GPTQ in the marlin layout", TRY_VLLM),
        ({"quant_method": "gptq", "bits": 4, "rotation": "hadamard"}, "its settings have rotation", NOT_VLLM),
        ({"quant_method": "awq", "version": "GEMV"}, "it is AWQ in the gemv layout", NOT_VLLM),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "it is ModelOpt's W4A8_AWQ", TRY_VLLM),
        ({"quant_method": "fp8", "weight_block_size": [0, 0]}, "its weight_block_size is [0, 0]", NOT_VLLM),
        (COMPRESSED | {"sparsity_config": {"format": "marlin-24"}}, "it is compressed-tensors' marlin-24", TRY_VLLM),
        (
            COMPRESSED | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}},
            "its transform_config rotates the weights",
            TRY_VLLM,
        ),
        (
            COMPRESSED | {"config_groups": {"g": {"weights": {"num_bits": 3}}}},
            "its weights are int of 3 bits",
            TRY_VLLM,
        ),
    ],
)
def test_any_other_format_is_refused_by_name(tmp_path, settings, cause, advice):
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"quantization_config": settings}}))
    assert refusal(load_forward, tmp_path) == (
        f"The checkpoint in {tmp_path} is quantized in a way that the native engine can't decode ({cause}): "
        f"serve another copy, {advice}."
    )


def test_a_method_that_vllm_has_built_in_says_so(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "quark"}}))
    assert refusal(load_forward, tmp_path).endswith("is quantized with quark, which only `engine: vllm` can run.")


@needs_kernels
@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize("name", FORMATS)
def test_memory_is_foreseen_from_the_config_alone(tmp_path, name, quantize):
    write(tmp_path, FORMATS[name], num_hidden_layers=1)
    checkpoint, model = opened(tmp_path)
    options = replace(OPTIONS, dtype="auto", quantize=quantize)
    foreseen, found = (weight_bytes(ModelSource(tmp_path), model, each, options) for each in (None, checkpoint))
    assert 0.8 < foreseen / found < 1.05


def test_memory_is_checked_for_the_expanded_weights(tmp_path, monkeypatch):
    meant = write(tmp_path, FORMATS["awq"])
    source = ModelSource(tmp_path)
    needed = 4 * sum(tensor.numel() for tensor in meant.values())
    monkeypatch.setattr("raysponse.backend.model.checks.free_memory", lambda device: needed - 1)
    with pytest.raises(StartupError, match="The model's weights need"):
        load_model(source, read_config(source), torch.device("cpu"), torch.float32)
