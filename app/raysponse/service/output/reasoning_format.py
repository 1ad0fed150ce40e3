"""`reasoning_format`: whether reasoning is an item of its own, part of the answer's text, both, or neither."""

from collections.abc import Iterable, Iterator

from raysponse.core.deltas import Append, Close, Delta, Open
from raysponse.formats.spelling.builtin_syntaxes import THINK
from raysponse.formats.spelling.syntax import ReasoningSyntax


class ReasoningFormat:
    def __init__(self, name: str, syntax: ReasoningSyntax | None) -> None:
        self._as_item, self._as_text = name not in ("none", "hidden"), name in ("none", "deepseek-legacy")
        self._syntax = syntax or THINK
        self._in_reasoning = False
        self._held: list[Delta] = []  # Items never overlap, so the text waits while the reasoning item is open.
        self._owed: Close | None = None  # The message that holds the reasoning stays open for the answer.

    def apply(self, deltas: Iterable[Delta], is_last: bool) -> Iterator[Delta]:
        for delta in deltas:
            if delta == Open("reasoning") or self._in_reasoning:
                self._in_reasoning = not isinstance(delta, Close)
                yield from self._reasoning(delta)
            elif owed := self._owed:
                self._owed = None
                yield from [Append("\n\n")] if delta == Open("message") else [owed, delta]
            else:
                yield delta
        if is_last and self._owed:
            yield self._owed

    def _reasoning(self, delta: Delta) -> Iterator[Delta]:
        if self._as_item:
            yield delta
        if not self._as_text:
            return
        if isinstance(delta, Open):
            self._held += [Append("\n\n") if self._owed else Open("message"), Append(f"{self._syntax.open.rstrip()}\n")]
            self._owed = None
        elif isinstance(delta, Append):
            self._held.append(delta)
        else:
            self._held += [Append(f"\n{self._syntax.close}")] if delta.complete else []
            self._owed = delta
        if not (self._as_item and self._in_reasoning):
            yield from self._held
            self._held = []
