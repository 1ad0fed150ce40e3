"""Guesses, carried tokens, graphs and fused layers on the paged path. A plain call stands in for a capture."""

import asyncio
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from backend.gpu_stand_ins import STAND_INS, tiled_attention
from backend.tiny_models import VOCABULARY, own_logits, tiny_model
from raysponse.backend.paged.forward import paged_forward
from raysponse.backend.paged.graphs.replay import Graphing
from raysponse.backend.runner import ModelRunner
from raysponse.core.engine_options import EngineOptions
from raysponse.core.job import Chunk, Job, Sampling
from raysponse.engine.engine import Engine
from raysponse.engine.interface import Span

OPTIONS = EngineOptions(cache_gib=0.001, max_sequences=8)
JOB = Job([], 1)
ALL_FUSED = {"gated MLPs": 2, "joined projections": 4, "layers' residual sums": 2, "norms": 5, "rotary embeddings": 2}


@pytest.fixture
def model():
    with torch.inference_mode():
        yield tiny_model("llama")


def assert_follows(logits, model, sequences):
    torch.testing.assert_close(logits, torch.stack([own_logits(model, each) for each in sequences]), atol=2e-4, rtol=0)


def test_each_guess_gets_logits(model):
    spans = [
        Span(0, JOB, [5, 6, 7, 8], 0, 4, [0], draft_count=2),
        Span(1, JOB, [9, 10, 11], 0, 2, [1]),
        Span(2, JOB, [12, 13], 0, 2, [2]),
    ]
    assert_follows(paged_forward(model, OPTIONS).logits(spans), model, [[5, 6], [5, 6, 7], [5, 6, 7, 8], [12, 13]])


def test_carried_tokens_replace_their_placeholders(model):
    spans = [Span(0, JOB, [5, 6], 0, 2, [0]), Span(1, JOB, [-1], 0, 1, [1]), Span(2, JOB, [-1], 0, 1, [2])]
    logits = paged_forward(model, OPTIONS).logits(spans, ([2, 1], torch.tensor([20, 30])))
    assert_follows(logits, model, [[5, 6], [30], [20]])


def test_decodes_replay_the_smallest_graph_that_holds_them(model):
    replayed = []

    def capture(work):
        return lambda: (replayed.append(work.args[0].rows), work())

    forward = paged_forward(model, OPTIONS, replace(STAND_INS, graphing=Graphing(capture, tiled_attention, ())))
    replayed.clear()
    long = list(range(3, 18))
    short = [40, 41]
    tables = ([0, 3], [forward.capacity.block_count - 1])
    forward.logits([Span(0, JOB, long, 0, 15, tables[0]), Span(1, JOB, short, 0, 2, tables[1])])

    # Guesses that cross into a new block, beside a carried token, and padded from five rows to eight.
    spans = [
        Span(0, JOB, [*long, 7, 8, 9, 10], 15, 19, tables[0], draft_count=3),
        Span(1, JOB, [*short, -1], 2, 3, tables[1]),
    ]
    first = forward.logits(spans, ([1], torch.tensor([50])))
    second = forward.logits([Span(1, JOB, [*short, 50, 51], 3, 4, tables[1])])
    crowd = forward.logits([Span(key, JOB, [key], 0, 1, [key]) for key in range(4, 21)])

    assert replayed == [8, 1]
    assert_follows(first, model, [*([*long, *range(7, end)] for end in range(8, 12)), [*short, 50]])
    assert_follows(second, model, [[*short, 50, 51]])
    assert_follows(crowd, model, [[key] for key in range(4, 21)])


def test_an_engine_that_runs_ahead_on_graphs_writes_the_model_s_own_tokens(model):
    forward = paged_forward(model, OPTIONS, STAND_INS)
    forward.capacity = replace(forward.capacity, overlaps_steps=True, step_tokens=16)
    tokenizer = Tokenizer(WordLevel({f"t{token}": token for token in range(VOCABULARY)}, "t0"))
    jobs = [Job(prompt, 20, Sampling(temperature=0)) for prompt in ([5], [6, 7, 8] * 4, list(range(10, 50)))]

    async def write_all():
        engine = Engine(ModelRunner(forward, 1), tokenizer, OPTIONS.max_sequences)

        async def write(job):
            chunks = [message async for message in engine.generate(job) if isinstance(message, Chunk)]
            return [piece.token for chunk in chunks for piece in chunk.pieces]

        try:
            return await asyncio.gather(*map(write, jobs))
        finally:
            engine.close()

    expected = [[] for _ in jobs]
    for job, output in zip(jobs, expected, strict=True):
        while len(output) < job.max_tokens:
            output.append(int(own_logits(model, job.prompt + output).argmax()))
    assert asyncio.run(write_all()) == expected


