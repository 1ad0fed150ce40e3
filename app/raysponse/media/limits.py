"""What a deployment accepts. Sizes are read from a file's headers and packets before any of it is decoded."""

from dataclasses import dataclass

from raysponse.core.job import Kind
from raysponse.media import decode
from raysponse.media.files import open_image, open_recording, picture_stream

PADDING_PIXELS = 1 << 19


@dataclass(frozen=True)
class MediaLimits:
    max_pixels: int = 50_000_000  # Of an image or a frame.
    max_seconds: float = 600
    max_count: int = 64
    hosts: tuple[str, ...] = ()
    fetch_mib: float = 32  # This and the time are for all of a request's URLs together.
    fetch_s: float = 20


class PastLimit(ValueError):
    """A file is readable, but larger than the deployment accepts."""


def check(kind: Kind, data: bytes, limits: MediaLimits) -> None:
    """Checks that a file decodes and is within the limits. It raises ValueError, with a sentence for the client."""
    if kind == "image":
        with open_image(data) as opened:
            size = opened.size
        _check_pixels(*size, limits)
        decode.image(data)
        return
    # Opening may try a frame. FFmpeg counts its padding too, and reports no size for a frame that it refused.
    with open_recording(data, max_pixels=str(min(limits.max_pixels + PADDING_PIXELS, 2**31 - 1))) as container:
        if kind == "video":
            picture = picture_stream(container).codec_context
            if not picture.width:
                raise ValueError(f"Its frames are unreadable, or have more than {limits.max_pixels} pixels")
            _check_pixels(picture.width, picture.height, limits)
        starts: dict[int, int] = {}
        for packet in container.demux():
            if packet.pts is not None and packet.time_base:
                ticks = packet.pts - starts.setdefault(packet.stream.index, packet.pts)
                _check_seconds(float(ticks * packet.time_base), limits)
    if kind == "video":
        decode.video(data, 2)
    if not _sound_seconds(data, limits) and kind == "audio":
        raise ValueError("It holds no sound")


def has_soundtrack(data: bytes) -> bool:
    with open_recording(data) as container:
        return bool(container.streams.audio)


def _sound_seconds(data: bytes, limits: MediaLimits) -> float:
    """The length of the sound by its samples, which can be many more than its timestamps admit."""
    seconds = 0.0
    with open_recording(data) as container:
        for frame in container.decode(audio=0) if container.streams.audio else ():
            _check_seconds(seconds, limits)
            seconds += frame.samples / frame.sample_rate
    return seconds


def _check_pixels(width: int, height: int, limits: MediaLimits) -> None:
    if width * height > limits.max_pixels:
        raise PastLimit(f"It has {width} by {height} pixels, and the limit is {limits.max_pixels} in all")


def _check_seconds(seconds: float, limits: MediaLimits) -> None:
    if seconds > limits.max_seconds:
        raise PastLimit(f"It is longer than the limit of {limits.max_seconds:g} seconds")
