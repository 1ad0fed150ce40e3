"""Loading for the CPU kernels: the trial, what follows a failed one, and memory."""

import logging
import re
from dataclasses import replace

import pytest
import torch
from transformers import GptOssConfig

from backend.cpu.fused_models import configure, random_model
from backend.tiny_models import needs_kernels
from raysponse.backend.cpu.forward import FusedForward
from raysponse.backend.cpu.program.packing import Packer
from raysponse.backend.cpu.program.processor import best_instruction_set
from raysponse.backend.forecast import forecast
from raysponse.backend.load import load_forward
from raysponse.backend.packed.weight import PackedWeight
from raysponse.backend.weights.checkpoint import Expert
from raysponse.backend.weights.matrix import BLOCK, Quantized, StoredMatrix
from raysponse.backend.weights.safetensors_checkpoint import SafetensorsCheckpoint
from raysponse.core.engine_options import EngineOptions
from raysponse.core.errors import StartupError
from raysponse.core.source.model_source import ModelSource

pytestmark = needs_kernels

OPTIONS = EngineOptions(device="cpu", threads=1, cache_gib=0.01)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    random_model(configure()).bfloat16().save_pretrained(folder)
    return ModelSource(folder)


def in_four_bits(stored):
    blocks = stored.read(0, stored.outputs).float().unflatten(1, (-1, BLOCK))
    low, high = blocks.aminmax(dim=2)
    steps = (high - low) / 15
    codes = ((blocks - low[..., None]) / steps[..., None]).round().byte().flatten(1)
    rows = Quantized(codes, 4, BLOCK, steps, low)
    return StoredMatrix(stored.outputs, stored.inputs, lambda start, end: rows.select(slice(start, end)))


def fail(*arguments):
    raise KeyError("odd")


def test_deep_experts_in_four_bits_pass_their_trial(tmp_path, monkeypatch):
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = configure("mixtral", num_hidden_layers=32, num_local_experts=8, **shape)
    random_model(config).bfloat16().save_pretrained(tmp_path)
    read = SafetensorsCheckpoint.expert
    monkeypatch.setattr(SafetensorsCheckpoint, "expert", lambda *key: Expert(*map(in_four_bits, read(*key))))
    assert load_forward(ModelSource(tmp_path), OPTIONS).path.startswith("the fused CPU path")


@pytest.mark.parametrize("broken", ["FusedForward.__init__", "Decoder.write"])
def test_an_accident_on_the_fused_path_leads_to_the_next_with_one_reference(source, monkeypatch, caplog, broken):
    monkeypatch.setattr(f"raysponse.backend.cpu.forward.{broken}", fail)
    monkeypatch.setattr("raysponse.backend.model.progress.LONG_LOAD_BYTES", 0)
    with caplog.at_level(logging.INFO, "raysponse"):
        path = load_forward(source, OPTIONS).path
    assert re.fullmatch(r"the paged path \(cpu, linear .*; not on the fused CPU path: .* KeyError\('odd'\)", path)
    assert caplog.text.count("for a self-test") == caplog.text.count("packing its linear layers") == 1


def test_a_refusal_for_memory_names_the_failed_trials(source, monkeypatch):
    monkeypatch.setattr(FusedForward, "logits", fail)
    monkeypatch.setattr(PackedWeight, "embed", fail)
    monkeypatch.setattr("raysponse.backend.model.checks.free_memory", lambda device: 0)
    with pytest.raises(StartupError, match=r"as floats; not on the fused CPU path: a trial failed with KeyError"):
        load_forward(source, OPTIONS)


@pytest.mark.parametrize(("share", "ending"), [(0.7, "would fit with --quantize int4."), (0.2, "GiB is free.")])
def test_a_refusal_for_memory_suggests_quantizing_where_that_helps(source, monkeypatch, share, ending):
    for module in ("load", "model.checks"):
        monkeypatch.setattr(f"raysponse.backend.{module}.free_memory", lambda device: share * source.weight_bytes)
    with pytest.raises(StartupError) as refused:
        load_forward(source, OPTIONS)
    assert str(refused.value).endswith(ending)


def test_gpt_oss_is_foreseen_at_the_size_of_its_files(tmp_path):
    quantized = {"quantization_config": {"quant_method": "mxfp4"}}
    GptOssConfig(num_hidden_layers=24, num_local_experts=32, **quantized).save_pretrained(tmp_path)
    assert forecast(ModelSource(tmp_path), OPTIONS).weight_bytes == pytest.approx(13.8e9, rel=0.04)


def test_tables_do_not_decide_the_format_and_a_copy_shares_them():
    table = StoredMatrix.of(torch.ones(256, 32))
    router = StoredMatrix.of(torch.ones(32, 32))
    packer = Packer(best_instruction_set(), OPTIONS)
    own = [packer.pack_table(table).weights, packer.pack_exactly(router).weights]
    packer.pack(in_four_bits(router))
    copy = Packer(packer.instruction_set, replace(OPTIONS, quantize="int4"), original=packer)
    assert packer.description == "int4 weights"
    assert [copy.pack_table(table).weights, copy.pack_exactly(router).weights] == own
    assert copy.pack(table, is_head=True).weights not in own
