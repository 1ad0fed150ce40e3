"""What a chat template shows and what it drops, found by rendering probe conversations."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from raysponse.core.errors import ApiError
from raysponse.core.wire import JsonDict
from raysponse.formats.spelling.family import Family
from raysponse.prompt.template import PROBE, Template

OTHER = "zqother"  # A second probe word.
CALL_IDS = ("a1B2c3D4e", "f5G6h7I8j")
SYSTEM = {"role": "system", "content": PROBE}
USER = {"role": "user", "content": "Hello."}
ASSISTANT = {"role": "assistant", "content": "Hi."}

THINKING_PART = "a content part"
REASONING_PLACES = ("reasoning_content", "reasoning", "thinking", THINKING_PART)
TOOLS_VARIABLES = ("tools", "xml_tools")

# Harmony's header for the message that holds instructions, tools and response formats, and what ends a message.
DEVELOPER_HEADER = "<|start|>developer<|message|>"
MESSAGE_END = "<|end|>"

Encoder = Callable[[Any], Any]  # Puts a JSON value in the form that a template takes.


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


TOOLS_ENCODERS: tuple[Encoder, ...] = (as_json, list)
SCHEMA_ENCODERS: tuple[Encoder, ...] = (
    dict,  # DeepSeek V4
    as_json,  # Solar Open
    lambda schema: {"type": "json_schema", "json_schema": {"name": "response", "schema": schema}},  # Kimi K3
    lambda schema: {"type": "json_schema", "json_schema": as_json(schema)},  # Cohere
)


@dataclass(frozen=True)
class Capabilities:
    """What one template is able to show, and in which form it takes each thing."""

    system: bool
    several_systems: bool
    late_system: bool
    repeated_roles: bool
    no_user_first: bool
    user_after_result: bool
    named_roles: frozenset[str]  # The roles whose `name` it shows.
    thinking_switch: bool
    tools_variable: str | None
    system_tools: Encoder | None  # Gives the system message's `tools`, where it takes them there.
    no_tools: list[JsonDict] | None  # Some templates announce an empty list, and others raise without one.
    calls: bool
    several_calls: bool
    arguments_as_object: bool
    no_content: str | None  # The content of a message that only calls.
    text_with_calls: bool
    calls_opener: str  # What the calls of a message begin with, if text can be put before that.
    results: bool
    results_in_reply: bool  # As the calling message's tool_responses.
    reasoning_place: str | None
    response_format: Encoder | None  # Gives the variable of that name, where it reads one.
    developer_message: bool  # It writes system text as Harmony's developer message.


def check_template(source: str) -> None:
    """Refuses a template that can't render one message, with tools absent or empty."""
    template = Template(source, {"bos_token": "", "eos_token": ""})
    try:
        if template.try_render([USER]) or template.render([USER], []):
            return
        reason = "It writes nothing."
    except ApiError as error:
        reason = f"It fails on a single message: {error.__context__}"
    raise ApiError(f"chat_template: {reason}", "chat_template", "invalid_value")


def remedies(capabilities: Capabilities, family: Family) -> Iterator[str]:
    """Describes, for people, each thing that the template lacks and the fallback that is used."""
    can = capabilities
    reasons = bool(family.reasoning)
    lacks = [
        (not can.system, "a system role: system text goes into a user message"),
        (can.system and not can.several_systems, "a second system message: those at the start are joined"),
        (can.system and not can.late_system, "later system messages: their text goes into a user message"),
        (not can.repeated_roles, "two messages of one role in a row: they are joined, or parted by a stand-in"),
        (not can.no_user_first, "a start without the user: a stand-in user message goes first"),
        (not (can.tools_variable or can.system_tools), "tools: a system message describes them, and how to call them"),
        (not can.calls, "past calls: they are written into the assistant's text"),
        (can.calls and not can.several_calls, "several calls in one message: each gets its own"),
        (can.calls and not can.text_with_calls, "text beside a call: it is put before the call"),
        (not can.results, "tool results: they go into a user message"),
        (reasons and not can.reasoning_place, "past reasoning: it is written into the assistant's text"),
        (reasons and not can.thinking_switch, "a thinking switch: to turn it off, an empty thought is written"),
    ]
    return (remedy for is_lacking, remedy in lacks if is_lacking)


