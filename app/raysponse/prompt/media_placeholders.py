"""One prompt's media. Each is a tag in the text while messages are arranged, and a content part for the template."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from raysponse.core.job import Kind, Medium
from raysponse.core.request.attachment import Attachment
from raysponse.core.request.items import Part, is_medium, text_of
from raysponse.core.wire import JsonDict
from raysponse.prompt.capabilities import PROBE, USER, Capabilities, a_call
from raysponse.prompt.tags import EDGE
from raysponse.prompt.template import Template
from raysponse.prompt.tokenizer import PromptTokenizer

TEXT = {"type": "text", "text": PROBE}


@dataclass(frozen=True)
class Placeholder:
    part_type: Kind  # A video goes in as an image where the template knows no videos.
    token: int
    fits_results: bool


def placeholders(
    template: Template, vocabulary: PromptTokenizer, capabilities: Capabilities, towers: Mapping[Kind, int | None]
) -> dict[Kind, Placeholder]:
    """`towers` has what the weights can take, since a family's template also serves its text-only models."""

    def added_by(kind: Kind, before: Sequence[JsonDict], message: JsonDict) -> list[int]:
        contents = ([{"type": kind}, TEXT], [TEXT])
        shown, plain = (
            Counter(
                vocabulary.encode(template.attempt([*before, message | {"content": one}], tools=capabilities.no_tools))
            )
            for one in contents
        )
        return [token for token, count in (shown - plain).items() if count == 1 and token in vocabulary.controls]

    found: dict[Kind, Placeholder] = {}
    call, result = a_call(capabilities)
    for kind, stated in towers.items():
        if tokens := added_by(kind, [], USER):
            token = stated if stated in tokens and stated is not None else tokens[len(tokens) // 2]  # Others frame it.
            found[kind] = Placeholder(kind, token, token in added_by(kind, [USER, call], result))
    return found | {"video": found["image"]} if "image" in found and "video" not in found else found


MEDIA_TAG = re.compile(rf"{EDGE}m(\d+){EDGE}")


@dataclass
class Attached:
    placeholders: Mapping[Kind, Placeholder]
    escape: Callable[[Any], Any]
    _tagged: list[tuple[Attachment, Kind, Placeholder]] = field(default_factory=list)
    _shown: list[int] = field(default_factory=list)  # In the prompt's order, in which results follow their calls.

    def read(self, content: Sequence[Part]) -> str:
        """Shielded text, with tags."""
        runs = groupby(content, is_medium)
        return "".join("".join(map(self._tag, run)) if media else self.escape(text_of(run)) for media, run in runs)

    def placed(self, messages: list[JsonDict]) -> list[JsonDict]:
        """Media that the template has no place for move to a user's message just after, and leave a note."""
        return list(self._moved(messages)) if self._tagged else messages

    def as_parts(self, messages: list[JsonDict]) -> list[JsonDict]:
        return [
            one | {"content": list(self._parts(one["content"]))} if self._has_tags(one["content"]) else one
            for one in messages
        ]

    def media(self, tokens: list[int]) -> tuple[Medium, ...]:
        if not self._tagged:
            return ()
        shown = [self._tagged[number] for number in self._shown]
        wanted = [placeholder.token for _, _, placeholder in shown]
        positions = [position for position, token in enumerate(tokens) if token in wanted]
        if len(shown) != len(self._tagged) or [tokens[position] for position in positions] != wanted:
            raise self._tagged[0][0].refusal("The model's chat template doesn't show all of this input's media")
        return tuple(Medium(kind, one.data, at, one.param) for (one, kind, _), at in zip(shown, positions, strict=True))

    def _tag(self, part: Part) -> str:
        assert isinstance(part, Attachment) and part.kind
        if part.kind not in self.placeholders:
            raise part.refusal("The chat template has no place for it", "unsupported_value")
        self._tagged.append((part, part.kind, self.placeholders[part.kind]))
        return f"{EDGE}m{len(self._tagged) - 1}{EDGE}"

    def _has_tags(self, content: Any) -> bool:
        return bool(self._tagged and isinstance(content, str) and MEDIA_TAG.search(content))

    def _moved(self, messages: list[JsonDict]) -> Iterator[JsonDict]:
        moved: list[str] = []

        def move(tag: re.Match[str]) -> str:
            part, _, placeholder = self._tagged[int(tag[1])]
            if message["role"] == "tool" and placeholder.fits_results:
                return tag[0]
            moved.append(tag[0])
            return part.text

        for message, following in zip(messages, [*messages[1:], {"role": ""}], strict=True):
            if "tool_responses" in message:
                results = [
                    one | {"response": MEDIA_TAG.sub(move, one["response"])} for one in message["tool_responses"]
                ]
                message = message | {"tool_responses": results}
            elif message["role"] != "user" and self._has_tags(message["content"]):
                message = message | {"content": MEDIA_TAG.sub(move, message["content"])}
            yield message
            if moved and following["role"] != message["role"]:  # Nothing may stand between the results of one reply.
                yield {"role": "user", "content": "".join(moved)}
                moved.clear()

    def _parts(self, content: str) -> Iterator[JsonDict]:
        for index, piece in enumerate(MEDIA_TAG.split(content)):
            if index % 2:
                self._shown.append(int(piece))
                yield {"type": self._tagged[int(piece)][2].part_type}
            elif piece:
                yield {"type": "text", "text": piece}
