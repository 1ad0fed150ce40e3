"""What a request allows a reply to consist of, whatever the model's own syntax is."""

from dataclasses import dataclass

from raysponse.core.request.tools import InputFormat
from raysponse.core.wire import JsonDict


@dataclass(frozen=True)
class Callee:
    """A tool that the model may call."""

    name: str  # As the model sees it.
    parameters: JsonDict
    strict: bool | None = False  # None binds the arguments where that is safe, as far as can be done.
    input_format: InputFormat | None = None  # A custom tool's: it binds the decoded value of the parameter `input`.


@dataclass(frozen=True)
class OutputSpec:
    """The calls and the answer that a reply may hold."""

    callees: tuple[Callee, ...] = ()  # The tools that may be called.
    is_subset: bool = False  # The prompt shows more tools than these.
    must_call: bool = False
    max_calls: int | None = None
    schema: JsonDict | None = None
    schema_param: str = "json_schema"
    schema_is_strict: bool = True  # Otherwise what can't be enforced is reported, and not refused.
    gbnf: str | None = None
    pattern: InputFormat | None = None  # A regex or a Lark grammar for the whole answer.

    @property
    def is_fixed(self) -> bool:
        """Whether free text is ruled out."""
        return self.must_call or self.schema is not None or self.gbnf is not None or self.pattern is not None
