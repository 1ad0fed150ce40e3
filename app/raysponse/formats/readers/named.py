"""Calls that begin with their name. Once it is whole, the arguments go to the reader for their notation."""

from typing import Literal

from raysponse.core.deltas import Delta, Open
from raysponse.formats.readers.json_arguments import JsonArguments
from raysponse.formats.readers.lexer import Lexeme
from raysponse.formats.readers.literals import LiteralArguments
from raysponse.formats.readers.reader import LONGEST_WORD, NAME, Reader, is_callable
from raysponse.formats.readers.tagged import TaggedArguments
from raysponse.formats.spelling.markers import tags
from raysponse.formats.spelling.notations import Json, Literals, Tagged
from raysponse.formats.spelling.syntax import CallSyntax
from raysponse.formats.spelling.value_types import Tools, Types


class NamedReader:
    """Goes by signs: a sign is one character, or one whole marker."""

    def __init__(self, syntax: CallSyntax, tools: Tools, *, declared_only: bool) -> None:
        self._syntax = syntax
        self._tools = tools
        self._declared_only = declared_only
        self._before = [*syntax.name.keyword, *_signs(syntax.name.open)]
        self._after = _signs(syntax.name.close)
        self._place: Literal["name", "id", "gap", "close"] = "name"
        self._word = ""
        self._indented = self._may_be_prose = False
        self._arguments: Reader | None = None

    def read(self, lexeme: Lexeme, out: list[Delta]) -> str | None:
        if self._arguments:
            return self._arguments.read(lexeme, out)
        at = 0
        for sign in lexeme.text if lexeme.kind == "text" else [lexeme.text]:
            if lexeme.kind == "stub":
                step = "last" if self._is_whole() or self._may_follow(sign) else "misfit"
            else:
                step = self._step(sign)
            if step == "misfit" or (step != "more" and not self._open(out)):
                return lexeme.text[at:]
            if step != "beyond":
                at += len(sign)
            if self._arguments:
                return self.read(lexeme.remainder(lexeme.text[at:]), out) if at < len(lexeme.text) else None
        return None

    def end(self, out: list[Delta], *, cut: bool) -> None:
        if self._arguments is None and (self._is_whole() or (not cut and self._may_end_bare())):
            self._open(out)
        if self._arguments:
            self._arguments.end(out, cut=cut)

    def _step(self, sign: str) -> str:
        """The sign is "more" of the name's syntax, its "last", the first "beyond" it, or a "misfit"."""
        if self._before:
            return "more" if sign.isspace() or sign == self._before.pop(0) else "misfit"
        if len(sign) == 1 and NAME.fullmatch(sign) and self._place == "name":
            self._word += sign
            return "more" if len(self._word) <= LONGEST_WORD else "misfit"
        if not self._word:
            self._indented |= sign == " "
            return "more" if sign.isspace() else "misfit"
        if self._after and sign == self._after[0]:
            self._place = "close"
            self._after.pop(0)
            return "more" if self._after else "last"
        if self._place == "close":
            return "misfit"
        if sign == self._syntax.name.id_open or (self._place == "id" and NAME.fullmatch(sign)):
            self._place = "id"
            return "more"
        if sign.isspace():
            return self._step_space(sign)
        self._may_be_prose &= sign in (self._syntax.call.open, self._syntax.call.close)
        return "beyond" if sign in self._followers() else "misfit"

    def _step_space(self, space: str) -> str:
        if self._place == "id":
            return "more"
        if not self._syntax.is_marked:  # "[tide (noun)]" is text.
            return "misfit"
        self._place = "gap"
        # "Between <tool_call> and </tool_call>" is prose, unless the word is a tool or arguments follow it.
        self._may_be_prose |= not self._syntax.section and (space == " " or self._indented)
        ends_name = space == "\n" and not self._after and isinstance(self._syntax.arguments, Tagged)
        return "last" if ends_name and not self._may_be_prose else "more"

    def _followers(self) -> tuple[str, ...]:
        """What ends a name in place of its own closer."""
        notation, closer = self._syntax.arguments, self._syntax.call.close
        if isinstance(notation, Tagged):
            return () if self._after else (notation.key.open, closer)
        if isinstance(notation, Literals):
            return notation.brackets.open, closer
        return "{", closer or self._syntax.call.open

    def _may_follow(self, stub: str) -> bool:
        markers = (*self._syntax.name.markers, *self._followers())
        return self._is_begun() and any(marker.startswith(stub) for marker in markers)

    def _is_begun(self) -> bool:
        return self._syntax.is_marked and bool(self._word)

    def _is_whole(self) -> bool:
        return self._place in ("id", "close") or (self._place == "gap" and self._may_end_bare())

    def _may_end_bare(self) -> bool:
        return self._is_begun() and self._name in self._tools

    @property
    def _name(self) -> str:
        return self._word.removeprefix(self._syntax.name.namespace)

    def _open(self, out: list[Delta]) -> bool:
        if not is_callable(self._name, self._tools if self._declared_only or self._may_be_prose else None):
            return False
        out.append(Open("call", self._name))
        self._arguments = _arguments_reader(self._syntax, self._tools.get(self._name))
        return True


def _signs(spelling: str) -> list[str]:
    return list(tags(spelling) or spelling)


def _arguments_reader(syntax: CallSyntax, types: Types | None) -> Reader:
    notation = syntax.arguments
    if isinstance(notation, Tagged):
        return TaggedArguments(notation, syntax.call.close, syntax.outer.close, types or {})
    if isinstance(notation, Literals):
        return LiteralArguments(notation)
    return JsonArguments(fenced=notation == Json(fenced=True), has_closer=bool(syntax.call.close))
