"""Reads a batch's input file, and finds what is wrong with its lines. A line's body is checked when it is answered."""

import codecs
from collections.abc import Callable, Iterable
from typing import Any

from pydantic_core import to_json

from raysponse.core.errors import ApiError
from raysponse.core.wire import MAX_NAME_CHARACTERS, JsonDict
from raysponse.store.batches import Line

MAX_LINES = 50_000
MAX_PROBLEMS = 100
MARK_BYTES = 2  # Of UTF-16's byte order mark.
SHAPE = 'Each line should be one JSON object, like {"custom_id": ..., "method": "POST", "url": ..., "body": {...}}.'


class _AsUtf8:
    """Passes a file's blocks on, and converts those of UTF-16, which Windows PowerShell saves by default."""

    def __init__(self) -> None:
        self._start = b""
        self._utf16 = codecs.getincrementaldecoder("utf-16")("surrogatepass")

    def convert(self, block: bytes) -> bytes:
        if len(self._start) < MARK_BYTES:
            block = self._start + block
            self._start = block[:MARK_BYTES]
        if len(self._start) < MARK_BYTES:
            return b""
        if self._start in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            return self._utf16.decode(block).encode(errors="surrogatepass")  # Its line is then refused.
        return block


class InputReader:
    """Is fed a file's blocks in order. Lines may end in any way, and blank ones are passed over."""

    def __init__(self, endpoint: str, parse: Callable[[bytes], Any]) -> None:
        self.problems: list[JsonDict] = []
        self.has_given_up = False
        self._endpoint = endpoint
        self._parse = parse
        self._numbers: dict[str, int] = {}  # By custom_id.
        self._models: set[str | None] = set()
        self._number = 0
        self._as_utf8 = _AsUtf8()
        self._pending: list[bytes] = []  # The start of a line.

    @property
    def total(self) -> int:
        return len(self._numbers)

    @property
    def model(self) -> str | None:
        """The one that every line names."""
        return next(iter(self._models)) if len(self._models) == 1 else None

    def feed(self, block: bytes) -> list[Line]:
        """The lines that this block completes."""
        block = self._as_utf8.convert(block)
        end = max(block.rfind(b"\n"), block.rfind(b"\r", 0, -1)) + 1  # A last \r may be half of a line's end.
        if not end:
            self._pending.append(block)
            return []
        whole = b"".join([*self._pending, block[:end]])
        self._pending = [block[end:]]
        return self._read_all(whole.splitlines())

    def finish(self) -> list[Line]:
        lines = self._read_all(b"".join(self._pending).splitlines())
        if not (self.total or self.problems):
            self.problems.append(problem("empty_file", f"The file has no requests. {SHAPE}"))
        return lines

    def _read_all(self, texts: Iterable[bytes]) -> list[Line]:
        lines = []
        for text in texts:
            self._number += 1
            text = text.removeprefix(codecs.BOM_UTF8).strip()  # Files that were joined have a mark each.
            if self.has_given_up or not text:
                continue
            try:
                lines.append(self._read(text))
            except ApiError as error:
                self.problems.append(problem(error.code, error.message, error.param, self._number))
                self.has_given_up |= len(self.problems) == MAX_PROBLEMS
        return lines

    def _read(self, text: bytes) -> Line:
        if self.total == MAX_LINES:
            self.has_given_up = True
            raise ApiError(f"A batch may have {MAX_LINES} requests.", code="too_many_requests")
        request = self._object(text)
        custom_id = request.get("custom_id")
        if not (isinstance(custom_id, str) and 0 < len(custom_id) <= MAX_NAME_CHARACTERS):
            raise _invalid("custom_id", f"It should be a string of 1 to {MAX_NAME_CHARACTERS} characters.")
        first_number = self._numbers.setdefault(custom_id, self._number)
        if first_number != self._number:
            raise _invalid("custom_id", f"Line {first_number} has the same one.", "duplicate_custom_id")
        if str(request.get("method") or "POST").upper() != "POST":
            raise _invalid("method", "It should be POST.", "invalid_method")
        if request.get("url") and canonical_endpoint(str(request["url"])) != self._endpoint:
            raise _invalid("url", f"It should be the batch's endpoint, {self._endpoint}.", "mismatched_url")
        body = request.get("body")
        if not isinstance(body, dict):
            raise _invalid("body", f"It should be an object. {SHAPE}")
        model = body.get("model")
        self._models.add(model[:MAX_NAME_CHARACTERS] if isinstance(model, str) else None)
        return Line(self._number, custom_id, to_json(body))

    def _object(self, text: bytes) -> JsonDict:
        try:
            text.decode()
        except UnicodeDecodeError:
            self.has_given_up = True
            raise ApiError("The line is not UTF-8. Save the file as UTF-8.", code="invalid_json_line") from None
        try:
            request = self._parse(text)
        except ApiError as error:
            if error.code != "invalid_json":
                raise
            raise ApiError(f"{error.message} {SHAPE}", code="invalid_json_line") from None
        if not isinstance(request, dict):
            raise ApiError(SHAPE, code="invalid_json_line")
        return request


def canonical_endpoint(url: str) -> str:
    """Files that were written for Azure leave out the /v1."""
    return "/v1/" + url.strip("/").removeprefix("v1/")


def problem(code: str | None, message: str, param: str | None = None, line: int | None = None) -> JsonDict:
    return {"code": code, "message": message, "param": param, "line": line}


def _invalid(param: str, reason: str, code: str = "invalid_value") -> ApiError:
    return ApiError(f"{param}: {reason}", param, code)
