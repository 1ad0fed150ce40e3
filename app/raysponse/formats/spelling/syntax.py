"""How reasoning and calls are spelled. What the spelling means is the same for all families, and is in the parser."""

from dataclasses import astuple, dataclass

from raysponse.formats.spelling.markers import Markers, tags
from raysponse.formats.spelling.notations import Elements, JsonObject, Notation

__all__ = ["CallSyntax", "Channels", "Markers", "Name", "ReasoningSyntax"]

_UNMARKED = Markers("", "")


@dataclass(frozen=True)
class Channels:
    """The markup of output that is a run of messages, where the header of each says what it is."""

    start: str
    channel: str
    constrain: str
    message: str
    ends: tuple[str, ...]
    role: str
    reasoning: str
    answer: str
    recipient: str  # Comes before the name of a tool.
    preamble: str = "commentary"  # The channel of what the model says before it calls.

    @property
    def address(self) -> str:
        """What comes before any recipient, without the tools' namespace."""
        return self.recipient.partition("=")[0] + "="

    @property
    def markers(self) -> tuple[str, ...]:
        return tags(self.start, self.channel, self.constrain, self.message, *self.ends)


@dataclass(frozen=True)
class ReasoningSyntax:
    """The markers around reasoning, and any that come with it around the answer."""

    open: str
    close: str
    variant: Markers | None = None  # Another spelling of the two, which is only read.
    answer: Markers | None = None  # Around the answer that follows.
    channels: Channels | None = None
    lone_closer: bool = False  # The model may begin with the closer, to show that it won't think.
    dropped: tuple[str, ...] = ()  # Markers that end a part of the reply, and are never its text.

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
        answer = astuple(self.answer) if self.answer else ()
        return _distinct(*self.openers, *self.closers, *answer, *self.dropped)

    @property
    def forced_close(self) -> str:
        """What an engine writes to end the reasoning, so that the answer comes next."""
        frame = self.channels
        if frame:
            return self.close + frame.start + frame.role + frame.channel + frame.answer + frame.message
        return self.close + (self.answer.open if self.answer else "")

    def is_open_after(self, prompt: str) -> bool:
        """Whether the prompt leaves the model inside its reasoning."""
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
        call_id = self.id_open + self.id if self.id else ""
        return self.keyword + self.open + self.namespace + name + call_id + self.close


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    """How tool calls are written.

    With no `section` and no opener in `call`, only a declared tool at the start of the answer makes a call.
    """

    section: Markers | None = None  # Around all the calls.
    variant: Markers | None = None  # Another spelling of the section, which is read but not written.
    around: Markers | None = None  # Other markup before and after the section, which a grammar must allow.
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
    def has_bare_calls(self) -> bool:
        """Whether the two markers of a section are all that shows its calls."""
        return bool(self.section and self.section.close and not self.call.open)

    @property
    def openers(self) -> tuple[str, ...]:
        """The markers with which calls can begin in the midst of text."""
        if not self.is_marked:
            return ()
        return _distinct(self.outer.open, (self.variant or _UNMARKED).open, self.call.open)

    @property
    def closers(self) -> tuple[str, ...]:
        """The markers that may follow a call's arguments, from the inside out."""
        return _distinct(self.call.close, self.outer.close, (self.variant or _UNMARKED).close)

    @property
    def markers(self) -> tuple[str, ...]:
        headers = self.channels.markers if self.channels else ()
        if self.channels and not self.section:
            return headers
        inside = (*self.name.markers, *self.arguments.markers)
        also = self.also.markers if self.also else ()
        return _distinct(*headers, self.outer.open, *self.openers, *inside, *self.closers, *also)

    def header(self, name: str) -> str:
        """The header of a message whose body holds a section of calls to this tool."""
        if not (self.channels and self.section):
            return ""
        return self.channels.channel + name + self.channels.message

    def write(self, name: str, arguments: str) -> str:
        """One call with all that stands around it. `arguments` is JSON text."""
        arguments = arguments.strip() or "{}"
        if isinstance(self.arguments, JsonObject):
            parts = [self.call.open, *self.arguments.write(name, arguments)]
        else:
            parts = [self.call.open + self.name.write(name), *self.arguments.write(arguments)]
        parts.append(self.call.close)
        call = "".join(parts) if isinstance(self.arguments, Elements) else self._join(*parts)
        if self.listed:
            call = f"[{call}]"
        if not self.is_marked:
            return call
        return self.header(name) + self._join(self.outer.open, call, self.outer.close)

    def _join(self, *parts: str) -> str:
        return self.layout.join(filter(None, parts))


def _distinct(*markers: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, markers)))
