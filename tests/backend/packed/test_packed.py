"""transformers' models on packed weights. Their heads are too narrow for the fused path."""

import re
from dataclasses import replace

import pytest
import torch

from backend.cpu.fused_models import MODELS, configure, random_model
from backend.test_architectures import HYBRID, LATENT, PAGED, SAFE
from backend.tiny_models import drive, needs_kernels, own_logits, tiny_model
from raysponse.backend.cpu.forward import FusedForward
from raysponse.backend.cpu.program.packing import Packer
from raysponse.backend.cpu.program.processor import best_instruction_set
from raysponse.backend.forecast import forecast
from raysponse.backend.load import load_forward
from raysponse.backend.model.hf_model import empty_model, read_config
from raysponse.backend.packed.model import packed_model
from raysponse.backend.packed.threads import ThreadedForward
from raysponse.backend.packed.weight import PackedWeight, SharedKernels
from raysponse.backend.weights.matrix import StoredMatrix
from raysponse.backend.weights.open import open_checkpoint
from raysponse.core.engine_options import EngineOptions
from raysponse.core.errors import StartupError
from raysponse.core.job import Job
from raysponse.core.source.model_source import ModelSource
from raysponse.engine.interface import Span

pytestmark = needs_kernels

OPTIONS = EngineOptions(device="cpu", threads=1, cache_gib=0.01)
SETTINGS = PAGED | LATENT | HYBRID | {name: settings for name, (_, settings) in SAFE.items()} | {"olmo": {}}


def saved(model_type, folder, dtype=torch.float32):
    """The model in float32, with the weights that were saved."""
    model = tiny_model(model_type, **SETTINGS[model_type])
    model.to(dtype).save_pretrained(folder)
    return model.float()


def errors(forward, model):
    """Each row's, as a share of its logits' spread."""
    results = list(drive(forward, steps=7))
    expected = torch.stack([own_logits(model, tokens) for tokens, _ in results])
    return (torch.stack([logits for _, logits in results]) - expected).std(-1) / expected.std(-1)


@pytest.mark.parametrize(
    ("model_type", "path"),
    [
        ("phi", "paged"),  # Biases, on the head too.
        ("gemma2", "paged"),  # A scaled embedding, tied to the head.
        ("olmo", "paged"),  # It has no weights but its matrices.
        ("gpt_oss", "paged"),  # Experts that are transposed and interleaved, with biases.
        ("deepseek_v3", "paged"),  # Attention reads a matrix.
        ("nemotron_h", "paged"),  # Experts with no gate.
        ("granitemoehybrid", "paged"),
        ("jamba", "safe"),  # Mamba reads a matrix.
        ("bloom", "safe"),
    ],
)
def test_any_architecture_gives_its_own_logits_on_the_kernels(model_type, path, tmp_path):
    model = saved(model_type, tmp_path)
    loaded = load_forward(ModelSource(tmp_path), OPTIONS)
    assert loaded.path.startswith(f"the {path} path (cpu, linear layers in {best_instruction_set().name}, float32 w")
    assert loaded.torch_threads == 1
    assert errors(loaded.forward, model).max() < 1e-3


@pytest.mark.parametrize(
    ("quantize", "weights", "bounds"),
    [(None, "(bfloat16|int16)", (0, 0.02)), ("int8", "int8", (0.002, 0.05)), ("int4", "int4", (0.05, 0.5))],
)
def test_weights_stay_as_stored_or_are_quantized_as_asked(quantize, weights, bounds, tmp_path):
    model = saved("nemotron_h", tmp_path, torch.bfloat16)
    loaded = load_forward(ModelSource(tmp_path), replace(OPTIONS, quantize=quantize))
    assert re.match(rf"the paged path \(cpu, linear layers in \w+, {weights} weights\)", loaded.path)
    assert bounds[0] < errors(loaded.forward, model).median() < bounds[1]


@pytest.mark.parametrize("name", ["gemma4-moe", "granite-shared", "phi4"])
def test_the_matrices_are_held_once_beside_the_fused_path(name, tmp_path):
    model_type, settings = MODELS[name]
    random_model(configure(model_type, **settings)).save_pretrained(tmp_path)
    source = ModelSource(tmp_path)
    empty = empty_model(source, read_config(source))
    checkpoint = open_checkpoint(source, empty)
    packer = Packer(best_instruction_set(), OPTIONS)
    FusedForward(empty, checkpoint, packer, OPTIONS)
    packed_before = packer.weight_counts.total()

    model = packed_model(empty, checkpoint, packer, threads=1)

    assert packer.weight_counts.total() == packed_before
    assert [name for name, weight in model.named_parameters() if weight.ndim > 1 and "router" not in name] == []


def test_a_packed_weight_serves_as_floats_for_anything_but_a_product_or_a_lookup():
    floats = torch.randn(5, 7, generator=torch.Generator().manual_seed(0))
    weight = PackedWeight(SharedKernels(Packer(best_instruction_set(), OPTIONS), 1), StoredMatrix.of(floats))
    uses = [lambda w: w.T, lambda w: w[2, :], lambda w: w @ floats.T, lambda w: torch.cat([w, w])]
    torch.testing.assert_close([use(weight) for use in uses], [use(floats) for use in uses])


def test_a_failed_trial_falls_back_to_plain_torch_and_says_why(tmp_path, monkeypatch):
    model = saved("phi", tmp_path)
    embed = PackedWeight.embed
    monkeypatch.setattr(PackedWeight, "embed", lambda weight, tokens: -embed(weight, tokens))
    loaded = load_forward(ModelSource(tmp_path), OPTIONS)
    assert re.fullmatch(
        r"the paged path \(cpu, float32\); not on the fused CPU path: the architecture is phi; "
        r"its linear layers are not on the kernels: a trial's logits were .* off the model's own",
        loaded.path,
    )
    assert errors(loaded.forward, model).max() < 1e-3
    with pytest.raises(StartupError, match="quantize is int8, which needs the CPU kernels, but a trial's logits were"):
        load_forward(ModelSource(tmp_path), replace(OPTIONS, quantize="int8"))


@pytest.mark.parametrize(
    ("model_type", "dtype", "path"),
    [
        (
            "bamba",
            "auto",
            "the paged path (cpu, linear layers in {}), if a trial at load agrees; "
            "not on the fused CPU path: the architecture is bamba",
        ),
        (
            "bamba",
            "float32",
            "the paged path (cpu, float32), if a trial at load agrees; not on the fused CPU path: dtype is float32",
        ),
        (
            "gpt2",
            "auto",
            "the paged path (cpu, float32), if a trial at load agrees; not on the fused CPU path: the architecture is "
            "gpt2; its linear layers are not on the kernels: most of its weights are in layers of other kinds",
        ),
    ],
)
def test_the_forecast_names_the_path_and_why(model_type, dtype, path, tmp_path):
    saved(model_type, tmp_path)
    found = forecast(ModelSource(tmp_path), replace(OPTIONS, dtype=dtype))
    assert found.path == path.format(best_instruction_set().name)


class ThreadCounter:
    def logits(self, spans, carried=None):
        return torch.get_num_threads()


def test_torch_gets_the_threads_only_for_steps_with_long_contexts():
    forward = ThreadedForward(ThreadCounter(), width=100, threads=2)
    steps = [[Span(0, Job([], 1), [], end - 1, end, [])] * count for end, count in [(199, 1), (200, 1), (50, 4)]]
    assert [*map(forward.logits, steps), torch.get_num_threads()] == [1, 2, 2, 1]