@pytest.mark.parametrize(
    ("model_type", "settings"), [("llama", {}), ("lfm2", {"layer_types": ["conv", "full_attention"]})]
)
def test_the_model_stays_its_own_even_during_a_step(model_type, settings):
    model = tiny_model(model_type, **settings)
    expected = own_logits(model, [5, 6, 7])
    forward = paged_forward(model, OPTIONS, STAND_INS)
    during = []

    def run_the_original(module, inputs):
        hook.remove()
        during.append(own_logits(model, [5, 6, 7]))

    hook = model.model.layers[1].register_forward_pre_hook(run_the_original)
    logits = forward.logits([Span(0, JOB, [8, 9], 0, 2, [0])])
    assert torch.equal(torch.stack(during), expected[None])
    assert_follows(logits, model, [[8, 9]])


def refuse(work):
    raise RuntimeError("called a synchronizing CUDA operation")


def freeze(work):
    work()
    return lambda: None


@pytest.mark.parametrize(("capture", "reason"), [(refuse, "synchronizing"), (freeze, "off the eager step")])
def test_a_model_that_cannot_be_replayed_decodes_eagerly_and_says_why(model, capture, reason, caplog):
    forward = paged_forward(model, OPTIONS, replace(STAND_INS, graphing=Graphing(capture, tiled_attention, ())))
    assert "decodes without CUDA graphs" in caplog.text and reason in caplog.text
    assert_follows(forward.logits([Span(0, JOB, [5], 0, 1, [0])]), model, [[5]])


@pytest.mark.parametrize(
    ("model_type", "settings", "fused"),
    [
        ("llama", {}, ALL_FUSED),
        ("granite", {"residual_multiplier": 0.3}, ALL_FUSED),
        # GELU, norms before the sums, and weights less one.
        ("gemma3_text", {"head_dim": 8}, {"joined projections": 4, "norms": 13, "rotary embeddings": 2}),
        ("cohere", {}, {"gated MLPs": 2, "joined projections": 4}),  # LayerNorm, and an interleaved rotation.
        ("gpt2", {}, {}),
    ],
)
def test_only_layers_that_compute_the_same_are_fused(model_type, settings, fused):
    forward = paged_forward(tiny_model(model_type, **settings), OPTIONS, replace(STAND_INS, graphing=None))
    assert forward.fused_layers == fused


def test_joined_projections_hold_their_weights_once_and_take_one_product(model, monkeypatch):
    forward = paged_forward(model, OPTIONS, replace(STAND_INS, graphing=None))
    attention = model.model.layers[0].self_attn
    weights = [attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight]
    assert len({weight.untyped_storage().data_ptr() for weight in weights}) == 1

    linear = Mock(wraps=torch.nn.functional.linear)
    monkeypatch.setattr(torch.nn.functional, "linear", linear)
    forward.logits([Span(0, JOB, [5], 0, 1, [0])])
    widths = [len(call.args[1]) for call in linear.call_args_list]
    assert widths == [32 + 16 + 16, 32, 48 + 48, 32] * 2 + [VOCABULARY]


def test_a_fusion_that_only_the_trial_catches_is_dropped(model, caplog):
    def swiglu(gate, up):
        return STAND_INS.fused.swiglu(gate, up) * (gate.shape[1] == 3)  # Right on the probe's three tokens alone.

    forward = paged_forward(model, OPTIONS, replace(STAND_INS, fused=STAND_INS.fused._replace(swiglu=swiglu)))
    assert "layers run unfused" in caplog.text
    assert_follows(forward.logits([Span(0, JOB, [5], 0, 1, [0])]), model, [[5]])
