"""Turns items into the messages that one template needs. What it can't show goes in as text, so nothing vanishes."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json

from raysponse.core.request.items import Item
from raysponse.core.wire import JsonDict
from raysponse.formats.spelling.builtin_families import HERMES
from raysponse.formats.spelling.family import Family
from raysponse.formats.spelling.syntax import Markers
from raysponse.prompt.answer_schema import with_note
from raysponse.prompt.capabilities import Capabilities, as_json, with_reasoning
from raysponse.prompt.exchanges import AssistantTurn, CallAndResult, ClientMessage, LateResult, group_turns, join
from raysponse.prompt.media_placeholders import PromptMedia
from raysponse.prompt.roles import arrange_roles, count_leading_systems, keeps_name
from raysponse.prompt.tokenizer import TAG_EDGE

THINK = Markers("<think>", "</think>")
RESULT = Markers("<tool_response>", "</tool_response>")
NO_RESULT = "This call has no result."
TOOLS_NOTE = "You can call the tools below, each described by one line of JSON.\n<tools>\n{tools}\n</tools>\n"
LISTED_TOOLS_NOTE = "You can call the tools below. "
CALL_NOTE = "To call one, write this, then stop and wait for its result:\n{call}"
SPEAKER_NOTE = "The next reply is from {name}."

# A numbered tag goes through the template with our text, to show where that lands and whether it does.
TAG = re.compile(rf"{TAG_EDGE}(\d+){TAG_EDGE}")


@dataclass
class History:
    """One request's conversation. Its `messages` go through the template, and `finish` takes what comes out."""

    capabilities: Capabilities
    family: Family
    escape: Callable[[Any], Any]
    media: PromptMedia
    _thought_tags: set[int] = field(default_factory=set)
    _preambles: dict[int, str] = field(default_factory=dict)  # By tag: text that must go before a message's calls.

    def messages(self, items: Sequence[Item], tools: list[JsonDict], schema_note: str) -> list[JsonDict]:
        messages = self.media.relocate(list(self._convert(items)))
        if schema_note:
            messages = with_note(messages, schema_note, self.capabilities)
        describes_tools = bool(tools) and not self.capabilities.tools_variable
        if describes_tools:
            messages.insert(count_leading_systems(messages), {"role": "system", "content": self._tools_note(tools)})
        messages = arrange_roles(messages, self.capabilities)
        if describes_tools and self.capabilities.system_tools:
            functions = [tool["function"] for tool in tools]
            last_system = count_leading_systems(messages) - 1
            messages[last_system] = messages[last_system] | {"tools": self.capabilities.system_tools(functions)}
        return self.media.as_parts(messages)

    def finish(self, rendered: str) -> tuple[str, bool]:
        """The prompt, and whether it lacks some reasoning: most templates show only the current turn's."""
        prompt, shown_tags = _remove_tags(rendered, self._preambles, self.capabilities.calls_opener)
        return prompt, not self._thought_tags <= shown_tags

    def _convert(self, items: Sequence[Item]) -> Iterator[JsonDict]:
        speaker = None
        for turn in group_turns(items, self.media.read):
            if isinstance(turn, ClientMessage):
                yield self._client_message(turn)
            elif isinstance(turn, LateResult):
                yield _results_as_text([f"From an earlier call of {self.escape(turn.name)}:\n{turn.text}"])
            else:
                yield from self._named_reply(turn, speaker)
                speaker = turn.name or speaker

    def _client_message(self, message: ClientMessage) -> JsonDict:
        if not message.name:
            return {"role": message.role, "content": message.text}
        name = self.escape(message.name)
        if keeps_name(message.role, self.capabilities):
            return {"role": message.role, "name": name, "content": message.text}
        return {"role": message.role, "content": f"{name}: {message.text}"}

    def _named_reply(self, reply: AssistantTurn, previous_speaker: str | None) -> Iterator[JsonDict]:
        # Some templates read the name of a message with calls as its tool's.
        if reply.name and keeps_name("assistant", self.capabilities) and not reply.exchanges:
            for message in self._reply(reply):
                yield message | {"name": self.escape(reply.name)}
            return
        if reply.name and reply.name != previous_speaker:
            # Not in the reply itself, or the model would start its own with a name too.
            yield {"role": "system", "content": SPEAKER_NOTE.format(name=self.escape(reply.name))}
        yield from self._reply(reply)

    def _reply(self, reply: AssistantTurn) -> Iterator[JsonDict]:
        can = self.capabilities
        text = self.escape(join(reply.texts))
        thought = self.escape(join(reply.thoughts))
        if thought:
            number = self._next_tag
            self._thought_tags.add(number)
            thought += _tag(number)
        if thought and not can.reasoning_place:
            markers = self.family.reasoning or THINK
            text = f"{markers.open.rstrip()}\n{thought}\n{markers.close}\n{text}"
            thought = ""
        if not (reply.exchanges and can.calls):
            calls = [self._call_as_text(exchange) for exchange in reply.exchanges]
            yield self._assistant_message(join([text, *calls], "\n"), thought)
            yield from self._results(reply.exchanges)
            return
        if text and not (can.text_with_calls or can.calls_opener):
            yield self._assistant_message(text, "")
            text = ""
        if can.several_calls:
            yield from self._calls_and_results(text, thought, reply.exchanges)
            return
        first, *others = reply.exchanges
        yield from self._calls_and_results(text, thought, [first])
        for exchange in others:
            yield from self._calls_and_results("", "", [exchange])

    def _calls_and_results(self, text: str, thought: str, exchanges: list[CallAndResult]) -> list[JsonDict]:
        calls = [self._call(exchange) for exchange in exchanges]
        if text and not self.capabilities.text_with_calls:
            number = self._next_tag
            calls[0]["function"]["name"] += _tag(number)
            self._preambles[number] = text
            text = ""
        message = self._assistant_message(text or self.capabilities.no_content, thought) | {"tool_calls": calls}
        if not self.capabilities.results_in_reply:
            return [message, *self._results(exchanges)]
        responses = [
            {"name": self.escape(exchange.call.name), "response": _result_text(exchange)} for exchange in exchanges
        ]
        return [message | {"tool_responses": responses}]

    def _assistant_message(self, text: str | None, thought: str) -> JsonDict:
        message = {"role": "assistant", "content": text}
        place = self.capabilities.reasoning_place
        return with_reasoning(message, thought, place) if thought and place else message

    def _call(self, exchange: CallAndResult) -> JsonDict:
        text = exchange.call.arguments.strip() or "{}"
        arguments = _as_object(text) if self.capabilities.arguments_as_object else text
        function = {"name": self.escape(exchange.call.name), "arguments": self.escape(arguments)}
        return {"id": self._call_id(exchange), "type": "function", "function": function}

    def _call_as_text(self, exchange: CallAndResult) -> str:
        # Escaped once decoded: a JSON escape could hide a control token, which raw-value syntaxes then spell out.
        arguments = self.escape(_as_object(exchange.call.arguments))
        return self._calling_family.write_call(self.escape(exchange.call.name), as_json(arguments))

    def _call_id(self, exchange: CallAndResult) -> str:
        call = exchange.call
        call_id = self.family.call_id.format(id=call.call_id, name=call.name, number=exchange.number)
        return str(self.escape(call_id))

    def _results(self, exchanges: list[CallAndResult]) -> list[JsonDict]:
        if exchanges and not self.capabilities.results:
            return [_results_as_text([_result_text(exchange) for exchange in exchanges])]
        return [
            {
                "role": "tool",
                "tool_call_id": self._call_id(exchange),
                "name": self.escape(exchange.call.name),
                "content": _result_text(exchange),
            }
            for exchange in exchanges
        ]

    def _tools_note(self, tools: list[JsonDict]) -> str:
        example = self._calling_family.write_call("TOOL_NAME", '{"PARAMETER": "VALUE"}')
        how_to_call = CALL_NOTE.format(call=example)
        if self.capabilities.system_tools:
            return LISTED_TOOLS_NOTE + how_to_call
        return TOOLS_NOTE.format(tools="\n".join(map(as_json, tools))) + how_to_call

    @property
    def _next_tag(self) -> int:
        return len(self._thought_tags) + len(self._preambles)

    @property
    def _calling_family(self) -> Family:
        return self.family if self.family.calls else HERMES


