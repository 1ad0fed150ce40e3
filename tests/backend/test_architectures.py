"""Every architecture gives transformers' own logits, on the path that the docs name."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from backend.gpu_stand_ins import STAND_INS
from backend.tiny_models import VOCABULARY, drive, own_logits, tiny_model
from raysponse.backend.load import load_forward
from raysponse.backend.model.forward import Unsupported
from raysponse.backend.model.trial import TOLERANCE, Trial
from raysponse.backend.paged.forward import TORCH_KERNELS, PagedForward, paged_forward
from raysponse.backend.paged.probe import probe
from raysponse.backend.runner import ModelRunner
from raysponse.backend.safe import safe_forward
from raysponse.core.engine_options import EngineOptions
from raysponse.core.errors import StartupError
from raysponse.core.job import Job, Sampling
from raysponse.core.source.model_source import ModelSource
from raysponse.engine.interface import Capacity, PageKind, Span
from raysponse.engine.scheduler import Scheduler
from raysponse.engine.sequence import Sequence

OPTIONS = EngineOptions(device="cpu", dtype="float32", threads=1, cache_gib=0.01)
SMALL_CACHE = EngineOptions(cache_gib=2**-15)
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12, "head_dim": 8}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
DELTA_NET = (
    {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"], "head_dim": 32}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 6}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
)
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_n_groups": 2, "mamba_d_state": 6, "mamba_chunk_size": 16}
GRANITE_H = MAMBA | {"layer_types": ["linear_attention", "full_attention"], "shared_intermediate_size": 48}

PAGED = {
    "llama": {},
    "smollm3": {"no_rope_layer_interval": 2},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": EXPERTS | {"num_experts": 4},
    "qwen2_moe": EXPERTS
    | MIXED
    | {"num_experts": 4, "shared_expert_intermediate_size": 16, "use_sliding_window": True},
    "mistral": {"sliding_window": 12},
    "mixtral": {},
    "gemma3_text": MIXED,
    "gpt2": {},
    "diffllama": {},  # Each layer attends twice.
    "phi": {},
    "phi3": {},
    "granite": {"attention_multiplier": 0.2},
    "gemma2": MIXED | {"attn_logit_softcapping": 0.1},
    "gpt_oss": MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2},
}
LATENT = {
    "deepseek_v3": EXPERTS
    | {"num_key_value_heads": 4, "kv_lora_rank": 10, "q_lora_rank": 8, "first_k_dense_replace": 1}
    | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6}
    | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1},
}
HYBRID = {
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "qwen3_next": DELTA_NET | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_bias": True},
    "granitemoehybrid": GRANITE_H | {"num_local_experts": 4, "time_step_limit": (0.5, 1.5)},
    "nemotron_h": EXPERTS
    | {"hybrid_override_pattern": "M-*ME", "num_hidden_layers": 5, "head_dim": 8, "n_routed_experts": 4}
    | {"mamba_num_heads": 4, "mamba_head_dim": 10, "n_groups": 2, "ssm_state_size": 6, "chunk_size": 16}
    | {"moe_shared_expert_intermediate_size": 16},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64},
    "zamba2": {"layers_block_type": ["hybrid", "linear_attention", "hybrid"], "num_hidden_layers": 3}
    | {"num_key_value_heads": 4, "mamba_d_state": 6, "chunk_size": 16, "adapter_rank": 4, "use_mem_rope": True},
}
SAFE = {
    "llama4_text": (
        "chunked_attention",
        {"attention_chunk_size": 16, "head_dim": 8, "intermediate_size_mlp": 32, "no_rope_layer_interval": 2},
    ),
    "jamba": ("", {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 4}),
    "mamba": ("", {"state_size": 4}),
    "bloom": ("AttentionInterface", {}),
    "openai-gpt": ("AttentionInterface", {}),  # It has no cache at all.
}


def load(model, folder, options=OPTIONS):
    model.save_pretrained(folder)
    forward, path, *_ = load_forward(ModelSource(folder), options)
    return forward, path.partition("; not on the fused")[0]


def assert_gives_own_logits(forward, model, **schedule):
    results = list(drive(forward, **schedule))
    expected = torch.stack([own_logits(model, tokens) for tokens, _ in results])
    assert len(results) > 25
    torch.testing.assert_close(torch.stack([logits for _, logits in results]), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("model_type", PAGED | LATENT | HYBRID)
def test_known_layers_are_paged(model_type, tmp_path):
    model = tiny_model(model_type, **(PAGED | LATENT | HYBRID)[model_type])
    forward, path = load(model, tmp_path)
    assert (path, forward.capacity.shares_blocks) == ("the paged path (cpu, float32)", True)
    assert_gives_own_logits(forward, model)


@pytest.mark.parametrize("model_type", ["gpt_oss", "gemma2", "deepseek_v3", "qwen3_5_text", "nemotron_h"])
def test_long_chunks_keep_the_logits(model_type):
    model = tiny_model(model_type, **(PAGED | LATENT | HYBRID)[model_type])
    assert_gives_own_logits(paged_forward(model, OPTIONS), model, prompt_lengths=(1, 2, 150, 150), chunk=70)


@pytest.mark.parametrize("model_type", ["gpt_oss", "deepseek_v3", "qwen3_5_text", "lfm2", "granitemoehybrid"])
def test_bfloat16_passes_the_trial(model_type):
    model = tiny_model(model_type, **(PAGED | LATENT | HYBRID)[model_type]).bfloat16()
    assert Trial(model).disagreement(paged_forward(model, OPTIONS), TOLERANCE[model.dtype]) is None


def longrope_model(short, long):
    rope = {"rope_type": "longrope", "short_factor": [short] * 4, "long_factor": [long] * 4}
    return tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=96)


@pytest.mark.parametrize(("context_tokens", "factor"), [(None, 3.0), (97, 3.0), (96, 1.5)])
def test_longrope_takes_the_factors_of_the_served_context_at_every_position(context_tokens, factor, tmp_path):
    forward, path = load(longrope_model(1.5, 3.0), tmp_path, replace(OPTIONS, context_tokens=context_tokens))
    assert path == "the paged path (cpu, float32)"
    assert_gives_own_logits(forward, longrope_model(factor, factor))


def test_the_cache_holds_latents_and_not_their_heads():
    capacity = paged_forward(tiny_model("deepseek_v3", **LATENT["deepseek_v3"]), SMALL_CACHE).capacity
    assert capacity.block_count == 2**15 // (16 * 2 * 2 * (10 + 4) * 4)


def test_an_8_bit_cache_takes_the_paged_path_or_stops_the_start(tmp_path):
    options = replace(OPTIONS, dtype="auto", cache_dtype="int8")
    forward, path = load(tiny_model("llama"), tmp_path / "paged", options)
    assert path.startswith("the paged path")
    assert [each.dtype for each in forward.storage()[PageKind.BLOCK]] == [torch.int8] * 2
    with pytest.raises(StartupError, match="cache_dtype is int8, which needs the paged path, but it doesn't leave"):
        load(tiny_model("bloom"), tmp_path / "safe", options)


def test_granite_s_hybrid_is_paged_without_experts_too():
    model = tiny_model("granitemoehybrid", **GRANITE_H, num_local_experts=0)
    assert_gives_own_logits(paged_forward(model, OPTIONS), model, prompt_lengths=(1, 2, 130, 130), chunk=65)


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "bamba"])
def test_a_hybrid_s_step_reads_no_value_back_from_the_device(model_type):
    model = tiny_model(model_type, **HYBRID[model_type])
    layout = probe(model)
    forward = PagedForward(model.to("meta"), layout, TORCH_KERNELS, OPTIONS)  # It has no values to read.
    spans = [Span(key, Job([5], 2), [5, 6], 1, 2, [key]) for key in range(3)]
    assert forward.logits(spans).shape == (3, VOCABULARY)


def test_states_are_paid_for_from_the_cache():
    capacity = paged_forward(tiny_model("qwen3_5_text", **DELTA_NET), SMALL_CACHE).capacity
    state_bytes = 2 * (3 * 56 + 4 * 8 * 6) * 4
    block_bytes = 16 * 2 * 2 * 32 * 4
    blocks = (2**15 - 5 * state_bytes) // block_bytes
    assert capacity == Capacity(16, blocks, 512, 16 * blocks, state_count=5)


def test_more_sequences_than_states_write_the_model_s_own_tokens():
    model = tiny_model("qwen3_5_text", **DELTA_NET)
    forward = paged_forward(model, EngineOptions(cache_gib=0.01, step_tokens=8))
    forward.capacity = replace(forward.capacity, state_count=2)
    runner = ModelRunner(forward, 1)
    tokenizer = Tokenizer(WordLevel({f"t{token}": token for token in range(VOCABULARY)}, "t0"))
    scheduler = Scheduler(runner, max_sequences=8)
    prompts = [(list(range(3, 23)), "a"), ([30, 31], "a"), (list(range(3, 24)), "b"), ([40], "a")]
    jobs = [Job(prompt, 6, Sampling(temperature=0), tenant=tenant) for prompt, tenant in prompts]
    written = [[] for _ in jobs]
    expected = [[] for _ in jobs]
    for step in range(60):
        if step in (0, 4):  # The second tenant passes a sequence that holds a state.
            for key in (0, 1) if step == 0 else (2, 3):
                scheduler.add(Sequence(key, jobs[key], tokenizer, runner.capacity))
        if spans := scheduler.plan():
            for key, chunk in scheduler.commit(spans, runner.run(spans)).items():
                written[key] += [piece.token for piece in chunk.pieces]
    for job, output in zip(jobs, expected, strict=True):
        while len(output) < job.max_tokens:
            output.append(int(own_logits(model, job.prompt + output).argmax()))
    assert (written, scheduler.stats.preemptions) == (expected, 1)


@pytest.mark.parametrize("model_type", [*PAGED, *LATENT, "qwen3_5_moe_text", "lfm2", "nemotron_h", "zamba2"])
def test_padded_decodes_and_fused_layers_keep_the_logits(model_type, caplog):
    model = tiny_model(model_type, **(PAGED | LATENT | HYBRID)[model_type])
    forward = paged_forward(model, EngineOptions(cache_gib=0.01, max_sequences=8), STAND_INS)
    assert forward.graphs.sizes == [1, 2, 4, 8] and not forward.graphs.failures and "unfused" not in caplog.text
    assert_gives_own_logits(forward, model)


@pytest.mark.parametrize("model_type", SAFE)
def test_anything_else_takes_the_safe_path_and_says_why(model_type, tmp_path):
    reason, settings = SAFE[model_type]
    model = tiny_model(model_type, **settings)
    forward, path = load(model, tmp_path)
    assert path.startswith("the safe path") and reason in path and not forward.capacity.shares_blocks
    assert ("recomputed for every token" in path) == (model_type == "openai-gpt")
    assert_gives_own_logits(forward, model)


@pytest.mark.parametrize(
    ("model_type", "settings", "make_forward"),
    [
        ("llama", {}, paged_forward),
        ("llama", {}, partial(paged_forward, kernels=STAND_INS)),
        ("qwen3_5_text", DELTA_NET, paged_forward),
        ("bloom", {}, safe_forward),
        ("mamba", {"state_size": 4}, safe_forward),
        ("openai-gpt", {}, safe_forward),
    ],
)
def test_a_prompt_s_chunks_get_as_many_logits_as_they_ask_for(model_type, settings, make_forward):
    model = tiny_model(model_type, **settings)
    forward = make_forward(model, replace(OPTIONS, max_sequences=8))
    tokens = list(range(3, 23))
    chunks = [(0, 4, 0), (4, 9, 2), (9, 10, 1), (10, 15, 5), (15, 20, 4)]
    spans = [Span(0, Job(tokens, 1), tokens, start, end, [0, 1], scored=scored) for start, end, scored in chunks]
    with torch.inference_mode():
        actual = torch.cat([forward.logits([span]) for span in spans])
        expected = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, 7:]
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


def test_the_trial_catches_tokens_that_mix_outside_attention():
    model = tiny_model("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output.cumsum(1))
    with pytest.raises(Unsupported, match="off the model's own"):
        paged_forward(model, OPTIONS)


def test_state_that_the_cache_does_not_hold_is_recomputed():
    model = tiny_model("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output.cumsum(1))
    assert_gives_own_logits(safe_forward(model, OPTIONS), model)
