import json
import logging
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from backend.tiny_models import tiny_model
from raysponse.backend.cpu.forward import unsupported_reason
from raysponse.backend.load import load_runner
from raysponse.core.engine_options import EngineOptions
from raysponse.core.errors import StartupError
from raysponse.core.job import Job, Sampling
from raysponse.core.source.model_source import ModelSource
from raysponse.engine.interface import Span

OPTIONS = EngineOptions(device="cpu", threads=1, cache_gib=0.01)


@pytest.fixture
def folder(tmp_path):
    tiny_model("phi").save_pretrained(tmp_path)
    return tmp_path


def edit_config(folder, **settings):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def greedy(runner, prompt, count):
    job = Job(prompt, count, Sampling(temperature=0))
    tokens = list(prompt)
    assert runner.run([Span(0, job, tokens, 0, 2, [3, 1])]) == []
    for start in 2, *range(len(prompt), len(prompt) + count - 1):
        tokens += [sampled.token for sampled in runner.run([Span(0, job, tokens, start, len(tokens), [3, 1])])]
    return tokens


@pytest.mark.parametrize(("model_type", "path"), [("phi", "the paged path"), ("bloom", "the safe path")])
def test_a_runner_generates_as_transformers_does_and_logs_its_path(model_type, path, tmp_path, caplog):
    model = tiny_model(model_type, eos_token_id=None)
    model.save_pretrained(tmp_path)
    with caplog.at_level(logging.INFO, "raysponse"):
        runner = load_runner(ModelSource(tmp_path), OPTIONS)
    [line] = [record.message for record in caplog.records if record.name == "raysponse"]
    assert f"runs on {path}" in line and "not on the fused CPU path: " in line
    expected = model.generate(torch.tensor([[5, 9, 33, 8]]), do_sample=False, max_new_tokens=20)
    assert greedy(runner, [5, 9, 33, 8], 20) == expected[0].tolist()


def test_the_fused_cpu_path_leaves_torch_one_thread(tmp_path):
    model = tiny_model("llama", hidden_size=128, intermediate_size=128).bfloat16()
    model.save_pretrained(tmp_path)
    reason = unsupported_reason(model, OPTIONS)
    if reason:
        pytest.skip(reason)
    greedy(load_runner(ModelSource(tmp_path), replace(OPTIONS, threads=2)), [5, 9, 33], 1)
    assert torch.get_num_threads() == 1


def test_the_thread_that_steps_gets_the_threads(folder):
    runner = load_runner(ModelSource(folder), EngineOptions(device="cpu", dtype="float32", threads=3, cache_gib=0.01))
    seen = []

    def step():
        torch.set_num_threads(1)
        greedy(runner, [5, 9, 33], 1)
        seen.append(torch.get_num_threads())

    thread = threading.Thread(target=step)
    thread.start()
    thread.join()
    assert seen == [3]


def test_options_set_the_capacity(folder):
    options = EngineOptions("cpu", "bfloat16", threads=1, cache_gib=2**-14, context_tokens=100, step_tokens=7)
    capacity = load_runner(ModelSource(folder), options).capacity
    assert capacity.block_count * capacity.block_size == 2**16 // (2 * 2 * 2 * 8 * 2)
    assert (capacity.context_tokens, capacity.step_tokens) == (100, 7)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"architectures": ["PhiForSequenceClassification"]}, "only causal language models"),
        ({"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}, "only causal language models"),
        ({"model_type": "vit", "architectures": None}, "only causal language models"),
        ({"model_type": "homemade", "auto_map": {"AutoConfig": "own.Config"}}, "own code, so only `engine: vllm`"),
        ({"hidden_size": 64}, "config.json implies"),
    ],
)
def test_a_model_that_cannot_be_served_gets_one_sentence(folder, settings, message):
    (folder / "own.py").write_text("raise SystemExit('remote code ran')")
    edit_config(folder, **settings)
    with pytest.raises(StartupError, match=message) as caught:
        load_runner(ModelSource(folder), OPTIONS)
    assert "\n" not in str(caught.value) and ". " not in str(caught.value)


def test_weights_larger_than_memory_are_refused_before_loading(folder, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1000))
    with pytest.raises(StartupError, match=r"weights need 0\.0 GiB of CPU memory"):
        load_runner(ModelSource(folder), OPTIONS)


def test_a_cache_larger_than_memory_is_refused(folder):
    with pytest.raises(StartupError, match="too little memory"):
        load_runner(ModelSource(folder), EngineOptions(device="cpu", threads=1, cache_gib=1e6))


@pytest.mark.skipif(torch.cuda.is_available(), reason="There is a GPU.")
def test_a_missing_gpu_is_named(folder):
    with pytest.raises(StartupError, match="sees no GPU"):
        load_runner(ModelSource(folder), EngineOptions(device="cuda"))