def _result_text(exchange: CallAndResult) -> str:
    return join(exchange.results) if exchange.results else NO_RESULT


def _results_as_text(results: list[str]) -> JsonDict:
    blocks = [f"{RESULT.open}\n{result}\n{RESULT.close}" for result in results]
    return {"role": "user", "content": "\n".join(blocks)}


def _as_object(arguments: str) -> JsonDict:
    try:
        value = from_json(arguments.strip() or "{}")
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"arguments": arguments}  # The model should see its own mistake.


def _tag(number: int) -> str:
    return f"{TAG_EDGE}{number}{TAG_EDGE}"


def _remove_tags(prompt: str, preambles: Mapping[int, str], opener: str) -> tuple[str, set[int]]:
    """The prompt with no tags, and their numbers. A preamble goes before the last opener ahead of its tag."""
    *parts, last = TAG.split(prompt)
    pieces: list[str] = []
    found: set[int] = set()
    for text, number in zip(parts[::2], map(int, parts[1::2]), strict=True):
        if number in preambles and number not in found:
            before, marker, after = text.rpartition(opener)
            preamble, inner_tags = _remove_tags(preambles[number], {}, opener)
            text = before + preamble + marker + after
            found |= inner_tags
        pieces.append(text)
        found.add(number)
    return "".join([*pieces, last]), found
