"""No stop cuts a call, in any family's spelling."""

import json

import pytest

from raysponse.core.job import Job
from raysponse.engine.interface import Sampled
from raysponse.engine.output import OutputState
from raysponse.formats.spelling.builtin_families import FAMILIES, HERMES, LLAMA3
from raysponse.service.planning.call_markup import call_markup
from support.checkpoints import byte_tokenizer
from support.wire import TIDE

ARGUMENTS = json.dumps({"x": "a END b"})
CALL = HERMES.write_call("f", ARGUMENTS)


def written(family, text, stop, markers=(), prefill=""):
    tokenizer = byte_tokenizer(markers=markers)
    marker_tokens = {marker: tokenizer.token_to_id(marker) for marker in markers}
    tokens = tokenizer.encode(text).ids
    job = Job([0], len(tokens), stop=(stop,), calls=call_markup(family.calls, ["f"], marker_tokens, prefill))
    output = OutputState(job, tokenizer, 4096, None)
    pieces = []
    for token in tokens:
        chunk = output.append(Sampled(token))
        pieces += chunk.pieces
        if chunk.finish:
            break
    return "".join(piece.text for piece in pieces)


@pytest.mark.parametrize("family", {one.calls: one for one in FAMILIES if one.calls}.values(), ids=lambda one: one.name)
def test_a_stop_counts_in_the_text_and_not_in_a_call(family):
    call = family.write_call("f", ARGUMENTS)
    for markers in ((), family.markers):
        assert written(family, call, "END", markers) == call
        assert written(family, "a END b", "END", markers) == "a "


@pytest.mark.parametrize("markers", [(), HERMES.markers])
@pytest.mark.parametrize(
    ("family", "text", "stop"),
    [
        (HERMES, f"{CALL}\n{CALL}\nSo¦\nmore", "\n"),
        (HERMES, f"{CALL} a ¦END", "END"),
        (HERMES, f"{CALL} a ¦<b", "<"),
        (HERMES, "a ¦<tool", "<"),
        (LLAMA3, '{"x": "a ¦END"}', "END"),
    ],
)
def test_a_stop_counts_around_calls(family, text, stop, markers):
    assert written(family, text.replace("¦", ""), stop, markers) == text.partition("¦")[0]


def test_a_prefill_may_have_opened_the_call():
    assert written(HERMES, 'END"}}</tool_call>END', "END", prefill=CALL.partition("END")[0]) == 'END"}}</tool_call>'


def test_a_response_has_the_whole_call(api):
    call = HERMES.write_call(TIDE["name"], ARGUMENTS)
    api.say(f"<think>A <tool_call> END</think>{call}Then END more")
    _, called, message = api.create(tools=[TIDE | {"strict": False}], stop="END")["output"]
    assert (called["status"], called["arguments"], message["content"][0]["text"]) == ("completed", ARGUMENTS, "Then")
