"""What the parser tells while the output is still arriving, and what it makes of token ids."""

import pickle

import pytest

from formats.parsing import FAMILIES, HERMES, QWEN3, TOOLS, call, fold, message, reasoning
from raysponse.core.deltas import Append, Close, Open
from raysponse.core.job import Piece
from raysponse.formats.parser.state import advance, start

IDS = {marker: 100 + index for index, marker in enumerate(QWEN3.markers)}
RING = ["<tool_call>", '{"name":', ' "ring"}', "</tool_call>"]


def tokens(*texts):
    return [Piece(text, IDS.get(text, 1)) for text in texts]


def test_arguments_leave_as_they_arrive():
    state = start(HERMES, TOOLS, "")
    texts = ['<tool_call>{"name": "br', 'ew"', ', "arguments": {"le', 'af": "oo', 'long"}', "}</tool_call>"]
    assert [advance(state, [Piece(text)])[1] for text in texts] == [
        [],
        [Open("call", "brew")],
        [Append('{"le')],
        [Append('af": "oo')],
        [Append('long"}'), Close()],
        [],
    ]


@pytest.mark.parametrize("head", ["", "<think>", '<tool_call>{"name": "brew", "arguments": {"note": "'])
def test_the_state_holds_neither_schemas_nor_output(head):
    state = start(QWEN3, {"brew": {"description": "long " * 1000}}, "prompt " * 1000, IDS)
    advance(state, [Piece(head), *[Piece("steep <tool it ")] * 5000])
    assert len(pickle.dumps(state)) < 2000


def test_a_marker_spelled_in_ordinary_tokens_is_text():
    pieces = tokens("<think>", "a", "</", "think>", "</think>", "<tool", "_call>", *RING[1:3], *RING, "")
    _, deltas = advance(start(QWEN3, TOOLS, "", IDS), pieces, "stop")
    assert fold(deltas) == [reasoning("a</think>"), message('<tool_call>{"name": "ring"}'), call("ring", "{}")]


def test_text_decides_for_pieces_without_ids():
    _, deltas = advance(start(QWEN3, TOOLS, "", IDS), [Piece("<think>a</th"), Piece("ink>b")], "stop")
    assert fold(deltas) == [reasoning("a"), message("b")]


def test_a_marker_counts_when_its_text_lags_behind_its_token():
    pieces = [Piece("a", 1), Piece("</think", IDS["</think>"]), Piece(">b", 1)]
    _, deltas = advance(start(QWEN3, TOOLS, "<think>", IDS), pieces, "stop")
    assert fold(deltas) == [reasoning("a"), message("b")]


@pytest.mark.parametrize(
    ("prompt_end", "marker_tokens", "texts", "count"),
    [
        ("", IDS, ["<think>", "\n", "", "🫖", "</think>", "\n", "Tea", ""], 5),
        ("", {}, ["<", "think", ">", "Hot", "</", "think", ">\n", "Tea"], 7),
        ("", {}, ["<", "thin", "g"], 0),
        ("<think>", IDS, ["\n", "Hot", ""], 3),
        ("<think>", IDS, ["Hot", *RING, "</think>", ""], 2),
        ("<think>", IDS, ["Hot", *RING, "</think>", "\n", "Tea"], 6),
    ],
)
def test_reasoning_tokens_are_counted_with_their_markers(prompt_end, marker_tokens, texts, count):
    state, _ = advance(start(QWEN3, TOOLS, prompt_end, marker_tokens), tokens(*texts), "stop")
    assert state.reasoning_tokens == count


def test_nothing_is_left_to_extract_without_tools_once_reasoning_cannot_occur():
    assert start(HERMES, TOOLS, "").extracts
    assert not start(HERMES, {}, "").extracts
    assert not advance(start(QWEN3, {}, ""), [Piece("Tea")])[0].extracts
    state = start(QWEN3, {}, "")
    texts = ["\n", "<think>", "Hot", "</think>"]
    assert [advance(state, [Piece(text)])[0].extracts for text in texts] == [True, True, True, False]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_long_string_leaves_as_it_arrives_and_is_not_kept(name):
    family = FAMILIES[name]
    head = family.calls.write("brew", '{"note": "HERE"}').partition("HERE")[0]
    state = start(family, {"brew": {"description": "long " * 1000}}, "")
    advance(state, [Piece(head), *[Piece("steep.")] * 2000])
    assert advance(state, [Piece("Pour")])[1] == [Append("Pour")]
    assert len(pickle.dumps(state)) < 4000


def test_harmony_counts_the_tokens_of_analysis_messages():
    family = FAMILIES["HARMONY"]
    texts = ["<|channel|>", "analysis", "<|message|>", "Hot", "<|end|>", "<|start|>", "assistant", "<|channel|>"]
    state, _ = advance(start(family, TOOLS, ""), tokens(*texts, "final", "<|message|>", "Tea"), "stop")
    assert state.reasoning_tokens == 5
