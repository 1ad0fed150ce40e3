"""Shows the model the schema of its answer. A grammar gives the answer its shape, but not its fields' meaning."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from raysponse.core.request.answer_format import ANY_OBJECT
from raysponse.core.wire import JsonDict
from raysponse.prompt.capabilities import DEVELOPER_HEADER, MESSAGE_END, Capabilities, as_json
from raysponse.prompt.exchanges import join
from raysponse.prompt.media_placeholders import MEDIA_TAG
from raysponse.prompt.roles import count_leading_systems

OBJECT_NOTE = "Your answer must be a JSON object."
SCHEMA_NOTE = "Here's the JSON schema that your answer must adhere to:\n<schema>\n{schema}\n</schema>"
CHARACTERS_AFTER_NOTE = 1000  # How much text may follow a note before it moves on. A longer note allows its own length.


@dataclass(frozen=True)
class AnswerSchema:
    """A request's schema, in each of the forms in which a prompt can hold it."""

    schema: JsonDict
    description: str | None
    escape: Callable[[Any], Any]

    def described(self) -> JsonDict:
        """The escaped schema, with the format's description added to its own."""
        schema = self.schema
        if self.description:
            own = schema.get("description")
            schema = schema | {"description": join([self.description, own if isinstance(own, str) else ""])}
        return dict(self.escape(schema))

    def note(self) -> str:
        """Escaped text for a template that has no place for a schema."""
        text = OBJECT_NOTE if self.schema == ANY_OBJECT else SCHEMA_NOTE.format(schema=as_json(self.schema))
        return str(self.escape(join([self.description or "", text], "\n")))

    def add_to_developer_message(self, prompt: str) -> str:
        """A Harmony prompt with its Response Formats section, which gpt-oss's template never writes."""
        comment = "".join(f"// {line}\n" for line in (self.description or "").splitlines())
        schema = json.dumps(self.schema, ensure_ascii=False, separators=(",", ":"))
        section = str(self.escape(f"# Response Formats\n\n## response\n\n{comment}{schema}"))
        before, header, rest = prompt.partition(DEVELOPER_HEADER)
        if header:
            content, end, after = rest.partition(MESSAGE_END)
            return before + header + join([content.rstrip("\n"), section]) + end + after
        system, end, after = prompt.partition(MESSAGE_END)
        return system + end + DEVELOPER_HEADER + section + MESSAGE_END + after


def with_note(messages: list[JsonDict], note: str, capabilities: Capabilities) -> list[JsonDict]:
    """The messages with a schema's note, placed so that the prefix cache stays useful.

    At the start, a new schema would cost the whole conversation. At the end, every turn would cost the note and the
    reply after it. So the note stays where it is from turn to turn, and moves on only once much text follows it.
    """
    index, is_after = _note_position(messages, len(note), capabilities)
    if index == len(messages):
        return [*messages, {"role": "user", "content": note}]
    message = messages[index]
    if message["role"] != "user":
        index += is_after
        return [*messages[:index], {"role": "system", "content": note}, *messages[index:]]
    texts = [message["content"], note] if is_after else [note, message["content"]]
    return [*messages[:index], message | {"content": join(texts)}, *messages[index + 1 :]]


def _note_position(messages: list[JsonDict], note_length: int, capabilities: Capabilities) -> tuple[int, bool]:
    """The index of the message beside the note, and whether the note comes after that message's text."""
    limit = max(note_length, CHARACTERS_AFTER_NOTE)
    position = (len(messages), False)
    awaits_user = True  # The note goes to the next user message, if there is one.
    following = 0  # Characters after the note.
    for index in range(count_leading_systems(messages), len(messages)):
        message = messages[index]
        size = _size(message, limit)
        following += size
        if awaits_user and message["role"] == "user":
            # The longer of the two goes first, since more is lost if that is read again.
            is_after = size > min(note_length, CHARACTERS_AFTER_NOTE)
            position = (index, is_after)
            following = 0 if is_after else size
            awaits_user = False
        elif following > limit and _can_precede_note(messages, index, capabilities):
            position = (index, True)
            following = 0
        elif message["role"] == "assistant" and (following > limit or _is_prose(message)):
            awaits_user = True
    return position


def _can_precede_note(messages: list[JsonDict], index: int, capabilities: Capabilities) -> bool:
    role = messages[index]["role"]
    if role != "tool":
        return bool(role == "user")
    # A user message after a result would start a new turn, and most templates would then drop the reasoning.
    is_last_result = index + 1 == len(messages) or messages[index + 1]["role"] != "tool"
    return is_last_result and capabilities.late_system


def _size(message: JsonDict, medium_size: int) -> int:
    """Roughly a message's length in characters, with `medium_size` for each of its media."""
    text = as_json(message)
    return len(text) + medium_size * len(MEDIA_TAG.findall(text))


def _is_prose(reply: JsonDict) -> bool:
    """Whether a past reply was written with no schema. After the note, it would be an example of ignoring it."""
    text = reply["content"]
    if "tool_calls" in reply or not isinstance(text, str):
        return False
    text = text.strip()
    return not (text.startswith(("{", "[", '"')) or text.endswith("}"))  # Reasoning may stand before the JSON.
