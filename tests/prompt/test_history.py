import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raysponse.api.responses.body import ResponsesBody
from raysponse.core.wire import read
from raysponse.prompt.prompter import Prompter
from raysponse.prompt.tokenizer import FILLER, PromptTokenizer, unescape
from support import checkpoints
from support.wire import TIDE

CONTROLS = checkpoints.SPECIAL + checkpoints.MARKERS


def conversation(word):
    return [
        {"role": "system", "content": f"{word}0"},
        {"role": "developer", "content": [{"type": "text", "text": f"{word}1"}]},
        {"type": "input_text", "text": f"{word}2"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": f"{word}3"}]},
        {"role": "developer", "content": f"{word}4"},
        {"role": "user", "content": f"{word}5"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": f"{word}6"}]},
        {"type": "function_call", "call_id": "a", "name": "tide", "arguments": f'{{"port": "{word}7"}}'},
        {"type": "function_call", "call_id": "b", "name": "tide", "arguments": f"broken {word}8"},
        {"type": "function_call_output", "call_id": "a", "output": f"{word}9"},
        {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_text", "text": f"{word}A"}]},
    ]


def render(folder, template, word):
    body = read(ResponsesBody, {"input": conversation(word), "tools": [{**TIDE, "description": f"{word}B"}]})
    return Prompter(checkpoints.write_checkpoint(folder, template)).render(body.input, body.tools)


each_template = pytest.mark.parametrize("name", ["PLAIN", "CAPABLE", "STRICT", "ONE_SYSTEM"])


@each_template
def test_nothing_vanishes_whatever_the_template_lacks(tmp_path, name):
    text = unescape(render(tmp_path, getattr(checkpoints, name), "word").escaped_text)
    assert [text.count(f"word{digit}") for digit in "0123456789AB"] == [1] * 12


@each_template
def test_control_tokens_that_a_client_typed_stay_text(tmp_path, name):
    def controls(word):
        return [token for token in render(tmp_path, getattr(checkpoints, name), word).tokens if token > 255]

    assert controls("".join(CONTROLS)) == controls("word")


def test_reasoning_and_calls_join_one_assistant_turn(tmp_path):
    assert render(tmp_path, checkpoints.CAPABLE, "w").escaped_text.endswith(
        "<|im_start|>assistant\n<think>w6</think>"
        '<tool_call>{"name": "tide", "arguments": {"port": "w7"}}</tool_call>'
        '<tool_call>{"name": "tide", "arguments": {"arguments": "broken w8"}}</tool_call><|im_end|>\n'
        "<|im_start|>tool\nw9<|im_end|>\n<|im_start|>tool\nwA<|im_end|>\n<|im_start|>assistant\n"
    )


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.sampled_from([*CONTROLS, FILLER, FILLER[:4], FILLER[1:], "<", "|", "Q", "é", " "])).map("".join))
def test_escaped_text_tokenizes_as_if_there_were_no_control_tokens(text):
    tokenizer = PromptTokenizer(checkpoints.byte_tokenizer(), "", checkpoints.MARKERS)
    assert tokenizer.encode(tokenizer.escape(text)) == checkpoints.byte_tokenizer([], []).encode(text).ids


def test_reasoning_that_the_template_leaves_out_is_reported(api):
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]}
    ask = {"role": "user", "content": "Hi"}
    history = [ask, thought, {"role": "assistant", "content": "Yes."}, ask]
    replies = [api.post(model=model, input=history) for model in ("capable", "plain")]
    assert [reply.headers["x-raysponse-ignored"] for reply in replies] == ["input.reasoning", ""]


def test_a_template_switch_counts_only_as_a_word_of_its_own(tmp_path):
    template = "{{ messages[0].content.replace('/no_think', '').replace('/think', '') }}"
    body = read(ResponsesBody, {"input": "/no_think See /think/notes and <|im_/thinkend|>"})
    prompt = Prompter(checkpoints.write_checkpoint(tmp_path, template)).render(body.input, [])
    assert unescape(prompt.escaped_text) == " See /think/notes and <|im_/thinkend|>"
