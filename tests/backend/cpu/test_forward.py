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
from transformers import AutoModelForCausalLM, AutoTokenizer

from backend.cpu.fused_models import (
    MODELS,
    OPTIONS,
    configure,
    load,
    logits_after,
    random_model,
    random_tokens,
    relative_error,
    span,
)
from raysponse.backend.cpu.forward import unsupported_reason
from raysponse.backend.cpu.program.architectures import BY_MODEL_TYPE, Architecture
from raysponse.backend.load import load_forward, load_runner
from raysponse.core.errors import StartupError
from raysponse.core.source.model_source import ModelSource

kernels = pytest.importorskip("raysponse.backend.cpu._kernels")

CUTS = [1, 2, 15, 16, 17, 32, 33, 130, 255, 256, 257, 298, 299, 300]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def build(name):
        model_type, changes = MODELS[name]
        model = random_model(configure(model_type, **changes))
        return model, model(torch.tensor([random_tokens(300)])).logits[0]

    @cache
    def save(name, dtype=torch.bfloat16):
        model, expected = build(name)
        folder = tmp_path_factory.mktemp(name)
        model.to(dtype).save_pretrained(folder, max_shard_size="200KB")
        return folder, expected

    return save


@pytest.fixture(
    params=[{}, {"dtype": "bfloat16"}, {"quantize": "int8"}, {"quantize": "int4"}],
    ids=["default", "bfloat16", "int8", "int4"],
)
def options(request, instruction_set):
    return replace(OPTIONS, **request.param)


def reason_for(config, options=OPTIONS):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    return unsupported_reason(model, options)


@pytest.mark.parametrize("name", MODELS)
def test_logits_equal_those_of_transformers(saved, name, instruction_set):
    """In float32, since rounding would hide a small mistake, and send some tokens to other experts."""
    folder, expected = saved(name, torch.float32)
    actual = logits_after(load(folder), random_tokens(300), CUTS)
    expected = expected[torch.tensor(CUTS) - 1]
    has_experts = any("experts_per_tok" in key or key == "top_k_experts" for key in MODELS[name][1])
    assert relative_error(actual[:7], expected[:7]) < 2e-3
    assert relative_error(actual, expected) < (0.05 if has_experts else 2e-3)  # A long text has a tie between experts.


@pytest.mark.parametrize("name", ["llama", "llama-biases", "mistral-window", "gemma4-small"])
def test_logits_stay_close_in_every_precision(saved, name, options):
    folder, expected = saved(name)
    actual = logits_after(load(folder, options), random_tokens(300), CUTS)
    tolerance = {None: 0.03, "int8": 0.08, "int4": 0.7}[options.quantize]
    assert relative_error(actual, expected[torch.tensor(CUTS) - 1]) < tolerance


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
    torch.testing.assert_close(load(tmp_path, options).logits([span([3])]), expected, rtol=2e-3, atol=0)


@pytest.mark.parametrize("name", ["mistral-window", "qwen2-one-kv-head", "qwen3.5-moe", "gemma4-moe"])
def test_a_row_does_not_depend_on_batch_chunks_blocks_or_threads(saved, name, options):
    folder, _ = saved(name)
    rng = random.Random(1)
    prompts = [random_tokens(length, seed=length) for length in (1, 7, 33, 64, 100, 257, 290, 511)]
    alone = load(folder, replace(options, threads=1))
    expected = [alone.logits([span(prompt)])[0] for prompt in prompts]

    forward = load(folder, replace(options, threads=5))
    free = rng.sample(range(64 * len(prompts)), 64 * len(prompts))
    tables = [free[index :: len(prompts)] for index in range(len(prompts))]
    done = [0] * len(prompts)
    actual = {}
    while waiting := [index for index in range(len(prompts)) if index not in actual]:
        spans = {}
        for index in rng.sample(waiting, len(waiting)):
            end = min(len(prompts[index]), done[index] + rng.choice([1, 1, 2, 5, 13, 60]))
            spans[index] = span(prompts[index], done[index], end, tables[index], key=index)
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
        replace(span(tokens), draft_count=7),
        replace(span(tokens, end=20, blocks=[70, 71, 72]), draft_count=2),
        span(other, blocks=[80, 81]),
    ]
    assert torch.equal(forward.logits(step), expected)


def test_sequences_share_the_blocks_of_a_prefix(saved, instruction_set):
    forward = load(saved("llama")[0])
    shared = 2 * forward.capacity.block_size
    first, second = (random_tokens(shared) + random_tokens(9, seed) for seed in (1, 2))
    expected = torch.cat([forward.logits([span(tokens)]) for tokens in (first, second)])
    actual = forward.logits([span(second, shared, blocks=[70, 80, 92, 93]), span(first, blocks=[70, 80, 90, 91])])
    assert torch.equal(actual, expected.flip(0))


