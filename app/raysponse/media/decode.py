"""Files to pixels and samples. Each function raises ValueError for bytes that don't decode."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from raysponse.media.files import NOT_A_RECORDING, open_image, open_recording, picture_stream

if TYPE_CHECKING:
    from av import VideoFrame
    from av.container import InputContainer


def image(data: bytes) -> Image.Image:
    """RGB, upright, and over white. Of an animation, the first frame."""
    with open_image(data) as opened:
        picture = ImageOps.exif_transpose(opened)
        if picture.mode.startswith(("I", "F")):
            picture = _as_eight_bits(picture)
        if picture.has_transparency_data:
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        return picture.convert("RGB")


def _as_eight_bits(picture: Image.Image) -> Image.Image:
    """Deep grey, which Pillow would clip. Only 16 bits have a known white, so otherwise the brightest pixel tells."""
    if picture.mode.startswith("I;16"):
        return Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    grey = np.nan_to_num(np.array(picture, np.float32), copy=False, posinf=0, neginf=0)
    brightest = float(grey.max())
    white = next((level for level in (1, 255, 65535) if brightest <= level), brightest)
    grey *= 255 / white
    return Image.fromarray(grey.clip(0, 255, out=grey).round().astype(np.uint8))


def audio(data: bytes, rate: int) -> NDArray[np.float32]:
    """The mean of the channels, from -1 to 1. It is empty for a video without a soundtrack."""
    with open_recording(data) as container:
        from av import AudioResampler

        if not container.streams.audio:
            return np.zeros(0, np.float32)
        resampler = AudioResampler("flt", rate=rate)
        frames = [part for frame in container.decode(audio=0) for part in resampler.resample(frame)]
        frames += resampler.resample(None)
        means = [frame.to_ndarray().reshape(frame.samples, -1).mean(axis=1) for frame in frames]
    return np.nan_to_num(np.concatenate([np.zeros(0, np.float32), *means], dtype=np.float32))


def video(data: bytes, frames: int) -> list[Image.Image]:
    """At most so many frames, evenly spaced from the first to the last."""
    with open_recording(data) as container:  # Packets say more than a header: a browser's recording states no length.
        stream = picture_stream(container)
        packets = (one for one in container.demux(stream) if not one.is_discard)
        index = sorted((one.pts, one.is_keyframe) for one in packets if one.pts is not None)
    if not index:
        raise ValueError(NOT_A_RECORDING)
    places = np.linspace(0, len(index) - 1, min(frames, len(index))).round().astype(int)
    wanted = [index[place][0] for place in places]
    keys = [pts for pts, is_key in index if is_key]
    with open_recording(data) as container:
        found = _frames_at(container, wanted, keys)
        pictures = {pts: frame.to_image().rotate(frame.rotation, expand=True) for pts, frame in found}
    if not pictures:
        raise ValueError(NOT_A_RECORDING)
    return list(pictures.values())


def _frames_at(container: "InputContainer", wanted: list[int], keys: list[int]) -> Iterator[tuple[int, "VideoFrame"]]:
    """The frames at the wanted times. It seeks wherever a key frame lets it skip some decoding."""
    stream = picture_stream(container)
    codec = stream.codec_context
    # Only the opening size has been checked, and a stream may change it. FFmpeg counts its padding too.
    codec.options = {"max_pixels": str((codec.width + 256) * (codec.height + 256))}
    decoded = container.decode(stream)
    reached = wanted[0]
    for pts in wanted:
        if any(reached < key <= pts for key in keys):
            container.seek(pts, stream=stream)
            decoded = container.decode(stream)
        frame = next((one for one in decoded if one.pts is not None and one.pts >= pts), None)
        if frame:
            reached = frame.pts or 0
            yield reached, frame
