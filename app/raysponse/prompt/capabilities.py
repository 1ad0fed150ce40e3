"""What a template shows and what it drops, found by rendering probe conversations."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from raysponse.core.errors import ApiError
from raysponse.core.wire import JsonDict
from raysponse.formats.spelling.family import Family
from raysponse.prompt.template import Template

PROBE, OTHER = "zqprobe", "zqother"
CALL_IDS = ("a1B2c3D4e", "f5G6h7I8j")
THINKING_PART = "a content part"
REASONING_PLACES = ("reasoning_content", "reasoning", "thinking", THINKING_PART)
USER, ASSISTANT = {"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hi."}
SYSTEM = {"role": "system", "content": PROBE}


@dataclass(frozen=True)
class Capabilities:
    system: bool
    several_systems: bool
    late_system: bool
    repeated_roles: bool
    no_user_first: bool
    user_after_result: bool
    thinking_switch: bool
    tools_variable: str | None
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


def with_reasoning(message: JsonDict, thought: str, place: str) -> JsonDict:
    if place != THINKING_PART:
        return message | {place: thought}
    text = [{"type": "text", "text": message["content"]}] if message["content"] else []
    return message | {"content": [{"type": "thinking", "thinking": thought}, *text]}


def check_template(source: str) -> None:
    """Refuses a template that can't render one message, with tools absent or empty."""
    template = Template(source, {"bos_token": "", "eos_token": ""})
    try:
        if template.attempt([USER]) or template.render([USER], []):
            return
        reason = "It writes nothing."
    except ApiError as error:
        reason = f"It fails on a single message: {error.__context__}"
    raise ApiError(f"chat_template: {reason}", "chat_template", "invalid_value")


def probe(template: Template, family: Family) -> Capabilities:
    trial = _Trial(template, family.thinking.variables(True))
    tools_variable = trial.settle_tools()
    calls = trial.settle_calls()
    shows, exchange = trial.shows, trial.exchange
    no_tools: list[JsonDict] | None = None if template.attempt([USER]) else []
    responses = [{"name": "act", "response": PROBE}]
    thinking, not_thinking = (
        trial.render([USER], tools=no_tools, **family.thinking.variables(on)) for on in (True, False)
    )
    return Capabilities(
        system=shows([SYSTEM, USER]) and (not calls or shows([SYSTEM, USER, *exchange()])),
        several_systems=shows([SYSTEM, SYSTEM | {"content": OTHER}, USER], PROBE, OTHER),
        late_system=shows([SYSTEM, USER, ASSISTANT, SYSTEM | {"content": OTHER}, USER], PROBE, "Hi.", OTHER)
        and (not calls or shows([USER, *exchange(), SYSTEM])),
        repeated_roles=shows([USER | {"content": PROBE}, USER | {"content": OTHER}], PROBE, OTHER),
        no_user_first=trial.needs_no_user() and (not calls or shows([*exchange(PROBE), ASSISTANT, USER])),
        user_after_result=shows([USER, *exchange(), USER | {"content": PROBE}]),
        thinking_switch=thinking != not_thinking,
        tools_variable=tools_variable,
        no_tools=no_tools,
        calls=calls,
        several_calls=shows([USER, *exchange(PROBE, OTHER)], PROBE, OTHER),
        arguments_as_object=trial.as_object,
        no_content=trial.no_content,
        text_with_calls=shows([USER, *exchange(OTHER, content=PROBE), ASSISTANT, USER], PROBE, OTHER),
        calls_opener=next(filter(trial.opens_calls, _call_openers(family)), ""),
        # A template that knows nothing of tools prints any role, though its model has never seen this one.
        results=(calls or bool(tools_variable)) and shows([USER, *exchange(result=PROBE)]),
        results_in_reply=calls and shows([USER, exchange(tool_responses=responses)[0]]),
        reasoning_place=next(filter(trial.shows_reasoning, REASONING_PLACES), None),
    )


def a_call(capabilities: Capabilities) -> list[JsonDict]:
    """A reply that calls a tool, and the result, in the form that the template takes."""
    return _Trial(Template("", {}), {}, capabilities.arguments_as_object, capabilities.no_content).exchange()


