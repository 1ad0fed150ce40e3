import os
import random
import re
import subprocess
import sys
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

import psutil
import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from raysponse.backend.cpu.forward import FusedForward
from raysponse.backend.cpu.support import INSTRUCTION_SETS, unsupported_reason
from raysponse.backend.load import load_forward, load_runner
from raysponse.core.engine_options import EngineOptions
from raysponse.core.errors import StartupError
from raysponse.core.job import Job
from raysponse.core.model_source import ModelSource
from raysponse.engine.interface import Span

kernels = pytest.importorskip("raysponse.backend.cpu._kernels")

OPTIONS = EngineOptions(threads=2, cache_gib=0.05)
VOCABULARY = 211
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 72,
    "intermediate_size": 139,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SCALED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 256}
MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6}),
    "llama3-rope": (
        "llama",
        {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}},
    ),
    "linear-rope": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}}),
    "mistral-window": ("mistral", {"sliding_window": 45, "head_dim": 96}),
    "qwen2-window": ("qwen2", {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1}),
    "qwen2-one-kv-head": ("qwen2", {"num_attention_heads": 13, "num_key_value_heads": 1}),
    "qwen3-yarn": ("qwen3", {"head_dim": 128, "rope_parameters": {"rope_type": "yarn", **SCALED}}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "head_dim": 64}),
}


def configure(model_type="llama", **changes):
    return AutoConfig.for_model(model_type, **{**SHAPE, "dtype": "bfloat16", **changes})


def random_model(config):
    """Its weights keep activations near 1, so that every part shows in the logits."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.normal_(1 if "norm" in name else 0, weight.shape[1] ** -0.5 if weight.ndim == 2 else 0.3)
        weight.copy_(weight.bfloat16())
    return model


def load(folder, options=OPTIONS):
    return FusedForward(ModelSource(folder), AutoConfig.from_pretrained(folder), options)


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=count)


def span(tokens, start=0, end=None, blocks=range(64)):
    return Span(0, Job([], 1), tokens, start, len(tokens) if end is None else end, blocks)


def logits_after(forward, tokens, cuts):
    """The logits after each prefix, computed as a conversation that grows."""
    return torch.cat(
        [forward.logits([span(tokens[:end], start)]) for start, end in zip([0, *cuts], cuts, strict=False)]
    )


def relative_error(actual, expected):
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


@pytest.fixture(scope="module", autouse=True)
def one_torch_thread():
    """OpenMP's barriers make small operators slow on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(name):
        model_type, changes = MODELS[name]
        model = random_model(configure(model_type, **changes))
        folder = tmp_path_factory.mktemp(name)
        expected = model(torch.tensor([random_tokens(600)])).logits[0]
        model.bfloat16().save_pretrained(folder, max_shard_size="200KB")
        return folder, expected

    return save


@pytest.fixture(params=INSTRUCTION_SETS)
def instruction_set(request, monkeypatch):
    if request.param not in kernels.instruction_sets():
        pytest.skip(f"this processor has no {request.param}")
    monkeypatch.setenv("RAYSPONSE_CPU_ISA", request.param)
    return request.param


@pytest.fixture(params=[{}, {"dtype": "bfloat16"}, {"quantize": "int8"}], ids=["default", "bfloat16", "int8"])
def options(request, instruction_set):
    return replace(OPTIONS, **request.param)


@pytest.mark.parametrize("name", MODELS)
def test_logits_equal_those_of_transformers(saved, name, options):
    folder, expected = saved(name)
    cuts = [1, 2, 15, 16, 17, 32, 33, 130, 255, 256, 257, 598, 599, 600]
    actual = logits_after(load(folder, options), random_tokens(600), cuts)
    assert unsupported_reason(AutoConfig.from_pretrained(folder), options) is None
    assert relative_error(actual, expected[torch.tensor(cuts) - 1]) < (0.08 if options.quantize else 0.02)


def test_the_description_names_the_instruction_set_and_the_weights(saved, instruction_set, options):
    default = "int16" if instruction_set == "avx2" and options.dtype == "auto" else "bfloat16"
    expected = f"{instruction_set}, {options.quantize or default} weights"
    assert load(saved("llama")[0], options).description == expected


