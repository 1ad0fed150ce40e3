"""`reasoning_format`: whether reasoning is an item of its own, part of the answer's text, both, or neither."""

from collections.abc import Iterable, Iterator

from raysponse.core.deltas import Append, Close, Delta, Open
from raysponse.formats.spelling.builtin_syntaxes import THINK
from raysponse.formats.spelling.syntax import ReasoningSyntax

GAP = Append("\n\n")


class ReasoningFormat:
    """Rewrites one generation's deltas."""

    def __init__(self, name: str, syntax: ReasoningSyntax | None) -> None:
        self._as_item = name not in ("none", "hidden")
        self._as_text = name in ("none", "deepseek-legacy")
        self._syntax = syntax or THINK
        self._in_reasoning = False
        self._held: list[Delta] = []  # Items never overlap, so the text waits while the reasoning item is open.
        self._pending_close: Close | None = None  # The message that holds the reasoning stays open for the answer.

    def apply(self, deltas: Iterable[Delta], is_last: bool) -> Iterator[Delta]:
        for delta in deltas:
            if delta == Open("reasoning") or self._in_reasoning:
                self._in_reasoning = not isinstance(delta, Close)
                yield from self._reasoning(delta)
            elif self._pending_close:
                yield from [GAP] if delta == Open("message") else [self._pending_close, delta]
                self._pending_close = None
            else:
                yield delta
        if is_last and self._pending_close:
            yield self._pending_close

    def _reasoning(self, delta: Delta) -> Iterator[Delta]:
        if self._as_item:
            yield delta
        if not self._as_text:
            return
        match delta:
            case Open():
                self._held.append(GAP if self._pending_close else Open("message"))
                self._held.append(Append(f"{self._syntax.open.rstrip()}\n"))
                self._pending_close = None
            case Append():
                self._held.append(delta)
            case Close():
                if delta.complete:
                    self._held.append(Append(f"\n{self._syntax.close}"))
                self._pending_close = delta
        if not (self._as_item and self._in_reasoning):
            yield from self._held
            self._held = []