def test_a_sequence_that_overflows_does_not_spoil_the_next_owner_of_its_block_or_state(saved, options):
    forward = load(saved("qwen3.5-moe")[0], options)
    expected = forward.logits([span([7, 8, 9])])
    assert (
        not forward.logits([span([5] * 16)], embeddings=(range(16), torch.full((16, 72), torch.inf))).isfinite().any()
    )
    assert torch.equal(forward.logits([span([7, 8, 9])]), expected)


def test_given_embeddings_stand_in_for_tokens(saved, instruction_set):
    folder, _ = saved("llama", torch.float32)
    table = AutoModelForCausalLM.from_pretrained(folder).get_input_embeddings().weight.detach()
    forward = load(folder)
    actual = forward.logits([span([7, 0]), span([0, 9, 0], blocks=[9])], embeddings=([4, 1, 2], table[[30, 10, 20]]))
    assert torch.equal(actual, forward.logits([span([7, 10]), span([20, 9, 30], blocks=[9])]))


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
    assert (expected.exp() * (expected - actual)).sum(-1).max() < {None: 2e-3, "int8": 0.05, "int4": 1}[
        options.quantize
    ]


@pytest.mark.parametrize(("quantize", "share"), [(None, 1.2), ("int8", 0.7), ("int4", 0.5)])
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
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 9.0}, "auto", "the attention's scores are capped"),
        ({"model_type": "granitemoehybrid", "mamba_n_heads": 4}, "auto", "some layers are Mamba"),
    ],
)
def test_what_the_kernels_lack_is_named(changes, dtype, expected):
    assert reason_for(configure(**changes), replace(OPTIONS, dtype=dtype)) == expected


def test_missing_kernels_are_named(monkeypatch):
    monkeypatch.setitem(sys.modules, kernels.__name__, None)
    assert "not built" in reason_for(configure())


def test_the_build_succeeds_without_a_compiler(tmp_path):
    command = [sys.executable, "setup.py", "build_ext", "--build-lib", tmp_path, "--build-temp", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[3], env={**os.environ, "CC": "no-compiler"}, check=True)
    assert list(tmp_path.rglob("*.so")) == []


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("RAYSPONSE_CPU_ISA", "sse2")
    with pytest.raises(StartupError, match="RAYSPONSE_CPU_ISA is 'sse2'"):
        reason_for(configure())


def test_a_ceiling_for_another_kind_of_processor_is_refused(monkeypatch):
    monkeypatch.setattr(kernels, "instruction_sets", lambda: [("avx2", 16, 6, False)])
    monkeypatch.setenv("RAYSPONSE_CPU_ISA", "neon")
    with pytest.raises(StartupError, match="not an Arm processor"):
        reason_for(configure())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_checkpoint_is_rounded_only_on_request(saved, dtype, instruction_set):
    folder, _ = saved("llama", dtype)
    assert load(folder).description == f"{instruction_set}, {str(dtype).removeprefix('torch.')} weights"
    step = [span(random_tokens(20))]
    for options in (replace(OPTIONS, dtype="bfloat16"), replace(OPTIONS, quantize="int8")):
        torch.testing.assert_close(load(folder, options).logits(step), load(saved("llama")[0], options).logits(step))


def test_int8_stops_the_start_where_the_kernels_do_not_apply(tmp_path):
    random_model(configure()).save_pretrained(tmp_path)
    with pytest.raises(StartupError) as refusal:
        load_runner(ModelSource(tmp_path), replace(OPTIONS, device="cpu", dtype="float32", quantize="int8"))
    assert str(refusal.value) == "quantize is int8, which needs the CPU kernels, but dtype is float32."


@pytest.mark.parametrize(
    ("name", "quantize"), [*((name, None) for name in MODELS), ("llama", "int8"), ("mixtral", "int4")]
)
def test_a_model_passes_its_trial(saved, name, quantize):
    options = replace(OPTIONS, device="cpu", threads=1, quantize=quantize, step_tokens=2)
    assert load_forward(ModelSource(saved(name)[0]), options).path.startswith("the fused CPU path")


def test_the_trial_fits_the_blocks_of_every_instruction_set(saved, instruction_set):
    options = replace(OPTIONS, device="cpu", threads=1)
    assert load_forward(ModelSource(saved("llama")[0]), options).path.startswith("the fused CPU path")


def test_kernels_that_fail_the_trial_never_serve(saved, monkeypatch):
    monkeypatch.setitem(BY_MODEL_TYPE, "llama", Architecture(norm_offset=1))
    folder, expected = saved("llama")
    options = replace(OPTIONS, device="cpu", threads=1)
    forward, path, *_ = load_forward(ModelSource(folder), options)
    assert re.fullmatch(r"the paged path .*; not on the fused CPU path: a trial's logits were .* own", path)
    assert relative_error(forward.logits([span(random_tokens(20))]), expected[19:20]) < 0.05


def test_a_prompt_s_chunk_gets_as_many_logits_as_it_asks_for(saved):
    folder, expected = saved("llama")
    chunk = replace(span(random_tokens(300), end=40), scored=30)
    assert relative_error(load(folder).logits([chunk]), expected[10:40]) < 0.02
