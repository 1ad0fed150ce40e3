"""A model family: a value that holds only spelling. What the spelling means is in the parser."""

from dataclasses import KW_ONLY, dataclass

from raysponse.formats.spelling.syntax import CallSyntax, Channels, ReasoningSyntax


@dataclass(frozen=True)
class ThinkingSwitch:
    """The template variable that turns thinking on and off."""

    variable: str = "enable_thinking"
    default: bool | None = None  # For a request that doesn't say. None leaves it to the template.
    on: bool | str = True
    off: bool | str = False

    def variables(self, thinking: bool | None) -> dict[str, bool | str]:
        """What to pass to the template."""
        if thinking is None:
            thinking = self.default
        if thinking is None:
            return {}
        return {self.variable: self.on if thinking else self.off}


@dataclass(frozen=True)
class Family:
    """How a group of models writes reasoning and calls, and how its template is recognized."""

    name: str
    reasoning: ReasoningSyntax | None = None
    calls: CallSyntax | None = None
    _: KW_ONLY
    marks: tuple[str, ...] = ()  # A model that has all of these, in its template or as tokens, is of this family.
    stops: tuple[str, ...] = ()  # Tokens that end the output, besides those that the checkpoint names.
    not_stops: tuple[str, ...] = ()  # Tokens that don't, even if it names them.
    thinking: ThinkingSwitch = ThinkingSwitch()
    call_id: str = "{id}"  # A past call's, from the client's `id`, the tool's `name` and the call's `number`.
    parsers: tuple[str, ...] = ()  # Parser names that mean this family's own spelling, where siblings' differs.

    @property
    def channels(self) -> Channels | None:
        """The markup of message headers, if the output has them."""
        for syntax in (self.reasoning, self.calls):
            if syntax and syntax.channels:
                return syntax.channels
        return None

    @property
    def markers(self) -> tuple[str, ...]:
        markers = (marker for syntax in (self.reasoning, self.calls) if syntax for marker in syntax.markers)
        return tuple(dict.fromkeys(markers))

    def write_call(self, name: str, arguments: str) -> str:
        """A past call as the model would have written it. `arguments` is JSON text."""
        if self.calls is None:
            raise ValueError(f"The {self.name} family has no syntax for tool calls.")
        return self.calls.write(name, arguments)
