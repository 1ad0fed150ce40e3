"""A prefix that is reused, from the device or from a tier below it, gives the logits that computing it would."""

import asyncio
import random
from dataclasses import replace

import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from backend.cpu import fused_models
from backend.test_architectures import HYBRID
from backend.tiny_models import needs_kernels, tiny_model
from raysponse.backend.paged.forward import paged_forward
from raysponse.backend.runner import ModelRunner
from raysponse.core.engine_options import EngineOptions
from raysponse.core.job import Job, Sampling
from raysponse.engine.cache.folder import PageFolder
from raysponse.engine.cache.tiers import Tiers
from raysponse.engine.engine import Engine, Stepper
from raysponse.engine.interface import PageKind, Span
from raysponse.engine.scheduler import Scheduler
from raysponse.engine.sequence import Sequence
from raysponse.engine.tier_setup import open_tiers

OPTIONS = EngineOptions(cache_gib=0.01, max_sequences=2, threads=1)
TOKENIZER = Tokenizer(WordLevel({f"t{token}": token for token in range(1000)}, "t0"))
PROMPT = random.Random(0).choices(range(3, 97), k=137)


class Replica:
    """Its cache holds one prompt and little more."""

    def __init__(self, forward, folder):
        block_count = 176 // forward.capacity.block_size
        state_count = min(forward.capacity.state_count, 3)
        forward.capacity = replace(forward.capacity, block_count=block_count, state_count=state_count)
        self.runner = ModelRunner(forward, 1)
        self.tiers = Tiers(self.runner.pages, 1 << 26, PageFolder(folder, 1 << 26, b""))
        self.scheduler = Scheduler(self.runner, 2, speculate=False, tiers=self.tiers)

    def ask(self, prompt, is_stored=False):
        """How much was cached, and the best logprobs of each token that it wrote."""
        job = Job(prompt, 3, Sampling(temperature=0), top_logprobs=20, is_stored=is_stored)
        sequence = Sequence(0, job, TOKENIZER, self.runner.capacity)
        self.scheduler.cache.fetch(sequence.placement, sequence.first_logit_position)
        self.scheduler.add(sequence)
        stepper = Stepper(self.runner, self.scheduler)
        chunks = []
        while self.scheduler.sequences:
            chunks += stepper.step().values()
        self.tiers.wait()
        return chunks[0].cached_tokens, [piece.logprobs.top for chunk in chunks for piece in chunk.pieces]


def assert_reuse_changes_nothing(load, folder):
    """Returns the first token's logprobs."""
    replica = Replica(load(), folder)
    cached, computed = replica.ask(PROMPT)
    on_device = replica.ask(PROMPT)
    for other in range(1, 4):
        replica.ask(PROMPT[other:])
    assert list(folder.glob("*")) == []
    from_host = replica.ask(PROMPT, is_stored=True)
    from_folder = Replica(load(), folder).ask(PROMPT)
    assert (cached, on_device[0] >= 128) == (0, True)
    assert on_device == from_host == from_folder
    for reused, own in zip(on_device[1], computed, strict=True):
        assert dict(reused) == pytest.approx(dict(own), abs=1e-4)
    return dict(on_device[1][0])


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text", "lfm2", "nemotron_h", "granitemoehybrid"])
def test_on_the_paged_path(model_type, tmp_path):
    model = tiny_model(model_type, **HYBRID.get(model_type, {}))
    logprobs = assert_reuse_changes_nothing(lambda: paged_forward(model, OPTIONS), tmp_path)
    with torch.inference_mode():
        own = model(input_ids=torch.tensor([PROMPT]), use_cache=False).logits[0, -1].log_softmax(0)
    assert logprobs == pytest.approx({token: own[token].item() for token in logprobs}, abs=1e-3)


@needs_kernels
@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
def test_on_the_fused_path(name, tmp_path):
    model_type, changes = fused_models.MODELS[name]
    fused_models.random_model(fused_models.configure(model_type, **changes)).save_pretrained(tmp_path / "model")
    assert_reuse_changes_nothing(lambda: fused_models.load(tmp_path / "model", OPTIONS), tmp_path / "pages")


@pytest.mark.parametrize("model_type", ["llama", "lfm2"])
def test_a_folder_serves_only_replicas_that_would_compute_the_same_pages(model_type, tmp_path):
    options = replace(OPTIONS, cache_folder=str(tmp_path))
    model = tiny_model(model_type, **HYBRID.get(model_type, {}))

    async def wakes_with_prefix(weights_id="first"):
        runner = ModelRunner(paged_forward(model, options), 1)
        engine = Engine(runner, TOKENIZER, 2, tiers=await open_tiers(runner, TOKENIZER, options, weights_id))
        messages = [message async for message in engine.generate(Job(PROMPT, 1, is_stored=True))]
        engine.close()
        return messages[-1].cached_tokens > 0

    assert not asyncio.run(wakes_with_prefix())
    assert asyncio.run(wakes_with_prefix())
    assert not asyncio.run(wakes_with_prefix("second"))
    with torch.no_grad():
        model.get_input_embeddings().weight[5] += 1
    assert not asyncio.run(wakes_with_prefix())


def test_replicas_on_one_node_share_its_memory_for_evicted_pages(monkeypatch):
    monkeypatch.setattr("raysponse.engine.tier_setup.free_host_memory", lambda: 32 << 20)
    runner = ModelRunner(paged_forward(tiny_model("llama"), OPTIONS), 1)
    tiers = asyncio.run(open_tiers(runner, TOKENIZER, replace(OPTIONS, device="cuda", host_share=1 / 8), ""))
    assert tiers.host.limit_bytes == 1 << 20


def test_pages_of_an_8_bit_cache_hold_nothing_of_what_the_memory_held_before(monkeypatch):
    model = tiny_model("llama")
    empty = torch.empty
    pages = []
    for stale in 1, 2:
        monkeypatch.setattr(torch, "empty", lambda *shape, stale=stale, **named: empty(*shape, **named).fill_(stale))
        runner = ModelRunner(paged_forward(model, replace(OPTIONS, cache_dtype="int8")), 1)
        runner.run([Span(0, Job(PROMPT[:16], 1), PROMPT[:16], 0, 16, [0])])
        pages += runner.pages[PageKind.BLOCK].read([0])()
    assert pages[0].tobytes() == pages[1].tobytes()
