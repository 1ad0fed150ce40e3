"""Images, audio and video through the engine, against transformers' own processor and forward."""

import asyncio
import io
import logging
import wave
from dataclasses import replace
from functools import cache
from importlib.util import find_spec

import av
import numpy as np
import pytest
import torch
from PIL import Image
from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionTransformer

from backend.media.tiny_media_models import ID, save_media_model, tokenizer
from backend.tiny_models import needs_kernels
from raysponse.backend.load import load_runner
from raysponse.backend.media import encoder, probe
from raysponse.backend.media.processor import Processor
from raysponse.core.engine_options import EngineOptions
from raysponse.core.errors import ApiError
from raysponse.core.job import Job, Medium, Sampling
from raysponse.core.source.model_source import ModelSource
from raysponse.engine.engine import Engine
from raysponse.media import decode

OPTIONS = EngineOptions(device="cpu", dtype="float32", threads=1, cache_gib=0.001, step_tokens=23, video_frames=3)
PLACEHOLDERS = {
    "idefics3": "<image>",
    "gemma3": "<start>",
    "gemma4": "<soft>",
    "mistral3": "<image>",
    "qwen2_audio": "<|AUDIO|>",
}
PLACEHOLDERS |= dict.fromkeys(["qwen2_vl", "qwen3_vl", "qwen3_5"], "<|image_pad|>")
LENGTH = 8


def noise(seed):
    return np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8).repeat(16, 0).repeat(24, 1)


def image(seed):
    Image.fromarray(noise(seed)).save(file := io.BytesIO(), "PNG")
    return "image", file.getvalue()


def sound(seed, seconds=1.0):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes((9000 * np.sin(np.arange(8000 * seconds) * (seed + 1) / 5)).astype(np.int16).tobytes())
    return "audio", file.getvalue()


def video(seed):
    with av.open(file := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=5, width=96, height=48)
        for frame in range(5):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(noise(seed + frame), "rgb24")))
        container.mux(stream.encode())
    return "video", file.getvalue()


class Model:
    """A prompt is a list of words and of media, each a kind and a file."""

    def __init__(self, model_type, folder, text=()):
        self.model_type, self.folder, self.placeholder = model_type, folder, PLACEHOLDERS[model_type]
        self.own, self.processor = save_media_model(model_type, folder, dict(text))

    def job(self, prompt, **settings):
        tokens = [ID[part if isinstance(part, str) else self.placeholder] for part in prompt]
        media = [Medium(*part, at, f"input[{at}]") for at, part in enumerate(prompt) if not isinstance(part, str)]
        return Job(tokens, LENGTH, Sampling(temperature=0), media=tuple(media), top_logprobs=0, **settings)

    @torch.inference_mode()
    def expected(self, prompt, tolerance=1e-3):
        """The prompt's length, and the greedy tokens with their log probabilities."""
        words, given = [], {}
        for part in prompt:
            match part:
                case str():
                    words.append(part)
                case "audio", data:
                    words.append(self.placeholder)
                    given.setdefault("audio", []).append(decode.audio(data, 16000))
                case kind, data:
                    frames = decode.video(data, 3) if kind == "video" else [decode.image(data)]
                    between = "<end><start>" if self.placeholder == "<|image_pad|>" else ""
                    words.append(between.join([self.placeholder] * len(frames)))
                    given.setdefault("images", []).extend(frames)
                    if kind == "video" and self.model_type == "idefics3":
                        given["do_image_splitting"] = False
        inputs = self.processor(text=[" ".join(words)], return_tensors="pt", **given)
        settings = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
        output = self.own.generate(**inputs, max_new_tokens=LENGTH, **settings)
        best = torch.cat(output.logits).log_softmax(-1).max(-1)
        length = inputs["input_ids"].shape[1]
        return length, best.indices.tolist(), pytest.approx(best.values.tolist(), abs=tolerance)

    def serve(self, *rounds, blocks=None, options=OPTIONS):
        """Each round's jobs run together. Returns their chunks, and the engine's load at the end."""
        runner = load_runner(ModelSource(self.folder), options)
        if blocks:
            runner.capacity = replace(runner.capacity, block_count=blocks)

        async def run():
            engine = Engine(runner, tokenizer(), 8)

            async def chunks(job):
                return [chunk async for chunk in engine.generate(job)]

            try:
                return [one for jobs in rounds for one in await asyncio.gather(*map(chunks, jobs))], engine.stats
            finally:
                engine.close()

        return asyncio.run(run())


