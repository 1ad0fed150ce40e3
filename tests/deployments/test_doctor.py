import codecs
import json
import re

import numpy
import pytest
import safetensors.numpy
import transformers
import yaml
from typer.testing import CliRunner

from backend.tiny_models import needs_kernels
from raysponse.deployments.cli.main import app
from support.checkpoints import CAPABLE, STRICT, byte_tokenizer, write_checkpoint
from support.gguf_files import write_gguf

CONFIG = """applications:
  - name: raysponse
    import_path: raysponse.deployments.graph:build
    args:
      models:
        - model: MODEL  # é
          device: cpu
          defaults: {temperature: 0.25}
"""


def model(folder, template=CAPABLE, kind=transformers.LlamaConfig, width=4096):
    write_checkpoint(folder, template, tokenizer=byte_tokenizer(markers=[]))
    shape = {"hidden_size": width, "num_attention_heads": 32, "num_hidden_layers": 2, "vocab_size": 300}
    kind(**shape, architectures=["AnyForCausalLM"], dtype="bfloat16").save_pretrained(folder)
    return str(folder)


def doctor(*arguments):
    result = CliRunner().invoke(app, ["doctor", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, " ".join(result.output.split())


@pytest.fixture
def config(tmp_path):
    def write(change=lambda text: text, encode=str.encode):
        file = tmp_path / "config.yaml"
        file.write_bytes(encode(change(CONFIG.replace("MODEL", model(tmp_path / "m")))))
        return file

    return write


def test_it_explains_a_model_that_has_no_weights(tmp_path):
    code, report = doctor(model(tmp_path, STRICT, transformers.MambaConfig))
    told = ("since nothing", "Reasoning none", "a system role:", "tools: a system message", "the safe path", "fits:")
    assert (code, [text for text in told if text not in report]) == (0, [])


def test_a_model_that_is_too_large_fails(tmp_path):
    code, report = doctor(model(tmp_path, kind=transformers.GPTNeoXConfig, width=2**18))
    assert (code, "DOES NOT FIT" in report) == (1, True)


@needs_kernels
@pytest.mark.parametrize(
    ("free_gib", "told"),
    [
        (20, ["fits:", "a context of 2048 tokens", "Draft copy in 4 bits, which takes 0.2 GiB more"]),
        (2.85, ["fits:", "Draft copy none"]),
        (2.5, ["DOES NOT FIT", "it would fit with --quantize int4"]),
    ],
)
def test_it_says_what_the_memory_allows(tmp_path, monkeypatch, free_gib, told):
    monkeypatch.setattr("raysponse.backend.forecast.free_memory", lambda device: int(free_gib * 2**30))
    _, report = doctor(model(tmp_path))
    assert [text for text in told if text not in report] == []


LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
SCALES = safetensors.numpy.save({"lm_head.weight_scale": numpy.ones(1, "float32")})


@pytest.mark.parametrize(
    ("file", "content", "sentence"),
    [
        ("hf_quant_config.json", "{}", "(ModelOpt's settings name no quant_algo)"),
        ("model.safetensors", SCALES, "hold lm_head.weight_scale, which the native engine wouldn't apply"),
        ("model.safetensors", SCALES[:-1], "model.safetensors is truncated"),
        ("model.safetensors", LFS_POINTER, "model.safetensors is a Git LFS pointer"),
        ("tokenizer.json", LFS_POINTER, "tokenizer.json is a Git LFS pointer"),
        ("tokenizer.json", '{"version"', "tokenizer.json is truncated"),
        ("model.safetensors.index.json", json.dumps({"weight_map": {"a": "two"}}), "two is missing"),
        ("adapter_config.json", json.dumps({"base_model_name_or_path": "a/b"}), "holds a LoRA adapter"),
    ],
    ids=range(8),
)
def test_it_names_what_would_stop_the_start(tmp_path, file, content, sentence):
    folder = model(tmp_path)
    (tmp_path / file).write_bytes(content.encode() if isinstance(content, str) else content)
    code, report = doctor(folder)
    assert (code, sentence in report) == (1, True), report


@pytest.mark.parametrize(
    ("entry", "gpu_gib", "code", "told"),
    [
        ("device: cuda", [], 0, "weights take 0.8 GiB; with a GPU to itself, one of 1.9 GiB is enough"),
        ("device: auto", [1.9], 0, "fits in 1.9 GiB Cache it has room for a context of 2048 tokens"),
        ("device: cuda", [1.8], 0, "fits in 1.8 GiB Cache it has room for a context of 1344 tokens"),
        ("ray_actor_options: {num_gpus: 0.25}", [6], 1, "one of 7.6 GiB is enough Memory DOES NOT FIT in 1.5 GiB"),
        ("engine: vllm", [24], 0, "Engine vLLM"),
        ("device: cpu", [1], 0, "fits:"),
    ],
)
def test_it_judges_a_gpu_config_without_a_gpu(config, monkeypatch, entry, gpu_gib, code, told):
    monkeypatch.setattr("shutil.which", lambda name: None)
    file = config(lambda text: text.replace("device: cpu", entry))
    found, report = doctor("--config", file, *(f"--gpu-memory={size}" for size in gpu_gib))
    assert (found, told in report) == (code, True), report


def test_it_reads_the_config_in_a_kuberay_manifest(config):
    def in_manifest(text):
        return yaml.safe_dump_all([{"kind": "Secret"}, {"kind": "RayService", "spec": {"serveConfigV2": text}}])

    assert doctor("--config", config(in_manifest))[1].count("temperature: 0.25 (deployment)") == 1
    assert "has 2 documents" in doctor("--config", config(lambda text: f"{text}---\n{text}"))[1]


def test_vllm_takes_a_quantized_checkpoint(config, tmp_path, monkeypatch):
    monkeypatch.setattr("raysponse.deployments.cli.doctor.check_vllm", lambda model: None)
    file = config(lambda text: text.replace("device: cpu", "engine: vllm"))
    (tmp_path / "m/hf_quant_config.json").write_text("{}")
    (tmp_path / "m/model.safetensors").write_bytes(SCALES)
    code, report = doctor("--config", file)
    assert (code, "Engine vLLM" in report) == (0, True)


@pytest.mark.parametrize(
    "encode",
    [
        str.encode,
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
    ],
)
def test_a_config_reads_the_same_however_it_was_saved(config, encode):
    code, report = doctor("--config", config(encode=encode))
    assert (code, "temperature: 0.25 (deployment)" in report, "<tool_call>" in report) == (0, True, True)


@pytest.mark.parametrize(
    ("right", "wrong", "place"),
    [
        ("device", "devise", "models[0].devise"),
        ("temperature", "temprature", "defaults.temprature"),
        ("name", "nmae", "applications[0].nmae"),
    ],
)
def test_a_misspelt_key_gets_its_place_and_the_nearest(config, right, wrong, place):
    code, report = doctor("--config", config(lambda text: text.replace(f"{right}:", f"{wrong}:")))
    assert (code, place in report, report.endswith(f"Did you mean {right}?")) == (1, True, True)


@pytest.mark.parametrize("command", [[], ["serve"], ["doctor"], ["parse"]])
def test_help_has_an_example(command):
    assert re.search(r"Example:.*raysponse", CliRunner().invoke(app, [*command, "--help"]).output, re.S)


@pytest.mark.usefixtures("own_cache")
def test_it_names_a_gguf_s_file_and_refuses_it_for_vllm(tmp_path):
    write_gguf(tmp_path / "m-F32.gguf")
    code, report = doctor(f"{tmp_path}:f32")
    assert (code, "GGUF m-F32.gguf (llama, F32, 0.0 GiB)" in report) == (0, True), report
    file = tmp_path / "config.yaml"
    file.write_text(CONFIG.replace("MODEL", str(tmp_path)).replace("device: cpu", "engine: vllm"))
    code, report = doctor("--config", str(file))
    assert (code, "is a GGUF, which only the native engine reads" in report) == (1, True), report
