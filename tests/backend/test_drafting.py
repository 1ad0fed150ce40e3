from dataclasses import replace

import pytest

from backend.cpu.fused_models import DELTA_RULE, OPTIONS, configure, random_model, random_tokens
from raysponse.backend import drafting
from raysponse.backend.load import load_runner
from raysponse.core.errors import StartupError
from raysponse.core.job import Job, Sampling
from raysponse.core.source.model_source import ModelSource
from raysponse.engine.engine import Stepper
from raysponse.engine.scheduler import Scheduler
from raysponse.engine.sequence import Sequence
from support.checkpoints import byte_tokenizer

pytest.importorskip("raysponse.backend.cpu._kernels")

ON_CPU = replace(OPTIONS, device="cpu", threads=1)
SAMPLINGS = [Sampling(temperature=0.8, top_k=40), Sampling(temperature=0, frequency_penalty=2)]


def save(folder, *, tokenizer=None, **changes):
    random_model(configure(**changes)).bfloat16().save_pretrained(folder)
    (tokenizer or byte_tokenizer()).save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("target"))


def generate(folder, draft):
    """Two requests, of which the second finds the first's prompt in the cache. Returns their pieces and the steps."""
    runner = load_runner(ModelSource(folder), replace(ON_CPU, draft=draft))
    scheduler = Scheduler(runner, 2)
    stepper = Stepper(runner, scheduler)
    pieces = []
    steps = 0
    for key, sampling in enumerate(SAMPLINGS):
        job = Job(random_tokens(70), 80, sampling, seed=key, top_logprobs=2)
        scheduler.add(Sequence(key, job, byte_tokenizer(), runner.capacity))
        while scheduler.sequences:
            pieces += [piece for chunk in stepper.step().values() for piece in chunk.pieces]
            steps += 1
    return pieces, steps


@pytest.mark.parametrize(("draft", "most_steps"), [("self", 100), ("the same model", 50)])
def test_drafts_save_steps_and_change_no_bit_of_the_output(folder, monkeypatch, draft, most_steps):
    monkeypatch.setattr(drafting.ModelDrafter, "cost", lambda self, spans, count: 0.1 * count)  # As for a large model.
    expected, plain_steps = generate(folder, "none")
    pieces, steps = generate(folder, draft if draft == "self" else str(folder))
    assert pieces == expected
    assert steps < most_steps < plain_steps


@pytest.mark.parametrize("size", [190, 260])
def test_a_draft_model_may_pad_its_vocabulary_otherwise(folder, tmp_path, monkeypatch, caplog, size):
    monkeypatch.setattr(drafting.ModelDrafter, "cost", lambda self, spans, count: 0)
    assert generate(folder, str(save(tmp_path, vocab_size=size)))[0] == generate(folder, "none")[0]
    assert "failed" not in caplog.text


def test_by_default_only_a_large_model_of_16_bits_gets_a_copy(folder, monkeypatch):
    def has_drafter(**options):
        return load_runner(ModelSource(folder), replace(ON_CPU, **options)).drafter is not None

    assert not has_drafter()
    monkeypatch.setattr(drafting, "LEAST_PASS_BYTES", 0)
    assert [has_drafter(), has_drafter(quantize="int4"), has_drafter(speculate=False)] == [True, False, False]


def test_a_draft_must_fit_beside_a_full_cache(folder, monkeypatch):
    def drafter(draft, spare_bytes):
        monkeypatch.setattr(drafting, "free_memory", lambda device: ON_CPU.cache_gib * 2**30 + spare_bytes)
        return load_runner(ModelSource(folder), replace(ON_CPU, draft=draft)).drafter

    monkeypatch.setattr(drafting, "LEAST_PASS_BYTES", 0)
    assert drafter("auto", 2**22) and not drafter("auto", 2**18)
    with pytest.raises(StartupError, match="which with the KV cache needs"):
        drafter(str(folder), 2**22)


def test_a_draft_that_cannot_be_had_stops_the_start(folder, tmp_path):
    def refusal(target, **options):
        with pytest.raises(StartupError) as refused:
            load_runner(ModelSource(target), replace(ON_CPU, **options))
        return str(refused.value)

    stranger = save(tmp_path / "stranger", tokenizer=byte_tokenizer(markers=[f"<{n}>" for n in range(50)]))
    hybrid = save(tmp_path / "hybrid", model_type="qwen3_5_text", **DELTA_RULE)
    assert "has another vocabulary" in refusal(folder, draft=str(stranger))
    assert "has recurrent layers" in refusal(folder, draft=str(hybrid))
    assert "recurrent layers can't verify" in refusal(hybrid, draft="self")
    assert "needs the fused CPU path, but dtype is float32" in refusal(folder, draft="self", dtype="float32")
