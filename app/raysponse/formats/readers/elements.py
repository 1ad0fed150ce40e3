"""Reads arguments written as nested elements, each named by its key: <stops><item>Brest</item></stops>."""

from dataclasses import dataclass, field
from io import StringIO
from typing import Literal

from raysponse.core.deltas import Append, Close, Delta
from raysponse.formats.readers.lexer import Lexeme
from raysponse.formats.readers.raw_value import RawValue
from raysponse.formats.readers.reader import LONGEST_WORD, Reader
from raysponse.formats.spelling.json_text import dump
from raysponse.formats.spelling.notations import Elements
from raysponse.formats.spelling.syntax import CallSyntax
from raysponse.formats.spelling.value_types import UNTYPED, TypeNode

_EMPTY_VALUES = {"array": "[]", "object": "{}", "null": "null"}


@dataclass
class _Element:
    """An open element. Its first content decides what it is: a container of other elements, or a raw value."""

    key: str
    node: TypeNode
    container: Literal["object", "array"] | None = None
    value: RawValue | None = None
    space: StringIO = field(default_factory=StringIO)  # Before its first content.


class ElementArguments(Reader):
    """Reads one call's elements. Every tag begins with a marker, so a plain `<` in a value is data."""

    def __init__(self, syntax: CallSyntax, notation: Elements, graph: tuple[TypeNode, ...]) -> None:
        self._call_close = syntax.call.close
        self._notation = notation
        self._graph = graph
        self._open = [_Element("", graph[0] if graph else UNTYPED)]  # The first stands for the call itself.
        self._tag: str | None = None
        self._is_malformed = False

    def read(self, lexeme: Lexeme, out: list[Delta]) -> str | None:
        text = lexeme.text
        if lexeme.kind == "marker" and text.startswith(self._notation.tag_open):
            if self._tag is not None:
                self._give_up(out)
            if text != self._notation.tag_open and not self._is_own_tag(text):
                self._finish(out, closed=text == self._call_close)
                return text
            if not self._is_malformed:
                self._tag = ""
                text = text.removeprefix(self._notation.tag_open)
        elif lexeme.kind == "stub" and self._notation.tag_open.startswith(text[: len(self._notation.tag_open)]):
            return None

        if self._tag is not None:
            text = self._read_tag(self._tag + text, out)
        if self._is_malformed:
            out.append(Append(text))
        elif text:
            self._read_text(text, out)
        return None

    def end(self, out: list[Delta], *, cut: bool) -> None:
        value = self._open[-1].value
        if cut or len(self._open) > 1:
            out += [Append(value.break_off() if value and not self._is_malformed else ""), Close(False)]
        else:
            self._finish(out, closed=False)

    def _is_own_tag(self, marker: str) -> bool:
        """Whether a marker of the call's is here the tag of a key with the same name."""
        innermost = self._open[-1]
        tag = marker.removeprefix(self._notation.tag_open).removesuffix(">")
        return tag == "/" + innermost.key or tag in innermost.node.members

    def _read_tag(self, text: str, out: list[Delta]) -> str:
        """Returns what follows the tag."""
        length = text.find(">", 0, LONGEST_WORD)
        if length < 0:
            self._tag = text
            if len(text) >= LONGEST_WORD:
                self._give_up(out)
            return ""
        self._tag = text[:length]
        if not self._tag.startswith("/"):
            self._open_element(self._tag, out)
        elif len(self._open) > 1:
            self._close_named(self._tag[1:], out)
        else:
            self._give_up(out)
            return text[length:]
        self._tag = None
        return text[length + 1 :]

    def _read_text(self, text: str, out: list[Delta]) -> None:
        element = self._open[-1]
        if element.value:
            out.append(Append(element.value.add(text)))
        elif text.isspace():
            element.space.write(text)
        elif element.container or len(self._open) == 1:
            self._is_malformed = True
            out.append(Append(text.lstrip()))
        else:
            element.value = RawValue(element.node.allowed, "")
            out.append(Append(element.value.add(element.space.getvalue() + text)))

    def _open_element(self, key: str, out: list[Delta]) -> None:
        if self._open[-1].value:
            self._close_element(out)  # The model left out its closer.
        parent = self._open[-1]
        if parent.container:
            out.append(Append(", "))
        elif len(self._open) > 1 and key == self._notation.item and "array" in parent.node.allowed:
            parent.container = "array"
            out.append(Append("["))
        else:
            parent.container = "object"
            out.append(Append("{"))

        if parent.container == "array":
            index = parent.node.items
        else:
            index = parent.node.members.get(key, parent.node.members.get(None))
            out.append(Append(f"{dump(key)}: "))
        self._open.append(_Element(key, UNTYPED if index is None else self._graph[index]))

    def _close_named(self, key: str, out: list[Delta]) -> None:
        parent, element = self._open[-2:]
        is_declared = parent.node.members or parent.node.items is not None
        if len(self._open) > 2 and is_declared and key == parent.key != element.key:
            self._close_element(out)  # The model left out its closer.
        self._close_element(out)

    def _close_element(self, out: list[Delta]) -> None:
        element = self._open.pop()
        allowed = element.node.allowed
        empty = [written for kind, written in _EMPTY_VALUES.items() if kind in allowed]
        if element.value:
            out.append(Append(element.value.close()))
        elif element.container:
            out.append(Append("]" if element.container == "array" else "}"))
        elif empty and "string" not in allowed:
            out.append(Append(empty[0]))
        else:
            out.append(Append(dump(element.space.getvalue())))

    def _give_up(self, out: list[Delta]) -> None:
        out.append(Append(self._notation.tag_open + (self._tag or "")))
        self._tag = None
        self._is_malformed = True

    def _finish(self, out: list[Delta], *, closed: bool) -> None:
        if not self._is_malformed:
            while len(self._open) > 1:
                self._close_element(out)
            out.append(Append("}" if self._open[0].container else "{}"))
        out.append(Close(closed and not self._is_malformed))
