"""Recorded model output, through the parser and the builder that a served reply goes through."""

from raysponse.core.ids import new_id
from raysponse.core.job import Finish, Piece
from raysponse.core.request.tools import Tool
from raysponse.core.wire import JsonDict, Wire
from raysponse.formats.registry import REGISTRY
from raysponse.service.output.builder import ResponseBuilder
from raysponse.service.output.encoding import encode_item
from raysponse.service.planning.toolbox import Toolbox


class Recording(Wire):
    reasoning_parser: str | None = None
    tool_parser: str | None = None
    prompt_end: str = ""
    tools: list[Tool] = []
    output: str
    finish: Finish = "stop"

    def items(self, chunk_characters: int | None) -> list[JsonDict]:
        toolbox = Toolbox(self.tools)
        schemas = {name: entry.callee().parameters for name, entry in toolbox.entries.items()}
        state = REGISTRY.named(self.reasoning_parser, self.tool_parser).start(schemas, self.prompt_end, {})
        builder = ResponseBuilder(new_id("resp"), toolbox)
        step = chunk_characters or len(self.output) or 1
        for start in range(0, len(self.output), step):
            builder.apply(state.feed([Piece(self.output[start : start + step])], None))
        builder.apply(state.feed([], self.finish))
        return [encode_item(item) for item in builder.output]
