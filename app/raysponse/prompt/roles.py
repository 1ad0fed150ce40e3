"""Puts messages in an order of roles that one template accepts."""

from collections.abc import Iterator
from itertools import groupby

from raysponse.core.wire import JsonDict
from raysponse.prompt.capabilities import Capabilities
from raysponse.prompt.exchanges import join

# Where a template demands a turn that nobody took. Some refuse an empty one.
USER_STAND_IN = {"role": "user", "content": "Continue."}
ASSISTANT_STAND_IN = {"role": "assistant", "content": "Noted."}


def arrange_roles(messages: list[JsonDict], capabilities: Capabilities) -> list[JsonDict]:
    messages = _place_systems(messages, capabilities)
    start = count_leading_systems(messages)
    starts_with_user = start < len(messages) and messages[start]["role"] == "user"
    if not (starts_with_user or capabilities.no_user_first):
        messages.insert(start, USER_STAND_IN)
    if not capabilities.repeated_roles:
        messages = _join_users(messages)
    return list(_add_stand_ins(messages, capabilities))


def keeps_name(role: str, capabilities: Capabilities) -> bool:
    """Whether a message's `name` reaches the prompt: the template shows it, and the message stays as it is."""
    if role not in capabilities.named_roles:
        return False
    if role == "system":
        return capabilities.system and capabilities.several_systems and capabilities.late_system
    return role == "assistant" or capabilities.repeated_roles


def count_leading_systems(messages: list[JsonDict]) -> int:
    for index, message in enumerate(messages):
        if message["role"] != "system":
            return index
    return len(messages)


def _place_systems(messages: list[JsonDict], capabilities: Capabilities) -> list[JsonDict]:
    count = count_leading_systems(messages)
    leading = messages[:count]
    rest = messages[count:]
    if count > 1 and not capabilities.several_systems:
        leading = [{"role": "system", "content": join(message["content"] for message in leading)}]
    if not capabilities.system:
        leading = [_system_as_user(message) for message in leading]
    if not capabilities.late_system:
        rest = [_system_as_user(message) for message in rest]
    return leading + rest


def _system_as_user(message: JsonDict) -> JsonDict:
    return message | {"role": "user"} if message["role"] == "system" else message


def _join_users(messages: list[JsonDict]) -> list[JsonDict]:
    joined: list[JsonDict] = []
    for role, run in groupby(messages, lambda message: message["role"]):
        if role == "user":
            joined.append({"role": role, "content": join(message["content"] for message in run)})
        else:
            joined.extend(run)
    return joined


def _add_stand_ins(messages: list[JsonDict], capabilities: Capabilities) -> Iterator[JsonDict]:
    previous = ""
    for message in messages:
        role = message["role"]
        if previous == "tool" and role == "user" and not capabilities.user_after_result:
            yield ASSISTANT_STAND_IN
        elif previous == "assistant" and role == "assistant" and not capabilities.repeated_roles:
            yield USER_STAND_IN
        yield message
        previous = "tool" if "tool_responses" in message else role