def with_reasoning(message: JsonDict, thought: str, place: str) -> JsonDict:
    """An assistant message with its reasoning in one of the `REASONING_PLACES`."""
    if place != THINKING_PART:
        return message | {place: thought}
    parts = [{"type": "thinking", "thinking": thought}]
    if message["content"]:
        parts.append({"type": "text", "text": message["content"]})
    return message | {"content": parts}


class TemplateProbe:
    """Renders probe conversations with one template. Each probe builds on the forms that earlier ones found to work."""

    def __init__(self, template: Template, family: Family) -> None:
        self._template = template
        self._family = family
        self._variables: JsonDict = dict(family.thinking.variables(True))
        self._no_tools: list[JsonDict] | None = None if template.try_render([USER]) else []
        self._tools_variable = self._find_tools_variable()
        self._variables[self._tools_variable or "tools"] = [_tool("act")]
        self._arguments_as_object = True
        self._no_content: str | None = ""
        self._calls = self._find_call_form()

    def capabilities(self) -> Capabilities:
        shows = self.shows
        exchange = self.exchange
        calls = self._calls
        other_system = SYSTEM | {"content": OTHER}
        system = shows([SYSTEM, USER]) and (not calls or shows([SYSTEM, USER, *exchange()]))
        late_system = shows([SYSTEM, USER, ASSISTANT, other_system, USER], PROBE, "Hi.", OTHER)
        reply_with_result, _ = exchange(tool_responses=[{"name": "act", "response": PROBE}])
        return Capabilities(
            system=system,
            several_systems=shows([SYSTEM, other_system, USER], PROBE, OTHER),
            late_system=late_system and (not calls or shows([USER, *exchange(), SYSTEM])),
            repeated_roles=shows([USER | {"content": PROBE}, USER | {"content": OTHER}], PROBE, OTHER),
            no_user_first=self._needs_no_user() and (not calls or shows([*exchange(PROBE), ASSISTANT, USER])),
            user_after_result=shows([USER, *exchange(), USER | {"content": PROBE}]),
            named_roles=frozenset(filter(self._shows_name, ("system", "user", "assistant"))),
            thinking_switch=self._has_thinking_switch(),
            tools_variable=self._tools_variable,
            system_tools=self._find_system_tools() if system and not self._tools_variable else None,
            no_tools=self._no_tools,
            calls=calls,
            several_calls=shows([USER, *exchange(PROBE, OTHER)], PROBE, OTHER),
            arguments_as_object=self._arguments_as_object,
            no_content=self._no_content,
            text_with_calls=shows([USER, *exchange(OTHER, content=PROBE), ASSISTANT, USER], PROBE, OTHER),
            calls_opener=self._find_calls_opener(),
            # A template that knows nothing of tools prints any role, though its model has never seen this one.
            results=(calls or bool(self._tools_variable)) and shows([USER, *exchange(result=PROBE)]),
            results_in_reply=calls and shows([USER, reply_with_result]),
            reasoning_place=next(filter(self._shows_reasoning, REASONING_PLACES), None),
            response_format=self._find_response_format(),
            developer_message=shows([SYSTEM, USER], DEVELOPER_HEADER, PROBE, MESSAGE_END),
        )

    def render(self, messages: list[JsonDict], **variables: Any) -> str:
        """The prompt with thinking on and one tool, or an empty string if the template raises."""
        return self._template.try_render(messages, **self._variables | variables)

    def shows(self, messages: list[JsonDict], *texts: str, **variables: Any) -> bool:
        """Whether the prompt has these texts in this order. With none given, whether it has the probe word."""
        rest = self.render(messages, **variables)
        for text in texts or [PROBE]:
            _, found, rest = rest.partition(text)
            if not found:
                return False
        return True

    def exchange(self, *values: str, result: str = "Done.", name: str = "act", **fields: Any) -> list[JsonDict]:
        """An assistant message with one call for each value, and then the results."""
        calls = []
        results = []
        for call_id, value in zip(CALL_IDS, values or ["value"], strict=False):
            arguments = {"key": value} if self._arguments_as_object else as_json({"key": value})
            calls.append({"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}})
            results.append({"role": "tool", "tool_call_id": call_id, "name": name, "content": result})
        return [{"role": "assistant", "content": self._no_content, "tool_calls": calls, **fields}, *results]

    def samples(self) -> list[str]:
        """Prompts that between them hold what the template writes for ordinary requests."""
        conversations = [[USER], [SYSTEM, USER], [USER, ASSISTANT, USER]]
        prompts = [self._template.try_render(messages, tools=self._no_tools) for messages in conversations]
        prompts += [self.render([USER], **self._family.thinking.variables(on)) for on in (True, False)]
        if self._calls:
            prompts.append(self.render([USER, *self.exchange()]))
        return prompts

    def _find_tools_variable(self) -> str | None:
        for name in TOOLS_VARIABLES:
            if self.shows([USER], **{name: [_tool(PROBE)]}):
                return name
        return None

    def _find_system_tools(self) -> Encoder | None:
        tools = [_tool(OTHER)["function"]]
        for encode in TOOLS_ENCODERS:
            if self.shows([SYSTEM | {"tools": encode(tools)}, USER], f'"{OTHER}"'):
                return encode
        return None

    def _find_response_format(self) -> Encoder | None:
        schema = {"type": "object", "properties": {PROBE: {"type": "string"}}}
        for encode in SCHEMA_ENCODERS:
            # The quotes tell JSON from Python's repr, and from JSON that was encoded twice.
            if self.shows([USER], f'"{PROBE}"', response_format=encode(schema)):
                return encode
        return None

    def _find_call_form(self) -> bool:
        """Settles the form of arguments and of empty content, and returns whether any form shows a call."""
        for as_object in (True, False):
            self._arguments_as_object = as_object
            prompts = {empty: self.render([USER, *self.exchange(PROBE, content=empty)]) for empty in ("", None)}
            # A template that wants a string prints an object as Python does.
            sound = {empty: text for empty, text in prompts.items() if PROBE in text and f"'{PROBE}'}}" not in text}
            if sound:
                self._no_content = min(sound, key=lambda empty: len(sound[empty]))  # The wrong one adds stray text.
                return True
        return False

    def _find_calls_opener(self) -> str:
        syntax = self._family.calls
        if not syntax or syntax.channels:  # With channels, no text can stand before a header's marker.
            return ""
        messages = [USER, *self.exchange(result=PROBE), *self.exchange(name=OTHER)]
        return next((marker for marker in syntax.openers if self.shows(messages, PROBE, marker, OTHER)), "")

    def _has_thinking_switch(self) -> bool:
        switch = self._family.thinking
        thinking = self.render([USER], tools=self._no_tools, **switch.variables(True))
        not_thinking = self.render([USER], tools=self._no_tools, **switch.variables(False))
        return thinking != not_thinking

    def _needs_no_user(self) -> bool:
        alone = self.render([SYSTEM])
        asked = self.render([USER])
        return PROBE in alone and alone[-8:] == asked[-8:]  # The model's turn must still be opened.

    def _shows_name(self, role: str) -> bool:
        messages = [SYSTEM, USER, ASSISTANT, USER]
        named = [message | {"name": OTHER} if message["role"] == role else message for message in messages]
        return self.shows(named, OTHER)

    def _shows_reasoning(self, place: str) -> bool:
        reply, result = self.exchange()
        prompt = self.render([USER, with_reasoning(reply, PROBE, place), result])
        is_dumped = f"'{PROBE}'" in prompt or f'"{PROBE}"' in prompt
        return PROBE in prompt and not is_dumped


def _tool(name: str) -> JsonDict:
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}