def _call_openers(family: Family) -> tuple[str, ...]:
    """None for channels, where no text can stand before a header's marker."""
    return family.calls.openers if family.calls and not family.calls.channels else ()


@dataclass
class _Trial:
    """Each probe builds on the form that earlier ones found to work."""

    template: Template
    variables: JsonDict
    as_object: bool = True
    no_content: str | None = ""

    def render(self, messages: list[JsonDict], **variables: Any) -> str:
        return self.template.attempt(messages, **self.variables | variables)

    def shows(self, messages: list[JsonDict], *texts: str, **variables: Any) -> bool:
        """Whether the prompt has these texts, in this order."""
        rest = self.render(messages, **variables)
        for text in texts or [PROBE]:
            _, found, rest = rest.partition(text)
            if not found:
                return False
        return True

    def exchange(self, *values: str, result: str = "Done.", name: str = "act", **fields: Any) -> list[JsonDict]:
        calls, answers = [], []
        for call_id, value in zip(CALL_IDS, values or ["value"], strict=False):
            arguments = {"key": value} if self.as_object else f'{{"key": "{value}"}}'
            calls.append({"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}})
            answers.append({"role": "tool", "tool_call_id": call_id, "name": name, "content": result})
        return [{"role": "assistant", "content": self.no_content, "tool_calls": calls, **fields}, *answers]

    def settle_tools(self) -> str | None:
        found = next((name for name in ("tools", "xml_tools") if self.shows([USER], **{name: [_tool(PROBE)]})), None)
        self.variables[found or "tools"] = [_tool("act")]
        return found

    def settle_calls(self) -> bool:
        for as_object in (True, False):
            self.as_object = as_object
            prompts = {empty: self.render([USER, *self.exchange(PROBE, content=empty)]) for empty in ("", None)}
            # A template that wants a string prints an object as Python does.
            sound = {empty: text for empty, text in prompts.items() if PROBE in text and f"'{PROBE}'}}" not in text}
            if sound:
                self.no_content = min(sound, key=lambda empty: len(sound[empty]))  # The wrong one adds stray text.
                return True
        return False

    def needs_no_user(self) -> bool:
        alone, asked = self.render([SYSTEM]), self.render([USER])
        return PROBE in alone and alone[-8:] == asked[-8:]  # The model's turn must still be opened.

    def opens_calls(self, marker: str) -> bool:
        return self.shows([USER, *self.exchange(result=PROBE), *self.exchange(name=OTHER)], PROBE, marker, OTHER)

    def shows_reasoning(self, place: str) -> bool:
        reply, result = self.exchange()
        prompt = self.render([USER, with_reasoning(reply, PROBE, place), result])
        return PROBE in prompt and f"'{PROBE}'" not in prompt and f'"{PROBE}"' not in prompt  # Not just a dump.


def _tool(name: str) -> JsonDict:
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


def remedies(can: Capabilities, family: Family) -> Iterator[str]:
    reasons = bool(family.reasoning)
    lacks = [
        (not can.system, "a system role: system text goes into a user message"),
        (can.system and not can.several_systems, "a second system message: those at the start are joined"),
        (can.system and not can.late_system, "later system messages: their text goes into a user message"),
        (not can.repeated_roles, "two messages of one role in a row: they are joined, or parted by a stand-in"),
        (not can.no_user_first, "a start without the user: a stand-in user message goes first"),
        (not can.tools_variable, "tools: a system message describes them, and how to call them"),
        (not can.calls, "past calls: they are written into the assistant's text"),
        (can.calls and not can.several_calls, "several calls in one message: each gets its own"),
        (can.calls and not can.text_with_calls, "text beside a call: it is put before the call"),
        (not can.results, "tool results: they go into a user message"),
        (reasons and not can.reasoning_place, "past reasoning: it is written into the assistant's text"),
        (reasons and not can.thinking_switch, "a thinking switch: to turn it off, an empty thought is written"),
    ]
    return (remedy for is_lacking, remedy in lacks if is_lacking)
