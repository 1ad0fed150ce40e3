"""Which steps replay graphs, and the block tables that stay on the device. A plain call stands in for a capture."""

import random
from dataclasses import replace

import pytest
import torch

from backend.gpu_stand_ins import STAND_INS
from backend.tiny_models import drive, own_logits, tiny_model
from raysponse.backend.paged.attention import TorchAttention
from raysponse.backend.paged.batch import FlatBatch
from raysponse.backend.paged.forward import paged_forward
from raysponse.backend.paged.graphs.tables import BlockTables
from raysponse.core.engine_options import EngineOptions
from raysponse.core.job import Job
from raysponse.engine.interface import Span

OPTIONS = EngineOptions(cache_gib=0.001, max_sequences=8)
JOB = Job([], 1)


def recording(replayed, fails=lambda shape: False):
    def capture(work):
        [shape] = work.args
        if fails(shape):
            raise RuntimeError("called a synchronizing CUDA operation")
        return lambda: (replayed.append(str(shape)), work())

    return replace(STAND_INS, graphing=STAND_INS.graphing._replace(capture=capture))


def error_of(forward, model, **schedule):
    results = list(drive(forward, **schedule))
    expected = torch.stack([own_logits(model, tokens) for tokens, _ in results])
    return (torch.stack([logits for _, logits in results]) - expected).norm() / expected.norm()


def test_chunks_of_prompts_replay_a_graph_until_none_holds_them():
    model = tiny_model("llama")
    replayed = []
    forward = paged_forward(model, OPTIONS, recording(replayed))
    replayed.clear()
    assert error_of(forward, model, prompt_lengths=(1, 70, 160), chunk=70, steps=6) < 1e-5
    # The first and the fifth step have 141 and 76 rows, and the fifth begins two sequences again.
    assert replayed == ["128 mixed rows", "32 mixed rows", "4 rows", "128 mixed rows", "32 mixed rows"]


def test_the_sizes_that_can_be_captured_are_kept(caplog):
    model = tiny_model("llama")
    forward = paged_forward(model, OPTIONS, recording([], fails=lambda shape: shape.rows in (4, 128)))
    assert (forward.graphs.sizes, forward.graphs.mixed_sizes) == ([1, 2, 8], [32])
    assert "Some of this model's steps run without CUDA graphs: a capture for 4 rows failed" in caplog.text
    assert error_of(forward, model) < 1e-5


def test_only_the_graph_that_replays_wrongly_is_dropped(caplog):
    def capture(work):
        return (lambda: None) if work.args[0].rows in (2, 32) else work

    kernels = replace(STAND_INS, graphing=STAND_INS.graphing._replace(capture=capture))
    graphs = paged_forward(tiny_model("llama"), OPTIONS, kernels).graphs
    assert (graphs.sizes, graphs.mixed_sizes) == ([1, 4, 8], [128])
    assert "a replay for 2 rows was" in caplog.text


def test_tables_follow_cached_prefixes_eager_steps_rejected_drafts_and_crowds():
    rng = random.Random(0)
    tables = BlockTables(pool_count=1, count=3, context_tokens=4096, device=torch.device("cpu"))
    computed = dict.fromkeys(range(5), 0)
    blocks = {key: [] for key in computed}
    for _ in range(400):
        spans = []
        for key in rng.sample(sorted(computed), rng.randint(1, 3)):
            if rng.random() < 0.05:
                tables.release(key)
                computed[key] = rng.randrange(4) * 16
                blocks[key] = []
            end = computed[key] + rng.choice([1, 1, 5, 40])
            blocks[key] += [rng.randrange(10**6) for _ in range(-(-end // 16) - len(blocks[key]))]
            spans.append(Span(key, JOB, range(end), computed[key], end, list(blocks[key])))
            computed[key] = rng.randint(computed[key] + 1, end)
            del blocks[key][-(-computed[key] // 16) :]
        if rng.random() < 0.7:  # A replay.
            for span, start in zip(spans, tables.prepare(FlatBatch(spans)), strict=True):
                first = span.start // 16
                table = tables.entries[0, start : start + len(span.blocks)]
                table[first:] = torch.tensor(span.blocks[first:])
                assert table.tolist() == span.blocks


def test_a_flat_batch_lays_spans_end_to_end():
    spans = [
        Span(0, JOB, range(100, 118), 14, 18, [7, 2], draft_count=1),
        Span(1, JOB, [5, 6, 7], 0, 2, [3]),
        Span(2, JOB, [8, 9], 1, 2, [4]),
    ]
    batch = FlatBatch(spans)
    assert [each.tolist() for each in (batch.tokens, batch.positions, *batch.slots, batch.logit_rows)] == [
        [114, 115, 116, 117, 5, 6, 9],
        [14, 15, 16, 17, 0, 1, 1],
        [126, 127, 32, 33, 48, 49, 65],
        [2, 3, 6],
    ]


def out_of_shared_memory(spans, device):
    raise RuntimeError("out of resource: shared memory")


def wrong_in_long_chunks(spans, device):
    attend = TorchAttention(spans, device)
    return lambda layer, query, *cache: attend(layer, query, *cache) * (1 if len(query) < 100 else 0.9)


@pytest.mark.parametrize(
    ("second", "has_graphs"), [(out_of_shared_memory, False), (lambda *step: TorchAttention(*step), True)]
)
def test_an_attention_that_fails_gives_way_to_another_that_batches(second, has_graphs, caplog):
    model = tiny_model("llama")
    forward = paged_forward(model, OPTIONS, replace(STAND_INS, attention=wrong_in_long_chunks, second_attention=second))
    assert "was 10.0% off torch's" in caplog.text and ("shared memory" in caplog.text) != has_graphs
    assert bool(forward.graphs) == has_graphs
    assert error_of(forward, model, chunk=70, steps=3) < 1e-5


def test_an_8_bit_cache_holds_more_and_stays_close():
    model = tiny_model("llama", head_dim=64)
    wide = paged_forward(model, OPTIONS)
    narrow = paged_forward(model, replace(OPTIONS, cache_dtype="int8"), STAND_INS)
    assert narrow.capacity.block_count == int(0.001 * 2**30) // (16 * 2 * 2 * (2 * 64 + 16))
    assert narrow.capacity.block_count > 3 * wide.capacity.block_count
    assert not narrow.graphs.failures
    assert 1e-4 < error_of(narrow, model) < 0.02