def reply(chunks):
    pieces = [piece for chunk in chunks[1:] for piece in chunk.pieces]
    return chunks[0].prompt_tokens, [piece.token for piece in pieces], [piece.logprobs.own for piece in pieces]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return cache(lambda model_type: Model(model_type, tmp_path_factory.mktemp(model_type)))


@pytest.mark.parametrize("model_type", sorted(PLACEHOLDERS.keys() - {"gemma4", "mistral3"}))
def test_media_beside_text_get_the_model_s_own_reply(models, model_type):
    model = models(model_type)
    one, other, third = map(sound, range(3)) if model_type == "qwen2_audio" else (image(0), image(1), video(2))
    prompts = [
        ["t5", one, "t6", "t7"],
        ["t5", other, "t6", "t7"],
        ["t8", "t9", "t10"],
        ["t5", one, "t11", other, "t12"],
        ["t13", third, "t14"],
    ]
    expected = [model.expected(prompt) for prompt in prompts]
    length, tokens, _ = expected[0]

    served, _ = model.serve(map(model.job, prompts), [model.job(prompts[0], resumed=tuple(tokens[:3]))])

    assert [reply(chunks) for chunks in served[:-1]] == expected
    assert reply(served[-1])[:2] == (length, tokens[3:])


needs_torchvision = pytest.mark.skipif(not find_spec("torchvision"), reason="Its processor needs torchvision.")
WIDE_HEADS = {"head_dim": 32}
MROPE = {"rope_type": "default", "rope_theta": 100, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}


@needs_kernels
@pytest.mark.parametrize(
    ("model_type", "text", "path", "is_batched"),
    [
        ("idefics3", WIDE_HEADS, "fused CPU", True),
        ("idefics3", WIDE_HEADS | {"model_type": "granite", "embedding_multiplier": 3.0}, "fused CPU", True),
        ("idefics3", {}, "paged", True),
        pytest.param("mistral3", {}, "fused CPU", True, marks=needs_torchvision),
        ("gemma3", WIDE_HEADS, "fused CPU", False),
        ("gemma4", {"hidden_size_per_layer_input": 32}, "fused CPU", False),
        ("gemma4", {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}, "fused CPU", False),
        (
            "qwen3_5",
            WIDE_HEADS | {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "rope_parameters": MROPE},
            "fused CPU",
            False,
        ),
    ],
)
def test_media_beside_the_kernels_get_the_model_s_own_reply(model_type, text, path, is_batched, tmp_path, caplog):
    model = Model(model_type, tmp_path, text)
    prompts = [["t5", image(0), "t6", "t7"], ["t8", "t9", "t10"], ["t5", image(0), "t11", image(1), "t12"]]
    expected = [model.expected(prompt, tolerance=0.01) for prompt in prompts]

    with caplog.at_level(logging.INFO, "raysponse"):
        served, _ = model.serve(
            map(model.job, prompts), [model.job(prompts[0])], options=replace(OPTIONS, dtype="auto", cache_gib=0.01)
        )

    assert f"runs on the {path} path" in caplog.text and "float32 weights" in caplog.text
    assert [reply(chunks) for chunks in served] == [*expected, expected[0]]
    assert bool(served[-1][-1].cached_tokens) == is_batched


@needs_kernels
@pytest.mark.parametrize("model_type", ["idefics3", "qwen3_vl"])
def test_towers_and_the_cache_round_to_bfloat16_where_the_processor_has_it(model_type, tmp_path, monkeypatch, caplog):
    model = Model(model_type, tmp_path)
    model.own.bfloat16().save_pretrained(tmp_path)
    model.own.float()
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    prompt = ["t5", image(0), "t6"]
    length, tokens, logprobs = model.expected(prompt, tolerance=0.05)

    with caplog.at_level(logging.INFO, "raysponse"):
        [chunks], _ = model.serve([model.job(prompt)], options=replace(OPTIONS, dtype="auto"))

    assert "the paged path (cpu, linear layers in" in caplog.text
    assert reply(chunks) == (length, tokens, logprobs)


