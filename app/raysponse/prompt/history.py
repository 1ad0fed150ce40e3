"""Items as the messages that one template needs. What it can't show goes in as text, so nothing vanishes."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json

from raysponse.core.request.items import Item
from raysponse.core.wire import JsonDict
from raysponse.formats.spelling.builtin_families import HERMES
from raysponse.formats.spelling.family import Family
from raysponse.formats.spelling.syntax import Markers
from raysponse.prompt.capabilities import Capabilities, with_reasoning
from raysponse.prompt.exchanges import AssistantTurn, CallAndResult, LateResult, Said, join, turns_of
from raysponse.prompt.media_placeholders import Attached
from raysponse.prompt.roles import arrange, count_leading_systems
from raysponse.prompt.tags import tag, untag

THINK = Markers("<think>", "</think>")
RESULT = Markers("<tool_response>", "</tool_response>")
NO_RESULT = "This call has no result."
TOOLS_NOTE = """You can call the tools below, each described by one line of JSON.
<tools>
{tools}
</tools>
To call one, write this, then stop and wait for its result:
{call}"""


@dataclass
class History:
    """One request's. `messages` go through the template, and `finish` takes what comes out."""

    capabilities: Capabilities
    family: Family
    escape: Callable[[Any], Any]
    attached: Attached
    _thoughts: set[int] = field(default_factory=set)
    _preambles: dict[int, str] = field(default_factory=dict)

    def messages(self, items: Sequence[Item], tools: list[JsonDict]) -> list[JsonDict]:
        messages = list(self._turns(items))
        if tools and not self.capabilities.tools_variable:
            messages.insert(count_leading_systems(messages), {"role": "system", "content": self._tools_note(tools)})
        return self.attached.as_parts(arrange(self.attached.placed(messages), self.capabilities))

    def finish(self, rendered: str) -> tuple[str, bool]:
        """The prompt, and whether it lacks some reasoning: most templates show only the current turn's."""
        prompt, shown = untag(rendered, self._preambles, self.capabilities.calls_opener)
        return prompt, not self._thoughts <= shown

    def _turns(self, items: Sequence[Item]) -> Iterator[JsonDict]:
        for turn in turns_of(items, self.attached.read):
            if isinstance(turn, Said):
                yield {"role": turn.role, "content": turn.text}
            elif isinstance(turn, LateResult):
                yield _results_as_text([f"From an earlier call of {self.escape(turn.name)}:\n{turn.text}"])
            else:
                yield from self._reply(turn)

    def _reply(self, reply: AssistantTurn) -> Iterator[JsonDict]:
        text, thought = self.escape(join(reply.texts)), self.escape(join(reply.thoughts))
        if thought:
            number = self._next_tag
            self._thoughts.add(number)
            thought += tag(number)
        if thought and not self.capabilities.reasoning_place:
            markers = self.family.reasoning or THINK
            text, thought = f"{markers.open.rstrip()}\n{thought}\n{markers.close}\n{text}", ""
        if not (reply.exchanges and self.capabilities.calls):
            yield self._assistant(join([text, *map(self._written, reply.exchanges)], "\n"), thought)
            yield from self._results(reply.exchanges)
            return
        if text and not (self.capabilities.text_with_calls or self.capabilities.calls_opener):
            yield self._assistant(text, "")
            text = ""
        for exchanges in [reply.exchanges] if self.capabilities.several_calls else [[one] for one in reply.exchanges]:
            yield from self._calling(text, thought, exchanges)
            text = thought = ""

    def _calling(self, text: str, thought: str, exchanges: list[CallAndResult]) -> list[JsonDict]:
        calls = [self._call(exchange) for exchange in exchanges]
        if text and not self.capabilities.text_with_calls:
            number = self._next_tag
            calls[0]["function"]["name"] += tag(number)
            self._preambles[number], text = text, ""
        message = self._assistant(text or self.capabilities.no_content, thought) | {"tool_calls": calls}
        if not self.capabilities.results_in_reply:
            return [message, *self._results(exchanges)]
        responses = [{"name": self.escape(one.call.name), "response": self._result(one)} for one in exchanges]
        return [message | {"tool_responses": responses}]

    def _assistant(self, text: str | None, thought: str) -> JsonDict:
        message, place = {"role": "assistant", "content": text}, self.capabilities.reasoning_place
        return with_reasoning(message, thought, place) if thought and place else message

    def _call(self, exchange: CallAndResult) -> JsonDict:
        text = exchange.call.arguments.strip() or "{}"
        arguments = _as_object(text) if self.capabilities.arguments_as_object else text
        function = {"name": self.escape(exchange.call.name), "arguments": self.escape(arguments)}
        return {"id": self._id(exchange), "type": "function", "function": function}

    def _written(self, exchange: CallAndResult) -> str:
        # Shielded once decoded: a JSON escape could hide a control token, which raw-value syntaxes then spell out.
        arguments = json.dumps(self.escape(_as_object(exchange.call.arguments)), ensure_ascii=False)
        return self._writer.write_call(self.escape(exchange.call.name), arguments)

    def _id(self, exchange: CallAndResult) -> str:
        call = exchange.call
        return str(self.escape(self.family.call_id.format(id=call.call_id, name=call.name, number=exchange.number)))

    def _result(self, exchange: CallAndResult) -> str:
        return join(exchange.results) if exchange.results else NO_RESULT

    def _results(self, exchanges: list[CallAndResult]) -> list[JsonDict]:
        if exchanges and not self.capabilities.results:
            return [_results_as_text([self._result(exchange) for exchange in exchanges])]
        return [
            {"role": "tool", "tool_call_id": self._id(one), "name": self.escape(one.call.name)}
            | {"content": self._result(one)}
            for one in exchanges
        ]

    def _tools_note(self, tools: list[JsonDict]) -> str:
        lines = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        return TOOLS_NOTE.format(tools=lines, call=self._writer.write_call("TOOL_NAME", '{"PARAMETER": "VALUE"}'))

    @property
    def _next_tag(self) -> int:
        return len(self._thoughts) + len(self._preambles)

    @property
    def _writer(self) -> Family:
        return self.family if self.family.calls else HERMES


def _results_as_text(results: list[str]) -> JsonDict:
    return {"role": "user", "content": "\n".join(f"{RESULT.open}\n{result}\n{RESULT.close}" for result in results)}


def _as_object(arguments: str) -> JsonDict:
    try:
        value = from_json(arguments.strip() or "{}")
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"arguments": arguments}  # The model should see its own mistake.
