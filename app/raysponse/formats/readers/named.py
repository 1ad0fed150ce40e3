"""Reads a call that begins with its name, and hands the arguments to the reader for their notation."""

from collections.abc import Sequence
from typing import Literal

from raysponse.core.deltas import Delta, Open
from raysponse.formats.readers.elements import ElementArguments
from raysponse.formats.readers.json_arguments import JsonArguments
from raysponse.formats.readers.lexer import Lexeme
from raysponse.formats.readers.literals import LiteralArguments
from raysponse.formats.readers.reader import LONGEST_WORD, NAME, Reader, is_callable
from raysponse.formats.readers.tagged import TaggedArguments
from raysponse.formats.spelling.markers import tags
from raysponse.formats.spelling.notations import Elements, Json, Literals, Tagged
from raysponse.formats.spelling.syntax import CallSyntax
from raysponse.formats.spelling.value_types import Tools

# What a sign is to the name's syntax: more of it, its last part, the first thing beyond it, or out of place.
_Step = Literal["more", "last", "beyond", "misfit"]


class NamedReader(Reader):
    """Reads the name sign by sign. A sign is one character, or one whole marker."""

    def __init__(self, syntax: CallSyntax, tools: Tools, *, declared_only: bool) -> None:
        self._syntax = syntax
        self._tools = tools
        self._declared_only = declared_only
        self._before = [*syntax.name.keyword, *(tags(syntax.name.open) or syntax.name.open)]
        self._place: Literal["name", "id", "gap", "ending"] = "name"
        self._word = ""
        self._ending = ""  # The start of the name's closer, or of the id's opener.
        self._is_indented = False
        self._may_be_prose = False
        self._arguments: Reader | None = None

    def read(self, lexeme: Lexeme, out: list[Delta]) -> str | None:
        if not self._arguments:
            self._split_name_from_key(lexeme, out)
        if self._arguments:
            return self._arguments.read(lexeme, out)
        at = 0
        for sign in lexeme.text if lexeme.kind == "text" else [lexeme.text]:
            step = self._step_stub(sign) if lexeme.kind == "stub" else self._step(sign)
            if step == "misfit" or (step != "more" and not self._open(out)):
                return lexeme.text[at:]
            if step != "beyond":
                at += len(sign)
            if self._arguments:
                rest = lexeme.text[at:]
                return self.read(lexeme.remainder(rest), out) if rest else None
        return None

    def end(self, out: list[Delta], *, cut: bool) -> None:
        if self._arguments is None and (self._is_whole() or (not cut and self._is_declared())):
            self._open(out)
        if self._arguments:
            self._arguments.end(out, cut=cut)

    def lookahead(self) -> Sequence[Lexeme]:
        return self._arguments.lookahead() if self._arguments else ()

    def _split_name_from_key(self, lexeme: Lexeme, out: list[Delta]) -> None:
        """With the first key's opener left out, a name that has no closer runs into that key."""
        notation = self._syntax.arguments
        if not (isinstance(notation, Tagged) and lexeme.is_marker(notation.key.close) and self._place == "name"):
            return
        word = self._word
        names = [name for name in self._tools if word.startswith(name)]
        names = [name for name in names if word.removeprefix(name) in self._tools[name].parameters]
        if len(names) == 1:
            self._word = names[0]
            self._open(out)
            self.read(Lexeme(word.removeprefix(names[0])), out)

    def _step(self, sign: str) -> _Step:
        if self._before:
            return "more" if sign.isspace() or sign == self._before.pop(0) else "misfit"
        if len(sign) == 1 and NAME.fullmatch(sign) and self._place == "name":
            self._word += sign
            return "more" if len(self._word) <= LONGEST_WORD else "misfit"
        if not self._word:
            self._is_indented |= sign == " "
            return "more" if sign.isspace() else "misfit"

        name = self._syntax.name
        ending = self._ending + sign
        if ending == name.close:
            return "last"
        if ending == name.id_open or (self._place == "id" and NAME.fullmatch(sign)):
            self._place = "id"
            self._ending = ""
            return "more"
        if any(spelling.startswith(ending) and not tags(spelling) for spelling in (name.close, name.id_open)):
            self._place = "ending"
            self._ending = ending
            return "more"
        if self._place == "ending":
            return "misfit"
        if sign.isspace():
            return self._step_space(sign)
        self._may_be_prose &= sign in (self._syntax.call.open, self._syntax.call.close)
        return "beyond" if sign in self._followers() else "misfit"

    def _step_space(self, space: str) -> _Step:
        if self._place == "id":
            return "more"
        if not self._syntax.is_marked:  # "[tide (noun)]" is text.
            return "misfit"
        self._place = "gap"
        # "Between <tool_call> and </tool_call>" is prose, unless the word is a tool or arguments follow it.
        self._may_be_prose |= not self._syntax.section and (space == " " or self._is_indented)
        ends_name = space == "\n" and not self._syntax.name.close and isinstance(self._syntax.arguments, Tagged)
        return "last" if ends_name and not self._may_be_prose else "more"

    def _step_stub(self, stub: str) -> _Step:
        markers = (*self._syntax.name.markers, *self._followers())
        may_end_name = self._is_begun() and any(marker.startswith(stub) for marker in markers)
        return "last" if may_end_name or self._is_whole() else "misfit"

    def _followers(self) -> tuple[str, ...]:
        """What ends a name in place of its own closer."""
        notation = self._syntax.arguments
        call = self._syntax.call
        if isinstance(notation, Tagged):
            return () if self._syntax.name.close else (notation.key.open, call.close)
        if isinstance(notation, Elements):
            return ()
        if isinstance(notation, Literals):
            return notation.brackets.open, call.close
        return "{", call.close or call.open

    def _is_begun(self) -> bool:
        return self._syntax.is_marked and bool(self._word)

    def _is_whole(self) -> bool:
        return self._place in ("id", "ending") or (self._place == "gap" and self._is_declared())

    def _is_declared(self) -> bool:
        return self._is_begun() and self._name in self._tools

    @property
    def _name(self) -> str:
        return self._word.removeprefix(self._syntax.name.namespace)

    def _open(self, out: list[Delta]) -> bool:
        """Opens the call, unless the name makes none."""
        only = self._tools if self._declared_only or self._may_be_prose else None
        if not is_callable(self._name, only):
            return False
        out.append(Open("call", self._name))
        self._arguments = self._arguments_reader()
        return True

    def _arguments_reader(self) -> Reader:
        syntax = self._syntax
        notation = syntax.arguments
        if isinstance(notation, Tagged):
            return TaggedArguments(syntax, notation, self._tools, self._name)
        if isinstance(notation, Elements):
            signature = self._tools.get(self._name)
            return ElementArguments(syntax, notation, signature.graph if signature else ())
        if isinstance(notation, Literals):
            return LiteralArguments(notation)
        return JsonArguments(fenced=notation == Json(fenced=True), has_closer=bool(syntax.call.close))