@pytest.mark.parametrize(("model_type", "blocks"), [("idefics3", 9), ("gemma3", 4)])
def test_a_preempted_sequence_keeps_its_image(models, model_type, blocks):
    model, words = models(model_type), ["t6"] * (4 if model_type == "idefics3" else 12)
    prompts = [[f"t{5 + seed}", image(seed), *words] for seed in range(2)]
    jobs = [replace(model.job(prompt), max_tokens=60) for prompt in prompts]

    roomy, _ = model.serve(jobs)
    tight, load = model.serve(jobs, blocks=blocks + 2)

    assert load.preemptions
    assert [reply(chunks)[:2] for chunks in tight] == [reply(chunks)[:2] for chunks in roomy]


def count_calls(monkeypatch, owner, name):
    calls, own = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **named: calls.append(1) or own(*args, **named))
    return calls


@pytest.mark.parametrize("encoded_bytes", [encoder.ENCODED_BYTES, 1])
def test_an_image_is_processed_and_encoded_once_for_each_tenant(models, monkeypatch, encoded_bytes):
    model = models("idefics3")
    monkeypatch.setattr(
        encoder, "ENCODED_BYTES", encoded_bytes
    )  # With no room, the prefix cache alone spares the work.
    first, second, other = (["t5", image(seed), *["t6"] * 16, word] for seed, word in [(0, "t7"), (0, "t8"), (1, "t8")])
    expected = [model.expected(prompt) for prompt in (first, second, other, second)]
    processed = count_calls(monkeypatch, Processor, "process")
    encoded = count_calls(monkeypatch, Idefics3VisionTransformer, "forward")
    model.serve()
    at_load = len(encoded)

    served, _ = model.serve(*([model.job(one)] for one in (first, second, other)), [model.job(second, tenant="b")])

    assert [reply(chunks) for chunks in served] == expected
    assert [chunks[-1].cached_tokens for chunks in served] == [0, (expected[0][0] - 1) // 16 * 16, 0, 0]
    assert (len(processed), len(encoded) - 2 * at_load) == (3, 3)


def test_a_model_that_runs_unbatched_encodes_an_image_once(models, monkeypatch):
    model = models("qwen3_vl")
    prompts = [["t5", image(seed), word] for seed, word in [(0, "t7"), (0, "t8"), (1, "t8")]]
    expected = [model.expected(prompt) for prompt in prompts]
    encoded = count_calls(monkeypatch, type(model.own.model.visual), "forward")
    model.serve()
    at_load = len(encoded)

    served, _ = model.serve(*([model.job(prompt)] for prompt in prompts))

    assert [reply(chunks) for chunks in served] == expected
    assert len(encoded) - 2 * at_load == 2


def test_a_placeholder_that_stands_for_no_medium_is_a_plain_token(models):
    model = models("idefics3")
    job = model.job(["t5", image(0), "t6"])
    written = (ID["<image>"],) * 3

    (resumed, prompted), _ = model.serve(
        [replace(job, resumed=written)], [replace(job, prompt=[*job.prompt, *written])]
    )

    assert reply(resumed)[1] == reply(prompted)[1][: LENGTH - 3]


@pytest.mark.parametrize(
    ("model_type", "media", "message"),
    [
        ("idefics3", [("image", b"hello")], "can't take this image"),
        ("idefics3", [sound(0)], "takes no audio input"),
        ("idefics3", [image(0)] * 5, "leaves no room"),
        ("qwen2_audio", [image(0)], "takes no image input"),
        ("qwen2_audio", [sound(0, 2.5)], "hears 2 seconds at most"),
        ("qwen2_audio", [sound(0, 0)], "can't take this audio"),
    ],
)
def test_a_refusal_names_the_part(models, model_type, media, message):
    model = models(model_type)
    with pytest.raises(ApiError, match=message) as refusal:
        model.serve([model.job(["t5", *media, "t6"])])
    assert (refusal.value.status, refusal.value.param) == (400, f"input[{len(media)}]")


def test_a_model_that_fails_the_trial_is_refused_media(models, monkeypatch):
    model = models("gemma3")
    monkeypatch.setattr(probe, "_same", lambda one, other: True)  # So that its two-way attention goes unnoticed.
    with pytest.raises(ApiError, match="takes no image input"):
        model.serve([model.job(["t5", image(0), "t6"])])
