"""Finds out at load which media a model takes, and on which path we give its own logits for them."""

import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from raysponse.backend.media.encoder import ModelMedia
from raysponse.backend.media.processor import Processed, Processor, joined, on_device
from raysponse.backend.media.unbatched import UnbatchedMediaForward
from raysponse.backend.model.forward import Forward
from raysponse.core.engine_options import EngineOptions
from raysponse.core.job import Job, Kind, Medium
from raysponse.core.logs import logger
from raysponse.engine.interface import PlacedMedium, Span

# The trial's tokens of text around the medium, and its steps after the prompt.
_BEFORE = 2
_AFTER = 2
_DECODES = 2

# Wraps a path so that media's embeddings join its batch.
Batching = Callable[[Any, transformers.PreTrainedModel, ModelMedia], Forward]


@torch.inference_mode()
def with_media(
    text: Forward,
    model: transformers.PreTrainedModel,
    folder: Path,
    options: EngineOptions,
    tolerance: float,
    batched: Batching,
) -> Forward:
    """`text` with the kinds of media that pass a trial. Any other is refused, and the log says why."""
    try:
        processor = Processor(folder, model.config, options.video_frames)
    except Exception as error:
        logger.warning(f"This model is refused all media: its processor doesn't load ({error!r}).")
        return text
    media = ModelMedia(model, processor)
    samples: dict[Kind, tuple[Processed, torch.Tensor | None]] = {}
    for kind in processor.kinds:
        if kind != "video":
            try:
                part = processor.sample(kind)
                samples[kind] = (part, _plain_rows(media, part))
            except Exception as error:
                logger.warning(f"This model is refused {kind} input: a trial failed with {error!r}.")
    media.is_batched = all(rows is not None for _, rows in samples.values())
    forward = batched(text, model, media) if media.is_batched else UnbatchedMediaForward(text, model, media)
    for kind, (part, rows) in samples.items():
        reason = _disagreement(forward, model, part, rows if media.is_batched else [part], tolerance)
        if reason:
            logger.warning(f"This model is refused {kind} input: {reason}.")
        else:
            media.kinds += [kind, "video"] if kind == "image" else [kind]
    if not media.kinds:
        return text
    path = "in the batch" if media.is_batched else "one sequence at a time, since they change positions or attention"
    logger.info(f"This model takes {', '.join(media.kinds)} input, {path}.")
    return forward


def _plain_rows(media: ModelMedia, part: Processed) -> torch.Tensor | None:
    """Its embeddings, if they are all that the decoder learns of it. Unlike logits, this can't hide in rounding."""
    given = media.decoder_inputs(part)
    for_text = media.decoder_inputs(Processed([0] * len(part.tokens), {}))
    embeds = given.pop("inputs_embeds", None)
    is_plain = embeds is not None and all(_same(value, for_text.get(name)) for name, value in given.items())
    return embeds[0] if is_plain else None


def _same(one: object, other: object) -> bool:
    if isinstance(one, torch.Tensor):
        return isinstance(other, torch.Tensor) and torch.equal(one, other)
    if isinstance(one, dict):
        return isinstance(other, dict) and all(_same(value, other.get(name)) for name, value in one.items())
    return one is other or (isinstance(one, int | float | str) and one == other)


def _disagreement(
    forward: Forward, model: transformers.PreTrainedModel, part: Processed, encoded: object, tolerance: float
) -> str | None:
    """How a trial differs from the model's own logits, if it does. It writes to the first blocks."""
    vocabulary = range(model.config.get_text_config(decoder=True).vocab_size // 2)  # Placeholders come late.
    words = random.Random(0).choices([token for token in vocabulary if token not in part.tokens], k=6)
    tokens = [*words[:_BEFORE], *part.tokens, *words[-_AFTER - _DECODES :]]
    length = len(tokens) - _DECODES
    placed = PlacedMedium(Medium("image", b"", _BEFORE), _BEFORE, _BEFORE + len(part.tokens), True, encoded)
    job = Job(tokens[:length], _DECODES)
    blocks = range(min(len(tokens), forward.capacity.block_count))
    chunk = min((placed.start + placed.end) // 2, forward.capacity.step_tokens)
    ends = [*range(chunk, length, chunk), *range(length, len(tokens) + 1)]
    try:
        inputs = on_device({"input_ids": torch.tensor([tokens]), **joined([(_BEFORE, part)], len(tokens))}, model)
        expected = model(**inputs, use_cache=False).logits[0, length - 1 :].float()
        spans = [
            Span(0, job, tokens[: max(end, length)], start, end, list(blocks), media=[placed])
            for start, end in zip([0, *ends], ends, strict=False)
        ]
        actual = torch.cat([forward.logits([span]) for span in spans])
        error = ((actual - expected).std(-1) / expected.std(-1)).median().item()
    except Exception as failure:
        return f"a trial failed with {failure!r}"
    finally:
        forward.release(0)
    return None if error <= tolerance else f"a trial's logits were {error:.1%} off the model's own"
