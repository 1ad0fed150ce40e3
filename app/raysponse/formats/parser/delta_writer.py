"""Writes runs of text as items, and decides which whitespace is only layout."""

import re
from collections.abc import Iterable
from io import StringIO
from typing import Literal

from raysponse.core.deltas import Append, Close, Delta, Open

# What a reply's grammar allows between a marker and the answer.
_GRAMMAR_GAP = re.compile(r"\A[ \n]{1,2}")


class DeltaWriter:
    """Collects deltas, with one item open at a time.

    Whitespace at an item's edges is dropped, except the indentation of its first line. With `verbatim`, a grammar
    decides the answer, so a message keeps every character.
    """

    def __init__(self, *, verbatim: bool) -> None:
        self._verbatim = verbatim
        self._kind: str | None = None
        self._has_text = False
        self._has_called = False
        self._after_marker = False
        self._space = StringIO()  # Held until more text shows that it is not at the item's edge.
        self._parts: list[str] = []  # These leave as one Append.
        self._deltas: list[Delta] = []

    @property
    def in_call(self) -> bool:
        return self._kind == "call"

    def deliver(self, found: Iterable[Delta | str], *, cut: bool) -> None:
        """Writes the parts of calls, and the text between them."""
        for part in found:
            if isinstance(part, str):
                self.write("message", part)
            elif isinstance(part, Append):
                self.append(part.text)
            elif isinstance(part, Open):
                self.open(part)
            else:
                # Arguments that the model itself left unclosed are malformed, not incomplete.
                self.close(complete=part.complete or not cut)

    def write(self, kind: Literal["reasoning", "message"], text: str) -> None:
        """Adds text to an item of this kind, which opens at its first character that is not whitespace."""
        if self._kind == kind:
            self.append(text)
            return
        body = text.lstrip()
        self._space.write(text.removesuffix(body))
        if not body:
            return
        leading = self._verbatim_space() if self._verbatim and kind == "message" else self._indentation()
        self.open(Open(kind))
        self._parts.append(leading)
        self.append(body)

    def open(self, delta: Open) -> None:
        self.close()
        self._deltas.append(delta)
        self._kind = delta.kind
        self._has_text = False
        self._has_called |= self.in_call

    def append(self, text: str) -> None:
        if not self._has_text:
            text = text.lstrip()
        body = text if self._verbatim and self._kind == "message" else text.rstrip()
        if body:
            self._keep_space()
            self._parts.append(body)
            self._has_text = True
        self._space.write(text[len(body) :])

    def close(self, *, complete: bool = True) -> None:
        """Closes the open item, if any, and drops the whitespace that is held."""
        if self.in_call and not complete:
            self._keep_space()  # It may be inside a string.
        if self._kind is not None:
            self._flush()
            self._deltas.append(Close(complete))
        self._kind = None
        self._space = StringIO()
        self._after_marker = False

    def begin_answer(self) -> None:
        """Notes a marker after which the answer comes."""
        self.close()
        self._after_marker = True

    def finish(self, *, complete: bool) -> None:
        """Ends the output. A grammar's answer counts even if it is all whitespace."""
        if self._verbatim and self._kind is None and not self._has_called:
            answer = self._verbatim_space()
            if answer:
                self.open(Open("message"))
                self._parts.append(answer)
        self.close(complete=complete)

    def take(self) -> list[Delta]:
        """The deltas since the last call."""
        self._flush()
        deltas = self._deltas
        self._deltas = []
        return deltas

    def _indentation(self) -> str:
        last_line = re.split(r"[^ \t]", self._space.getvalue())[-1]
        return "" if last_line == " " else last_line

    def _verbatim_space(self) -> str:
        space = self._space.getvalue()
        return _GRAMMAR_GAP.sub("", space) if self._after_marker else space

    def _keep_space(self) -> None:
        if self._space.tell():
            self._parts.append(self._space.getvalue())
            self._space = StringIO()

    def _flush(self) -> None:
        if self._parts:
            self._deltas.append(Append("".join(self._parts)))
            self._parts = []
