"""Turns runs of text into items: one open at a time, with no whitespace at its edges."""

from collections.abc import Iterable
from io import StringIO
from typing import Literal

from raysponse.core.deltas import Append, Close, Delta, Open


class DeltaWriter:
    def __init__(self) -> None:
        self._kind: str | None = None
        self._begun = False
        self._space = StringIO()  # Layout, unless more of the item follows.
        self._parts: list[str] = []  # These leave as one Append.
        self._deltas: list[Delta] = []

    @property
    def in_call(self) -> bool:
        return self._kind == "call"

    def deliver(self, found: Iterable[Delta | str], *, cut: bool) -> None:
        """Takes the parts of calls, and the text between them."""
        for part in found:
            if isinstance(part, str):
                self.write("message", part)
            elif isinstance(part, Append):
                self.append(part.text)
            elif isinstance(part, Open):
                self.open(part)
            else:  # Arguments that the model itself left unclosed are malformed, not incomplete.
                self.close(complete=part.complete or not cut)

    def write(self, kind: Literal["reasoning", "message"], text: str) -> None:
        if self._kind != kind:
            if not text.strip():
                return
            self.open(Open(kind))
        self.append(text)

    def open(self, delta: Open) -> None:
        self.close()
        self._deltas.append(delta)
        self._kind, self._begun = delta.kind, False

    def append(self, text: str) -> None:
        if not self._begun:
            text = text.lstrip()
        if body := text.rstrip():
            self._keep_space()
            self._parts.append(body)
            self._begun = True
        self._space.write(text[len(body) :])

    def close(self, *, complete: bool = True) -> None:
        if self._kind is None:
            return
        if self.in_call and not complete:
            self._keep_space()  # It may be inside a string.
        self._flush()
        self._deltas.append(Close(complete))
        self._kind, self._space = None, StringIO()

    def take(self) -> list[Delta]:
        self._flush()
        deltas, self._deltas = self._deltas, []
        return deltas

    def _keep_space(self) -> None:
        if self._space.tell():
            self._parts.append(self._space.getvalue())
            self._space = StringIO()

    def _flush(self) -> None:
        if self._parts:
            self._deltas.append(Append("".join(self._parts)))
            self._parts = []
