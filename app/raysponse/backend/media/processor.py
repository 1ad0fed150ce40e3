"""The model's own processor, given media and their placeholders and never a client's text."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from transformers.models.auto.processing_auto import processor_class_from_name

from raysponse.core.errors import ApiError
from raysponse.core.job import Kind, Medium
from raysponse.core.logs import log_failure
from raysponse.media import decode

Inputs = dict[str, Any]  # Keyword arguments of the model's forward.


@dataclass(frozen=True, slots=True)
class Processed:
    """One image, frame or sound, ready for the model."""

    tokens: list[int]
    inputs: Inputs


class Processor:
    """Turns a medium's file into tokens and tensors."""

    def __init__(self, folder: Path, config: transformers.PreTrainedConfig, video_frames: int) -> None:
        self._own = _load(folder, config)
        self._video_frames = video_frames
        self._lock = threading.Lock()  # Its tokenizer takes one caller at a time.
        self._audio: Any = getattr(self._own, "audio_processor", None) or getattr(self._own, "feature_extractor", None)
        image_processor = getattr(self._own, "image_processor", None)
        self.kinds: list[Kind] = []
        if image_processor:
            self.kinds += ["image", "video"]
        if self._audio:
            self.kinds.append("audio")
        # Tiles would make a video longer than the context.
        self._frame_options = {"do_image_splitting": False} if hasattr(image_processor, "do_image_splitting") else {}
        # Where the chat template brackets each image, it has written one pair for the whole video.
        brackets = [getattr(config, f"vision_{side}_token_id", None) for side in ("end", "start")]
        self._between_frames = Processed([token for token in brackets if token is not None], {})

    @property
    def sampling_rate(self) -> int:
        return int(self._audio.sampling_rate)

    def process(self, medium: Medium) -> list[Processed]:
        """One part, or for a video its frames and the tokens between them."""
        try:
            if medium.kind == "image":
                return [self._run("images", decode.image(medium.data))]
            if medium.kind == "audio":
                return [self._process_audio(decode.audio(medium.data, self.sampling_rate))]
            pictures = decode.video(medium.data, self._video_frames)
            frames = [self._run("images", picture, **self._frame_options) for picture in pictures]
        except ValueError as error:
            raise ApiError(f"The model can't take this {medium.kind}: {error}", medium.param) from error
        except Exception as error:
            log_failure("A processor failed", error)
            raise ApiError(f"The model can't take this {medium.kind}.", medium.param) from error
        parts = [part for frame in frames for part in (self._between_frames, frame)][1:]
        return [part for part in parts if part.tokens]

    def sample(self, kind: Kind) -> Processed:
        """A small medium, for the trial at load."""
        if kind == "audio":
            return self._process_audio(torch.arange(self.sampling_rate // 2).mul(0.2).sin().numpy())
        return self._run("images", Image.radial_gradient("L").resize((64, 64)).convert("RGB"), **self._frame_options)

    def _process_audio(self, samples: Any) -> Processed:
        part = self._run("audio", samples, sampling_rate=self.sampling_rate)
        window = getattr(self._audio, "n_samples", len(samples))
        if len(samples) > window:  # Some processors cut a sound to one window, and say nothing.
            doubled = self._run("audio", samples[:window].repeat(2), sampling_rate=self.sampling_rate)
            if doubled.tokens == self._run("audio", samples[:window], sampling_rate=self.sampling_rate).tokens:
                raise ValueError(f"it hears {window / self.sampling_rate:g} seconds at most.")
        return part

    def _run(self, argument: str, content: Any, **options: Any) -> Processed:
        placeholder = str(self._own.audio_token if argument == "audio" else self._own.image_token)
        options[argument] = [content]
        with self._lock:
            inputs = dict(self._own(text=[placeholder], add_special_tokens=False, return_tensors="pt", **options))
        inputs.pop("attention_mask", None)
        tokens = inputs.pop("input_ids")[0].tolist()
        if not tokens:
            raise ValueError("it is too short.")
        return Processed(tokens, inputs)


def on_device(inputs: Inputs, model: transformers.PreTrainedModel) -> Inputs:
    return dict(transformers.BatchFeature(inputs).to(device=model.device, dtype=model.dtype))


def joined(parts: Sequence[tuple[int, Processed]], length: int) -> Inputs:
    """The inputs for a prompt of this length, from its parts, each with the position where it starts."""
    inputs: Inputs = {}
    for name in {name for _, part in parts for name in part.inputs}:
        given = [(start, part.inputs[name]) for start, part in parts if name in part.inputs]
        if name.endswith("token_type_ids"):
            inputs[name] = given[0][1].new_zeros(1, length)
            for start, types in given:
                inputs[name][:, start : start + types.shape[1]] = types
        else:
            inputs[name] = torch.cat([tensor for _, tensor in given])
    return inputs


def without_video_processor(own: Any) -> Any:
    """A subclass of a processor that needs no video processor, since those need torchvision. Videos go in as frames."""
    kept = [name for name in own.get_attributes() if name != "video_processor"]
    members = {"get_attributes": classmethod(lambda _: kept), "__module__": own.__module__}
    return type(own.__name__, (own, _IgnoresVideoProcessor), members)


class _IgnoresVideoProcessor(transformers.ProcessorMixin):
    """Goes between a processor and its base class. Gemma 4's requires a video processor, and hands it on by name."""

    def __init__(self, *arguments: Any, video_processor: object = None, **named: Any) -> None:
        super().__init__(*arguments, **named)

    @classmethod
    def from_dict(cls, processor_dict: dict[str, Any], **named: Any) -> Any:
        return super().from_dict(processor_dict | {"video_processor": None}, **named)


def _load(folder: Path, config: transformers.PreTrainedConfig) -> Any:
    stated = transformers.ProcessorMixin.get_processor_dict(folder)[0].get("processor_class")
    own: Any = (stated and processor_class_from_name(stated)) or transformers.PROCESSOR_MAPPING[type(config)]
    return without_video_processor(own).from_pretrained(folder, trust_remote_code=False)