@pytest.mark.parametrize("size", [0, 1e-3, 1 - 2**-8, 1, 1e4])
def test_sums_do_not_overflow_when_weights_and_activations_line_up(tmp_path, options, size):
    model = random_model(configure(hidden_size=528, num_hidden_layers=1))
    for name, weight in model.named_parameters():
        weight.fill_(0 if "proj" in name else size if "lm_head" in name else 1)
    expected = model.bfloat16().float()(torch.tensor([[3]])).logits[0]
    model.bfloat16().save_pretrained(tmp_path)
    torch.testing.assert_close(load(tmp_path, options).logits([span([3])]), expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("name", ["llama", "mistral-window", "qwen2-one-kv-head"])
def test_a_row_does_not_depend_on_batch_chunks_blocks_or_threads(saved, name, options):
    folder, _ = saved(name)
    rng = random.Random(1)
    prompts = [random_tokens(length, seed=length) for length in (1, 7, 33, 64, 100, 257, 290, 511)]
    alone = load(folder, replace(options, threads=1))
    expected = [alone.logits([span(prompt)])[0] for prompt in prompts]

    forward = load(folder, replace(options, threads=5))
    free = rng.sample(range(32 * len(prompts)), 32 * len(prompts))
    tables = [free[index :: len(prompts)] for index in range(len(prompts))]
    done = [0] * len(prompts)
    actual = {}
    while waiting := [index for index in range(len(prompts)) if index not in actual]:
        spans = {}
        for index in rng.sample(waiting, len(waiting)):
            end = min(len(prompts[index]), done[index] + rng.choice([1, 1, 2, 5, 13, 60]))
            spans[index] = span(prompts[index], done[index], end, tables[index])
            done[index] = end
        sampling = [index for index in spans if spans[index].samples]
        actual.update(zip(sampling, forward.logits(list(spans.values())), strict=True))
    assert torch.equal(torch.stack([actual[index] for index in range(len(prompts))]), torch.stack(expected))


def test_guesses_get_the_logits_that_decoding_them_one_by_one_would(saved, instruction_set):
    forward = load(saved("llama")[0])
    tokens = random_tokens(40)
    other = random_tokens(9, seed=1)
    expected = torch.cat([logits_after(forward, tokens, [*range(33, 41)]), forward.logits([span(other)])])
    step = [
        replace(span(tokens), guessed=7),
        replace(span(tokens, end=20, blocks=[70, 71]), guessed=2),
        span(other, blocks=[80]),
    ]
    assert torch.equal(forward.logits(step), expected)


def test_sequences_share_the_blocks_of_a_prefix(saved, instruction_set):
    forward = load(saved("llama")[0])
    shared = 2 * forward.capacity.block_size
    first, second = (random_tokens(shared) + random_tokens(9, seed) for seed in (1, 2))
    expected = torch.cat([forward.logits([span(tokens)]) for tokens in (first, second)])
    actual = forward.logits([span(second, shared, blocks=[70, 80, 91]), span(first, blocks=[70, 80, 90])])
    assert torch.equal(actual, expected.flip(0))


def test_a_sequence_that_overflows_does_not_spoil_the_next_owner_of_its_block(tmp_path, options):
    model = random_model(configure())
    model.model.embed_tokens.weight[5] = torch.inf
    model.bfloat16().save_pretrained(tmp_path)
    forward = load(tmp_path, options)
    expected = forward.logits([span([7, 8, 9])])
    assert forward.logits([span([5] * 16)]).isnan().all()
    assert torch.equal(forward.logits([span([7, 8, 9])]), expected)


@pytest.fixture(scope="module")
def real_model():
    folder = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"]))
    text = "The keeper climbed the stairs at dusk, lit the lamp, and wrote down the name of each ship that passed. "
    tokens = AutoTokenizer.from_pretrained(folder).encode(text * 3)
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        return folder, tokens, model(torch.tensor([tokens])).logits[0]


def test_a_real_model_gives_the_distribution_that_transformers_does(real_model, options):
    folder, tokens, expected = real_model
    cuts = [*range(8, 24), len(tokens)]
    actual = logits_after(load(folder, options), tokens, cuts).log_softmax(-1)
    expected = expected[torch.tensor(cuts) - 1].log_softmax(-1)
    assert (expected.exp() * (expected - actual)).sum(-1).max() < (0.05 if options.quantize else 2e-3)


@pytest.mark.parametrize(("quantize", "share"), [(None, 1.2), ("int8", 0.7)])
def test_weights_are_held_once_and_the_cache_only_when_used(real_model, quantize, share):
    folder, tokens, _ = real_model
    before = psutil.Process().memory_info().rss
    forward = load(folder, replace(OPTIONS, cache_gib=1, quantize=quantize))
    forward.logits([span(tokens)])
    assert psutil.Process().memory_info().rss - before < share * (folder / "model.safetensors").stat().st_size


def test_threads_sleep_when_idle_and_end_with_the_model(saved):
    folder = saved("llama")[0]
    process = psutil.Process()
    before = {thread.id for thread in process.threads()}
    forward = load(folder, replace(OPTIONS, threads=4))
    forward.logits([span(random_tokens(50))])
    time.sleep(0.2)
    workers = {thread.id for thread in process.threads()} - before
    assert [psutil.Process(worker).status() for worker in workers] == [psutil.STATUS_SLEEPING] * 3
    del forward
    assert not psutil.wait_procs([psutil.Process(worker) for worker in workers if psutil.pid_exists(worker)], 5)[1]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (span([10**6]), "outside the vocabulary"),
        (span([-1]), "outside the vocabulary"),
        (span([1], blocks=[10**6]), "outside the cache"),
        (span([1] * 40, blocks=[0]), "too few blocks"),
        (span([1] * 513), "more tokens than step_tokens"),
        (span([1], start=1), "empty"),
        (span([1], end=2), "too few tokens"),
    ],
)
def test_a_step_that_would_leave_its_memory_is_refused(saved, bad, message):
    with pytest.raises(ValueError, match=message):
        load(saved("llama")[0]).logits([bad])


