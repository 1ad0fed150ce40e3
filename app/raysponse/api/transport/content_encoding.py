"""Decoders for compressed request bodies. Each stops just past the limit, however much the body would expand to."""

import zlib
from collections.abc import Callable

import zstandard

from raysponse.core.errors import ApiError

Decoder = Callable[[bytes, int], bytes]  # From the body and a limit on the result's length.

MAX_GZIP_MEMBERS = 64
CHUNK_BYTES = 1 << 20


def decoder_for(header: str) -> Decoder | None:
    """The decoder for a Content-Encoding header, or None for a plain body."""
    names = [name.strip().lower() for name in header.split(",")]
    encoding = ", ".join(name for name in names if name not in ("", "identity"))
    if not encoding:
        return None
    if encoding not in DECODERS:
        message = f"The Content-Encoding {encoding[:64]!r} is not read. Use gzip, deflate or zstd."
        raise ApiError(message, code="unsupported_content_encoding", status=415)

    def decode(body: bytes, limit: int) -> bytes:
        try:
            return DECODERS[encoding](body, limit)
        except (zlib.error, zstandard.ZstdError):
            message = f"The body is not valid {encoding}, which its Content-Encoding says it is."
            raise ApiError(message, code="invalid_content_encoding") from None

    return decode


def _inflate(body: bytes, limit: int, window_bits: int) -> bytes:
    text = b""
    for _ in range(MAX_GZIP_MEMBERS):
        inflater = zlib.decompressobj(window_bits)
        text += inflater.decompress(body, limit + 1 - len(text))
        body = inflater.unused_data
        if len(text) > limit or (inflater.eof and not body):
            return text
        if not inflater.eof:
            break
    raise zlib.error


def _gzip(body: bytes, limit: int) -> bytes:
    return _inflate(body, limit, zlib.MAX_WBITS | 16)


def _deflate(body: bytes, limit: int) -> bytes:
    """The standard asks for zlib's wrapper, and some clients leave it out."""
    try:
        return _inflate(body, limit, zlib.MAX_WBITS)
    except zlib.error:
        return _inflate(body, limit, -zlib.MAX_WBITS)


def _zstd(body: bytes, limit: int) -> bytes:
    text = bytearray()
    with zstandard.ZstdDecompressor().stream_reader(body, read_across_frames=True) as reader:
        while len(text) <= limit:
            chunk = reader.read(CHUNK_BYTES)
            if not chunk:
                break
            text += chunk
    return bytes(text)


DECODERS: dict[str, Decoder] = {"gzip": _gzip, "x-gzip": _gzip, "deflate": _deflate, "zstd": _zstd}
