"""Messages in an order of roles that one template accepts."""

from collections.abc import Iterator
from itertools import groupby

from raysponse.core.wire import JsonDict
from raysponse.prompt.capabilities import Capabilities
from raysponse.prompt.exchanges import join

# Where a template demands a turn that nobody took. Some refuse an empty one.
USER_STAND_IN = {"role": "user", "content": "Continue."}
ASSISTANT_STAND_IN = {"role": "assistant", "content": "Noted."}


def arrange(messages: list[JsonDict], capabilities: Capabilities) -> list[JsonDict]:
    messages = _place_systems(messages, capabilities)
    start = count_leading_systems(messages)
    if not capabilities.no_user_first and (start == len(messages) or messages[start]["role"] != "user"):
        messages.insert(start, USER_STAND_IN)
    if not capabilities.repeated_roles:
        messages = _join_users(messages)
    return list(_fill_gaps(messages, capabilities))


def count_leading_systems(messages: list[JsonDict]) -> int:
    return next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))


def _place_systems(messages: list[JsonDict], capabilities: Capabilities) -> list[JsonDict]:
    count = count_leading_systems(messages)
    leading, rest = messages[:count], messages[count:]
    if count > 1 and not capabilities.several_systems:
        leading = [{"role": "system", "content": join(message["content"] for message in leading)}]
    return [
        *(leading if capabilities.system else map(_system_as_user, leading)),
        *(rest if capabilities.late_system else map(_system_as_user, rest)),
    ]


def _system_as_user(message: JsonDict) -> JsonDict:
    return message | {"role": "user"} if message["role"] == "system" else message


def _join_users(messages: list[JsonDict]) -> list[JsonDict]:
    joined: list[JsonDict] = []
    for role, group in groupby(messages, lambda message: message["role"]):
        run = list(group)
        joined += [{"role": role, "content": join(one["content"] for one in run)}] if role == "user" else run
    return joined


def _fill_gaps(messages: list[JsonDict], capabilities: Capabilities) -> Iterator[JsonDict]:
    previous = ""
    for message in messages:
        if (previous, message["role"]) == ("tool", "user") and not capabilities.user_after_result:
            yield ASSISTANT_STAND_IN
        elif previous == message["role"] == "assistant" and not capabilities.repeated_roles:
            yield USER_STAND_IN
        yield message
        previous = "tool" if "tool_responses" in message else message["role"]