@pytest.mark.parametrize(
    ("changes", "dtype", "expected"),
    [
        ({"model_type": "gemma2"}, "auto", "the architecture is gemma2"),
        ({"hidden_act": "gelu"}, "auto", "the activation is gelu"),
        ({"head_dim": 80}, "auto", "the head size is 80"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "auto", "the rope type is dynamic"),
        ({}, "float32", "dtype is float32"),
        ({"dtype": "float16"}, "auto", "the checkpoint is not bfloat16 (set dtype to bfloat16 to round it)"),
        ({"dtype": "float16"}, "bfloat16", None),
    ],
)
def test_what_the_kernels_lack_is_named(changes, dtype, expected):
    assert unsupported_reason(configure(**changes), replace(OPTIONS, dtype=dtype)) == expected


def test_missing_kernels_are_named(monkeypatch):
    monkeypatch.setitem(sys.modules, kernels.__name__, None)
    assert "not built" in unsupported_reason(configure(), OPTIONS)


def test_the_build_succeeds_without_a_compiler(tmp_path):
    command = [sys.executable, "setup.py", "build_ext", "--build-lib", tmp_path, "--build-temp", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[3], env={**os.environ, "CC": "no-compiler"}, check=True)
    assert list(tmp_path.rglob("*.so")) == []


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("RAYSPONSE_CPU_ISA", "sse2")
    with pytest.raises(StartupError, match="RAYSPONSE_CPU_ISA is 'sse2'"):
        unsupported_reason(configure(), OPTIONS)


def test_a_float32_checkpoint_is_rounded_on_request(saved, tmp_path):
    random_model(configure(tie_word_embeddings=True)).save_pretrained(tmp_path)
    step = [span(random_tokens(20))]
    for options in (replace(OPTIONS, dtype="bfloat16"), replace(OPTIONS, quantize="int8")):
        assert unsupported_reason(AutoConfig.from_pretrained(tmp_path), options) is None
        assert torch.equal(load(tmp_path, options).logits(step), load(saved("llama")[0], options).logits(step))


def test_int8_stops_the_start_where_the_kernels_do_not_apply(tmp_path):
    random_model(configure(hidden_act="gelu")).save_pretrained(tmp_path)
    with pytest.raises(StartupError) as refusal:
        load_runner(ModelSource(tmp_path), replace(OPTIONS, device="cpu", quantize="int8"))
    assert str(refusal.value) == "quantize is int8, which needs the fused CPU path, but the activation is gelu."


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_model_passes_its_trial(saved, name, quantize):
    options = replace(OPTIONS, device="cpu", threads=1, quantize=quantize, step_tokens=2)
    assert load_forward(ModelSource(saved(name)[0]), options).path.startswith("the fused CPU path")


def test_kernels_that_fail_the_trial_never_serve(saved, monkeypatch):
    monkeypatch.setattr("raysponse.backend.cpu.weights._window", lambda config, layer: 1)
    folder, expected = saved("llama")
    options = replace(OPTIONS, device="cpu", threads=1)
    forward, path, _ = load_forward(ModelSource(folder), options)
    assert re.fullmatch(r"the paged path .*; not on the fused CPU path: a trial's logits were .* own", path)
    assert relative_error(forward.logits([span(random_tokens(20))]), expected[19:20]) < 0.05
    with pytest.raises(StartupError, match="needs the fused CPU path, but a trial's logits were"):
        load_forward(ModelSource(folder), replace(options, quantize="int8"))


def test_a_prompt_s_chunk_gets_as_many_logits_as_it_asks_for(saved):
    folder, expected = saved("llama")
    chunk = replace(span(random_tokens(600), end=40), scored=30)
    assert relative_error(load(folder).logits([chunk]), expected[10:40]) < 0.02
