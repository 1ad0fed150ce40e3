"""An image, sound, video or document, as a part of a message or of a tool's result."""

import base64
import io
import re
import wave
from functools import cached_property
from typing import Annotated, Any, Literal, Self, cast
from urllib.parse import unquote_to_bytes

from pydantic import Field, SerializerFunctionWrapHandler, ValidationInfo, model_serializer

from raysponse.core.errors import ApiError
from raysponse.core.job import Kind
from raysponse.core.wire import JsonDict, Name, Wire, without_nulls

KINDS: tuple[Kind, ...] = ("image", "audio", "video")
SPELLINGS: dict[str, str] = {name: kind for kind in KINDS for name in (f"input_{kind}", f"{kind}_url", kind)}
SPELLINGS |= {"input_file": "file", "file": "file"}
REMOTE = re.compile("https?://", re.IGNORECASE)
UPLOAD_ID = re.compile("file-[0-9a-f]{34}")  # Of a file that was uploaded here, and not to another provider.
URL_SAFE = bytes.maketrans(b"-_", b"+/")


class AudioFormat(Wire):
    type: Name
    sample_rate: Annotated[int, Field(ge=1, le=768_000)] | None = None


class Attachment(Wire):
    type: Literal["input_image", "input_audio", "input_video", "input_file"]
    source: str = Field(repr=False)  # A data URL or base64 or, until it is fetched, a remote URL.
    file_id: Name | None = None  # The source is empty until this file has been loaded.
    filename: Name | None = None
    format: Name | AudioFormat | None = None  # The bytes decide, unless they are raw samples.
    param: str = Field("input", exclude=True)  # Where the client wrote it.

    @classmethod
    def normalize(cls, data: JsonDict) -> JsonDict:
        kind = SPELLINGS[data["type"]]
        fields = _source_fields(kind)
        for name in fields:
            if isinstance(data.get(name), dict):
                nested = without_nulls(data.pop(name))
                data = nested | data
        sources = [data.pop(name) for name in fields if name in data]
        if not sources and UPLOAD_ID.fullmatch(str(data.get("file_id"))):
            sources = [""]
        if len(sources) != 1 or not isinstance(sources[0], str):
            raise ValueError(f"It should hold one {kind}, as a data URL or base64 in {_field(kind)}")
        source = sources[0]
        if kind == "file":
            kind = next((one for one in KINDS if source.startswith(f"data:{one}/")), kind)
        return data | {"type": f"input_{kind}", "source": source}

    @model_serializer(mode="wrap")
    def _write(self, write: SerializerFunctionWrapHandler) -> JsonDict:
        fields: JsonDict = write(self)
        fields[_field(self.kind or "file")] = fields.pop("source")
        return {"detail": "auto"} | fields if self.kind == "image" else fields

    @property
    def kind(self) -> Kind | None:
        """None for a text file."""
        return None if self.type == "input_file" else cast(Kind, self.type.removeprefix("input_"))

    @property
    def is_remote(self) -> bool:
        return bool(REMOTE.match(self.source))

    @property
    def is_upload(self) -> bool:
        return bool(self.file_id and not self.source)

    def with_source(self, source: str) -> Self:
        changed = self.model_copy(update={"source": source})
        vars(changed).pop("data", None)  # A copy keeps the cached bytes.
        return changed

    @cached_property
    def data(self) -> bytes:
        data = self._decoded()
        if isinstance(self.format, AudioFormat) and self.format.type == "audio/pcm" and self.format.sample_rate:
            return _as_wav(data, self.format.sample_rate)
        return data

    def _decoded(self) -> bytes:
        head = ";base64"
        body = self.source
        if body.startswith("data:"):
            head, _, body = body.partition(",")
        if not head.endswith(";base64"):
            return unquote_to_bytes(body)
        try:
            letters = body.encode().translate(URL_SAFE, b" \t\r\n").rstrip(b"=")
            return base64.b64decode(letters + b"=" * (-len(letters) % 4), validate=True)
        except ValueError:
            raise self.refusal("It should be a data URL or base64. File paths are never read") from None

    @property
    def text(self) -> str:
        """The contents of a file that has been admitted, or what stands for a medium where only text fits."""
        if self.kind:
            return f"[{self.kind}]"
        try:
            text = self.data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = None
        if text is None or "\0" in text or text.startswith("%PDF-"):
            raise self.refusal("Only files of UTF-8 text are read")
        return f"[file {self.filename}]\n{text}" if self.filename else text

    def refusal(self, reason: str, code: str = "invalid_value") -> ApiError:
        return ApiError(f"{self.param}: The {self.kind or 'file'} is refused. {reason}.", self.param, code)


def locate(entries: Any, info: ValidationInfo) -> Any:
    """Tells each attachment in a request's items or messages where it stands, for later errors to name."""

    def visit(value: Any, path: str) -> Any:
        if isinstance(value, list):
            return [visit(inner, f"{path}[{index}]") for index, inner in enumerate(value)]
        if not isinstance(value, dict):
            return value
        if str(value.get("type")) in SPELLINGS:
            return value | {"param": path}
        return value | {key: visit(value[key], f"{path}.{key}") for key in ("content", "output") if key in value}

    return visit(entries, str(info.field_name))


def file_id_of(part: JsonDict) -> str | None:
    """The id in a part that names a file at another provider, and doesn't hold its bytes."""
    kind = SPELLINGS.get(str(part.get("type")))
    if not kind:
        return None
    fields = _source_fields(kind)
    places = [part, *(part[name] for name in fields if isinstance(part.get(name), dict))]
    if any(isinstance(place.get(name), str) for place in places for name in fields):
        return None
    id = next((str(place["file_id"]) for place in places if place.get("file_id")), "")
    return id if id and not UPLOAD_ID.fullmatch(id) else None


def _as_wav(samples: bytes, rate: int) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setnchannels(1)
        writer.setsampwidth(2)
        writer.setframerate(rate)
        writer.writeframes(samples)
    return file.getvalue()


def _source_fields(kind: str) -> tuple[str, ...]:
    return (f"input_{kind}", f"{kind}_url", kind, f"{kind}_data", "url", "data", "source")


def _field(kind: str) -> str:
    return "file_data" if kind == "file" else f"{kind}_url"
