"""Media in a prompt. Each is a tag in the text while messages are arranged, and a content part for the template."""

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
from raysponse.prompt.capabilities import USER
from raysponse.prompt.template import PROBE
from raysponse.prompt.tokenizer import TAG_EDGE, PromptTokenizer

TEXT_PART = {"type": "text", "text": PROBE}
MEDIA_TAG = re.compile(rf"{TAG_EDGE}m(\d+){TAG_EDGE}")


@dataclass(frozen=True)
class Placeholder:
    """The token that a template writes for one kind of media, and that a model replica later expands."""

    part_type: Kind  # A video goes in as an image where the template knows no videos.
    token: int
    fits_results: bool  # The template also writes it in a tool's result.


def find_placeholders(
    render: Callable[[list[JsonDict]], str],
    exchange: list[JsonDict],
    tokenizer: PromptTokenizer,
    towers: Mapping[Kind, int | None],
) -> dict[Kind, Placeholder]:
    """The placeholder for each kind in `towers` that the template knows. `exchange` is a call and its result.

    The template alone doesn't tell what a model can take, since it also serves its family's text-only models.
    """

    def tokens_added_by(kind: Kind, earlier: list[JsonDict], message: JsonDict) -> list[int]:
        with_medium = render([*earlier, message | {"content": [{"type": kind}, TEXT_PART]}])
        without = render([*earlier, message | {"content": [TEXT_PART]}])
        added = Counter(tokenizer.encode(with_medium)) - Counter(tokenizer.encode(without))
        return [token for token, count in added.items() if count == 1 and token in tokenizer.controls]

    found: dict[Kind, Placeholder] = {}
    call, result = exchange
    for kind, token in towers.items():
        tokens = tokens_added_by(kind, [], USER)
        if not tokens:
            continue
        if token is None or token not in tokens:
            token = tokens[len(tokens) // 2]  # The others frame it.
        fits_results = token in tokens_added_by(kind, [USER, call], result)
        found[kind] = Placeholder(kind, token, fits_results)
    if "image" in found:
        found.setdefault("video", found["image"])
    return found


@dataclass(frozen=True)
class _TaggedMedium:
    attachment: Attachment
    kind: Kind
    placeholder: Placeholder


@dataclass
class PromptMedia:
    """One prompt's media, followed from the request's content parts to their placeholders among its tokens."""

    placeholders: Mapping[Kind, Placeholder]
    escape: Callable[[Any], Any]
    _tagged: list[_TaggedMedium] = field(default_factory=list)  # By the number in the tag.
    _shown: list[_TaggedMedium] = field(default_factory=list)  # In the prompt's order, where results follow calls.

    def read(self, content: Sequence[Part]) -> str:
        """The content as escaped text, with a tag for each medium."""
        pieces: list[str] = []
        for are_media, parts in groupby(content, is_medium):
            if are_media:
                pieces.extend(map(self._tag, parts))
            else:
                pieces.append(self.escape(text_of(parts)))
        return "".join(pieces)

    def relocate(self, messages: list[JsonDict]) -> list[JsonDict]:
        """Moves media that the template has no place for to a user message just after, and leaves a note."""
        if not self._tagged:
            return messages
        relocated: list[JsonDict] = []
        # Nothing may stand between the results of one reply, so media wait for the end of a run of one role.
        for _, run in groupby(messages, lambda message: message["role"]):
            moved: list[str] = []
            relocated += [self._without_misplaced(message, moved) for message in run]
            if moved:
                relocated.append({"role": "user", "content": "".join(moved)})
        return relocated

    def as_parts(self, messages: list[JsonDict]) -> list[JsonDict]:
        """The messages with their tags turned into content parts."""
        converted = []
        for message in messages:
            if self._has_tags(message["content"]):
                message = message | {"content": list(self._parts(message["content"]))}
            converted.append(message)
        return converted

    def locate(self, tokens: list[int]) -> tuple[Medium, ...]:
        """Each medium with the position of its placeholder in the finished prompt."""
        if not self._tagged:
            return ()
        expected = [medium.placeholder.token for medium in self._shown]
        placeholder_tokens = set(expected)
        positions = [position for position, token in enumerate(tokens) if token in placeholder_tokens]
        found = [tokens[position] for position in positions]
        if len(self._shown) != len(self._tagged) or found != expected:
            raise self._tagged[0].attachment.refusal("The model's chat template doesn't show all of this input's media")
        return tuple(
            Medium(medium.kind, medium.attachment.data, position, medium.attachment.param)
            for medium, position in zip(self._shown, positions, strict=True)
        )

    def _tag(self, part: Part) -> str:
        assert isinstance(part, Attachment) and part.kind
        if part.kind not in self.placeholders:
            raise part.refusal("The chat template has no place for it", "unsupported_value")
        number = len(self._tagged)
        self._tagged.append(_TaggedMedium(part, part.kind, self.placeholders[part.kind]))
        return f"{TAG_EDGE}m{number}{TAG_EDGE}"

    def _has_tags(self, content: Any) -> bool:
        return bool(self._tagged and isinstance(content, str) and MEDIA_TAG.search(content))

    def _without_misplaced(self, message: JsonDict, moved: list[str]) -> JsonDict:
        """The message with a note for each medium that it can't hold. Their tags are added to `moved`."""

        def move(tag: re.Match[str]) -> str:
            medium = self._tagged[int(tag[1])]
            if message["role"] == "tool" and medium.placeholder.fits_results:
                return tag[0]
            moved.append(tag[0])
            return medium.attachment.text

        if "tool_responses" in message:
            results = [
                result | {"response": MEDIA_TAG.sub(move, result["response"])} for result in message["tool_responses"]
            ]
            return message | {"tool_responses": results}
        if message["role"] != "user" and self._has_tags(message["content"]):
            return message | {"content": MEDIA_TAG.sub(move, message["content"])}
        return message

    def _parts(self, content: str) -> Iterator[JsonDict]:
        for index, piece in enumerate(MEDIA_TAG.split(content)):
            if index % 2:
                medium = self._tagged[int(piece)]
                self._shown.append(medium)
                yield {"type": medium.placeholder.part_type}
            elif piece:
                yield {"type": "text", "text": piece}
