import struct

import numpy as np
import pytest
from PIL import Image

from raysponse.media import decode
from support.media_files import film, saved, square, tone

EPS = b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n%%EndComments\n%%EOF\n"


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        *((square("red", format=format), (255, 0, 0)) for format in ("PNG", "JPEG", "WEBP", "GIF")),
        (saved(Image.new("RGBA", (8, 8), (0, 0, 255, 128))), (127, 127, 255)),
        (saved(Image.new("P", (8, 8)), "GIF", transparency=0), (255, 255, 255)),
        (saved(Image.new("I;16", (8, 8), 0x8000)), (128, 128, 128)),
        (saved(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG"), (0, 255, 255)),
        (saved(Image.new("L", (8, 8)), "GIF", save_all=True, append_images=[Image.new("L", (8, 8), 99)]), (0, 0, 0)),
    ],
    ids=["png", "jpeg", "webp", "gif", "alpha", "palette", "16-bit", "cmyk", "animation"],
)
def test_an_image_keeps_its_colour(data, colour):
    assert decode.image(data).getpixel((4, 4)) == pytest.approx(colour, abs=3)


@pytest.mark.parametrize("format", ["AVIF", "TIFF", "BMP", "DIB", "ICO", "JPEG2000", "PPM", "PCX", "QOI", "TGA", "DDS"])
def test_other_still_formats(format):
    assert decode.image(saved(Image.new("RGB", (16, 16), "red"), format)).getpixel((4, 4)) == pytest.approx(
        (255, 0, 0), abs=3
    )


@pytest.mark.parametrize(("mode", "grey"), [("F", 0.5), ("I", 128), ("I", 0x8080), ("I;16B", 0x8080)])
def test_deep_grey_is_scaled(mode, grey):
    assert decode.image(saved(Image.new(mode, (8, 8), grey), "TIFF")).getpixel((4, 4)) == (128, 128, 128)


def test_what_costs_more_than_its_header_says_is_refused():
    large = saved(Image.new("1", (3000, 3000)))
    icon = struct.pack("<3H4B2H2I", 0, 1, 1, 16, 16, 0, 0, 1, 32, len(large), 22) + large
    decoded_in_python = b"qoif" + struct.pack(">2I2B", 3000, 3000, 3, 0)
    for data in (icon, decoded_in_python):
        with pytest.raises(ValueError, match="too many pixels"):
            decode.image(data)


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert decode.image(saved(Image.new("RGB", (16, 8)), "JPEG", exif=exif)).size == (8, 16)


@pytest.mark.parametrize(
    "kind", [("wav", "pcm_s16le", 8000), ("mp3", "mp3", 44100), ("flac", "flac", 22050), ("ogg", "libopus", 48000)]
)
def test_sound_keeps_its_pitch_length_and_level(kind):
    samples = decode.audio(tone(*kind), 16000)
    pitch = np.abs(np.fft.rfft(samples)).argmax() * 16000 / len(samples)
    assert samples.dtype == np.float32
    assert (pitch, len(samples), samples.std()) == pytest.approx((440, 8000, 0.354), rel=0.08)


@pytest.mark.parametrize("kind", [("mp4", "mpeg4", "aac"), ("mp4", "h264", "aac"), ("webm", "libvpx", "libopus")])
def test_a_video_is_sampled_evenly_and_has_its_soundtrack(kind):
    frames = decode.video(data := film(*kind), 5)
    assert [frame.getpixel((9, 9))[0] for frame in frames] == pytest.approx([0, 50, 100, 150, 200], abs=4)
    assert len(decode.audio(data, 8000)) == pytest.approx(16800, rel=0.05)


def test_a_short_silent_video():
    assert (len(decode.video(film(frames=2), 8)), len(decode.audio(film(), 8000))) == (2, 0)


def test_other_bytes_and_playlists_do_not_decode(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.mp4").write_bytes(film(sound="aac"))
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:2,\n{tmp_path}/a.mp4\n#EXT-X-ENDLIST\n".encode()
    for data in (b"", b"hello", square()[:50], EPS, b"ffconcat version 1.0\nfile a.mp4\n", playlist):
        for read in (decode.image, lambda data: decode.audio(data, 8000), lambda data: decode.video(data, 2)):
            with pytest.raises(ValueError, match="not a whole"):
                read(data)
