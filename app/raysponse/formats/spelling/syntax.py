"""How reasoning and calls are spelled. What the spelling means is the same for all families, and is in the parser."""

from dataclasses import astuple, dataclass

from raysponse.formats.spelling.markers import Markers, tags
from raysponse.formats.spelling.notations import Json, JsonObject, Literals, Notation, Tagged

__all__ = ["CallSyntax", "Channels", "Json", "JsonObject", "Literals", "Markers", "Name", "ReasoningSyntax", "Tagged"]

_UNMARKED = Markers("", "")


@dataclass(frozen=True)
class Channels:
    """Harmony's frame: the output is a run of messages, and the header of each says what it is."""

    start: str
    channel: str
    constrain: str
    message: str
    ends: tuple[str, ...]
    role: str
    reasoning: str
    answer: str
    recipient: str  # Comes before the name of a tool.

    @property
    def markers(self) -> tuple[str, ...]:
        return self.start, self.channel, self.constrain, self.message, *self.ends


@dataclass(frozen=True)
class ReasoningSyntax:
    open: str
    close: str
    variant: Markers | None = None  # Another spelling of the two, which is only read.
    answer: Markers | None = None  # Around the answer that follows.
    channels: Channels | None = None

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.open, self.variant.open) if self.variant else (self.open,)

    @property
    def closers(self) -> tuple[str, ...]:
        return (self.close, self.variant.close) if self.variant else (self.close,)

    @property
    def markers(self) -> tuple[str, ...]:
        if self.channels:
            return self.channels.markers
        return *self.openers, *self.closers, *(astuple(self.answer) if self.answer else ())

    @property
    def forced_close(self) -> str:
        """What an engine writes to end the reasoning, so that the answer comes next."""
        if frame := self.channels:
            return self.close + frame.start + frame.role + frame.channel + frame.answer + frame.message
        return self.close + (self.answer.open if self.answer else "")

    def is_open_after(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(tuple(opener.rstrip() for opener in self.openers))


@dataclass(frozen=True)
class Name:
    """What stands around a tool's name, in this order, between the call's opener and its arguments."""

    keyword: str = ""
    open: str = ""
    namespace: str = ""  # The model may leave it out.
    id_open: str = ""  # Any id is read after it, and dropped.
    id: str = ""  # The one to write, if the family writes one.
    close: str = ""

    @property
    def markers(self) -> tuple[str, ...]:
        return tags(self.open, self.id_open, self.close)

    def write(self, name: str) -> str:
        return self.keyword + self.open + self.namespace + name + (self.id and self.id_open + self.id) + self.close


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    """With no `section` and no opener in `call`, only a declared tool at the start of the answer makes a call."""

    section: Markers | None = None  # Around all the calls.
    wrapper: Markers | None = None  # In place of a section: around each call, and the model may leave it out.
    listed: bool = False  # The calls stand in square brackets.
    call: Markers = _UNMARKED
    name: Name = Name()
    arguments: Notation
    layout: str = ""  # Written between the parts. Any whitespace is read there.
    separator: str = ""  # Written between calls.
    also: "CallSyntax | None" = None  # A form with the same opener, which is read too. Only one of the two is listed.
    channels: Channels | None = None

    @property
    def outer(self) -> Markers:
        return self.section or self.wrapper or _UNMARKED

    @property
    def is_marked(self) -> bool:
        return bool(self.section or self.call.open)

    @property
    def openers(self) -> tuple[str, ...]:
        """The markers with which calls can begin in the midst of text."""
        if self.section:
            return (self.section.open,)
        return tuple(filter(None, (self.outer.open, self.call.open))) if self.is_marked else ()

    @property
    def markers(self) -> tuple[str, ...]:
        if self.channels:
            return self.channels.markers
        own = (self.outer.open, self.call.open, *self.name.markers, *self.arguments.markers)
        closers = (self.call.close, self.outer.close)
        return tuple(dict.fromkeys(filter(None, (*own, *closers, *(self.also.markers if self.also else ())))))

    def write(self, name: str, arguments: str) -> str:
        """One call with all that stands around it. `arguments` is JSON text."""
        arguments = arguments.strip() or "{}"
        if isinstance(self.arguments, JsonObject):
            parts = [self.call.open, *self.arguments.write(name, arguments)]
        else:
            parts = [self.call.open + self.name.write(name), *self.arguments.write(arguments)]
        call = self._join(*parts, self.call.close)
        if self.listed:
            call = f"[{call}]"
        return self._join(self.outer.open, call, self.outer.close) if self.is_marked else call

    def _join(self, *parts: str) -> str:
        return self.layout.join(filter(None, parts))
