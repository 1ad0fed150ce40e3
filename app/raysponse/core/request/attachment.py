"""An image, sound, video or text file, as a part of a message or of a tool's result."""

import base64
import re
from functools import cached_property
from typing import Any, Literal, cast
from urllib.parse import unquote_to_bytes

from pydantic import Field, SerializerFunctionWrapHandler, ValidationInfo, model_serializer

from raysponse.core.errors import ApiError
from raysponse.core.job import Kind
from raysponse.core.wire import JsonDict, Wire

KINDS: tuple[Kind, ...] = ("image", "audio", "video")
SPELLINGS: dict[str, str] = {name: kind for kind in KINDS for name in (f"input_{kind}", f"{kind}_url", kind)}
SPELLINGS |= {"input_file": "file", "file": "file"}
REMOTE = re.compile("https?://", re.IGNORECASE)
URL_SAFE = bytes.maketrans(b"-_", b"+/")


class Attachment(Wire):
    type: Literal["input_image", "input_audio", "input_video", "input_file"]
    source: str = Field(repr=False)  # A data URL or base64 or, until it is fetched, a remote URL.
    filename: str | None = None
    format: str | None = None  # Only a label: the bytes decide.
    param: str = Field("input", exclude=True)  # Where the client wrote it.

    @classmethod
    def normalize(cls, data: JsonDict) -> JsonDict:
        kind = SPELLINGS[data["type"]]
        holders = (f"input_{kind}", f"{kind}_url", kind, f"{kind}_data", "url", "data", "source")
        for nested in [data.pop(name) for name in holders if isinstance(data.get(name), dict)]:
            data = {key: value for key, value in nested.items() if value is not None} | data
        if "file_id" in data:
            raise ValueError("file_id is not supported: send the file's bytes")
        if len(sources := [data.pop(name) for name in holders if name in data]) != 1 or not isinstance(sources[0], str):
            raise ValueError(f"It should hold one {kind}, as a data URL or base64 in {_field(kind)}")
        if kind == "file":
            kind = next((one for one in KINDS if sources[0].startswith(f"data:{one}/")), kind)
        return data | {"type": f"input_{kind}", "source": sources[0]}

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

    @cached_property
    def data(self) -> bytes:
        head, _, body = self.source.partition(",") if self.source.startswith("data:") else (";base64", "", self.source)
        if not head.endswith(";base64"):
            return unquote_to_bytes(body)
        try:
            letters = body.encode().translate(URL_SAFE, b" \t\r\n").rstrip(b"=")
            return base64.b64decode(letters + b"=" * (-len(letters) % 4), validate=True)
        except ValueError:
            raise self.refusal("It should be a data URL or base64. File paths are never read") from None

    @property
    def text(self) -> str:
        """A file's contents, or what stands for a medium where only text fits."""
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


def _field(kind: str) -> str:
    return "file_data" if kind == "file" else f"{kind}_url"
