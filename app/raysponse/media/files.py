"""Opening a client's bytes, as one of the ordinary formats and no other. Nothing is decoded yet."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING

from PIL import IcnsImagePlugin, IcoImagePlugin, Image, ImageFile, TiffImagePlugin, UnidentifiedImageError

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.video.stream import VideoStream

# Pillow reads these itself. Left out are EPS and WMF, which run a program, IPTC, which opens whatever it wraps, and
# scientific formats. TGA has no signature, so it is tried last.
IMAGE_FORMATS = (
    *("PNG", "JPEG", "WEBP", "GIF", "AVIF", "TIFF", "BMP", "DIB", "JPEG2000", "ICO", "CUR", "ICNS", "PSD", "QOI"),
    *("PPM", "PCX", "DCX", "DDS", "SGI", "SUN", "XBM", "XPM", "MSP", "PIXAR", "PCD", "TGA"),
)
NOT_AN_IMAGE = "It is not a whole image in a format that is read, such as PNG, JPEG, WebP, GIF, AVIF, TIFF or BMP"
MAX_ICON_PIXELS = 2048 * 2048
MAX_SLOW_PIXELS = 2048 * 1024  # Where Pillow's decoder is written in Python.
MAX_SPARE_TILE_PIXELS = 4096 * 4096  # By how much a TIFF's tile may exceed the image.
NOT_A_RECORDING = "It is not a whole WAV, MP3, FLAC, Ogg, AAC, MP4 or WebM file"
# Playlists and concat files name other files. Their formats aren't listed, and no protocol is left to open one with.
FFMPEG_OPTIONS = {"format_whitelist": "wav,mp3,flac,ogg,aac,mov,matroska", "protocol_whitelist": "none"}


@contextmanager
def open_image(data: bytes) -> Iterator[Image.Image]:
    try:
        _check_icon(data)
        opened = Image.open(io.BytesIO(data), formats=_installed_formats())
        _check_cost(opened)
        yield opened
    except Image.DecompressionBombError:
        raise ValueError("It has too many pixels for its format") from None
    except Exception:  # Each of Pillow's plugins fails in its own way.
        raise ValueError(NOT_AN_IMAGE) from None


@cache
def _installed_formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in IMAGE_FORMATS if name in Image.OPEN)


def _check_icon(data: bytes) -> None:
    """An icon wraps other images, whose real sizes Pillow learns only as it decodes them."""
    if data.startswith(b"\0\0\1\0"):
        starts = [IcoImagePlugin.IcoFile(io.BytesIO(data)).entry[0].offset]
    elif data.startswith(b"icns"):
        icon = IcnsImagePlugin.IcnsFile(io.BytesIO(data))
        starts = [icon.dct[code][0] for code, _ in icon.SIZES[icon.bestsize()] if code in icon.dct]
    else:
        return
    for start in starts:
        with suppress(UnidentifiedImageError):  # Raw pixels, of the size that the icon states.
            inner = Image.open(io.BytesIO(data[start:]), formats=("PNG", "DIB", "JPEG2000"))
            if inner.width * inner.height > MAX_ICON_PIXELS:
                raise Image.DecompressionBombError


def _check_cost(opened: ImageFile.ImageFile) -> None:
    """Refuses an image that takes far more time or memory to decode than its pixels suggest."""
    pixels = opened.width * opened.height
    if pixels > MAX_SLOW_PIXELS and any(tile.codec_name in Image.DECODERS for tile in opened.tile):
        raise Image.DecompressionBombError
    if isinstance(opened, TiffImagePlugin.TiffImageFile):
        width = opened.tag_v2.get(TiffImagePlugin.TILEWIDTH, 0)
        height = opened.tag_v2.get(TiffImagePlugin.TILELENGTH, 0)
        if int(width) * int(height) > pixels + MAX_SPARE_TILE_PIXELS:
            raise Image.DecompressionBombError


@contextmanager
def open_recording(data: bytes, **options: str) -> Iterator["InputContainer"]:
    try:
        import av
    except ImportError:
        raise ValueError("Audio and video need PyAV, which this server lacks: install its media extra") from None
    try:
        with av.open(io.BytesIO(data), "r", options=FFMPEG_OPTIONS | options, metadata_errors="ignore") as container:
            yield container
    except (av.FFmpegError, OSError):
        raise ValueError(NOT_A_RECORDING) from None


def picture_stream(container: "InputContainer") -> "VideoStream":
    """A song's cover is not one."""
    for stream in container.streams.video:
        if stream.codec_context and not stream.disposition & type(stream.disposition).attached_pic:
            return stream
    raise ValueError("It has no video stream that can be decoded")
